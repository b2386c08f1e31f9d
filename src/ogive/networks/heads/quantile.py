"""Quantiles at fixed levels (QR-DQN; Dabney et al. 2018)."""

import equinox as eqx
import jax.numpy as jnp

from ogive.networks.heads.base import Features
from ogive.networks.heads.readout import ScaledReadout
from ogive.networks.heads.regression import (
    Quantiles,
    RegressionHead,
    count_tail_outputs,
    make_uniform_levels,
)
from ogive.networks.layers import Rng
from ogive.networks.options import NetworkOptions


class QuantileHead(RegressionHead):
    readout: ScaledReadout
    n: int = eqx.field(static=True)
    kappa: float = eqx.field(static=True)

    def __init__(self, features: int, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.n, self.kappa, self.sums = options.num_quantiles, options.kappa, options.sum_quantiles
        sizes = (self.n, count_tail_outputs(options))
        self.readout = ScaledReadout(features, outputs, sizes, options, rng)

    def _compute_quantiles(self, features: Features) -> Quantiles:
        values, tails = jnp.split(self.readout(features), [self.n], axis=-1)
        return Quantiles(values, tails, make_uniform_levels(self.n), jnp.full(self.n, 1 / self.n))
