"""Observation normalization: from stored observations to centered, scaled floats."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ogive.core.observations import CARRY, FEATURES, RECURRENT_OUTPUT_PREFIX, Leaf

Obs = dict[str, Shaped[Array, "..."]]
OBSERVATION_CLIP = 10.0
"""Normalized vectors are clipped to this many standard deviations."""
IMAGE_CLIP = 1000.0


class Statistics(NamedTuple):
    """Elementwise statistics of a leaf. The mean is split in two, as a float64 observation is."""

    mean: Float[Any, "*shape"]
    mean_remainder: Float[Any, "*shape"]
    deviation: Float[Any, "*shape"]
    count: Float[Any, "*shape"]


class ObservationNormalizer(eqx.Module):
    """Holds the observation statistics, so that they are saved and sent with the weights.

    An element that was constant in training has untrained weights, so it is fixed at that value.
    """

    statistics: dict[str, Statistics]
    leaves: tuple[Leaf, ...] = eqx.field(static=True)

    def __init__(self, leaves: tuple[Leaf, ...], normalize: bool) -> None:
        self.leaves = leaves
        self.statistics = {
            leaf.name: Statistics(*jax.device_put([np.zeros(leaf.shape, np.float32)] * 4))
            for leaf in leaves
            if normalize and (leaf.kind, leaf.dtype) != ("image", "bool")
        }

    def __call__(self, obs: Obs) -> Obs:
        """Normalize the leaves of `obs`. The carry and cached features pass through unchanged."""
        cached = {
            name: obs[name]
            for name in obs
            if name.startswith((CARRY, RECURRENT_OUTPUT_PREFIX, FEATURES))
        }
        return {leaf.name: self._normalize_leaf(leaf, obs) for leaf in self.leaves} | cached

    def _normalize_leaf(self, leaf: Leaf, obs: Obs) -> Float[Array, "..."]:
        value, statistics = obs[leaf.name], self.statistics.get(leaf.name)
        if leaf.kind == "image":
            return _normalize_image(value.astype(jnp.float32), statistics, leaf)
        if statistics:
            mean, mean_remainder, std, count = statistics
            is_constant = (count > 0) & (std == 0)
            if leaf.dtype in ("float32", "uint8"):
                centered = (value - mean) + (obs.get(leaf.remainder_key, 0) - mean_remainder)
                scaled = centered / jnp.where(std > 0, std, 1)
                return jnp.where(
                    is_constant, 0, jnp.clip(scaled, -OBSERVATION_CLIP, OBSERVATION_CLIP)
                )
            value = jnp.where(is_constant, mean.astype(jnp.int32), value.astype(jnp.int32))
        if leaf.kind == "categories":
            # Concatenate the components' one-hot encodings by offsetting their indices.
            shift = np.cumsum((0, *leaf.sizes[:-1])) - np.array(leaf.starts)
            return jax.nn.one_hot(value.ravel() + shift, leaf.features).sum(axis=0)
        return value.astype(jnp.float32)


def _normalize_image(
    pixels: Float[Array, "*shape"], statistics: Statistics | None, leaf: Leaf
) -> Float[Array, "*shape"]:
    """Subtract each pixel's mean, which removes the background and leaves small objects."""
    if statistics is None:
        return pixels / leaf.max_pixel
    mean, _, std, count = statistics
    # All pixels share one standard deviation, so that a nearly constant pixel is not amplified. A
    # grid of small codes may declare the full uint8 range, so the observed range is used too.
    observed_range = 2 * jnp.max(mean + 2 * std)
    shared_std = jnp.sqrt(jnp.mean(std**2)) + 0.05 * jnp.clip(observed_range, 1, leaf.max_pixel)
    scaled = (pixels - mean) * (1 / jnp.where(count.max() > 0, shared_std, leaf.max_pixel))
    return scaled if leaf.dtype == "uint8" else jnp.clip(scaled, -IMAGE_CLIP, IMAGE_CLIP)
