"""A head that predicts only the expected return."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import ReturnScale
from ogive.networks.heads.base import Choice, Features, Head, HeadLoss
from ogive.networks.heads.readout import ScaledReadout
from ogive.networks.layers import Rng
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions


class ScalarHead(Head):
    """One atom, trained by squared error."""

    readout: ScaledReadout

    def __init__(self, features: int, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.readout = ScaledReadout(features, outputs, (1, 0), options, rng)

    def __call__(self, features: Features) -> Atoms:
        return Atoms.from_samples(self.readout.to_reward_units(self.readout(features)))

    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        error = self.readout.from_reward_units(target.mean()) - self.readout(features)[choice, 0]
        return HeadLoss(error**2 / 2, jnp.abs(error) * self.readout.unit, {})

    def rescale_outputs(self, scale: ReturnScale) -> Self:
        return replace_fields(self, readout=self.readout.rescale_outputs(scale))

    def sample_lambda_mask(
        self, gae_lambda: Float[Array, "time 1"], shape: tuple[int, ...], key: PRNGKeyArray
    ) -> Float[Array, "..."]:
        """Return the constant `gae_lambda`: averaging means gives the exact TD(λ) return."""
        return jnp.full(shape, gae_lambda, jnp.float32)
