"""The base class of the three quantile regression heads."""

from abc import abstractmethod
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions.atoms import Atoms, compute_wasserstein
from ogive.distributions.losses import apply_tail_means, compute_quantile_loss, compute_tail_excess
from ogive.distributions.scale import ReturnScale
from ogive.networks.heads.base import Choice, Features, Head, HeadLoss
from ogive.networks.heads.readout import ScaledReadout
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions


class Quantiles(NamedTuple):
    """A head's raw output, in the readout's units."""

    values: Float[Array, "choices n"]
    tails: Float[Array, "choices tails"]
    """Each tail mean's distance from the adjacent quantile, times n and its width. May be empty."""
    levels: Float[Array, "n"]
    widths: Float[Array, "n"]

    @property
    def tail_levels(self) -> Float[Array, "2"]:
        """The levels at the inner boundaries of the two outermost atoms."""
        return jnp.stack([self.widths[0], 1 - self.widths[-1]])


def count_tail_outputs(options: NetworkOptions) -> int:
    return 2 if options.tail_means else 0


def make_uniform_levels(n: int) -> Float[Array, "n"]:
    return (jnp.arange(n) + 0.5) / n


class RegressionHead(Head):
    """Converts `Quantiles` to a distribution, and trains them by quantile regression."""

    readout: eqx.AbstractVar[ScaledReadout]
    n: eqx.AbstractVar[int]
    kappa: eqx.AbstractVar[float]
    sums: bool = eqx.field(static=True, default=False, kw_only=True)

    def __call__(self, features: Features) -> Atoms:
        return self._make_atoms(self._compute_quantiles(features))

    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        return self._compute_loss(features, self._compute_quantiles(features), choice, target)

    def rescale_outputs(self, scale: ReturnScale) -> Self:
        return replace_fields(self, readout=self.readout.rescale_outputs(scale))

    @abstractmethod
    def _compute_quantiles(self, features: Features) -> Quantiles: ...

    def _make_atoms(self, quantiles: Quantiles) -> Atoms:
        z = Atoms(quantiles.values, jnp.broadcast_to(quantiles.widths, quantiles.values.shape))
        if quantiles.tails.size:
            z = jax.vmap(apply_tail_means)(z, quantiles.tails / self.n)
        return Atoms(self.readout.to_reward_units(z.values), z.weights)

    def _add_tail_edges(
        self, features: Features, quantiles: Quantiles, choice: Choice
    ) -> tuple[Float[Array, "m"], Float[Array, "m"]]:
        """Return the values to train and their levels, whose first and last are `tail_levels`.

        The tail means replace the outermost values, which are therefore free to learn the edges.
        """
        low, high = jnp.split(quantiles.tail_levels, 2)
        return quantiles.values[choice], jnp.concatenate([low, quantiles.levels[1:-1], high])

    def _compute_loss(
        self, features: Features, quantiles: Quantiles, choice: Choice, target: Atoms
    ) -> HeadLoss:
        scaled = Atoms(self.readout.from_reward_units(target.values), target.weights)
        if quantiles.tails.size:
            values, levels = self._add_tail_edges(features, quantiles, choice)
            excess = _compute_tail_targets(
                values, quantiles.values[choice], quantiles.widths, scaled
            )
            # Weighted as one quantile. A larger weight would bias the quantiles it depends on.
            loss = jnp.sum((quantiles.tails[choice] / self.n - excess) ** 2) / 2
        else:
            values, levels, loss = quantiles.values[choice], quantiles.levels, jnp.zeros(())
        loss += compute_quantile_loss(values, levels, scaled, self.kappa)
        loss *= self.n if self.sums else 1
        return HeadLoss(
            loss, compute_wasserstein(self._make_atoms(quantiles).select_row(choice), target), {}
        )


def _compute_tail_targets(
    with_edges: Float[Array, "m"],
    values: Float[Array, "n"],
    widths: Float[Array, "n"],
    target: Atoms,
) -> Float[Array, "2"]:
    """Return the tails' regression targets, each measured from its own edge. Any other level would
    overestimate the depth, and every Bellman backup would add to the error.
    """
    low, high = with_edges[0], with_edges[-1]
    gaps = jnp.stack([widths[0] * (values[1] - low), widths[-1] * (high - values[-2])])
    return jax.lax.stop_gradient(gaps + compute_tail_excess(jnp.stack([low, high]), target))
