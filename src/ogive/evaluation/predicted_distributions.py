"""Distributions that record their sample size, and warn of statistics it cannot support."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import stdtrit

from ogive.config.risk import Risk
from ogive.distributions.distribution import Distribution, LearnedDistribution, Statistic
from ogive.evaluation.estimates import Estimate, describe_small_tail, estimate_with_interval


class EmpiricalDistribution(Distribution):
    """Warns when a statistic's tail contains too few of the `episodes`."""

    episodes: int

    def quantile(self, p: Any) -> Statistic:
        quantiles, levels = super().quantile(p), np.asarray(p, float)
        self._warn_if_small_tail(float(np.minimum(levels, 1 - levels).min(initial=1)))
        return quantiles

    def risk(self, measure: str) -> Statistic:
        self._warn_if_small_tail(Risk.parse(measure).tail_fraction)
        return super().risk(measure)

    def __repr__(self) -> str:
        if self.values.ndim == 1 and describe_small_tail(0.05, self.episodes):
            moments = f"mean={self.mean():.4g}, std={self.std():.4g}"
            return f"Distribution({moments}, from too few episodes for its tails: {self.episodes})"
        return f"{super().__repr__()[:-1]}, episodes={self.episodes})"

    def _warn_if_small_tail(self, fraction: float) -> None:
        if note := self._describe_limitation(fraction):
            warnings.warn(note, stacklevel=3)

    def _describe_limitation(self, fraction: float) -> str | None:
        if fraction == 0:
            return "The extremes of some episodes say little of what can happen."
        return describe_small_tail(fraction, self.episodes)


class ModelError(NamedTuple):
    """What the bootstrap replicates of an off-policy estimate do not show."""

    unadjusted_quantiles: Float[np.ndarray, "m"]
    """The return's quantiles without the fitted value function's adjustments."""
    extrapolation_margin: float
    """Added to each end of an interval, for the steps that the logs support poorly."""
    effective_episodes: float
    """The effective sample size, given how unevenly the logged transitions are weighted."""


class OffPolicyDistribution(EmpiricalDistribution):
    """Statistics have confidence intervals, from bootstrap `replicates` or else from `values`."""

    def __init__(
        self,
        values: Float[np.ndarray, "n"],
        replicates: Float[np.ndarray, "replicates m"],
        model_error: ModelError | None = None,
    ) -> None:
        super().__init__(values)
        self.episodes, self.replicates, self.model_error = len(values), replicates, model_error

    def mean(self) -> Estimate:
        return self._estimate_statistic(Distribution.mean)

    def quantile(self, p: Any) -> Statistic:
        quantiles = super().quantile(p)
        return quantiles if np.ndim(p) else self._estimate_statistic(lambda z: z.quantile(p))

    def risk(self, measure: str) -> Estimate:
        self._warn_if_small_tail(Risk.parse(measure).tail_fraction)
        return self._estimate_statistic(lambda z: z.risk(measure))

    def std(self) -> Statistic:
        return Distribution(self.values).std()

    def __repr__(self) -> str:
        tail = "" if describe_small_tail(0.1, self.episodes) else f", cvar(0.1)={self.cvar(0.1)!r}"
        return f"Distribution(mean={self.mean()!r}{tail}, from logs of {self.episodes:,} episodes)"

    def _estimate_statistic(self, statistic: Callable[[Distribution], Any]) -> Estimate:
        if not (count := len(self.replicates)):
            return estimate_with_interval(statistic, self.values)
        center = statistic(Distribution(self.values))
        std = statistic(Distribution(self.replicates)).std(ddof=1)
        widths = np.full(2, stdtrit(count - 1, 0.975) * std * (1 + 1 / count) ** 0.5)
        if error := self.model_error:
            # A sample of the effective size accounts for skew, and for a tail not yet seen.
            sample = estimate_with_interval(
                statistic, average_slices(self.values, round(error.effective_episodes))
            )
            widths = np.maximum(widths, [sample - sample.low, sample.high - sample])
            gap = statistic(Distribution(error.unadjusted_quantiles)) - center
            disagreement = abs(gap) * np.where([gap < 0, gap > 0], 1, 0.5)
            widths = np.hypot(widths, disagreement) + error.extrapolation_margin
        return Estimate(center, center - widths[0], center + widths[1])


def average_slices(values: Float[np.ndarray, "n"], count: int) -> Float[np.ndarray, "count"]:
    """Return the means of `count` equally likely slices of `values`, in ascending order."""
    median = np.median(values)
    sums = np.append(0, np.cumsum(np.sort(values) - median)) / len(values)
    edges = np.interp(np.linspace(0, 1, count + 1), np.linspace(0, 1, len(sums)), sums)
    return median + count * np.diff(edges)


class CriticDistribution(LearnedDistribution):
    source: Any = "critic"

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, from the critic)"


class ForecastDistribution(EmpiricalDistribution, LearnedDistribution):
    familiar: Any
    """For each distribution, whether its observation is in the forecast's training support."""
    source: Any = "forecast"

    def _describe_limitation(self, fraction: float) -> str | None:
        n = self.values.shape[-1]
        message = f"A tail of {fraction:.3g} is finer than the forecast's {n} quantiles resolve."
        is_too_fine = fraction < 1 / n - 1e-9
        return super()._describe_limitation(fraction) or (message if is_too_fine else None)


def warn_if_out_of_support(in_support: Bool[np.ndarray, "batch"], episodes: int, hint: str) -> None:
    if not in_support.all():
        rows = len(in_support)
        subject = "This" if rows == 1 else f"For {np.sum(~in_support):,} of {rows:,}, the"
        warnings.warn(
            f"{subject} state is rare or unseen in the forecast's {episodes:,} episodes. {hint}",
            stacklevel=3,
        )
