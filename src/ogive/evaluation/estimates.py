"""Statistics of a sample of episodes, with 95% confidence intervals.

The intervals come from a Bayesian bootstrap with one pseudo-observation: below the sample for the
lower bound, and above it for the upper. It stands for the tail that a sample has not yet shown,
whose absence makes the percentile bootstrap undercover. For a proportion this gives Clopper and
Pearson's interval, and for a quantile the exact interval between order statistics.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from ogive.config.risk import MIN_TAIL_EPISODES
from ogive.distributions.distribution import Distribution

RESAMPLES, MIN_RESAMPLES = 1000, 100
MAX_DRAWS = 10**6
DRAWS_PER_CHUNK = 2**16
TAIL_SIZE = 4

Statistic = Callable[[Distribution], Any]
Clusters = Int[np.ndarray, "n"] | None


class Estimate(float):
    """A float that also has `low` and `high`, the ends of its 95% confidence interval.

    They are infinite where there is only one independent sample.
    """

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return Estimate, (float(self), self.low, self.high)

    def __repr__(self) -> str:
        """Format with enough significant digits to resolve the interval."""
        if not self.has_interval:
            return f"{self:.4g} (no interval)"
        width = max(self.high - self.low, 1e-9 * abs(self)) if self.high > self.low else math.inf
        digits = max(math.ceil(math.log10(abs(self) / width + 1)) + 1, 4)
        return f"{self:.{digits}g} ({self.low:.{digits}g} to {self.high:.{digits}g})"

    def __str__(self) -> str:
        """Return the value alone, so that a log or a CSV file gets a number."""
        return repr(float(self))

    @property
    def has_interval(self) -> bool:
        """Whether `low` and `high` are finite."""
        return math.isfinite(self.high - self.low)

    def as_dict(self) -> dict[str, float | None]:
        """Return `value`, `low` and `high` for JSON. Without an interval, the ends are None."""
        low, high = (self.low, self.high) if self.has_interval else (None, None)
        return {"value": float(self), "low": low, "high": high}


def estimate_with_interval(
    statistic: Statistic, returns: Float[np.ndarray, "n"], clusters: Clusters = None
) -> Estimate:
    """Return a statistic of the distribution of `returns`, with its confidence interval.

    Args:
        statistic: Maps a batch of distributions to one number each.
        returns: One value for each episode.
        clusters: A label for each episode. Episodes that share one count as a single sample.
    """
    extremes = [np.array([returns.min()]), np.array([returns.max()])]
    return _bootstrap(statistic, returns[None], extremes, clusters)


def estimate_difference(
    statistic: Statistic,
    first: Float[np.ndarray, "n"],
    second: Float[np.ndarray, "n"],
    clusters: Clusters = None,
) -> Estimate:
    """Return `statistic` of `first` minus that of `second`, whose episodes are paired by index."""
    pairs = np.stack([first, second])
    candidates = [
        pairs[:, select(key)]
        for key in (first - second, first, second)
        for select in (np.argmin, np.argmax)
    ]
    # The extremes are the pairs whose duplication moves the difference furthest, either way.
    candidates.sort(
        key=lambda pair: (
            statistic(Distribution(np.append(first, pair[0])))
            - statistic(Distribution(np.append(second, pair[1]))),
            pair[0] - pair[1],
        )
    )
    return _bootstrap(statistic, pairs, [candidates[0], candidates[-1]], clusters)


def estimate_ratio(
    sums: Float[np.ndarray, "n"], counts: Float[np.ndarray, "n"], clusters: Clusters = None
) -> Estimate:
    """Return `sums.sum() / counts.sum()`, with the interval of its linearization."""
    ratio = sums.sum() / counts.sum()
    result = estimate_with_interval(
        Distribution.mean, ratio + (sums - ratio * counts) / counts.mean(), clusters
    )
    return Estimate(ratio, result.low, result.high)


def _bootstrap(
    statistic: Statistic,
    samples: Float[np.ndarray, "sides n"],
    extremes: list[Float[np.ndarray, "sides"]],
    clusters: Clusters,
) -> Estimate:
    """Estimate `statistic` of one row of `samples`, or its difference between two rows.

    `extremes` holds the lower and the upper pseudo-observation, before extrapolation.
    """
    signs, count = np.array([1, -1][: len(samples)]), samples.shape[1]
    value = signs @ [statistic(Distribution(row)) for row in samples]
    labels = np.arange(count) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    if (cluster_count := labels.max() + 1) < 2:
        return Estimate(value, -math.inf, math.inf)
    cluster_means = np.bincount(labels, signs @ samples) / np.bincount(labels)
    rng = np.random.default_rng(0)
    resamples = min(max(MAX_DRAWS // count, MIN_RESAMPLES), RESAMPLES)
    orders, chunk_size = np.argsort(samples), max(DRAWS_PER_CHUNK // count, 1)
    bounds = [value]
    for direction, extreme in zip((-1, 1), extremes, strict=True):
        extra_values = np.tile(extreme[:, None].astype(float), resamples)
        extra_values[0] += direction * _sample_excess(direction * cluster_means, resamples, rng)
        draws = []
        for extra_chunk in np.array_split(extra_values, -(-resamples // chunk_size), axis=1):
            weights = rng.standard_exponential((extra_chunk.shape[1], cluster_count + 1))
            weights[:, -1] *= count / cluster_count
            distributions = (
                Distribution(
                    np.column_stack([np.tile(row[order], (len(weights), 1)), extra]),
                    weights[:, np.append(labels[order], -1)],
                )
                for row, order, extra in zip(samples, orders, extra_chunk, strict=True)
            )
            draws.append(signs @ [statistic(each) for each in distributions])
        # Both ends count, since a statistic such as mean-std is not monotonic in the values.
        bounds.extend(np.quantile(np.concatenate(draws), [0.025, 0.975], method="weibull"))
    return Estimate(value, min(bounds), max(bounds))


def _sample_excess(
    values: Float[np.ndarray, "n"], size: int, rng: np.random.Generator
) -> Float[np.ndarray, "size"]:
    """Sample how far an unseen value exceeds the maximum, if the upper tail is exponential.

    The tail's scale is fitted to the largest values, so the predictive distribution is a Lomax.
    """
    tail_size = min(len(values) - 1, TAIL_SIZE)
    threshold, *tail = np.partition(values, -tail_size - 1)[-tail_size - 1 :]
    if tail.count(max(tail)) > 1:  # an atom at the maximum is a bound, such as a success's 1
        return np.zeros(size)
    return (sum(tail) - tail_size * threshold) * rng.pareto(tail_size, size)


def describe_small_tail(fraction: float, episodes: int) -> str | None:
    """Return a note if a tail of `fraction` contains too few of the `episodes`, or else None."""
    if not 0 < fraction < 0.5 or fraction * episodes >= MIN_TAIL_EPISODES - 1e-9:
        return None
    required = np.ceil(MIN_TAIL_EPISODES / fraction - 1e-6)
    return (
        f"Too few episodes support a figure for a tail of {fraction:.3g}: it holds "
        f"{fraction * episodes:.2g} of {episodes:,}. Play {required:,.0f} or more."
    )
