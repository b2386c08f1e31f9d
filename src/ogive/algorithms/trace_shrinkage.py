"""Chooses GAE's λ by the error of the policy gradient that it gives.

A long trace adds noise to a short one's gradient, and corrects its bias from the critic's errors
and from unobserved delayed effects. The mean of that correction over recent rollouts is the bias.
The correction is kept by the fraction of that mean which is not noise (James and Stein 1961).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ogive.algorithms.policy_batch import PolicyBatch, compute_log_probs
from ogive.distributions.scale import TINY

DECAY = 0.9


class TraceShrinkage(NamedTuple):
    """Exponentially weighted sums over rollouts of the long trace's correction to the gradient."""

    total: Float[Array, "parameters"]
    noise: Float[Array, ""]
    """The expected squared norm of `total`, if the corrections had a mean of 0."""

    @staticmethod
    def make_empty(policy: Any) -> "TraceShrinkage":
        size = sum(array.size for array in jax.tree.leaves(policy))
        return TraceShrinkage(jnp.zeros(size), jnp.zeros(()))

    def add_rollout(self, model: Any, steps: PolicyBatch) -> "TraceShrinkage":
        """Add the gradient at `steps`, whose advantages are the long trace's minus the short's."""
        advantages = steps.advantage / jnp.maximum(jnp.abs(steps.advantage).max(), TINY)
        advantages -= jnp.mean(steps.weight * advantages)

        def compute_surrogate(policy: Any) -> Float[Array, ""]:
            log_probs = compute_log_probs(policy, model.inputs, steps.obs, steps.action)
            return jnp.mean(steps.weight * advantages * log_probs)

        gradient, _ = ravel_pytree(jax.grad(compute_surrogate)(model.actor))
        # Directions alone, so that neither reward units nor one rare outcome decide.
        direction = gradient / jnp.maximum(jnp.linalg.norm(gradient), TINY)
        return TraceShrinkage(DECAY * self.total + direction, DECAY**2 * self.noise + 1)

    @property
    def long_trace_weight(self) -> Float[Array, ""]:
        """From 0 to 1. It is at least `DECAY` to the power of the rollout count."""
        prior = jnp.sqrt(jnp.maximum(1 - (1 - DECAY**2) * self.noise, 0))
        return jnp.maximum(1 - self.noise / jnp.maximum(self.total @ self.total, TINY), prior)
