"""Numeric values from an environment's `info`, aggregated per episode."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Bool

from ogive.core.observations import BadValueError

SUCCESS = "is_success"
"""Always logged, as in Stable-Baselines3."""

InfoValues = dict[str, float]


def extract_info_values(info: Mapping[str, Any], keys: Collection[str]) -> InfoValues:
    """Return the numeric values of `keys` in `info`. None and NaN count as absent."""
    result = {}
    for key in (*keys, SUCCESS):
        if (value := info.get(key)) is not None:
            try:
                result[key] = float(np.asarray(value).item() + 0)
            except (TypeError, ValueError):
                if key in keys:
                    raise BadValueError(f"info[{key!r}] is {value!r:.60}, not one number") from None
    return {key: number for key, number in result.items() if math.isfinite(number)}


def split_info_values(
    info: Mapping[str, Any], keys: Collection[str], rows: int
) -> list[InfoValues]:
    """Split a vector environment's `info` by row, including any `final_info`."""
    entries: list[dict[str, Any]] = [{} for _ in range(rows)]
    for part in (info, info.get("final_info", {})):
        for key in part.keys() & {*keys, SUCCESS}:
            for row in np.flatnonzero(part.get(f"_{key}", np.ones(rows))):
                entries[row][key] = part[key][row]
    return [extract_info_values(each, keys) for each in entries]


class InfoAccumulator:
    """Accumulates each environment's info values over its episode."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._rows: dict[str, dict[str, list[float]]] = defaultdict(dict, state or {})

    def add_values(self, row: int, numbers: InfoValues) -> None:
        """Add one step's `numbers` to the sums of `row`."""
        for key, number in numbers.items():
            total, count, _ = self._rows[str(row)].get(key, (0.0, 0, 0.0))
            self._rows[str(row)][key] = [total + number, count + 1, number]

    def step(
        self,
        infos: Sequence[InfoValues],
        valid: Bool[np.ndarray, "envs"],
        ended: Bool[np.ndarray, "envs"],
    ) -> list[InfoValues]:
        """Add a step, and pop the metrics of the episodes that it ended."""
        for row, numbers in enumerate(infos):
            self.add_values(row, numbers if valid[row] else {})
        return [self.pop_metrics(row) for row in ended.nonzero()[0].tolist()]

    def pop_metrics(self, row: int) -> InfoValues:
        """Pop the metrics of the episode of `row`. A mean is over the steps that have the key."""
        metrics: InfoValues = {}
        for key, (total, count, last) in self._rows.pop(str(row), {}).items():
            entries = {f"{key}_sum": total, f"{key}_mean": total / count, f"{key}_last": last}
            metrics |= {SUCCESS: last} if key == SUCCESS else entries
        return metrics

    def get_state(self) -> dict[str, Any]:
        return {row: dict(sums) for row, sums in self._rows.items()}


def compute_info_metrics(episodes: Iterable[InfoValues], section: str) -> InfoValues:
    """Return each metric's mean over the `episodes` that have it, keyed by its log name."""
    result = defaultdict(list)
    for metrics in episodes:
        for name, value in metrics.items():
            result["success_rate" if name == SUCCESS else f"info/{name}"].append(value)
    return {f"{section}/{name}": fmean(values) for name, values in sorted(result.items())}


def describe_missing_keys(keys: Collection[str], episodes: Iterable[InfoValues]) -> str:
    """Return a warning about the `keys` that no episode had, or an empty string."""
    seen = {name.rpartition("_")[0] for metrics in episodes for name in metrics}
    absent = ", ".join(repr(key) for key in keys if key not in (*seen, SUCCESS))
    return absent and f"log_info names {absent}, which no step's info has held. Check the spelling."
