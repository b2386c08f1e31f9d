"""The deterministic actor-critic: DDPG, and D4PG (Barth-Maron et al. 2018)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.actor import ActorUpdate, get_actor_loss_scale
from ogive.algorithms.base import CRITIC, CriticUpdate, Learner, LearnerState, Schedule
from ogive.algorithms.td import TdUpdate, bootstrap_from_target, init_off_policy_state
from ogive.core.trajectory import Batch
from ogive.distributions.atoms import Atoms, Scalar
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import Obs

SATURATION_THRESHOLD = 3.0
"""Above this, tanh has almost no gradient, so the actor's pre-activation is penalized."""


class Ddpg(Learner):
    td: TdUpdate
    actor: ActorUpdate
    target_noise: Scalar

    def init(self, model: Any) -> LearnerState:
        critics = {CRITIC: self.td.init(model.critic)}
        return init_off_policy_state(model, critics, self.actor.optimizer.init(model.actor))

    def update_critic(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        next_returns = bootstrap_from_target(self.compute_bootstrap, state)
        return self.td(state, CRITIC, samples, schedule, key, next_returns)

    def update_policy(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        loss = partial(compute_actor_loss, get_actor_loss_scale(state.critics[CRITIC].scale))
        return self.actor(state, self.td, CRITIC, samples, schedule, key, loss)

    def compute_bootstrap(self, model: Any, target: Any, obs: Obs, key: PRNGKeyArray) -> Atoms:
        """Return the `target` critic's distribution for the `target` actor's action at `obs`."""
        return bootstrap_deterministic_policy(model, target, obs, key, self.target_noise)


def bootstrap_deterministic_policy(
    model: Any, target: Any, obs: Obs, key: PRNGKeyArray, noise_std: Scalar
) -> Atoms:
    """Return Z(obs, π(obs)) by the `target` networks, with TD3's target policy smoothing."""
    noise_key, level_key = jax.random.split(key)
    inputs = model.inputs(obs)
    action = jnp.tanh(target.actor(inputs))
    action = jnp.clip(action + noise_std * jax.random.normal(noise_key, action.shape), -1, 1)
    return target.critic.compute_bootstrap(inputs, action, level_key)[1].select_row(0)


def compute_actor_loss(
    return_scale: Scalar, model: Any, obs: Obs, key: PRNGKeyArray
) -> tuple[Float[Array, "n"], Float[Array, ""], Metrics]:
    """Return the action at `obs`, and a loss that falls as the objective of Z(s, π(s)) rises."""
    inputs = model.inputs(obs)
    output = model.actor(inputs)
    action, excess = jnp.tanh(output), jnp.maximum(jnp.abs(output) - SATURATION_THRESHOLD, 0)
    z = model.critic(inputs, action).select_row(0)
    loss = 1e-3 * jnp.sum(excess**2) - model.objective(z, obs) / return_scale
    return action, loss, {"policy_loss": loss}
