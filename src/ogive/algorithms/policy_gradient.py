"""What PPO, TRPO and A2C share: the critic's update by distributional GAE, and the regularizer."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.base import CriticUpdate, Learner, LearnerState, Schedule
from ogive.algorithms.dgae import Dgae, RolloutTargets
from ogive.algorithms.optimizers import Optimizer
from ogive.algorithms.policy_batch import PolicyBatch, compute_distributions, map_method
from ogive.core.trajectory import Minibatches
from ogive.distributions.atoms import Scalar
from ogive.networks.heads.base import Metrics


class PolicyGradient(Learner):
    """A subclass supplies `update_policy`, and adds `compute_regularizer` to its loss."""

    dgae: Dgae
    optimizer: Optimizer
    ent_coef: Scalar
    ent_decay: bool = eqx.field(static=True)

    def init(self, model: Any) -> LearnerState:
        return self.dgae.init(model, self.optimizer)

    def prepare_samples(
        self, state: LearnerState, batch: Minibatches, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, RolloutTargets, Metrics]:
        state, samples, metrics = self.dgae.prepare_samples(state, batch, schedule, key)
        if (anchor := state.anchor) is not None:
            assert schedule.anchor_weight is not None
            steps = samples.steps._replace(
                advantage=(1 - schedule.anchor_weight) * samples.steps.advantage,
                anchor=compute_distributions(anchor.actor, anchor.inputs, samples.steps.obs),
            )
            samples = samples._replace(steps=steps)
        return state, samples, metrics

    def update_critic(
        self, state: LearnerState, samples: RolloutTargets, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        return self.dgae.update_critic(state, samples, schedule, key)

    def compute_regularizer(
        self, distributions: Any, batch: PolicyBatch, schedule: Schedule
    ) -> tuple[Float[Array, ""], Metrics]:
        """Return the KL divergence of `distributions` from any anchor, minus the entropy bonus."""
        entropy = jnp.mean(batch.weight * map_method(distributions, "entropy"))
        loss = -self.ent_coef * (schedule.lr_scale**2 if self.ent_decay else 1) * entropy
        if batch.anchor is not None:
            divergences = map_method(batch.anchor, "kl_divergence", distributions)
            loss += schedule.anchor_weight * jnp.mean(batch.weight * divergences)
        return loss, {"entropy": entropy}
