"""The critic: a torso and a head that predict return distributions."""

from typing import Self

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import ReturnScale
from ogive.networks.heads import HEADS
from ogive.networks.heads.base import Choice, Head, HeadLoss
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.layers import Rng
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import BatchNormExtraInputs, Torso

Action = Float[Array, "action"] | None
"""The critic's action input, or None if its head has one output for each action."""


class Critic(eqx.Module):
    """Learners and models use only these methods, and never access the torso or head directly."""

    torso: Torso
    head: Head

    def __init__(self, torso: Torso, outputs: int, options: NetworkOptions, rng: Rng) -> None:
        self.torso = torso
        self.head = HEADS[options.head](torso.features, outputs, options, rng)

    def __call__(self, inputs: Obs, action: Action = None) -> Atoms:
        """Return the return distribution of each of the head's outputs."""
        return self.head(self.torso(inputs, action))

    def compute_features(self, inputs: Obs, action: Action = None) -> Float[Array, "features"]:
        return self.torso(inputs, action)

    def unroll_recurrent_state(
        self, inputs: ObservationNormalizer, obs: Obs, history: Obs | None
    ) -> Obs:
        return self.torso.unroll_recurrent_state(inputs, obs, history)

    def precompute_features(
        self,
        inputs: ObservationNormalizer,
        obs: Obs,
        action: Float[Array, "batch action"] | None,
        history: Obs | None,
        extra_inputs: BatchNormExtraInputs | None,
    ) -> tuple[Obs, Self]:
        obs, torso = self.torso.precompute_features(inputs, obs, action, history, extra_inputs)
        return obs, replace_fields(self, torso=torso)

    def compute_bootstrap(
        self, inputs: Obs, action: Action, key: PRNGKeyArray
    ) -> tuple[Atoms, Atoms]:
        """Return the prediction, and the distributions that targets bootstrap from."""
        features = self.torso(inputs, action)
        predicted = self.head(features)
        return predicted, self.head.compute_bootstrap(features, predicted, key)

    def compute_loss(
        self, inputs: Obs, action: Action, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> tuple[Atoms, HeadLoss]:
        """Return the prediction, and the loss of output `choice` against `target`."""
        features = self.torso(inputs, action)
        return self.head(features), self.head.compute_loss(features, choice, target, key)

    def sample_lambda_mask(
        self, gae_lambda: Float[Array, "time 1"], shape: tuple[int, ...], key: PRNGKeyArray
    ) -> Float[Array, "..."]:
        return self.head.sample_lambda_mask(gae_lambda, shape, key)

    def rescale_outputs(self, scale: ReturnScale) -> Self:
        return replace_fields(self, head=self.head.rescale_outputs(scale))
