"""The networks of a soft actor-critic."""

import dataclasses
import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from ogive.core.spec import EnvironmentSpec
from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import ReturnScale
from ogive.networks.action_distributions import Gaussian, SquashedGaussian
from ogive.networks.actors import ActionNetwork
from ogive.networks.critic import Action, Critic
from ogive.networks.heads.base import Choice, HeadLoss
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.layers import Rng
from ogive.networks.models import DeterministicActorCritic
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import BatchNormExtraInputs, Torso

LOG_STD_BOUNDS = (-10.0, 2.0)
MAX_USER_CRITIC_WIDTH = 256


class SoftActor(ActionNetwork):
    """Calling it returns the Gaussian's mean, whose tanh is the deterministic action."""

    log_temperature: Float[Array, ""]

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        super().__init__(env_spec, options, rng, (2, *env_spec.actions.shape))
        self.log_temperature = jax.device_put(np.log(np.float32(options.initial_temperature)))

    def __call__(self, inputs: Obs) -> Float[Array, "n"]:
        return super().__call__(inputs)[0]

    def get_distribution(self, inputs: Obs) -> SquashedGaussian:
        """Return the action distribution. Its initial std of 1 gives nearly uniform actions."""
        (mean, raw_std), (low, high) = super().__call__(inputs), LOG_STD_BOUNDS
        log_std = low + (high - low) * jax.nn.sigmoid(raw_std + math.log(-low / high))
        return SquashedGaussian(Gaussian(mean, log_std))


class CriticEnsemble(eqx.Module):
    """An ensemble of critics that share their targets, each with its own loss."""

    members: tuple[Critic, ...]

    def __call__(self, inputs: Obs, action: Action) -> Atoms:
        """Return one distribution for each member."""
        return _join_atoms([member(inputs, action) for member in self.members])

    def compute_bootstrap(
        self, inputs: Obs, action: Action, key: PRNGKeyArray
    ) -> tuple[Atoms, Atoms]:
        pairs = [member.compute_bootstrap(inputs, action, key) for member in self.members]
        return _join_atoms([pair[0] for pair in pairs]), _join_atoms([pair[1] for pair in pairs])

    def compute_loss(
        self, inputs: Obs, action: Action, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> tuple[Atoms, HeadLoss]:
        """Return the members' mean loss, with the first member's prediction and error."""
        results = [
            member.compute_loss(inputs, action, choice, target, key) for member in self.members
        ]
        predicted, first = results[0]
        return predicted, first._replace(loss=jnp.stack([x.loss for _, x in results]).mean())

    def unroll_recurrent_state(
        self, inputs: ObservationNormalizer, obs: Obs, history: Obs | None
    ) -> Obs:
        for member in self.members:
            obs = member.unroll_recurrent_state(inputs, obs, history)
        return obs

    def precompute_features(
        self,
        inputs: ObservationNormalizer,
        obs: Obs,
        action: Float[Array, "batch action"] | None,
        history: Obs | None,
        extra_inputs: BatchNormExtraInputs | None,
    ) -> tuple[Obs, Self]:
        args = inputs, obs, action, history, extra_inputs
        results, members = zip(
            *(member.precompute_features(*args) for member in self.members), strict=True
        )
        return {k: v for x in results for k, v in x.items()}, replace_fields(self, members=members)

    def rescale_outputs(self, scale: ReturnScale) -> Self:
        return replace_fields(
            self, members=tuple(member.rescale_outputs(scale) for member in self.members)
        )


def _join_atoms(parts: list[Atoms]) -> Atoms:
    return Atoms(*map(jnp.concatenate, zip(*parts, strict=True)))


class SoftActorCritic(DeterministicActorCritic):
    """The soft critics train the actor, and their returns include entropy and pessimism.

    Users read `critic`, which learns the unbiased return of the deterministic policy.
    """

    actor: SoftActor
    soft_critics: CriticEnsemble

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        widths = tuple(min(width, MAX_USER_CRITIC_WIDTH) for width in options.hidden_sizes[:2])
        overrides = {"hidden_sizes": widths, "layer_norm": True, "batch_norm": False, "kappa": 0.0}
        overrides |= {"scale_returns": True, "noise_std": 1.0}
        super().__init__(env_spec, dataclasses.replace(options, **overrides), rng)  # type: ignore[arg-type]
        sizes = options.actor_sizes or options.hidden_sizes
        self.actor = SoftActor(env_spec, dataclasses.replace(options, hidden_sizes=sizes), rng)
        noiseless, (size,) = dataclasses.replace(options, weight_noise=None), env_spec.actions.shape
        slots = range(2, 2 + options.num_critics)
        self.soft_critics = CriticEnsemble(
            tuple(
                Critic(Torso(env_spec, noiseless, rng, size, slot), 1, noiseless, rng)
                for slot in slots
            )
        )

    @property
    def torsos(self) -> tuple[Torso, ...]:
        return *super().torsos, *(member.torso for member in self.soft_critics.members)

    def act(self, obs: Obs, noise: Float[Array, "n"]) -> Shaped[Array, "n"]:
        return self.actor.get_distribution(self.inputs(obs)).sample(noise)

    def prune_for_acting(self) -> Self:
        acting = super().prune_for_acting()
        return acting if self.recurrent_torsos else replace_fields(acting, soft_critics=None)
