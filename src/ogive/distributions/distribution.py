"""The public `Distribution` class."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ogive.config.risk import Risk
from ogive.core import notebook
from ogive.core.errors import OgiveError
from ogive.distributions.interpolation import Intervals, make_intervals, search_sorted_rows
from ogive.distributions.risk import compute_risk_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOT_LINES = 100
Statistic = Any
"""A float for one distribution, and an array with the batch's shape for several."""


class Distribution:
    """A discrete distribution over returns, or a batch of them.

    Args:
        values: The outcomes along the last axis, in any order. Leading axes are batch axes.
        weights: Their probabilities, scaled here to sum to 1. Uniform if None.

    `values` holds the outcomes in ascending order, and `weights` follows it.
    """

    values: Float[np.ndarray, "*batch n"]
    weights: Float[np.ndarray, "*batch n"]

    def __init__(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        outcomes = _to_float_array("values", values)
        if outcomes.ndim == 0 or outcomes.shape[-1] == 0 or not np.isfinite(outcomes).all():
            raise OgiveError(
                "A Distribution's values must be a list of one or more finite numbers."
            )
        mass = np.ones(outcomes.shape) if weights is None else _to_float_array("weights", weights)
        if mass.ndim == 0 or mass.shape != outcomes.shape[-mass.ndim :]:
            raise OgiveError(
                f"Weights of shape {mass.shape} do not fit values of shape {outcomes.shape}. "
                "Give one weight for each value."
            )
        total = mass.sum(axis=-1, keepdims=True)
        if not (np.isfinite(mass).all() and (mass >= 0).all() and (total > 0).all()):
            raise OgiveError("Weights must be finite and not negative, and not all zero.")
        order = np.argsort(outcomes, axis=-1, kind="stable")
        self.values = np.take_along_axis(outcomes, order, axis=-1)
        self.weights = np.take_along_axis(np.broadcast_to(mass / total, order.shape), order, -1)

    def mean(self) -> Statistic:
        """Return the expected value."""
        return np.sum(self.values * self.weights, axis=-1)

    def std(self) -> Statistic:
        """Return the standard deviation."""
        deviations = self.values - np.expand_dims(self.mean(), -1)
        return np.sqrt(np.sum(self.weights * deviations**2, axis=-1))

    def quantile(self, p: ArrayLike) -> Statistic:
        """Return the smallest value whose CDF reaches `p`. An array `p` adds trailing axes."""
        levels = _to_float_array("p", p)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise OgiveError(f"The quantile level p must lie between 0 and 1, not {p!r}.")
        return self._reshape_result(self._compute_quantiles(levels.ravel()), levels)

    def cdf(self, x: ArrayLike) -> Statistic:
        """Return the probability of `x` or less. An array `x` adds trailing axes."""
        points = _to_float_array("x", x)
        if np.isnan(points).any():
            raise OgiveError(f"The CDF must be evaluated at a number, not x={x!r}.")
        return self._reshape_result(np.minimum(self._compute_cdf(points.ravel()), 1), points)

    def cvar(self, alpha: float) -> Statistic:
        """Return the mean of the worst `alpha` fraction. An atom on the boundary counts in part."""
        return self.risk(f"cvar:{alpha}")

    def risk(self, measure: str) -> Statistic:
        """Return the risk `measure`, such as `"cvar:0.1"`, `"wang:-0.75"` or `"mean-std:1"`."""
        lower_cdf = np.cumsum(self.weights, axis=-1) - self.weights
        return compute_risk_value(Risk.parse(measure), self.values, self.weights, lower_cdf)

    def plot(self, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the CDF on `ax`, one line for each distribution. `style` is passed to Matplotlib."""
        import matplotlib.pyplot as plt

        if self.values[..., 0].size > MAX_PLOT_LINES:
            raise OgiveError(
                f"plot draws up to {MAX_PLOT_LINES} distributions. Give a smaller batch."
            )
        ax = ax or plt.subplots(figsize=(5, 3.3), layout="constrained")[1]
        for row in np.ndindex(self.values.shape[:-1]):
            ax.ecdf(self.values[row], self.weights[row], **style)
        ax.set(xlabel="Return", ylabel="Probability of this or less")
        return ax

    def _repr_html_(self) -> str:
        image = (
            notebook.render_plot(self.plot) if self.values[..., 0].size <= MAX_PLOT_LINES else ""
        )
        return notebook.render_paragraph(repr(self)) + image

    def __repr__(self) -> str:
        *batch, atom_count = self.values.shape
        if batch:
            return f"Distribution(batch={tuple(batch)}, atoms={atom_count})"
        low, median, high = self.quantile([0.05, 0.5, 0.95])
        return (
            f"Distribution(mean={self.mean():.4g}, std={self.std():.4g}, "
            f"5%={low:.4g}, median={median:.4g}, 95%={high:.4g}, atoms={atom_count})"
        )

    def _reshape_result(
        self, result: Float[np.ndarray, "*batch asked"], queries: np.ndarray
    ) -> Statistic:
        return result.reshape(self.values.shape[:-1] + queries.shape)[()]

    def _compute_quantiles(
        self, levels: Float[np.ndarray, "asked"]
    ) -> Float[np.ndarray, "*batch asked"]:
        # The tolerance absorbs rounding in the cumulative sum, such as 0.7 + 0.1 < 0.8.
        index = search_sorted_rows(np.cumsum(self.weights, axis=-1), levels * (1 - 1e-12))
        return np.take_along_axis(self.values, np.minimum(index, self.values.shape[-1] - 1), -1)

    def _compute_cdf(self, points: Float[np.ndarray, "asked"]) -> Float[np.ndarray, "*batch asked"]:
        sums = np.cumsum(np.insert(self.weights, 0, 0, axis=-1), axis=-1)
        return np.take_along_axis(sums, search_sorted_rows(self.values, points), axis=-1)


class LearnedDistribution(Distribution):
    """A head's atoms, each of which is the mean of an interval of returns.

    Quantiles, the CDF and risk measures interpolate between the atoms.
    """

    def risk(self, measure: str) -> Statistic:
        if Risk.parse(measure).name in ("mean", "mean-std"):
            return super().risk(measure)
        return self.refine_atoms().risk(measure)

    def plot(self, ax: "Axes | None" = None, **style: Any) -> "Axes":
        return self.refine_atoms().plot(ax, **style)

    def refine_atoms(self) -> Distribution:
        """Return the interpolated distribution, discretized into many small atoms."""
        return Distribution(*self._intervals.split_into_atoms())

    @cached_property
    def _intervals(self) -> Intervals:
        return make_intervals(self.values, self.weights)

    def _compute_quantiles(
        self, levels: Float[np.ndarray, "asked"]
    ) -> Float[np.ndarray, "*batch asked"]:
        return self._intervals.compute_quantiles(levels)

    def _compute_cdf(self, points: Float[np.ndarray, "asked"]) -> Float[np.ndarray, "*batch asked"]:
        return self._intervals.compute_cdf(points)


def directional_metric(u: Distribution | ArrayLike, v: Distribution | ArrayLike) -> Statistic:
    """Return ∫ F_u⁻¹(q) - F_v⁻¹(q) dq, which is positive when `u` is better than `v`.

    This is the metric of distributional GAE (arXiv 2507.17530) with the cost L(x) = x, so it equals
    the difference of the means. Plain arrays are treated as equally likely values.
    """
    first, second = (z if isinstance(z, Distribution) else Distribution(z) for z in (u, v))
    try:
        return first.mean() - second.mean()
    except ValueError:
        raise OgiveError(
            f"Batches of shapes {first.values.shape[:-1]} and {second.values.shape[:-1]} "
            "cannot be compared. Give batches of one shape."
        ) from None


def _to_float_array(name: str, value: ArrayLike) -> Float[np.ndarray, "..."]:
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise OgiveError(f"{name} must be a number or an array of numbers: {error}") from None
