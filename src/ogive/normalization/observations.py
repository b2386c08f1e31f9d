"""Running statistics of observations, robust to outliers and missing-value sentinels."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from ogive.core.observations import Leaf, Observations
from ogive.core.trajectory import Flags
from ogive.networks.inputs import OBSERVATION_CLIP, ObservationNormalizer, Statistics

Values = Float[np.ndarray, "rows features"]
PerFeature = Float[np.ndarray, "features"]
InlierMask = Bool[np.ndarray, "rows features"]

FENCE, WIDE_FENCE = 5, 100
"""An outlier is this many times the inlier range outside that range. `WIDE_FENCE` is for a
feature with few distinct values, or with recurring distinct far values."""
FEW_VALUES, REPEATS = 16, 4
SAMPLE_ROWS, SAMPLE_VALUES = 243, 2**19
MAX_OUTLIERS = 32
MAX_RESET_COUNT = 5000
"""Up to this count, statistics can be reset at little cost to what has been learned."""


class InlierRange(NamedTuple):
    """Each feature's inlier range, and whether it has few distinct values."""

    low: PerFeature
    high: PerFeature
    few: Bool[np.ndarray, "features"]

    def contains(
        self, values: Float[np.ndarray, "..."], wide: Any = False
    ) -> Bool[np.ndarray, "..."]:
        margin = np.where(self.few | wide, WIDE_FENCE, FENCE) * (self.high - self.low)
        return (self.low - margin <= values) & (values <= self.high + margin)


