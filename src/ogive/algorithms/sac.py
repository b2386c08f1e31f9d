"""The soft actor-critic: SAC (Haarnoja et al. 2018), TQC (Kuznetsov et al. 2020) and XQC
(Palenicek et al. 2025), which differ in their heads and in how their critics are combined.

The soft critics train the actor, and their returns include entropy and pessimism. Users read a
third critic, which learns the unbiased return of the deterministic policy.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PRNGKeyArray

from ogive.algorithms.actor import ActorUpdate, get_actor_loss_scale
from ogive.algorithms.base import CRITIC, CriticUpdate, Learner, LearnerState, Schedule
from ogive.algorithms.ddpg import bootstrap_deterministic_policy
from ogive.algorithms.td import TdUpdate, bootstrap_from_target, init_off_policy_state
from ogive.core.trajectory import Batch
from ogive.distributions.atoms import Atoms, Scalar, truncate_upper_tail
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import Obs
from ogive.networks.torso import BatchNormExtraInputs

SOFT_CRITICS = "soft_critics"
HORIZON_GROWTH_FRACTION = 0.75
"""The fraction of training over which the soft critics' horizon grows to its full length."""


class Sac(Learner):
    td: TdUpdate
    """For the critic that users read."""
    soft_td: TdUpdate
    actor: ActorUpdate
    target_entropy: Scalar
    """For each component of the action."""
    truncated_share: Scalar | None
    initial_horizon_share: Scalar
    backup_entropy: bool = eqx.field(static=True)
    scale_returns: bool = eqx.field(static=True)

    def init(self, model: Any) -> LearnerState:
        critics = {
            CRITIC: self.td.init(model.critic),
            SOFT_CRITICS: self.soft_td.init(model.soft_critics),
        }
        return init_off_policy_state(model, critics, self.actor.optimizer.init(model.actor))

    def update_critic(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        """Update the soft critics."""
        # The soft return's own scale would grow with the entropy bonus, and feed back into it.
        return_scale = state.critics[CRITIC].scale.floored_std if self.scale_returns else 1.0
        model, target = state.model, state.critics[SOFT_CRITICS].target
        next_returns = partial(self._compute_next_soft_returns, model, target, return_scale)
        discount = anneal_discount(samples.discount, self.initial_horizon_share, schedule.progress)
        samples = samples._replace(discount=discount)
        update = self.soft_td(state, SOFT_CRITICS, samples, schedule, key, next_returns)
        soft_loss = {"soft_value_loss": update.metrics["value_loss"]}
        return update._replace(metrics=update.metrics | soft_loss)

    def update_policy(
        self, state: LearnerState, samples: Batch, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        """Update the actor, its temperature, and the user's critic from half of the minibatches."""
        subset = jax.tree.map(lambda column: column[:: max(self.actor.policy_delay, 2)], samples)
        next_returns = bootstrap_from_target(self.compute_bootstrap, state)
        critic = self.td(state, CRITIC, subset, schedule, jax.random.fold_in(key, 3), next_returns)
        scale = get_actor_loss_scale(state.critics[CRITIC].scale) if self.scale_returns else 1.0
        loss = partial(self.compute_actor_loss, scale)
        state, metrics = self.actor(state, self.soft_td, SOFT_CRITICS, samples, schedule, key, loss)
        return critic.apply_to(state), metrics | critic.metrics

    def compute_actor_loss(
        self, return_scale: Scalar, model: Any, obs: Obs, key: PRNGKeyArray
    ) -> tuple[Float[Array, "n"], Float[Array, ""], Metrics]:
        """Return an action sampled at `obs`, and the actor's loss plus the temperature's."""
        action, log_prob = sample_action(model, obs, key)
        scores = _score_critics(model, model.soft_critics(model.inputs(obs), action), obs)
        # The gradient of `min` is NaN wherever XLA computes the scores twice, with other rounding.
        value = scores[jnp.argmin(scores)] if self.truncated_share is None else scores.mean()
        temperature = jax.lax.stop_gradient(jnp.exp(model.actor.log_temperature))
        actor_loss = temperature * log_prob - value / return_scale
        entropy_surplus = jax.lax.stop_gradient(-log_prob - self.target_entropy * len(action))
        temperature_loss = model.actor.log_temperature * entropy_surplus
        metrics = {"policy_loss": actor_loss, "entropy": -log_prob, "temperature": temperature}
        return action, actor_loss + temperature_loss, metrics

    def compute_soft_return(
        self,
        model: Any,
        target_critics: Any,
        return_scale: Scalar,
        obs: Obs,
        action: Float[Array, "n"],
        log_prob: Float[Array, ""],
        key: PRNGKeyArray,
    ) -> Atoms:
        """Return the pessimistic distribution of `target_critics`, plus the entropy bonus."""
        inputs, level_key = model.inputs(obs), jax.random.fold_in(key, 1)
        predicted, members = target_critics.compute_bootstrap(inputs, action, level_key)
        if self.truncated_share is None:
            z = members.select_row(jnp.argmin(_score_critics(model, predicted, obs)))
        else:
            pooled = Atoms(members.values.ravel(), members.weights.ravel() / len(members.weights))
            z = truncate_upper_tail(pooled, self.truncated_share)
        bonus = -jnp.exp(model.actor.log_temperature) * return_scale * log_prob
        return z._replace(values=z.values + self.backup_entropy * bonus)

    def compute_bootstrap(self, model: Any, target: Any, obs: Obs, key: PRNGKeyArray) -> Atoms:
        """Return the bootstrap distribution at `obs` of the critic that users read."""
        return bootstrap_deterministic_policy(model, target, obs, key, 0.0)

    def _compute_next_soft_returns(
        self,
        model: Any,
        target_critics: Any,
        return_scale: Scalar,
        batch: Batch,
        keys: Key[Array, "batch"],
    ) -> tuple[Atoms, BatchNormExtraInputs]:
        """Current and next actions share their batch statistics, in online and target critics."""
        obs = model.actor.torso.unroll_recurrent_state(model.inputs, batch.next_obs, batch.history)
        action, log_prob = jax.vmap(partial(sample_action, model))(obs, keys)
        replayed = BatchNormExtraInputs(batch.obs, batch.action)
        obs, _ = target_critics.precompute_features(
            model.inputs, obs, action, batch.history, replayed
        )
        compute_return = partial(self.compute_soft_return, model, target_critics, return_scale)
        z = jax.vmap(compute_return)(obs, action, log_prob, keys)
        return z, BatchNormExtraInputs(batch.next_obs, action)


def sample_action(
    model: Any, obs: Obs, key: PRNGKeyArray
) -> tuple[Float[Array, "n"], Float[Array, ""]]:
    """Return a reparameterized sample of the actor of `model` at `obs`, and its log-probability."""
    distribution = model.actor.get_distribution(model.inputs(obs))
    noise = jax.random.normal(key, distribution.gaussian.mean.shape)
    return distribution.sample(noise), distribution.log_prob_of_sample(noise)


def anneal_discount(
    discount: Float[Array, "*batch"], initial_fraction: Scalar, progress: Float[Any, ""] | None
) -> Float[Array, "*batch"]:
    """Return `discount` for a horizon that grows geometrically from `initial_fraction` of its own.

    Early errors of a critic add up over its horizon, and exceed the action gaps (Schwarzer et al.
    2023).
    """
    assert progress is not None
    fraction = initial_fraction ** jnp.maximum(1 - progress / HORIZON_GROWTH_FRACTION, 0)
    return discount ** (1 / fraction)


def _score_critics(model: Any, members: Atoms, obs: Obs) -> Float[Array, "members"]:
    return jax.vmap(model.objective, (0, None))(members, obs)
