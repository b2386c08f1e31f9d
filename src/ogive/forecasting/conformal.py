"""Conformal calibration of each quantile on held-out episodes."""

import numpy as np
from jaxtyping import Float, Int

SAMPLE_CORRECTION = 0.5
"""At 1, each member's coverage is guaranteed, but their mixture would overcover."""
MAX_LENGTH_QUANTILE = 0.95
"""Episode weights are capped at this quantile of the lengths, so that no episode dominates."""


def compute_conformal_shifts(
    values: Float[np.ndarray, "steps n"],
    spreads: Float[np.ndarray, "steps"],
    returns: Float[np.ndarray, "steps"],
    episode: Int[np.ndarray, "steps"],
) -> Float[np.ndarray, "n"]:
    """Return the shift that calibrates each of n uniform quantiles, in units of `spreads`.

    Returns within an episode are correlated, so the finite-sample correction is for K episodes:
    levels lie (K + ½) / K times as far from the median (after Lee, Barber and Willett).
    The outermost two `values` are tail means, and are shifted until they are unbiased.
    """
    n, lengths = values.shape[1], np.bincount(episode)
    capped_lengths = np.minimum(lengths, np.quantile(lengths, MAX_LENGTH_QUANTILE))
    weights = (capped_lengths / np.maximum(lengths, 1))[episode] / capped_lengths.sum()
    sample_size = capped_lengths.sum() ** 2 / np.sum(capped_lengths**2)  # Kish's sample size
    levels = 0.5 + ((np.arange(n) + 0.5) / n - 0.5) * (1 + SAMPLE_CORRECTION / sample_size)
    shifts = np.empty(n)
    for index, level in enumerate(levels):
        scores = (returns - values[:, index]) / spreads
        order = np.argsort(scores)
        shifts[index] = np.interp(
            level, weights[order].cumsum() - weights[order] / 2, scores[order]
        )
    for outer, inner, sign in ((0, 1, -1), (-1, -2, 1)):
        bound = values[:, inner] + shifts[inner] * spreads
        excess = n * np.maximum(sign * (returns - bound), 0)
        shifts[outer] = weights @ (bound - values[:, outer] + sign * excess) / (weights @ spreads)
    return shifts
