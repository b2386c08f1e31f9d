"""The steps of whole episodes, with their discounted Monte Carlo returns."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from ogive.core.trajectory import compute_returns_to_go
from ogive.distributions.distribution import Distribution
from ogive.environments.options import ReturnOptions
from ogive.environments.rollout import TimeStep
from ogive.evaluation.episodes import EpisodeRunner
from ogive.evaluation.estimates import Clusters
from ogive.evaluation.repeats import RepeatDetector

MAX_STORED_STEPS, MAX_STORED_BYTES = 200_000, 2**30
"""Above either limit, each episode's steps are subsampled by 2, then by 4, and so on."""

StepColumns = dict[str, Shaped[np.ndarray, "steps ..."]]


class Outcomes(NamedTuple):
    """A row for each step. Episodes are in order, and each has its first step."""

    episode: Int[np.ndarray, "steps"]
    time: Int[np.ndarray, "steps"]
    kept: StepColumns
    realised: Float[np.ndarray, "steps"]
    bootstrap_weight: Float[np.ndarray, "steps"]
    """The discount on the bootstrap value within `realised`: 0 after a termination."""

    def select_rows(self, rows: Any) -> "Outcomes":
        return jax.tree.map(lambda column: column[rows], self)

    def subsample_steps(self, stride: int) -> "Outcomes":
        """Keep every `stride`th step, offset by episode so that periodic states are not lost."""
        return self.select_rows((self.time == 0) | ((self.time + self.episode) % stride == 0))


class Predictions(NamedTuple):
    """`Outcomes` with a predicted distribution at each step."""

    episode: Int[np.ndarray, "steps"]
    time: Int[np.ndarray, "steps"]
    values: Float[np.ndarray, "steps n"]
    weights: Float[np.ndarray, "steps n"]
    realised: Float[np.ndarray, "steps"]
    bootstrap_weight: Float[np.ndarray, "steps"]

    def select_rows(self, rows: Any) -> "Predictions":
        return Predictions(*(column[rows] for column in self))


def collect_outcomes(
    time_steps: Iterable[TimeStep],
    returns: ReturnOptions,
    extract_columns: Callable[[TimeStep], StepColumns],
    make_bootstrap: Callable[[TimeStep], Callable[[int], float]] | None = None,
) -> Outcomes:
    """Compute each step's return. A truncation ends it, unless `make_bootstrap` is given."""
    running: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
    finished: dict[int, Outcomes] = {}
    stride, count = 1, 0
    for time_step in time_steps:
        step, columns = time_step.step, extract_columns(time_step)
        reward, truncated = returns.clip_reward(step.reward), step.ended & ~step.terminated
        bootstrap = make_bootstrap(time_step) if make_bootstrap and truncated.any() else None
        for row, episode in zip(time_step.rows.tolist(), time_step.episodes.tolist(), strict=True):
            stored = {name: column[row].copy() for name, column in columns.items()}
            done = step.terminated[row] or (truncated[row] and not make_bootstrap)
            running[episode].append((stored, reward[row], done))
            if step.ended[row]:
                future = bootstrap(row) if bootstrap and truncated[row] else 0.0
                completed = _finish_episode(episode, running.pop(episode), future, returns.gamma)
                finished[episode] = completed.subsample_steps(stride)
                count += len(finished[episode].time) - 1
        row_bytes = sum(column[0].nbytes for column in columns.values())
        limit = min(MAX_STORED_STEPS, MAX_STORED_BYTES // row_bytes)
        while count > limit:
            stride *= 2
            finished = {key: each.subsample_steps(stride) for key, each in finished.items()}
            count = sum(len(each.time) - 1 for each in finished.values())
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(finished.get, sorted(finished)))


def record_predictions(runner: EpisodeRunner) -> tuple[Predictions, Clusters]:
    """Return each step's prediction, and the clusters of repeated episodes.

    Returns are as training sees them: clipped if it clips, and bootstrapped at a time limit.
    """
    predictor, rng = runner.predictor, np.random.default_rng([runner.seed, 5])

    def predict_returns(time_step: TimeStep) -> StepColumns:
        values, weights = predictor.predict_on_policy_returns(time_step.obs, time_step.action)
        return {"values": values, "weights": weights}

    def make_bootstrap(time_step: TimeStep) -> Callable[[int], float]:
        future = Distribution(*predictor.predict_returns(time_step.step.next_obs, None))
        return lambda row: future.quantile(rng.random())[row]

    detector = RepeatDetector(runner)
    result = collect_outcomes(
        detector, predictor.settings.build_options(ReturnOptions), predict_returns, make_bootstrap
    )
    outcomes = result.select_rows(result.episode < runner.episodes)
    episode, time, columns, returns, bootstrap_weight = outcomes
    values, weights = columns["values"], columns["weights"]
    predictions = Predictions(episode, time, values, weights, returns, bootstrap_weight)
    return predictions, detector.find_clusters()


def _finish_episode(
    episode: int, steps: list[tuple[Any, ...]], bootstrap: float, gamma: float
) -> Outcomes:
    """`bootstrap` is a sample of the return after truncation. A lost life may end a return."""
    rows, rewards, endings = zip(*steps, strict=True)
    reward, terminated = np.array(rewards), np.array(endings)
    reward[-1] += gamma * bootstrap
    lives = np.split(reward, np.flatnonzero(terminated[:-1]) + 1)
    realized = np.concatenate([compute_returns_to_go(life, gamma) for life in lives])
    time, never_ends = np.arange(len(reward)), np.cumsum(terminated[::-1])[::-1] == 0
    bootstrap_weight = never_ends * gamma ** (len(time) - time)
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return Outcomes(np.full_like(time, episode), time, columns, realized, bootstrap_weight)
