"""Detects episodes that replay the same data, and so are not independent samples.

Equal episodes alone prove nothing: independent seeds repeat those of a small discrete task by
chance. Episodes form a cluster where all are equal, where they recur in a fixed order, or where
they share a series of values too irregular to recur by chance.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy.special import bdtrc

from ogive.datasets.hashing import count_occurrences
from ogive.environments.rollout import TimeStep
from ogive.evaluation.estimates import Clusters, describe_small_tail

if TYPE_CHECKING:
    from ogive.evaluation.evaluate import Runner

WINDOW_STEPS, MAX_COLUMNS, MAX_VALUES = 16, 256, 2**26
"""Limits on what is stored from the start of each episode, and on the total."""
MAX_PENDING_VALUES = 2**14
"""Steps are hashed together, up to this many observed values, since each call has a fixed cost."""
MAX_INSPECTED_SERIES = 100
MIN_DISTINCT_INCREMENTS = 4
FALSE_ALARM_RATE = 1e-6

Labels = Int[np.ndarray, "episodes"]


class RepeatDetector:
    """Yields a runner's time steps, after which `find_clusters` labels its episodes."""

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._hashes, self._lengths = np.zeros((2, runner.episodes), np.int64)
        self._window = np.zeros((WINDOW_STEPS, runner.episodes, 0), np.float32)
        self._pending: list[TimeStep] = []

    def __iter__(self) -> Iterator[TimeStep]:
        value_count = 0
        for batch in self._runner:
            self._pending.append(batch)
            value_count += sum(column.size for column in batch.obs.values())
            if value_count >= MAX_PENDING_VALUES:
                self._add_pending_steps()
                value_count = 0
            yield batch

    def find_clusters(self) -> Clusters:
        """Return a label for each episode, or None if the episodes are independent samples."""
        self._add_pending_steps()
        count = self._runner.episodes  # a runner may have stopped early
        hash_labels = _label_rows(self._hashes[:count, None])
        if not hash_labels.any():
            return hash_labels if count > 1 else None
        steps = min(int(np.median(self._lengths[:count])), WINDOW_STEPS)
        window = self._window[:steps, :count]
        starts = window[0, :, 1:]
        candidates = [hash_labels] if _recurs_in_order(hash_labels) else []
        # The start alone identifies a scenario only by real values: players may alternate, too.
        if (starts % 1).any() and _recurs_in_order(labels := _label_rows(starts)):
            candidates += [labels] if labels.max() > 1 else []
        # A column of data repeats whatever the actions are, and so does a window of it in a start.
        candidates += [each for x in (starts, *window.T) if (each := _label_replays(x)) is not None]
        return min(candidates, key=np.max, default=None)

    def _add_pending_steps(self) -> None:
        batches, self._pending = [batch for batch in self._pending if len(batch.rows)], []
        if not batches:
            return
        leaves = self._runner.env_spec.observations.leaves
        episodes = np.concatenate([x.episodes for x in batches])
        reward = np.concatenate([x.step.reward[x.rows] for x in batches])
        obs = [np.concatenate([x.obs[leaf.name][x.rows] for x in batches]) for leaf in leaves]
        info = np.concatenate([_hash_info(x) for x in batches])
        time = self._lengths[episodes] + count_occurrences(episodes)
        np.add.at(self._lengths, episodes, 1)
        np.add.at(self._hashes, episodes, _hash_rows([time, reward, info, *obs]))
        if not (early := time < WINDOW_STEPS).any():
            return
        vectors = (x for x, leaf in zip(obs, leaves, strict=True) if leaf.kind == "vector")
        values = np.column_stack([reward, *(x.reshape(len(x), -1) for x in vectors)])
        if not self._window.size:
            shape = self._window.shape[:2]
            width = min(values.shape[1], MAX_COLUMNS, MAX_VALUES // np.prod(shape))
            self._window = np.zeros((*shape, width), np.float32)
        self._window[time[early], episodes[early]] = values[early, : self._window.shape[2]]


def count_distinct(clusters: Clusters, episode_count: int) -> int:
    """Return the number of independent samples among `episode_count` episodes."""
    return episode_count if clusters is None else len(np.unique(clusters))


def describe_repeats(distinct_count: int, episode_count: int) -> str | None:
    """Return a note on repeated episodes, or None if all `episode_count` are distinct."""
    if distinct_count == episode_count:
        return None
    if distinct_count == 1:
        return (
            f"Every episode is the same: 1 of {episode_count:,} is distinct, so there is no "
            "confidence interval, and the figures say nothing about other episodes."
        )
    return (
        f"Only {distinct_count:,} of the {episode_count:,} episodes are distinct, since the "
        f"environment replays the same data. Intervals rest on those {distinct_count:,}."
    )


def describe_thin_tail(fraction: float, distinct_count: int, episode_count: int) -> str | None:
    """Return a note if a tail of `fraction` holds too few of the distinct episodes."""
    note = describe_small_tail(fraction, distinct_count)
    if note is None or distinct_count == episode_count:
        return note
    if distinct_count == 1:
        return describe_repeats(distinct_count, episode_count)
    return (
        f"Too few distinct episodes support a figure for a tail of {fraction:.3g}: "
        f"{distinct_count:,} of the {episode_count:,} played. More replays would add no evidence."
    )


def _hash_info(batch: TimeStep) -> Int[np.ndarray, "rows"]:
    if not (info := batch.step.info):
        return np.zeros(len(batch.rows), int)
    return np.array([hash((*info[row].values(),)) if info[row] else 0 for row in batch.rows])


def _hash_rows(arrays: list[Shaped[np.ndarray, "rows ..."]]) -> Int[np.ndarray, "rows"]:
    """Return a nonlinear hash of the bytes of each row, so that a sum of hashes is one too."""
    parts = [np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays]
    data = np.concatenate(parts, axis=1)
    linear = data @ _make_multipliers(data.shape[1])
    return linear * (linear ^ (linear >> 29))


@lru_cache(8)
def _make_multipliers(count: int) -> Int[np.ndarray, "count"]:
    return np.random.default_rng(0).integers(2**63, size=count)


def _label_rows(rows: Shaped[np.ndarray, "episodes n"]) -> Labels:
    """Number the distinct rows in order of first appearance."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in rows])


def _recurs_in_order(labels: Labels) -> bool:
    """Test whether labels match at their most common lag more often than independent draws do."""
    count, order, sizes = len(labels), np.argsort(labels, kind="stable"), np.bincount(labels)
    lags = np.diff(order)[np.diff(labels[order]) == 0]
    if not len(lags):
        return False
    lag = np.bincount(lags).argmax()
    matches = np.sum(labels[lag:] == labels[:-lag])
    match_probability = sizes @ (sizes - 1) / (count * (count - 1))
    return bool(bdtrc(matches - 1, count - lag, match_probability) < FALSE_ALARM_RATE / count)


def _label_replays(series: Float[np.ndarray, "episodes steps"]) -> Clusters:
    """Label the episodes by their row of `series`, if the rows are replays of recorded data."""
    if series.shape[1] <= MIN_DISTINCT_INCREMENTS:
        return None
    sizes = np.bincount(labels := _label_rows(series))
    if len(sizes) > 0.95 * len(labels) or sizes.max() > 0.75 * len(labels):
        return None
    distinct = series[np.unique(labels, return_index=True)[1]]
    # A random process keeps branching, whereas the first half of a replay decides the second.
    if _label_rows(distinct[:, : (series.shape[1] + 1) // 2]).max() + 1 < 0.9 * len(sizes):
        return None
    irregular = [_is_irregular(row) for row in distinct[:MAX_INSPECTED_SERIES].astype(float)]
    return labels if np.mean(irregular) >= 0.5 else None


def _is_irregular(series: Float[np.ndarray, "steps"]) -> bool:
    """Tell noisy data from counters and grid moves (few increments) and seasons (smooth)."""
    resolution = 1e-5 * np.abs(series).max() or 1.0
    increments = np.sort(np.diff(series))
    third_differences = np.diff(series, 3)
    signs = np.sign(third_differences) * (np.abs(third_differences) > resolution)
    return bool(
        np.sum(np.diff(increments) > resolution) + 1 >= MIN_DISTINCT_INCREMENTS
        and np.mean(signs[1:] * signs[:-1] < 0) > 1 / 3
    )
