"""Layers. Each takes one sample; batches come from `jax.vmap`."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ogive.networks.batch_norm import BatchNorm
from ogive.networks.modules import replace_fields
from ogive.networks.precision import apply_weight

type Rng = np.random.Generator
"""Weights are initialized with NumPy, which needs no compilation for each shape."""


class Dense(eqx.Module):
    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, "outputs"]
    spread: tuple[Float[Array, "outputs inputs"], Float[Array, "outputs"]] | None
    """A noisy layer's learned standard deviations of its weight and its bias."""
    explores: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, outputs: int, rng: Rng, gain: float = 1.0, noise: float | None = None
    ) -> None:
        """A positive `noise` initializes learned weight noise; 0 enables unlearned weight noise."""
        weight = rng.standard_normal((outputs, inputs), np.float32) * (gain / math.sqrt(inputs))
        self.weight = jax.device_put(weight)
        self.bias = jax.device_put(np.zeros(outputs, np.float32))
        self.explores, self.spread = noise is not None, None
        if noise:
            std = np.full_like(weight, noise / math.sqrt(inputs))
            self.spread = jax.device_put((std, std[:, 0]))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = apply_weight(x, self.weight)
        return y + jnp.broadcast_to(self.bias, y.shape)


class HiddenLayer(eqx.Module):
    """A dense layer and its activation, with optional normalization between them."""

    dense: Dense
    batch_norm: BatchNorm | None
    activation: str = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: str,
        rng: Rng,
        layer_norm: bool = False,
        noise: float | None = None,
        batch_norm: bool = False,
    ) -> None:
        dense = Dense(inputs, outputs, rng, noise=noise)
        self.batch_norm = BatchNorm(outputs) if batch_norm else None
        # Without a bias, a constant observation normalizes to 0 and gives no layer a gradient.
        # LayerNorm needs a larger bias as a reference, or it removes the input's magnitude.
        bias = (0.5 if layer_norm else 0.1) * rng.standard_normal(outputs, np.float32)
        self.dense = replace_fields(dense, bias=jax.device_put(bias))
        self.activation, self.layer_norm = activation, layer_norm and not batch_norm

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = self.dense(x)
        if self.batch_norm:
            y = self.batch_norm(y)
        if self.layer_norm:
            y = y - jnp.mean(y, axis=-1, keepdims=True)
            y = y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + 1e-5)
        return self._activate(y)

    def apply_to_batch(
        self, x: Float[Array, "batch inputs"]
    ) -> tuple[Float[Array, "batch outputs"], "HiddenLayer"]:
        assert self.batch_norm
        y, batch_norm = self.batch_norm.apply_to_batch(self.dense(x))
        return self._activate(y), replace_fields(self, batch_norm=batch_norm)

    def normalize_weights(self) -> "HiddenLayer":
        """Return the layer with each unit's incoming weights scaled to unit norm."""
        weight = self.dense.weight
        weight *= jax.lax.rsqrt(jnp.sum(weight**2, axis=1, keepdims=True) + 1e-12)
        return replace_fields(self, dense=replace_fields(self.dense, weight=weight))

    def _activate(self, y: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.tanh(y) if self.activation == "tanh" else jax.nn.relu(y)


class Convolution(eqx.Module):
    """A ReLU convolution with stride `block` and a kernel of `window` blocks, as a matrix product.

    XLA's convolution is many times slower on a CPU inside `lax.scan`.
    """

    dense: Dense
    block: int = eqx.field(static=True)
    window: int = eqx.field(static=True)

    def __init__(self, channels: int, outputs: int, block: int, window: int, rng: Rng) -> None:
        self.dense = Dense(channels * (block * window) ** 2, outputs, rng, gain=math.sqrt(2))
        self.block, self.window = block, window

    def get_output_shape(self, shape: Sequence[int]) -> tuple[int, int, int]:
        height, width = (side // self.block - self.window + 1 for side in shape[:2])
        return height, width, self.dense.bias.shape[0]

    def fold_channel_map(self, mixture: Float[np.ndarray, "c c"]) -> "Convolution":
        """Return the layer with the channel map `mixture` folded into its weights, to save work."""
        weight = self.dense.weight
        mixed = (weight.reshape(-1, len(mixture)) @ mixture).reshape(weight.shape)
        return replace_fields(self, dense=replace_fields(self.dense, weight=mixed))

    def __call__(self, image: Float[Array, "h w c"]) -> Float[Array, "rows columns outputs"]:
        size = self.block
        rows, columns = image.shape[0] // size, image.shape[1] // size
        blocks = image[: rows * size, : columns * size].reshape(rows, size, columns, size, -1)
        blocks = blocks.transpose(0, 2, 1, 3, 4).reshape(rows, columns, -1)
        height, width, _ = self.get_output_shape(image.shape)
        offsets = [(i, j) for i in range(self.window) for j in range(self.window)]
        patches = jnp.concatenate([blocks[i : i + height, j : j + width] for i, j in offsets], -1)
        return jax.nn.relu(self.dense(patches.reshape(height * width, -1))).reshape(
            height, width, -1
        )
