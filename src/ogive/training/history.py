"""A run's statistics for logging, and the warnings derived from them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ogive.environments.info import InfoValues, compute_info_metrics, describe_missing_keys
from ogive.training.trainer import IterationResult

RECENT_EPISODES = 100
MAX_CLIPPED_MASS = 0.05


@dataclass
class History:
    """Contains only plain values, so that a checkpoint stores them without conversion."""

    seconds: float = 0.0
    episodes: int = 0
    terminations: int = 0
    scores: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    infos: list[InfoValues] = field(default_factory=list)
    latest: dict[str, float] = field(default_factory=dict)
    logged_at: int = 0
    evaluated_at: int = 0
    best_score: float | None = None
    best_at: int = -1
    stalled: int = 0
    """The number of consecutive evaluations that did not improve on `best_score`."""
    stopped_at: int | None = None
    """The step count at which the run ends after early stopping."""
    tracked_as: str | None = None
    had_eval_env: bool = False
    warned: list[str] = field(default_factory=list)
    earlier_settings: list[Any] = field(default_factory=list)
    """Pairs of a step count and the previous values of the settings that changed on loading."""

    def add_iteration(self, result: IterationResult) -> None:
        self.latest |= result.metrics
        if episodes := result.episodes:
            self.episodes += len(episodes)
            self.terminations += sum(episode.terminated for episode in episodes)
            self.scores = [*self.scores, *(episode.score for episode in episodes)][
                -RECENT_EPISODES:
            ]
            self.lengths = [*self.lengths, *(episode.length for episode in episodes)][
                -RECENT_EPISODES:
            ]
            self.infos = [*self.infos, *(x.info for x in episodes if x.info)][-RECENT_EPISODES:]

    def get_metrics(self) -> dict[str, float]:
        metrics = {"time/time_elapsed": self.seconds, "time/episodes": self.episodes}
        if self.scores:
            metrics["rollout/ep_rew_mean"] = float(np.mean(self.scores))
            metrics["rollout/ep_len_mean"] = float(np.mean(self.lengths))
        return metrics | compute_info_metrics(self.infos, "rollout") | self.latest

    def emit_warnings(self, gamma: float, log_info: Sequence[str], *, own_support: bool) -> None:
        if self.episodes >= 10 and (message := describe_missing_keys(log_info, self.infos)):
            self._warn_once("info", message)
        if gamma == 1 and self.episodes >= 10 and not self.terminations:
            self._warn_once(
                "unbounded",
                "gamma is 1 and every episode so far has ended by its time limit, so returns have "
                "no bound. If the task really ends there, set time_limit='horizon'; otherwise "
                "lower gamma.",
            )
        clipped_mass = self.latest.get("train/clipped_mass", 0)
        if clipped_mass > MAX_CLIPPED_MASS and own_support:
            self._warn_once(
                "clipped",
                f"{clipped_mass:.0%} of the targets' mass lies outside v_min and v_max. "
                "Widen them, or leave them unset so that the support follows the returns.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.append(topic)
            warnings.warn(message, stacklevel=2)
