"""Advantage actor-critic (Mnih et al. 2016)."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ogive.algorithms.base import LearnerState, Schedule
from ogive.algorithms.dgae import RolloutTargets
from ogive.algorithms.policy_batch import (
    compute_distributions,
    map_method,
)
from ogive.algorithms.ppo import Ppo
from ogive.networks.heads.base import Metrics
from ogive.networks.modules import replace_fields


class A2c(Ppo):
    """PPO's first step, on the whole rollout. Every ratio is 1 there, so nothing is clipped."""

    def update_policy(
        self, state: LearnerState, samples: RolloutTargets, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        """Take the step, and scale it down to `target_kl`. KL is quadratic in the step size."""
        inputs, old_policy, steps = state.policy.inputs, state.policy.actor, samples.steps
        samples = samples._replace(minibatches=jnp.arange(len(steps.weight))[None])
        state, metrics = super().update_policy(state, samples, schedule, key)
        if self.target_kl is None:
            return state, metrics
        policies = old_policy, state.policy.actor
        before, after = (compute_distributions(each, inputs, steps.obs) for each in policies)
        kl = jnp.maximum(jnp.mean(steps.weight * map_method(before, "kl_divergence", after)), 1e-12)
        fraction = jnp.minimum(schedule.lr_scale * jnp.sqrt(self.target_kl / kl), 1)
        policy = jax.tree.map(lambda old, new: old + fraction * (new - old), *policies)
        state = state._replace(policy=replace_fields(state.policy, actor=policy))
        return state, metrics | policy.get_metrics()
