"""Proximal policy optimization (Schulman et al. 2017)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ogive.algorithms.base import LearnerState, Schedule
from ogive.algorithms.dgae import RolloutTargets
from ogive.algorithms.policy_batch import (
    PolicyBatch,
    compute_distributions,
    compute_log_probs,
    map_method,
)
from ogive.algorithms.policy_gradient import PolicyGradient
from ogive.distributions.atoms import Scalar
from ogive.networks.actors import StochasticPolicy
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import ObservationNormalizer
from ogive.networks.modules import replace_fields


class Ppo(PolicyGradient):
    clip_range: Scalar
    target_kl: Scalar | None

    def update_policy(
        self, state: LearnerState, samples: RolloutTargets, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        """Take a step on each minibatch, until the KL divergence exceeds 1.5 × `target_kl`."""
        inputs, policy, steps = state.policy.inputs, state.policy.actor, samples.steps
        old_log_probs = compute_log_probs(policy, inputs, steps.obs, steps.action)

        def scan_step(carry: tuple[Any, Any], indices: Int[Array, "batch"]) -> tuple[Any, Metrics]:
            (policy, opt_state), is_active = carry
            batch = jax.tree.map(lambda column: column[indices], steps)
            gradient, metrics = jax.grad(self.compute_loss, has_aux=True)(
                policy, inputs, batch, old_log_probs[indices], schedule
            )
            updated = self.optimizer.step(policy, opt_state, gradient, schedule.lr_scale)
            if self.target_kl is not None:
                is_active &= metrics["approx_kl"] <= 1.5 * self.target_kl
                updated = jax.tree.map(partial(jnp.where, is_active), updated, carry[0])
            return (updated, is_active), metrics

        initial = (policy, state.policy_opt_state), True
        ((policy, opt_state), _), metrics = jax.lax.scan(scan_step, initial, samples.minibatches)
        state = state._replace(
            policy=replace_fields(state.policy, actor=policy), policy_opt_state=opt_state
        )
        return state, jax.tree.map(jnp.mean, metrics) | policy.get_metrics()

    def compute_loss(
        self,
        policy: StochasticPolicy,
        inputs: ObservationNormalizer,
        batch: PolicyBatch,
        old_log_probs: Float[Array, "batch"],
        schedule: Schedule,
    ) -> tuple[Float[Array, ""], Metrics]:
        """Return the clipped surrogate loss of `policy` on `batch`, plus the regularizer."""
        distributions = compute_distributions(policy, inputs, batch.obs)
        log_probs = map_method(distributions, "log_prob", batch.action)
        log_ratio = jnp.minimum(log_probs - old_log_probs, 20)
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range)
        per_sample = {
            "policy_loss": -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage),
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ratio != clipped,
        }
        means = {name: jnp.mean(batch.weight * values) for name, values in per_sample.items()}
        regularizer, metrics = self.compute_regularizer(distributions, batch, schedule)
        return means["policy_loss"] + regularizer, means | metrics