def compute_inlier_range(values: Values) -> InlierRange:
    """Return the shortest range that holds 3/5 of the distinct `values`, plus those near it.

    So a repeated sentinel counts once, and a rarely set flag is not an outlier.
    """
    sorted_values = np.sort(values, axis=0)
    sorted_values[1:][sorted_values[1:] == sorted_values[:-1]] = np.nan
    sorted_values.sort(axis=0)
    distinct_count = np.count_nonzero(~np.isnan(sorted_values), axis=0)
    window_size = np.minimum(np.maximum(3 * distinct_count // 5, 2), distinct_count)
    first = np.minimum(np.arange(len(sorted_values))[:, None], distinct_count - window_size)
    lows, highs = (np.take_along_axis(sorted_values, first + at, 0) for at in (0, window_size - 1))
    shortest = np.argmin(highs - lows, axis=0), np.arange(values.shape[1])
    core = InlierRange(lows[shortest], highs[shortest], distinct_count < FEW_VALUES)
    near = np.where(core.contains(sorted_values), sorted_values, core.low)
    return InlierRange(near.min(axis=0), near.max(axis=0), core.few)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normalizer:
    """Updates a model's observation statistics. Keeps a sample of past rows to detect outliers."""

    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By leaf."""
    outliers: dict[str, list[float]] | None = field(default_factory=dict)
    """By feature, the distinct outliers so far. None once they were reported."""

    def update_statistics(
        self,
        inputs: ObservationNormalizer,
        obs: Observations,
        valid: Flags,
        window: float = math.inf,
    ) -> tuple[Self, dict[str, Statistics]]:
        """Return the normalizer and the statistics of `inputs` after the `valid` rows of `obs`.

        The earlier rows count as at most `window`, so that older ones fade exponentially.
        """
        normalizer, statistics = self, dict(inputs.statistics)
        for leaf in inputs.leaves:
            if leaf.name in statistics:
                old = statistics[leaf.name]
                old = old._replace(count=np.minimum(np.asarray(old.count), window))
                normalizer, statistics[leaf.name] = normalizer._update_leaf_statistics(
                    leaf, old, obs, valid
                )
        return normalizer, statistics

    def _update_leaf_statistics(
        self, leaf: Leaf, old: Statistics, obs: Observations, valid: Flags
    ) -> tuple[Self, Statistics]:
        rows, size = np.nonzero(valid), math.prod(leaf.shape)
        if not len(rows[0]):
            return self, old
        if leaf.kind == "image":
            rows = tuple(_subsample_rows(index, max(SAMPLE_VALUES // size, 8)) for index in rows)
        values = obs[leaf.name][rows].reshape(-1, size).astype(float)
        if leaf.remainder_key in obs:
            values += obs[leaf.remainder_key][rows].reshape(-1, size)
        mean, remainder, std, count = (np.asarray(part).astype(float).ravel() for part in old)
        mean += remainder
        normalizer, inliers = self, np.ones(values.shape, bool)
        if leaf.kind == "image" and leaf.dtype == "float32":
            pixels = compute_inlier_range(_subsample_rows(values.reshape(-1, 1), 2**14 + 1))
            inliers = pixels.contains(values, wide=True) | (pixels.low == pixels.high)
        elif leaf.kind == "vector" and leaf.dtype in ("float32", "uint8"):
            sample, inliers, count = _screen_outliers(
                self.samples.get(leaf.name), values, mean, std, count
            )
            outliers = self._record_outliers(leaf.name, values, inliers)
            samples = self.samples | {leaf.name: sample}
            normalizer = replace(self, samples=samples, outliers=outliers)
        mean, std, count = _merge_moments(mean, std, count, values, inliers)
        rounded = mean.astype(np.float32)
        parts = rounded, mean - rounded, std, count
        return normalizer, Statistics(
            *(part.astype(np.float32).reshape(leaf.shape) for part in parts)
        )

    def _record_outliers(
        self, name: str, values: Values, is_inlier: InlierMask
    ) -> dict[str, list[float]] | None:
        """Warn of many distinct outliers: they are not sentinels, and clipping merges them."""
        if (outliers := self.outliers) is None or is_inlier.all():
            return outliers
        for index in np.flatnonzero(~is_inlier.all(axis=0)):
            feature, new = f"Feature {index} of {name}", values[~is_inlier[:, index], index]
            distinct = np.union1d(outliers.get(feature, []), new).tolist()
            if len(distinct) >= MAX_OUTLIERS:
                warnings.warn(
                    f"{feature} has had {len(distinct)} distinct outliers, "
                    f"from {distinct[0]:.6g} to {distinct[-1]:.6g}. They are clipped at "
                    f"{OBSERVATION_CLIP:g} standard deviations of the other values, so the "
                    "networks cannot distinguish them. If their magnitude matters, observe the "
                    "feature's logarithm.",
                    stacklevel=2,
                )
                return None
            outliers = outliers | {feature: distinct}
        return outliers


def _screen_outliers(
    old_sample: dict[str, Any] | None,
    values: Values,
    mean: PerFeature,
    std: PerFeature,
    count: PerFeature,
) -> tuple[dict[str, Any], InlierMask, PerFeature]:
    """Return the new sample, the inlier mask, and `count` with 0 where outliers biased `mean`."""
    max_rows = min(SAMPLE_ROWS, max(SAMPLE_VALUES // len(mean), 9))
    if old_sample is None:
        # A policy-only checkpoint has no sample, so synthesize one from its statistics.
        synthetic_rows = mean + std * np.linspace(-2, 2, max_rows * count.any())[:, None]
        far = np.full((REPEATS, len(mean)), np.nan)
        old_sample = {"values": synthetic_rows, "stride": 1, "seen": 0, "far": far}
    sample, is_inlier = _update_sample(old_sample, values, max_rows), np.ones(values.shape, bool)
    suspect = (np.abs(values - mean) > OBSERVATION_CLIP * std).any(axis=0)
    suspect |= sample["stride"] > old_sample["stride"]
    if suspect.any():
        new = values[:, suspect]
        rows = old_sample["values"][:, suspect], _subsample_rows(new, max_rows // 3)
        inliers = compute_inlier_range(np.vstack([*rows, new.min(axis=0), new.max(axis=0)]))
        far = _record_far_value(old_sample["far"][:, suspect], new, inliers)
        sample["far"][:, suspect], wide = far, ~np.isnan(far[0])
        is_inlier[:, suspect] = inliers.contains(new, wide)
        can_reset, upper_bound = count[suspect] < MAX_RESET_COUNT, inliers.high + std[suspect]
        contaminated = ~inliers.contains(mean[suspect], wide | ~can_reset)
        contaminated &= can_reset | ~inliers.few
        contaminated |= ~inliers.contains(upper_bound, wide | ~can_reset) & ~inliers.few
        count[suspect] *= ~contaminated
    return sample, is_inlier, count


def _update_sample(old_sample: dict[str, Any], values: Values, max_rows: int) -> dict[str, Any]:
    """Keep every `stride`-th row seen so far. The stride triples when they exceed `max_rows`."""
    kept = values[-old_sample["seen"] % old_sample["stride"] :: old_sample["stride"]]
    sample, stride = np.concatenate([old_sample["values"], kept]), old_sample["stride"]
    while len(sample) > max_rows:
        sample, stride = sample[::3], 3 * stride
    seen, far = old_sample["seen"] + len(values), old_sample["far"].copy()
    return {"values": sample, "stride": stride, "seen": seen, "far": far}


def _record_far_value(
    far: Float[np.ndarray, "repeats features"], values: Values, inliers: InlierRange
) -> Float[np.ndarray, "repeats features"]:
    """Return the latest distinct values between the two fences, at most one per iteration."""
    between = inliers.contains(values, wide=True) & ~inliers.contains(values)
    newest = values[between.argmax(axis=0), np.arange(values.shape[1])]
    return np.where(between.any(axis=0) & (far != newest).all(axis=0), [*far[1:], newest], far)


def _subsample_rows(rows: Any, max_rows: int) -> Any:
    """Return at most `max_rows` rows. An odd stride avoids always picking the same environment."""
    return rows[:: math.ceil(len(rows) / max_rows) | 1]


def _merge_moments(
    mean: PerFeature, std: PerFeature, count: PerFeature, values: Values, inliers: InlierMask
) -> tuple[PerFeature, ...]:
    """Return `mean`, `std` and `count` updated with the inliers of `values`."""
    # Centering on an inlier gives a constant feature a standard deviation of exactly 0.
    origin = np.where(count > 0, mean, values[inliers.argmax(axis=0), np.arange(len(mean))])
    offsets, total = (values - origin) * inliers, count + inliers.sum(axis=0)
    shift = offsets.sum(axis=0) / np.maximum(total, 1)
    squares = count * std**2 + np.einsum("rf,rf->f", offsets, offsets)
    std = np.sqrt(np.maximum(squares / np.maximum(total, 1) - shift**2, 0))
    rounding = 2e-14 * np.abs(origin)  # of a number that is held as two float32s
    return origin + shift, std * (std > rounding), total
