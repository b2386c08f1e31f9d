"""Scoring rules for predicted distributions, each against one Monte Carlo return."""

import numpy as np
from jaxtyping import Bool, Float, Int

from ogive.distributions.distribution import Distribution


def compute_crps(
    z: Distribution, realized: Float[np.ndarray, "steps"]
) -> Float[np.ndarray, "steps"]:
    """Return the continuous ranked probability score, E|Z - g| - E|Z - Z′| / 2. Lower is better."""
    levels = np.cumsum(z.weights, axis=-1) - z.weights / 2
    terms = np.abs(z.values - realized[:, None]) - (2 * levels - 1) * z.values
    return np.sum(z.weights * terms, axis=-1)


def compute_pit_range(
    z: Distribution, realized: Float[np.ndarray, "steps"], tolerance: Float[np.ndarray, "steps"]
) -> tuple[Float[np.ndarray, "steps"], Float[np.ndarray, "steps"]]:
    """Return the bounds of each return's probability integral transform (PIT).

    Within `tolerance` of some atoms, these are the levels that the atoms span. Otherwise, the
    middle levels of the atoms on either side. A uniform draw between them is uniform on [0, 1]
    where the atoms are the return's true outcomes, and also where they are its true quantiles.
    """
    ends = np.pad(np.cumsum(z.weights, axis=-1).clip(0, 1), ((0, 0), (1, 0)))
    midpoints = np.pad(ends[:, 1:] - z.weights / 2, ((0, 0), (1, 1)), constant_values=(0, 1))
    below = np.sum(z.values < (realized - tolerance)[:, None], axis=-1)
    reached = np.sum(z.values <= (realized + tolerance)[:, None], axis=-1)
    rows, matched = np.arange(len(realized)), reached > below
    low = np.where(matched, ends[rows, below], midpoints[rows, below])
    return low, np.where(matched, ends[rows, reached], midpoints[rows, below + 1])


def compute_uniform_cdf(
    low: Float[np.ndarray, "steps"], high: Float[np.ndarray, "steps"], level: float
) -> Float[np.ndarray, "steps"]:
    """Return the probability that a uniform sample between `low` and `high` is below `level`."""
    return np.clip((level - low) / np.maximum(high - low, 1e-12), 0, 1)


def is_recurring(
    realized: Float[np.ndarray, "steps"], episode: Int[np.ndarray, "steps"]
) -> Bool[np.ndarray, "steps"]:
    """Return where another episode has an identical return, which makes it a true atom."""
    _, first, inverse = np.unique(realized, return_index=True, return_inverse=True)
    return np.bincount(inverse, episode != episode[first][inverse])[inverse] > 0
