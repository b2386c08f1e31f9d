"""Trust region policy optimization (Schulman et al. 2015)."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ogive.algorithms.base import LearnerState, Schedule
from ogive.algorithms.dgae import RolloutTargets
from ogive.algorithms.policy_batch import (
    PolicyBatch,
    compute_distributions,
    map_method,
)
from ogive.algorithms.policy_gradient import PolicyGradient
from ogive.distributions.atoms import Scalar
from ogive.networks.actors import StochasticPolicy
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import ObservationNormalizer
from ogive.networks.modules import replace_fields

MAX_BACKTRACKS = 12
BACKTRACK_FACTOR = 0.7


class LineSearchTrial(NamedTuple):
    """A candidate in TRPO's line search."""

    trial_count: Int[Array, ""]
    parameters: Float[Array, "parameters"]
    gain: Float[Array, ""]
    kl: Float[Array, ""]


class Trpo(PolicyGradient):
    """Leaves the optimizer's state unchanged."""

    target_kl: Scalar
    cg_damping: Scalar
    cg_iterations: int = eqx.field(static=True)

    def update_policy(
        self, state: LearnerState, samples: RolloutTargets, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics]:
        inputs, policy = state.policy.inputs, state.policy.actor
        policy, metrics = self.take_trust_region_step(inputs, policy, samples.steps, schedule)
        state = state._replace(policy=replace_fields(state.policy, actor=policy))
        return state, metrics | policy.get_metrics()

    def take_trust_region_step(
        self,
        inputs: ObservationNormalizer,
        policy: StochasticPolicy,
        samples: PolicyBatch,
        schedule: Schedule,
    ) -> tuple[StochasticPolicy, Metrics]:
        """Line-search the natural gradient. Take no step if none improves within `target_kl`."""
        start, unravel = ravel_pytree(policy)

        def get_distributions(parameters: Float[Array, "parameters"]) -> Any:
            return compute_distributions(unravel(parameters), inputs, samples.obs)

        old, jvp = jax.linearize(get_distributions, start)
        vjp = jax.linear_transpose(jvp, start)
        old_log_probs = map_method(old, "log_prob", samples.action)

        def compute_surrogate(new: Any) -> Float[Array, ""]:
            ratio = jnp.exp(map_method(new, "log_prob", samples.action) - old_log_probs)
            regularizer, _ = self.compute_regularizer(new, samples, schedule)
            return jnp.mean(samples.weight * ratio * samples.advantage) - regularizer

        def apply_damped_fisher(vector: Float[Array, "parameters"]) -> Float[Array, "parameters"]:
            """Return the damped Fisher-vector product, from one JVP and one VJP."""
            weighted = jax.tree.map(
                lambda column: jax.vmap(jnp.multiply)(column, samples.weight / len(column)),
                map_method(old, "apply_fisher", jvp(vector)),
            )
            return vjp(weighted)[0] + self.cg_damping * vector

        old_surrogate, cotangent = jax.value_and_grad(compute_surrogate)(old)
        (gradient,) = vjp(cotangent)
        direction, _ = jax.scipy.sparse.linalg.cg(
            apply_damped_fisher, gradient, maxiter=self.cg_iterations
        )
        full_step = direction * jnp.sqrt(
            2 * self.target_kl / jnp.maximum(direction @ gradient, 1e-20)
        )

        def is_accepted(trial: LineSearchTrial) -> Bool[Array, ""]:
            return (trial.kl <= self.target_kl) & (trial.gain > old_surrogate)

        def backtrack(trial: LineSearchTrial) -> LineSearchTrial:
            candidate = start + BACKTRACK_FACTOR**trial.trial_count * full_step
            new = get_distributions(candidate)
            kl = jnp.mean(samples.weight * map_method(old, "kl_divergence", new))
            return LineSearchTrial(trial.trial_count + 1, candidate, compute_surrogate(new), kl)

        initial = LineSearchTrial(jnp.int32(0), start, old_surrogate, jnp.float32(0))
        last = jax.lax.while_loop(
            lambda trial: (trial.trial_count < MAX_BACKTRACKS) & ~is_accepted(trial),
            backtrack,
            initial,
        )
        result = jax.tree.map(partial(jnp.where, is_accepted(last)), last, initial)
        return unravel(result.parameters), {
            "policy_loss": -result.gain,
            "entropy": jnp.mean(samples.weight * map_method(old, "entropy")),
            "kl": result.kl,
            "step_accepted": is_accepted(last).astype(jnp.float32),
        }
