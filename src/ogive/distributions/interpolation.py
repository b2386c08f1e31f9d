"""Interpolation between atoms: each atom's mass is spread over an interval with the same mean."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

TAIL_EDGES = np.append(0, 2.0 ** np.linspace(-8, 0, 17))
"""The boundaries that split an outermost atom into intervals, as fractions of its mass."""
ATOMS_PER_INTERVAL = 8


class Intervals(NamedTuple):
    """Intervals in ascending order, each with a uniform density."""

    low: Float[np.ndarray, "*batch n"]
    high: Float[np.ndarray, "*batch n"]
    weights: Float[np.ndarray, "*batch n"]

    def compute_quantiles(
        self, levels: Float[np.ndarray, "asked"]
    ) -> Float[np.ndarray, "*batch asked"]:
        upper_cdf = np.cumsum(self.weights, axis=-1)
        low, high, weight, upper = _gather_columns(
            search_sorted_rows(upper_cdf, levels * (1 - 1e-12)), *self, upper_cdf
        )
        return high - (high - low) * np.clip((upper - levels) / np.maximum(weight, 1e-300), 0, 1)

    def compute_cdf(self, points: Float[np.ndarray, "asked"]) -> Float[np.ndarray, "*batch asked"]:
        upper_cdf = np.cumsum(self.weights, axis=-1)
        low, high, weight, upper = _gather_columns(
            search_sorted_rows(self.high, points), *self, upper_cdf
        )
        inside = np.clip(points, low, high) - low
        fraction = np.divide(inside, high - low, out=1.0 * (points >= high), where=high > low)
        return np.maximum(upper - weight * (1 - fraction), 0)

    def split_into_atoms(
        self,
    ) -> tuple[Float[np.ndarray, "*batch m"], Float[np.ndarray, "*batch m"]]:
        """Return the values and weights of `ATOMS_PER_INTERVAL` atoms for each interval."""
        fractions = (np.arange(ATOMS_PER_INTERVAL) + 0.5) / ATOMS_PER_INTERVAL
        values = self.low[..., None] + (self.high - self.low)[..., None] * fractions
        weights = np.repeat(self.weights, ATOMS_PER_INTERVAL, axis=-1) / ATOMS_PER_INTERVAL
        return values.reshape(weights.shape), weights


def make_intervals(
    values: Float[np.ndarray, "*batch n"], weights: Float[np.ndarray, "*batch n"]
) -> Intervals:
    """Return intervals around sorted atoms. Each takes its smaller slope, to preserve jumps."""
    if values.shape[-1] < 3:
        return Intervals(values, values, weights)
    gaps, mass = np.diff(values), weights[..., 1:-1]
    radius = np.minimum(
        gaps[..., :-1] * np.minimum(mass / (mass + weights[..., :-2] + 1e-300), 0.5),
        gaps[..., 1:] * np.minimum(mass / (mass + weights[..., 2:] + 1e-300), 0.5),
    )
    inner = Intervals(values[..., 1:-1] - radius, values[..., 1:-1] + radius, mass)
    lower = _make_lower_tail(values, weights, radius[..., :1])
    mirrored = _make_lower_tail(-values[..., ::-1], weights[..., ::-1], radius[..., -1:])
    upper = -mirrored.high[..., ::-1], -mirrored.low[..., ::-1], mirrored.weights[..., ::-1]
    return Intervals(
        *(np.concatenate(parts, -1) for parts in zip(lower, inner, upper, strict=True))
    )


def compute_slice_means(
    values: Float[Any, "*batch n"],
    weights: Float[Any, "*batch n"],
    mass_below: Float[Any, "*batch n"],
    slices: int,
) -> Float[Any, "*batch slices"]:
    """Return `slices` sorted, equally weighted values with the same mean, in NumPy or JAX."""
    xp, low = values.__array_namespace__(), mass_below[..., None, :]
    edges = xp.reshape(xp.arange(slices + 1) / slices, (1,) * (values.ndim - 1) + (-1, 1))
    high = xp.minimum(low + weights[..., None, :], edges[..., 1:, :])
    overlap = xp.maximum(high - xp.maximum(low, edges[..., :-1, :]), 0)
    return xp.sum(overlap * values[..., None, :], axis=-1) / xp.sum(overlap, axis=-1)


def search_sorted_rows(
    ordered: Float[np.ndarray, "*batch n"], points: Float[np.ndarray, "asked"]
) -> Int[np.ndarray, "*batch asked"]:
    """Return a batched `np.searchsorted(side="right")`, in memory proportional to the result."""
    size = ordered.shape[-1]
    count = np.zeros((*ordered.shape[:-1], len(points)), np.intp)
    for bit in reversed(range(size.bit_length())):
        candidate = np.minimum(count + 2**bit, size)
        count = np.where(np.take_along_axis(ordered, candidate - 1, -1) <= points, candidate, count)
    return count


def _make_lower_tail(
    values: Float[np.ndarray, "*batch n"],
    weights: Float[np.ndarray, "*batch n"],
    next_radius: Float[np.ndarray, "*batch 1"],
) -> Intervals:
    """Return an exponential tail, no wider than the spacing of the next atoms implies.

    If those coincide, the lowest atom is a discrete outcome, and remains a point mass.
    """
    lowest, second, third = (values[..., index : index + 1] for index in range(3))
    fractions, edges = np.diff(TAIL_EDGES), np.log(np.maximum(TAIL_EDGES, TAIL_EDGES[1] / np.e**2))
    edges -= fractions @ (edges[1:] + edges[:-1]) / 2
    scale = np.minimum(second - next_radius - lowest, 3 * (third - second)) / edges[-1]
    return Intervals(
        lowest + scale * edges[:-1], lowest + scale * edges[1:], weights[..., :1] * fractions
    )


def _gather_columns(
    index: Int[np.ndarray, "*batch asked"], *columns: Float[np.ndarray, "*batch n"]
) -> Any:
    index = np.minimum(index, columns[0].shape[-1] - 1)
    return [np.take_along_axis(column, index, axis=-1) for column in columns]
