"""Running statistics of returns, which make learning invariant to the reward scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.distributions.atoms import Atoms

TINY = 1e-12
"""The return scale before the first reward, so that earlier learning becomes negligible."""


class Moments(NamedTuple):
    """A running mean and variance."""

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    count: Float[Array, ""]  # type: ignore[assignment]

    @staticmethod
    def make_empty(shape: tuple[int, ...] = ()) -> "Moments":
        return Moments(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(()))

    @staticmethod
    def from_samples(samples: Float[Array, "n *shape"], weights: Float[Array, "n"]) -> "Moments":
        fraction = weights / jnp.maximum(jnp.sum(weights), TINY)
        # Centering on a sample with nonzero weight gives a constant exactly zero variance.
        reference = samples[jnp.argmax(weights)]
        offsets = samples - reference[None]
        mean = jnp.tensordot(fraction, offsets, 1)
        variance = jnp.tensordot(fraction, (offsets - mean[None]) ** 2, 1)
        return Moments(reference + mean, variance, jnp.sum(weights))

    def merge_with(self, new: "Moments", memory: float = jnp.inf) -> "Moments":
        """Merge with `new`, counting the existing moments as at most `memory` samples."""
        count = jnp.minimum(self.count, memory) + new.count
        fraction = new.count / jnp.maximum(count, TINY)
        delta = new.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * delta**2) + fraction * new.variance
        return Moments(self.mean + fraction * delta, variance, count)


class ReturnScale(NamedTuple):
    """The moments of recent targets, and the minimum and maximum of all returns so far."""

    moments: Moments
    low: Float[Array, ""]
    high: Float[Array, ""]

    @staticmethod
    def make_empty() -> "ReturnScale":
        return ReturnScale(Moments.make_empty(), jnp.zeros(()), jnp.zeros(()))

    @property
    def floored_std(self) -> Float[Array, ""]:
        """The standard deviation of returns, with a floor for nearly constant returns."""
        floor = 0.01 * self.moments.mean**2 + 1e-5 * (self.high - self.low) ** 2
        return jnp.maximum(jnp.sqrt(self.moments.variance + floor), TINY)

    def extend_range(self, returns: Float[Array, "n"]) -> "ReturnScale":
        low, high = jnp.minimum(self.low, returns.min()), jnp.maximum(self.high, returns.max())
        return ReturnScale(self.moments, low, high)

    def update_statistics(
        self, targets: Atoms, weights: Float[Array, "batch"], memory: float
    ) -> "ReturnScale":
        """Return the statistics updated with a batch of `targets`.

        Only the targets' means extend the range. A categorical target always has some mass on its
        outermost atoms, and tracking those would widen the support without bound.
        """
        new = Moments.from_samples(
            targets.values.ravel(), (targets.weights * weights[:, None]).ravel()
        )
        scale = self._replace(moments=self.moments.merge_with(new, memory))
        return scale.extend_range(jnp.where(weights > 0, targets.mean(), 0))
