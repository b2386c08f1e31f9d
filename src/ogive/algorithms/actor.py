"""The off-policy actor's update, which DDPG and SAC share: gradient ascent through a critic."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.base import LearnerState, Schedule
from ogive.algorithms.optimizers import Optimizer, OptState
from ogive.algorithms.td import TdUpdate, select_anchor_actions, update_target_policy
from ogive.core.trajectory import DEMONSTRATED, Batch
from ogive.distributions.atoms import Scalar
from ogive.distributions.scale import ReturnScale
from ogive.networks.actors import ActionNetwork
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import Obs
from ogive.networks.modules import copy_statistics, replace_fields
from ogive.networks.weight_noise import apply_training_noise, compute_noise_metrics

ActorLoss = Callable[[Any, Obs, PRNGKeyArray], tuple[Array, Array, Metrics]]
"""Maps a model and one observation to the actor's action, its loss and metrics."""


class ActorUpdate(eqx.Module):
    """The hyperparameters of an off-policy actor."""

    optimizer: Optimizer
    demo_coef: Scalar
    policy_delay: int = eqx.field(static=True)

    def __call__(
        self,
        state: LearnerState,
        td: TdUpdate,
        critic_name: str,
        batches: Batch,
        schedule: Schedule,
        key: PRNGKeyArray,
        compute_loss: ActorLoss,
    ) -> tuple[LearnerState, Metrics]:
        """Update the actor on every `policy_delay`-th minibatch, and then its target network.

        Samples have no importance weights. Demonstrations and an anchor add cloning losses.
        """
        critic, inputs = state.critics[critic_name].network, state.policy.inputs

        def compute_batch_loss(actor: ActionNetwork, batch: Batch, key: PRNGKeyArray) -> Any:
            model = replace_fields(state.model, actor=apply_training_noise(actor, key))
            obs, torso = actor.torso.precompute_features(inputs, batch.obs, None, batch.history)
            obs = critic.unroll_recurrent_state(inputs, obs, batch.history)
            keys = jax.random.split(jax.random.fold_in(key, 1), len(batch.reward))
            action, losses, metrics = jax.vmap(compute_loss, (None, 0, 0))(model, obs, keys)
            if (anchor := state.anchor) is not None:
                assert schedule.anchor_weight is not None
                distances = jnp.sum((action - select_anchor_actions(anchor, batch)) ** 2, -1)
                losses += schedule.anchor_weight * (distances - losses)
            if DEMONSTRATED in batch.extras:
                distances = jnp.mean((action - batch.action) ** 2, axis=-1)
                metrics["demo_loss"] = batch.extras[DEMONSTRATED] * distances
                losses += self.demo_coef * metrics["demo_loss"]
            return losses.mean(), (
                jax.tree.map(jnp.mean, metrics),
                replace_fields(actor, torso=torso),
            )

        def scan_step(carry: tuple[ActionNetwork, OptState], row: Any) -> tuple[Any, Metrics]:
            gradient, (metrics, updated) = jax.grad(compute_batch_loss, has_aux=True)(
                carry[0], *row
            )
            actor, opt_state = self.optimizer.step(*carry, gradient, schedule.lr_scale)
            return (copy_statistics(actor, updated), opt_state), metrics

        budget_key, key = jax.random.split(jax.random.fold_in(key, 2))
        batches = jax.tree.map(lambda column: column[:: self.policy_delay], batches)
        batches = td.relabel_budgets(state, critic_name, batches, budget_key)
        (actor, opt_state), metrics = jax.lax.scan(
            scan_step,
            (state.policy.actor, state.policy_opt_state),
            (batches, jax.random.split(key, len(batches.reward))),
        )
        state = state._replace(
            policy=replace_fields(state.policy, actor=actor), policy_opt_state=opt_state
        )
        metrics = jax.tree.map(jnp.mean, metrics) | compute_noise_metrics(actor)
        return update_target_policy(state, schedule), metrics


def get_actor_loss_scale(scale: ReturnScale) -> Float[Array, ""]:
    """Return the divisor of the critic's value: infinite until `scale` has seen a target."""
    return jnp.where(scale.moments.count > 0, scale.floored_std, jnp.inf)
