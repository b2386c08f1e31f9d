"""Aggregate metrics over seeds and environments (Agarwal et al. 2021, arXiv 2108.13264).

Scores are one array for each environment, with its runs along the last axis. Each environment
has equal weight, whatever its run count.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit
from scipy.stats import rankdata

from ogive.evaluation.estimates import Estimate

RESAMPLES = 5000
BAND_RESAMPLES = 1000
BATCH_SIZE = 250
MIN_DEGREES_OF_FREEDOM = 12
"""Below this (runs minus environments), percentile bootstrap intervals are much too narrow."""

Scores = Sequence[Float[np.ndarray, "*batch _runs"]]
Statistic = Callable[[Scores], Float[np.ndarray, "*batch"]]


def iqm(scores: Scores) -> Float[np.ndarray, "*batch"]:
    """Return the interquartile mean: trim a quarter of all runs, rounded down, from each end."""
    pooled = np.concatenate(scores, axis=-1)
    count, counts = pooled.shape[-1], np.array([array.shape[-1] for array in scores])
    order = np.argsort(pooled, axis=-1)
    cumulative = np.cumsum(np.repeat(count / len(scores) / counts, counts)[order], axis=-1)
    weights = np.diff(cumulative.clip(count // 4, count - count // 4), prepend=count // 4)
    return np.average(np.take_along_axis(pooled, order, axis=-1), axis=-1, weights=weights)


def mean(scores: Scores) -> Float[np.ndarray, "*batch"]:
    return np.mean([array.mean(axis=-1) for array in scores], axis=0)


def median(scores: Scores) -> Float[np.ndarray, "*batch"]:
    """Return the median of the per-environment means."""
    return np.median([array.mean(axis=-1) for array in scores], axis=0)


def compute_profile(
    scores: Scores, levels: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "*batch n"]:
    """Return the fraction of runs that score above each of `levels`."""
    return mean([array[..., None, :] > levels[:, None] for array in scores])


def compute_improvement(scores: Scores, baseline: Scores) -> Float[np.ndarray, "*batch"]:
    """Return P(a run in `scores` beats one in `baseline`) on an environment. Ties count half."""
    probabilities = []
    for x, y in zip(scores, baseline, strict=True):
        ranks = rankdata(np.concatenate([x, y], axis=-1), axis=-1)[..., : x.shape[-1]]
        probabilities.append((ranks - (x.shape[-1] + 1) / 2) / y.shape[-1])
    return mean(probabilities)


def bootstrap_interval(
    statistic: Statistic, scores: Scores, resamples: int = BAND_RESAMPLES
) -> Float[np.ndarray, "3 *batch"]:
    """Return `statistic` and the bounds of its 95% stratified bootstrap confidence interval.

    The bounds are NaN for a single run. With few runs they widen to Student's t interval.
    """
    value = np.asarray(statistic(scores))
    if min(array.shape[-1] for array in scores) < 2:
        return np.stack([value, value * np.nan, value * np.nan])
    rng = np.random.default_rng(0)

    def resample(array: Float[np.ndarray, "*batch runs"]) -> Float[np.ndarray, "draws *batch runs"]:
        count = array.shape[-1]
        return np.moveaxis(array[..., rng.integers(count, size=(BATCH_SIZE, count))], -2, 0)

    draws = np.concatenate(
        [statistic([resample(array) for array in scores]) for _ in range(resamples // BATCH_SIZE)]
    )
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    if (dof := _count_degrees_of_freedom(scores)) < MIN_DEGREES_OF_FREEDOM:
        half_width = stdtrit(dof, 0.975) * draws.std(axis=0) * (1 + len(scores) / dof) ** 0.5
        low, high = np.minimum(low, value - half_width), np.maximum(high, value + half_width)
    return np.stack([value, low, high])


def estimate_statistic(statistic: Statistic, scores: Scores) -> Estimate:
    return Estimate(*bootstrap_interval(statistic, scores, RESAMPLES))


def estimate_improvement(scores: Scores, baseline: Scores) -> Estimate:
    """Estimate the probability of improvement, with a confidence interval.

    Few runs, or groups that never overlap, get Newcombe's (2006) score interval: the bootstrap
    never reverses an order that the sample does not, so its interval would have zero width.
    """
    env_count, combined = len(scores), [*scores, *baseline]
    result = estimate_statistic(
        lambda sample: compute_improvement(sample[:env_count], sample[env_count:]), combined
    )
    has_enough_runs = _count_degrees_of_freedom(combined) >= MIN_DEGREES_OF_FREEDOM
    if not result.has_interval or (has_enough_runs and 0 < result.low < result.high < 1):
        return result
    p = np.linspace(0, 1, 10_001)
    variance = sum(
        p * (1 - p) * (1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (m * n)
        for m, n in zip(map(len, scores), map(len, baseline), strict=True)
    )
    accepted = p[(result - p) ** 2 <= 1.96**2 * variance / env_count**2 + 1e-8]
    return Estimate(result, accepted.min(), accepted.max())


def _count_degrees_of_freedom(scores: Scores) -> int:
    return sum(array.shape[-1] - 1 for array in scores)
