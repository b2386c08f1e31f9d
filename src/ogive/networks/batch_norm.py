"""Batch normalization (Ioffe and Szegedy 2015)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ogive.networks.modules import STATISTICS, replace_fields

MOMENTUM = 0.99


class BatchNorm(eqx.Module):
    gain: Float[Array, "n"]
    bias: Float[Array, "n"]
    mean: Float[Array, "n"] = eqx.field(metadata={"group": STATISTICS})
    variance: Float[Array, "n"] = eqx.field(metadata={"group": STATISTICS})

    def __init__(self, size: int) -> None:
        self.gain, self.variance = jax.device_put([np.ones(size, np.float32)] * 2)
        self.bias, self.mean = jax.device_put([np.zeros(size, np.float32)] * 2)

    def __call__(self, x: Float[Array, "n"]) -> Float[Array, "n"]:
        """Normalize `x` by the running statistics."""
        return (x - self.mean) * (self.gain * jax.lax.rsqrt(self.variance + 1e-3)) + self.bias

    def apply_to_batch(
        self, x: Float[Array, "batch n"]
    ) -> tuple[Float[Array, "batch n"], "BatchNorm"]:
        """Normalize `x` by its own statistics. Also return the layer with updated running ones."""
        # On a CPU, a matrix product reduces the batch axis several times faster than `mean`.
        uniform = jnp.full(len(x), 1 / len(x))
        mean = uniform @ x
        variance = uniform @ (x - mean[None]) ** 2
        updated = replace_fields(
            self,
            mean=MOMENTUM * self.mean + (1 - MOMENTUM) * mean,
            variance=MOMENTUM * self.variance + (1 - MOMENTUM) * variance,
        )
        return jax.vmap(replace_fields(self, mean=mean, variance=variance))(x), updated
