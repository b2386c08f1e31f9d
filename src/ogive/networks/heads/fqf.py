"""Quantiles at learned fractions (FQF; Yang et al. 2019)."""

import equinox as eqx
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions import fractions
from ogive.distributions.atoms import Atoms
from ogive.networks.heads.base import Choice, Features, HeadLoss
from ogive.networks.heads.function import LevelEmbedding, QuantileFunctionHead
from ogive.networks.heads.readout import ScaledReadout
from ogive.networks.heads.regression import Quantiles, count_tail_outputs
from ogive.networks.layers import Dense, Rng
from ogive.networks.modules import FRACTIONS
from ogive.networks.options import NetworkOptions


class FqfHead(QuantileFunctionHead):
    """The fraction loss trains only the proposal layer, and the quantile loss all other layers."""

    proposal: Dense = eqx.field(metadata={"group": FRACTIONS})
    embedding: LevelEmbedding
    readout: ScaledReadout
    n: int = eqx.field(static=True)
    kappa: float = eqx.field(static=True)
    ent_coef: float = eqx.field(static=True)
    weight_targets: bool = eqx.field(static=True)

    def __init__(self, features: int, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.n, self.kappa, self.sums = options.num_quantiles, options.kappa, options.sum_quantiles
        self.ent_coef, self.weight_targets = options.fraction_ent_coef, options.weight_targets
        self.proposal = Dense(features, self.n, rng, gain=0)
        self.embedding = LevelEmbedding(features, options, rng)
        self.readout = ScaledReadout(
            features, outputs, (1, count_tail_outputs(options)), options, rng
        )

    def compute_bootstrap(self, features: Features, predicted: Atoms, key: PRNGKeyArray) -> Atoms:
        return predicted if self.weight_targets else Atoms.from_samples(predicted.values)

    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        quantiles = self._compute_quantiles(features)
        loss, error, _ = self._compute_loss(features, quantiles, choice, target)
        metrics = {
            "fraction_entropy": fractions.compute_width_entropy(quantiles.widths),
            "smallest_width": quantiles.widths.min(),
            "largest_width": quantiles.widths.max(),
        }
        return HeadLoss(
            loss + self._compute_fraction_loss(features, choice, quantiles), error, metrics
        )

    def _compute_fraction_loss(
        self, features: Features, choice: Choice, quantiles: Quantiles
    ) -> Float[Array, ""]:
        """Return zero, with the gradient of the Wasserstein error minus the entropy bonus."""
        widths = self._propose_widths(features)
        inner = fractions.compute_inner_fractions(widths)
        fraction_values = self.readout(self.embedding(features, inner))[:, choice, 0]
        gradient = fractions.compute_fraction_gradient(
            midpoint_values=quantiles.values[choice], fraction_values=fraction_values
        )
        surrogate = jnp.sum(stop_gradient(gradient) * inner)
        surrogate -= self.ent_coef * fractions.compute_width_entropy(widths)
        return surrogate - stop_gradient(surrogate)

    def _propose_widths(self, features: Features) -> Float[Array, "n"]:
        return fractions.compute_widths(self.proposal(stop_gradient(features)))

    def _compute_quantiles(self, features: Features) -> Quantiles:
        widths = stop_gradient(self._propose_widths(features))
        levels = fractions.compute_midpoints(widths)
        return self._evaluate_levels(features, levels, widths)
