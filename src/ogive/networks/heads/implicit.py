"""Quantiles at sampled levels (IQN; Dabney et al. 2018)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions.atoms import Atoms
from ogive.networks.heads.base import Choice, Features, HeadLoss
from ogive.networks.heads.function import LevelEmbedding, QuantileFunctionHead
from ogive.networks.heads.readout import ScaledReadout
from ogive.networks.heads.regression import Quantiles, count_tail_outputs, make_uniform_levels
from ogive.networks.layers import Rng
from ogive.networks.options import NetworkOptions


class ImplicitHead(QuantileFunctionHead):
    """Trains on stratified random levels in [0, 1], and predicts on a fixed grid of levels."""

    embedding: LevelEmbedding
    readout: ScaledReadout
    n: int = eqx.field(static=True)
    grid: int = eqx.field(static=True)
    kappa: float = eqx.field(static=True)
    tail_means: bool = eqx.field(static=True)

    def __init__(self, features: int, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.n, self.kappa, self.sums = options.num_quantiles, options.kappa, options.sum_quantiles
        self.grid = options.num_acting_quantiles or self.n
        self.tail_means = options.tail_means
        self.embedding = LevelEmbedding(features, options, rng)
        self.readout = ScaledReadout(
            features, outputs, (1, count_tail_outputs(options)), options, rng
        )

    def compute_bootstrap(self, features: Features, predicted: Atoms, key: PRNGKeyArray) -> Atoms:
        return self._make_atoms(self._sample_quantiles(features, key))

    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        return self._compute_loss(features, self._sample_quantiles(features, key), choice, target)

    def _sample_quantiles(self, features: Features, key: PRNGKeyArray) -> Quantiles:
        offsets = jax.random.uniform(key, (self.n,))
        if self.tail_means:
            # The tail depths are measured from these two levels, so fix them at the grid's.
            offsets = offsets.at[jnp.array([1, -2])].set(0.5)
        return self._evaluate_equal_widths(features, (jnp.arange(self.n) + offsets) / self.n)

    def _compute_quantiles(self, features: Features) -> Quantiles:
        return self._evaluate_equal_widths(features, make_uniform_levels(self.grid))

    def _evaluate_equal_widths(self, features: Features, levels: Float[Array, "n"]) -> Quantiles:
        return self._evaluate_levels(features, levels, jnp.full_like(levels, 1 / levels.size))
