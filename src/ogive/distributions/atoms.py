"""The learners' representation of a distribution: weighted atoms."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Scalar = Float[Array, ""] | float
"""A number that a compiled call may trace."""


class Atoms(NamedTuple):
    """Values in any order, and weights that sum to 1 along the last axis."""

    values: Float[Array, "*batch n"]
    weights: Float[Array, "*batch n"]

    @staticmethod
    def from_samples(values: Float[Array, "*batch n"]) -> "Atoms":
        return Atoms(values, jnp.full_like(values, 1 / values.shape[-1]))

    def mean(self) -> Float[Array, "..."]:
        return jnp.sum(self.values * self.weights, axis=-1)

    def variance(self) -> Float[Array, "..."]:
        return jnp.sum((self.values - self.mean()[..., None]) ** 2 * self.weights, axis=-1)

    def select_row(self, index: Int[Array, ""] | int) -> "Atoms":
        """Return the distribution at `index` of a batch, such as one action's."""
        return Atoms(self.values[index], self.weights[index])

    def apply_bellman_backup(self, reward: Float[Array, ""], discount: Float[Array, ""]) -> "Atoms":
        """Return the distribution of `reward` + `discount` · Z."""
        return Atoms(reward + discount * self.values, self.weights)


def sample_stratified(z: Atoms, offset: Float[Array, ""]) -> Float[Array, "n"]:
    """Sample one value from each n-th of the mass, rotated by a uniform `offset` in [0, 1).

    The rotation replaces a shuffle: the marginal distribution of every position is `z`.
    """
    n = z.values.shape[0]
    levels = (jnp.arange(n) / n + offset) % 1
    edges = jnp.cumsum(z.weights)[:-1]
    return z.values[jnp.searchsorted(edges, levels, side="right", method="compare_all")]


def compute_wasserstein(u: Atoms, v: Atoms) -> Float[Array, ""]:
    """Return the 1-Wasserstein distance: each pair's distance times its overlap in CDF levels."""
    low_u, low_v = compute_mass_below(u)[:, None], compute_mass_below(v)[None, :]
    high = jnp.minimum(low_u + u.weights[:, None], low_v + v.weights[None, :])
    overlap = jnp.maximum(high - jnp.maximum(low_u, low_v), 0)
    return jnp.sum(overlap * jnp.abs(u.values[:, None] - v.values[None, :]))


def truncate_upper_tail(z: Atoms, fraction: Scalar) -> Atoms:
    """Return `z` without the highest `fraction` of its mass (Kuznetsov et al. 2020)."""
    weights = jnp.clip(1 - fraction - compute_mass_below(z), 0, z.weights)
    return Atoms(z.values, weights / weights.sum())


def compute_mass_below(z: Atoms) -> Float[Array, "n"]:
    """Return the CDF level at which each atom begins, without sorting, which is slower on a CPU."""
    index, value, other = jnp.arange(z.values.shape[0]), z.values[None, :], z.values[:, None]
    precedes = jnp.where(index[:, None] < index[None, :], other <= value, other < value)
    return jnp.sum(jnp.where(precedes, z.weights[:, None], 0), axis=0)
