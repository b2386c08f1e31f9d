"""The last two layers of every head."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.distributions.scale import TINY, ReturnScale
from ogive.networks.action_basis import ActionBasis
from ogive.networks.layers import Dense, HiddenLayer, Rng
from ogive.networks.modules import STATISTICS, replace_fields
from ogive.networks.options import NetworkOptions


class Readout(eqx.Module):
    """`n` values for each output, initialized to zero.

    With dueling (Wang et al. 2016) they are the state's values plus each centered advantage. An
    action basis replaces dueling, since its constant term is the state's value.
    """

    hidden: HiddenLayer
    output: Dense
    basis: ActionBasis | None
    n: int = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)

    def __init__(
        self, features: int, output_count: int, n: int, options: NetworkOptions, rng: Rng
    ) -> None:
        width = options.hidden_sizes[-1]
        counts, smooth = options.action_counts or (output_count,), options.smooth_actions
        has_basis = output_count > 1 and (smooth or len(counts) > 1)
        self.basis = ActionBasis(counts, smooth=smooth) if has_basis else None
        self.n, self.dueling = n, options.dueling and not self.basis
        noise = options.weight_noise
        self.hidden = HiddenLayer(
            features, width, options.activation, rng, options.head_norm, noise
        )
        row_count = len(self.basis.log_gains) if self.basis else self.dueling + output_count
        self.output = Dense(width, row_count * n, rng, gain=0, noise=noise)

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch choices n"]:
        outputs = self.output(self.hidden(x))
        rows = outputs.reshape(*x.shape[:-1], outputs.shape[-1] // self.n, self.n)
        if self.basis:
            return jnp.einsum("ck,...kn->...cn", self.basis(), rows)
        if not self.dueling:
            return rows
        state, advantages = rows[..., :1, :], rows[..., 1:, :]
        return state + advantages - jnp.mean(advantages, axis=-2, keepdims=True)

    def transform_outputs(
        self, matrix: Float[Array, "n n"], offset: Float[Array, "n"]
    ) -> "Readout":
        """Return the readout whose result is `self(x) @ matrix + offset`."""
        width = self.output.weight.shape[1]
        weight = jnp.einsum("nm,rnh->rmh", matrix, self.output.weight.reshape(-1, self.n, width))
        bias = self.output.bias.reshape(-1, self.n) @ matrix
        # Dueling centers the advantages, so the offset is applied once with or without it.
        bias = bias.at[0].add(offset) if self.basis else bias + offset[None, :]
        output = replace_fields(self.output, weight=weight.reshape(-1, width), bias=bias.ravel())
        return replace_fields(self, output=output)


class ScaledReadout(eqx.Module):
    """A readout of returns in standardized units (PopArt; van Hasselt et al. 2016).

    The first `positions` values are returns, and the rest are differences between returns.
    """

    readout: Readout
    center: Float[Array, ""] = eqx.field(metadata={"group": STATISTICS})
    unit: Float[Array, ""] = eqx.field(metadata={"group": STATISTICS})
    positions: int = eqx.field(static=True)
    adaptive: bool = eqx.field(static=True)

    def __init__(
        self,
        features: int,
        output_count: int,
        sizes: tuple[int, int],
        options: NetworkOptions,
        rng: Rng,
    ) -> None:
        self.positions, self.adaptive = sizes[0], options.scale_returns
        self.readout = Readout(features, output_count, sum(sizes), options, rng)
        self.center, self.unit = jnp.float32(0), jnp.float32(TINY if self.adaptive else 1)

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch choices n"]:
        return self.readout(x)

    def to_reward_units(self, scaled: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return self.center + self.unit * scaled

    def from_reward_units(self, returns: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return (returns - self.center) / self.unit

    def rescale_outputs(self, scale: ReturnScale) -> "ScaledReadout":
        if not self.adaptive:
            return self
        mean, return_scale, n = scale.moments.mean, scale.floored_std, self.readout.n
        # Before the first reward there is no prediction to preserve, so predict the mean.
        shift = jnp.where(self.unit > TINY, (self.center - mean) / return_scale, 0)
        offset = jnp.where(jnp.arange(n) < self.positions, shift, 0)
        readout = self.readout.transform_outputs(jnp.eye(n) * (self.unit / return_scale), offset)
        return replace_fields(self, readout=readout, center=mean, unit=return_scale)
