"""Evaluation during training: selecting the best agent, and scoring the final one.

All candidates run the same validation episodes (common random numbers). The final score uses
independent episodes. Additional episodes are budgeted in steps, never in seconds, so a run is
reproducible from its seed.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ogive.config.risk import Risk
from ogive.config.schema import Settings
from ogive.core.errors import OgiveError
from ogive.distributions.distribution import Distribution
from ogive.environments.info import compute_info_metrics
from ogive.environments.source import EnvSource
from ogive.evaluation.episodes import EpisodeRunner
from ogive.evaluation.estimates import Estimate, estimate_difference, estimate_with_interval
from ogive.evaluation.evaluate import Evaluation, evaluate_runner
from ogive.evaluation.predictor import Predictor

BUDGET_FRACTION, SHORT_RUN_STEPS = 0.1, 25_000
"""The step budget is this fraction of the run, or its length up to `SHORT_RUN_STEPS` if larger."""
RELATIVE_TOLERANCE = 0.02
"""An interval whose half-width is within this fraction of the score needs no further episodes."""
MIN_DOUBLINGS, MAX_DOUBLINGS = 2, 4
"""A close comparison runs 4, 8 or 16 times as many episodes. Twice as many gains too little."""
MIN_FINAL_EPISODES, MAX_FINAL_EPISODES = 100, 1000


class Validation(NamedTuple):
    result: Evaluation
    score: float
    gain: float
    """The score minus the best agent's on the same episodes. Infinite if there is none yet."""


class PeriodicEvaluator:
    """Runs episodes in `source`. `load_predictor` loads a checkpoint."""

    def __init__(self, source: EnvSource, load_predictor: Callable[[Path], Predictor]) -> None:
        self._source, self._load_predictor = source, load_predictor
        self._evaluate_best: Callable[[int], Evaluation] | None = None

    def validate_candidate(
        self, predictor: Predictor, best_file: Path | None, run_steps: int, interval: int
    ) -> Validation:
        """Compare `predictor` with the best agent, which it replaces unless it is worse.

        Args:
            predictor: The current agent.
            best_file: Holds the best agent of an earlier process, if it exists.
            run_steps: The length of the run, which sets the budget for a close comparison.
            interval: The steps between evaluations, which share that budget.
        """
        settings, episode_count = predictor.settings, predictor.settings.eval_episodes
        evaluate_current = cache(partial(self._run_episodes, predictor, settings, 0))
        result = evaluate_current(episode_count)
        if self._evaluate_best is None and best_file and best_file.exists():
            # It may be newer than the checkpoint, or have been scored under other settings.
            with suppress(OgiveError):
                evaluate_saved = cache(
                    partial(self._run_episodes, self._load_predictor(best_file), settings, 0)
                )
                evaluate_saved(episode_count)
                self._evaluate_best = evaluate_saved
        budget = _compute_step_budget(run_steps) * min(interval / run_steps, 1)
        doublings = int(
            math.log2(_count_affordable_episodes(budget, result, settings) / episode_count)
        )
        if doublings >= MIN_DOUBLINGS and self._is_close(result, settings):
            result = evaluate_current(
                episode_count := episode_count * 2 ** min(doublings, MAX_DOUBLINGS)
            )
        current_score = _compute_score(result, settings)
        gain = (
            current_score - _compute_score(self._evaluate_best(episode_count), settings)
            if self._evaluate_best
            else np.inf
        )
        if gain >= 0:
            self._evaluate_best = evaluate_current
        return Validation(result, current_score, gain)

    def score_final(
        self, predictor: Predictor, pilot: Evaluation, steps: int, run_steps: int
    ) -> Evaluation:
        """Run episodes not used for model selection, until the confidence interval is narrow.

        Args:
            predictor: The final agent.
            pilot: Its validation episodes, whose variance and length set the episode count.
            steps: The agent's steps, which seed the episodes.
            run_steps: The length of the run, which sets the budget.
        """
        settings, episode_count = predictor.settings, float(MIN_FINAL_EPISODES)
        if (pilot_score := _estimate_score(pilot, settings)).has_interval:
            excess = (
                (pilot_score.high - pilot_score.low)
                / 2
                / (RELATIVE_TOLERANCE * abs(pilot_score) + 1e-12)
            )
            episode_count = np.clip(
                len(pilot.returns) * excess**2, episode_count, MAX_FINAL_EPISODES
            )
        affordable = _count_affordable_episodes(_compute_step_budget(run_steps), pilot, settings)
        episodes = max(int(min(episode_count, affordable)), settings.eval_episodes)
        return self._run_episodes(predictor, settings, steps, episodes)

    def _is_close(self, result: Evaluation, settings: Settings) -> bool:
        """Return whether the comparison with the best agent or `stop_score` is within noise."""
        current_score, margins = _estimate_score(result, settings), []
        if settings.stop_score is not None:
            margins.append(
                (current_score.low - settings.stop_score, current_score.high - settings.stop_score)
            )
        if self._evaluate_best:
            pairs = result.returns, self._evaluate_best(len(result.returns)).returns
            gain = estimate_difference(lambda z: z.risk(settings.risk), *pairs)
            margins.append((gain.low, gain.high))
        tolerance = 2 * RELATIVE_TOLERANCE * abs(current_score)
        return any(low < 0 < high and tolerance < high - low < np.inf for low, high in margins)

    def _run_episodes(
        self, agent: Predictor, settings: Settings, stream: int, episodes: int
    ) -> Evaluation:
        """Evaluate `agent`. `stream` 0 seeds validation; all streams are disjoint from training."""
        seed = int(np.random.SeedSequence([settings.seed, 4, stream]).generate_state(1)[0])
        predictor = Predictor(agent.model, agent.env_spec, settings, agent.augmentations)
        deterministic = settings.eval_deterministic
        return evaluate_runner(
            EpisodeRunner(predictor, self._source, episodes, seed, deterministic)
        )


def summarize_evaluation(result: Evaluation, measure: Risk) -> dict[str, float]:
    """Return the `eval/` metrics of `result`, for an agent that maximizes `measure`."""
    info = {name: float(np.nanmean(values)) for name, values in result.info.items()}
    metrics = {
        "eval/mean_reward": result.mean(),
        "eval/std_reward": result.std(),
        "eval/mean_ep_length": float(result.lengths.mean()),
        "eval/episodes": len(result.returns),
        "eval/distinct_episodes": result.distinct_episodes,
    }
    if (mean := result.risk("mean")).has_interval:
        metrics |= {"eval/mean_reward_low": mean.low, "eval/mean_reward_high": mean.high}
    if not measure.is_mean:
        metrics["eval/risk"] = float(Distribution(result.returns).risk(str(measure)))
    return compute_info_metrics([info], "eval") | metrics


def _compute_score(result: Evaluation, settings: Settings) -> float:
    return float(Distribution(result.returns).risk(settings.risk))


def _estimate_score(result: Evaluation, settings: Settings) -> Estimate:
    return estimate_with_interval(lambda z: z.risk(settings.risk), result.returns, result.clusters)


def _compute_step_budget(run_steps: int) -> float:
    return max(BUDGET_FRACTION * run_steps, min(run_steps, SHORT_RUN_STEPS))


def _count_affordable_episodes(steps: float, pilot: Evaluation, settings: Settings) -> float:
    """Return the episodes that fit in `steps`. A below-default `eval_episodes` is a hard cap."""
    if settings.eval_episodes < settings.measure.min_episode_count:
        return settings.eval_episodes
    return max(steps / pilot.lengths.mean(), settings.eval_episodes)
