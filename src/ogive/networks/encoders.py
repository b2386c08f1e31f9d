"""Image encoders, which map an image to a feature vector."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ogive.core.observations import MIN_LARGE_IMAGE_SIDE, Leaf
from ogive.networks.layers import Convolution, Rng

Image = Float[Array, "rows columns channels"]
Features = Float[Array, "features"]

SPATIAL_CHANNELS = 8
"""Channels that skip global pooling. They are scaled down, or they would dominate the others."""
MOTION_GAIN = 2.0


def _encode_flat(layers: Sequence[Convolution], image: Image) -> Features:
    for layer in layers:
        image = layer(image)
    return image.ravel()


def _encode_pooled(
    layers: Sequence[Convolution], image: Image, spatial_weight: float = 1 / 32
) -> Features:
    """Max-pool most channels globally, which makes their features translation invariant."""
    for layer in layers:
        image = layer(image)
    spatial, invariant = image[..., :SPATIAL_CHANNELS], image[..., SPATIAL_CHANNELS:]
    return jnp.concatenate([spatial_weight * spatial.ravel(), invariant.max((0, 1))])


def _encode_strips(layers: Sequence[Convolution], image: Image) -> Features:
    """Locate small objects by row and column maxima (strip pooling; Hou et al. 2020).

    A coarser layer encodes proximity. Differences of adjacent stacked frames isolate motion.
    """
    eye = np.eye(image.shape[-1], dtype=np.float32)
    fine = layers[0].fold_channel_map(
        np.vstack([eye[-1] / MOTION_GAIN, np.diff(eye, axis=0) * MOTION_GAIN])
    )(image)
    coarse = _max_pool(_max_pool(fine, 0), 1)
    strips = (fine.max(axis).ravel() for axis in (0, 1))
    return jnp.concatenate([*strips, _encode_pooled(layers[1:], coarse, 1 / 8)])


def _max_pool(image: Image, axis: int) -> Float[Array, "_ _ channels"]:
    """Max-pool `axis` by a factor of 2. An odd length drops the first row or column."""
    side = image.shape[axis]
    cropped = jax.lax.slice_in_dim(image, side % 2, side, axis=axis)
    pairs = cropped.reshape(*image.shape[:axis], side // 2, 2, *image.shape[axis + 1 :])
    first, second = jnp.unstack(pairs, axis=axis + 1)
    return jnp.where(first > second, first, second)


class Architecture(NamedTuple):
    convolutions: tuple[tuple[int, int, int], ...]
    """Each layer's channel count, stride, and kernel size in strides."""
    encode: Callable[[Sequence[Convolution], Image], Features] = _encode_flat


ARCHITECTURES = {
    "nature": Architecture(((32, 4, 2), (64, 2, 2), (64, 1, 3))),
    "patches": Architecture(((16, 4, 1), (32, 3, 1))),
    "pooled": Architecture(((16, 4, 1), (32, 3, 1), (48, 1, 3)), _encode_pooled),
    "strips": Architecture(((16, 4, 1), (32, 1, 3)), _encode_strips),
}
GRID, POOLED_GRID = Architecture(((16, 1, 3),)), Architecture(((48, 1, 3),), _encode_pooled)


def select_architecture(kind: str, side: int) -> Architecture:
    if side >= MIN_LARGE_IMAGE_SIDE:
        return ARCHITECTURES[kind]
    return POOLED_GRID if kind == "pooled" else GRID


class ImageEncoder(eqx.Module):
    layers: tuple[Convolution, ...]
    architecture: Architecture = eqx.field(static=True)
    spatial_axes: tuple[int, ...] = eqx.field(static=True)
    features: int = eqx.field(static=True)

    def __init__(self, leaf: Leaf, kind: str, rng: Rng) -> None:
        height, width = (leaf.shape[axis] for axis in leaf.spatial_axes)
        image = jax.ShapeDtypeStruct((height, width, leaf.features // (height * width)), "float32")
        self.architecture = select_architecture(kind, min(height, width))
        layers, channels = [], image.shape[-1]
        for outputs, block, window in self.architecture.convolutions:
            layers.append(Convolution(channels, outputs, block, window, rng))
            channels = outputs
        self.layers, self.spatial_axes = tuple(layers), leaf.spatial_axes
        self.features = jax.eval_shape(self.architecture.encode, self.layers, image).size

    def __call__(self, image: Float[Array, "..."]) -> Features:
        image = jnp.moveaxis(image, self.spatial_axes, (0, 1))
        return self.architecture.encode(self.layers, image.reshape(*image.shape[:2], -1))
