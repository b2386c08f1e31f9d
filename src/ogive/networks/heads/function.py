"""A quantile function as a network, which can be evaluated at any level."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.networks.heads.base import Choice, Features
from ogive.networks.heads.regression import Quantiles, RegressionHead
from ogive.networks.layers import Dense, Rng
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions


class LevelEmbedding(eqx.Module):
    """ReLU(linear(cos(π i τ))), multiplied into a state's features (Dabney et al. 2018)."""

    dense: Dense

    def __init__(self, features: int, options: NetworkOptions, rng: Rng) -> None:
        dense = Dense(options.num_cosines, features, rng)
        # Initialize near 1, with damped high frequencies, so the initial function is smooth.
        smooth = dense.weight / jnp.arange(1, options.num_cosines + 1)[None, :]
        self.dense = replace_fields(dense, weight=2 * smooth, bias=dense.bias + 1)

    def __call__(self, features: Features, levels: Float[Array, "n"]) -> Float[Array, "n features"]:
        frequencies = jnp.arange(self.dense.weight.shape[1])
        cosines = cos_pi(levels[:, None] * frequencies[None, :])
        return jax.nn.relu(self.dense(cosines)) * features[None, :]


def cos_pi(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Compute cos(πx) to float32 precision by a polynomial: `jnp.cos` has no CPU SIMD kernel."""
    angle = jnp.pi * (0.5 - jnp.abs(x - 2 * jnp.round(x / 2)))
    series = jnp.ones_like(x)
    for power in (11, 9, 7, 5, 3):
        series = 1 - series * angle**2 * (1 / (power * (power - 1)))
    return angle * series


class QuantileFunctionHead(RegressionHead):
    embedding: eqx.AbstractVar[LevelEmbedding]

    def _evaluate_levels(
        self, features: Features, levels: Float[Array, "n"], widths: Float[Array, "n"]
    ) -> Quantiles:
        """Return the quantiles at `levels`. A tail's depth is averaged over all the levels."""
        outputs = self.readout(self.embedding(features, levels))
        return Quantiles(outputs[:, :, 0].T, outputs[:, :, 1:].mean(axis=0), levels, widths)

    def _add_tail_edges(
        self, features: Features, quantiles: Quantiles, choice: Choice
    ) -> tuple[Float[Array, "m"], Float[Array, "m"]]:
        def add_ends(inner: Float[Array, "n"], ends: Float[Array, "2"]) -> Float[Array, "m"]:
            return jnp.concatenate([ends[:1], inner, ends[1:]])

        levels = quantiles.tail_levels
        edges = self.readout(self.embedding(features, levels))[:, choice, 0]
        return add_ends(quantiles.values[choice], edges), add_ends(quantiles.levels, levels)
