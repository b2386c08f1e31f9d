"""Probabilities on an evenly spaced support (C51; Bellemare et al. 2017)."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions.atoms import Atoms
from ogive.distributions.projection import compute_clipped_mass, project_onto_support
from ogive.distributions.scale import TINY, ReturnScale
from ogive.networks.heads.base import Choice, Features, Head, HeadLoss
from ogive.networks.heads.readout import Readout
from ogive.networks.layers import Rng
from ogive.networks.modules import STATISTICS, replace_fields
from ogive.networks.options import NetworkOptions

HEADROOM = 0.2
"""A bound moves past the returns by this fraction of their range, so that it rarely moves."""
NEW_ATOM_PENALTY = 7.0
"""The amount by which a new atom's initial logit is below that of the old boundary atom."""


class CategoricalHead(Head):
    """A support bound that the user did not set adapts to the observed returns."""

    readout: Readout
    ends: Float[Array, "2"] = eqx.field(metadata={"group": STATISTICS})
    given: tuple[float | None, float | None] = eqx.field(static=True)

    def __init__(self, features: int, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.readout = Readout(features, outputs, options.num_atoms, options, rng)
        self.given = (options.v_min, options.v_max)
        self.ends = self._resolve_bounds(jnp.float32(-TINY), jnp.float32(TINY))

    @property
    def support(self) -> Float[Array, "n"]:
        # The support starts 2e-12 wide, where a gradient in its ends would be about 1e12.
        low, high = jax.lax.stop_gradient(self.ends)
        return jnp.linspace(low, high, self.readout.n)

    def __call__(self, features: Features) -> Atoms:
        weights = jax.nn.softmax(self.readout(features))
        return Atoms(jnp.broadcast_to(self.support, weights.shape), weights)

    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        support = self.support
        log_weights = jax.nn.log_softmax(self.readout(features)[choice])
        projected = project_onto_support(target, support)
        cdf_gap = jnp.cumsum(projected - jnp.exp(log_weights))
        metrics = {
            "clipped_mass": compute_clipped_mass(target, support),
            "v_min": support[0],
            "v_max": support[-1],
        }
        excess = jnp.abs(target.values - jnp.clip(target.values, support[0], support[-1]))
        error = jnp.sum(jnp.abs(cdf_gap)) * (support[1] - support[0]) + target.weights @ excess
        return HeadLoss(-jnp.sum(projected * log_weights), error, metrics)

    def rescale_outputs(self, scale: ReturnScale) -> Self:
        low, high = self.ends
        margin = HEADROOM * (scale.high - scale.low)
        bounds = self._resolve_bounds(
            jnp.where(scale.low < low, scale.low - margin, low),
            jnp.where(scale.high > high, scale.high + margin, high),
        )
        return jax.lax.cond(
            jnp.all(bounds == self.ends), lambda: self, lambda: self._move_support(bounds)
        )

    def _move_support(self, bounds: Float[Array, "2"]) -> Self:
        """Move the support to `bounds`, interpolating the old logits at the new atoms."""
        old, n = self.support, self.readout.n
        new = jnp.linspace(bounds[0], bounds[1], n)
        matrix = jax.vmap(lambda value: project_onto_support(Atoms.from_samples(value[None]), old))(
            new
        ).T
        outside = jnp.maximum(jnp.maximum(old[0] - new, new - old[-1]), 0) / (new[1] - new[0])
        # After a large move, no atom may be inside the old support. The nearest gets the mass.
        penalty = NEW_ATOM_PENALTY * jnp.minimum(outside - outside.min(), 1)
        readout = self.readout.transform_outputs(matrix, -penalty)
        return replace_fields(self, readout=readout, ends=bounds)

    def _resolve_bounds(self, low: Float[Array, ""], high: Float[Array, ""]) -> Float[Array, "2"]:
        """Return `low` and `high`, overridden by any `v_min` and `v_max`, and never equal."""
        match self.given:
            case None, None:
                bounds = [low, high]
            case float(v_min), None:
                bounds = [jnp.float32(v_min), jnp.maximum(high, v_min + 1e-3 * abs(v_min) + TINY)]
            case None, float(v_max):
                bounds = [jnp.minimum(low, v_max - 1e-3 * abs(v_max) - TINY), jnp.float32(v_max)]
            case _:
                bounds = [jnp.float32(bound) for bound in self.given]
        return jnp.stack(bounds)
