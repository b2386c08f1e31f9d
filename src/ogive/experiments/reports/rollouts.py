"""Rollouts of a saved agent with a bounded step count, whatever the episode length."""

import math
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import cast

import numpy as np
from gymnasium.wrappers import TimeLimit

from ogive.environments.atari import FRAME_SKIP
from ogive.environments.rollout import TimeStep
from ogive.environments.source import EnvSource
from ogive.evaluation.calibration import is_prediction_deterministic
from ogive.evaluation.episodes import EpisodeRunner, resolve_env_options
from ogive.evaluation.estimates import Clusters
from ogive.evaluation.outcomes import Predictions, record_predictions
from ogive.evaluation.predictor import Predictor

MAX_EPISODE_STEPS = 1000
DEFAULT_EPISODES = 100
STEP_BUDGET = 10_000
EPISODE_BLOCK_SIZE = 10
EVAL_SEED = 2**32
"""Above every valid run seed, so that these episodes were never seen in training."""


def collect_predictions(
    predictor: Predictor, env: str, episodes: int | None
) -> tuple[Predictions, Clusters, int]:
    """Return predictions, clusters of duplicate episodes, and the count of truncated episodes."""
    predictor = copy(predictor)
    # Add no step limit where truncation counts as termination: it would corrupt the returns.
    is_terminal = predictor.env_options.truncation_terminates
    overrides = {"env_workers": 0} | ({} if is_terminal else {"eval_max_steps": MAX_EPISODE_STEPS})
    predictor.settings = predictor.settings.model_copy(update=overrides)
    source = EnvSource(
        env, None if is_terminal else partial(TimeLimit, max_episode_steps=MAX_EPISODE_STEPS)
    )
    kwargs = dict(source.select_env_kwargs(predictor.env_options))
    # ALE's vector environment accepts no per-environment wrapper.
    if "atari" in source.traits and not is_terminal:
        frames = MAX_EPISODE_STEPS * kwargs.get("frameskip", FRAME_SKIP)
        frame_limit = kwargs.get("max_num_frames_per_episode") or frames
        kwargs["max_num_frames_per_episode"] = min(frame_limit, frames)
    options = resolve_env_options(predictor.env_options, source, kwargs)
    greedy = is_prediction_deterministic(predictor)
    runner = EpisodeRunner(
        predictor, source, episodes or DEFAULT_EPISODES, EVAL_SEED, greedy, options
    )
    bounded = _BoundedRunner(runner, math.inf if episodes else STEP_BUDGET)
    predictions, clusters = record_predictions(cast(EpisodeRunner, bounded))
    return predictions, clusters, int(bounded.stopped[: bounded.episodes].sum())


class _BoundedRunner:
    """Stops once the first N episodes total `step_budget` steps, for N = 10, 20, and so on.

    Episodes count in start order, since completion order would be biased toward short ones.
    """

    def __init__(self, runner: EpisodeRunner, step_budget: float) -> None:
        self._runner, self._step_budget = runner, step_budget
        self.predictor, self.seed, self.episodes = runner.predictor, runner.seed, runner.episodes
        self.env_spec, self.stopped = runner.env_spec, np.zeros(runner.episodes, bool)

    def __iter__(self) -> Iterator[TimeStep]:
        lengths, ended = np.zeros(self.episodes, int), np.zeros(self.episodes, bool)
        for time_step in self._runner:
            yield time_step
            step, rows, episodes = time_step.step, time_step.rows, time_step.episodes
            lengths[episodes] += 1
            ended[episodes] = step.ended[rows]
            is_at_limit = lengths[episodes] == MAX_EPISODE_STEPS
            self.stopped[episodes] = is_at_limit & ~step.terminated[rows]
            complete_count = int(ended.argmin()) // EPISODE_BLOCK_SIZE * EPISODE_BLOCK_SIZE
            if lengths[:complete_count].sum() >= self._step_budget:
                self.episodes = complete_count
                return
