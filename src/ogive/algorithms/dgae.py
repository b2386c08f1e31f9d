"""Distributional GAE: the advantages and the critic's update that PPO, TRPO and A2C share."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ogive.algorithms.base import CRITIC, CriticState, CriticUpdate, LearnerState, Schedule
from ogive.algorithms.critic import CriticBatch, fit_critic
from ogive.algorithms.optimizers import Optimizer
from ogive.algorithms.policy_batch import PolicyBatch, compute_log_probs
from ogive.algorithms.trace_shrinkage import TraceShrinkage
from ogive.core.trajectory import LOG_PROB, Minibatches, Trajectory
from ogive.distributions.advantages import adapt_lambda, compute_dgae, compute_lambda_returns
from ogive.distributions.atoms import Atoms, Scalar, sample_stratified
from ogive.distributions.scale import TINY, Moments, ReturnScale
from ogive.networks.critic import Critic
from ogive.networks.heads.base import Metrics
from ogive.networks.inputs import Obs
from ogive.networks.models import StochasticActorCritic

STATISTICS_WINDOW = 20_000
"""The window, in steps, of the running standard deviations of returns and advantages.

Per-batch normalization would scale down exactly the batches that contain a rare loss.
"""
MAX_IMPORTANCE_RATIO = 3.0
"""The cap on importance ratios, high enough that one update seldom reaches it."""


class NextSteps(NamedTuple):
    obs: Obs
    reward: Float[Array, "*batch"]
    discount: Float[Array, "*batch"]


class CriticOutputs(NamedTuple):
    """The critic's outputs at each step of a rollout."""

    returns: Atoms
    next_returns: Atoms
    bootstrap: Atoms
    """`next_returns` in the form that the head's targets bootstrap from."""


class RolloutTargets(NamedTuple):
    """A rollout's steps, each with its advantage and its target."""

    steps: PolicyBatch
    targets: Atoms
    minibatches: Int[Array, "updates batch"]
    after: NextSteps | None = None
    """For one-step targets, which each update recomputes from the current critic."""


class Dgae(eqx.Module):
    """The hyperparameters of an on-policy algorithm's critic."""

    gamma: Scalar
    trace_decay: Scalar | None
    """λ. If None, it is derived from the episode length."""
    min_gae_lambda: Scalar | None
    optimizer: Optimizer
    adaptive_lambda: bool = eqx.field(static=True)
    value_target: str = eqx.field(static=True)

    def init(self, model: StochasticActorCritic, policy_optimizer: Optimizer) -> LearnerState:
        """Return the initial state of `model`, whose policy `policy_optimizer` will update."""
        critic = CriticState(
            model.critic, self.optimizer.init(model.critic), ReturnScale.make_empty()
        )
        opt_state = policy_optimizer.init(model.actor)
        state = LearnerState(None, {CRITIC: critic}, opt_state, advantages=Moments.make_empty())
        if self.min_gae_lambda is not None:
            state = state._replace(shrinkage=TraceShrinkage.make_empty(model.actor))
        return state.replace_model(model)

    def prepare_samples(
        self, state: LearnerState, batch: Minibatches, schedule: Schedule, key: PRNGKeyArray
    ) -> tuple[LearnerState, RolloutTargets, Metrics]:
        """Compute normalized advantages and value targets, and update their running statistics."""
        assert state.advantages
        model, critic = state.model, state.critics[CRITIC]
        rollout = batch.rollout
        ratios = _compute_importance_ratios(model, rollout)
        per_step = self.compute_targets(model, rollout, key, schedule.episode_length, ratios)
        (advantages, targets, predicted), flat = _flatten_steps((per_step, rollout))
        valid = flat.valid.astype(jnp.float32) if ratios is None else flat.valid * ratios.ravel()
        weight, metrics = valid / jnp.maximum(jnp.mean(valid), TINY), {}
        advantages, short = advantages[:, 0], advantages[:, -1]
        if shrinkage := state.shrinkage:
            steps = PolicyBatch(flat.obs, flat.action, advantages - short, weight)
            shrinkage = shrinkage.add_rollout(model, steps)
            metrics["long_trace_weight"] = shrinkage.long_trace_weight
            advantages = short + shrinkage.long_trace_weight * (advantages - short)
        next_steps = None
        if self.value_target == "one_step":
            next_steps = NextSteps(
                flat.next_obs, flat.reward, jnp.where(flat.terminated, 0, self.gamma)
            )
        scale = critic.scale.extend_range(schedule.returns_seen).update_statistics(
            targets, valid, STATISTICS_WINDOW
        )
        recent = Moments.from_samples(advantages, valid)
        running = state.advantages.merge_with(
            recent._replace(mean=jnp.zeros(())), STATISTICS_WINDOW
        )
        # The floor keeps rounding errors from being amplified where all actions are equally good.
        std = jnp.sqrt(running.variance) + 1e-4 * scale.floored_std
        steps = PolicyBatch(flat.obs, flat.action, (advantages - recent.mean) / std, weight)
        critic = critic._replace(network=critic.network.rescale_outputs(scale), scale=scale)
        residual_var = Moments.from_samples(targets.mean() - predicted, valid).variance
        target_var = Moments.from_samples(targets.mean(), valid).variance
        metrics |= {
            "explained_variance": jnp.where(target_var > 0, 1 - residual_var / target_var, 0),
            "return_scale": scale.floored_std,
        }
        state = state._replace(critics={CRITIC: critic}, advantages=running, shrinkage=shrinkage)
        return state, RolloutTargets(steps, targets, batch.rows, next_steps), metrics

    def update_critic(
        self, state: LearnerState, samples: RolloutTargets, schedule: Schedule, key: PRNGKeyArray
    ) -> CriticUpdate:
        """Take a gradient step on each minibatch of `samples`."""
        inputs = state.policy.inputs
        critic_batch = CriticBatch(samples.steps.obs, samples.targets, samples.steps.weight)

        def make_batch(indices: Int[Array, "batch"], critic: Critic) -> CriticBatch:
            batch, next_steps = jax.tree.map(
                lambda column: column[indices], (critic_batch, samples.after)
            )
            if next_steps is None:
                return batch

            def compute_target(step: NextSteps, key: PRNGKeyArray) -> Atoms:
                _, z = critic.compute_bootstrap(inputs(step.obs), None, key)
                return z.select_row(0).apply_bellman_backup(step.reward, step.discount)

            keys = jax.random.split(jax.random.fold_in(key, indices[0]), len(indices))
            return batch._replace(target=jax.vmap(compute_target)(next_steps, keys))

        critic, indices = state.critics[CRITIC], samples.minibatches
        critic, _, metrics = fit_critic(
            self.optimizer, inputs, critic, indices, key, schedule.lr_scale, make_batch
        )
        return CriticUpdate({CRITIC: critic}, None, metrics)

    def compute_targets(
        self,
        model: StochasticActorCritic,
        rollout: Trajectory,
        key: PRNGKeyArray,
        episode_length: Scalar | None = None,
        ratios: Float[Array, "time envs"] | None = None,
    ) -> tuple[Float[Array, "time envs traces"], Atoms, Float[Array, "time envs"]]:
        """Return each step's advantages, value target and predicted mean return.

        The second advantage, if any, has a λ of at most `min_gae_lambda`.
        """
        split_in_three = jax.vmap(partial(jax.random.split, num=3), out_axes=1)
        level_keys, *keys = split_in_three(jax.random.split(key, rollout.reward.shape[1]))
        outputs = jax.vmap(partial(_evaluate_critic, model), (1, 0), 1)(rollout, level_keys)
        lambdas = self._compute_step_lambdas(rollout, outputs.next_returns, episode_length, ratios)
        compute_all = jax.vmap(partial(self._compute_env_targets, model), (1, 1, 1, 1, 0, 0), 1)
        advantages, targets = compute_all(rollout, outputs, *lambdas, *keys)
        return advantages, targets, outputs.returns.mean()

    def _compute_env_targets(
        self,
        model: StochasticActorCritic,
        rollout: Trajectory,
        outputs: CriticOutputs,
        gae_lambda: Float[Array, "time"],
        value_lambda: Float[Array, "time"],
        offset_key: PRNGKeyArray,
        mixing_key: PRNGKeyArray,
    ) -> tuple[Float[Array, "time traces"], Atoms]:
        returns, next_returns, bootstrap = outputs
        discounts = jnp.where(rollout.terminated, 0.0, self.gamma)
        continues = jnp.append(~rollout.first[1:], False)
        lambdas = gae_lambda[None]
        if self.min_gae_lambda is not None:
            lambdas = jnp.stack([gae_lambda, jnp.minimum(gae_lambda, self.min_gae_lambda)])
        compute_advantages = partial(
            compute_dgae,
            *(rollout.reward, discounts, continues, returns, next_returns),
            utilities=lambda z: jax.vmap(model.objective.compute_utilities)(z, rollout.obs),
        )
        advantages = jax.vmap(compute_advantages, out_axes=1)(lambdas)
        if self.value_target == "one_step":
            return advantages, jax.vmap(Atoms.apply_bellman_backup)(
                bootstrap, rollout.reward, discounts
            )
        offsets = jax.random.uniform(offset_key, discounts.shape)
        samples = jax.vmap(sample_stratified)(bootstrap, offsets)
        mask = model.critic.sample_lambda_mask(value_lambda[:, None], samples.shape, mixing_key)
        targets = compute_lambda_returns(rollout.reward, discounts, continues, samples, mask)
        return advantages, Atoms.from_samples(targets)

    def _compute_step_lambdas(
        self,
        rollout: Trajectory,
        next_returns: Atoms,
        episode_length: Scalar | None,
        ratios: Float[Array, "time envs"] | None,
    ) -> tuple[Float[Array, "time envs"], Float[Array, "time envs"]]:
        """Return each step's two λs. With `ratios` ρ, each is min(1, λρ) (Munos et al. 2016)."""
        gae_lambda, value_lambda = self._compute_lambdas(episode_length)
        if self.adaptive_lambda:
            discounts = jnp.where(rollout.terminated, 0.0, self.gamma)
            steps = _flatten_steps((discounts, next_returns, rollout.valid.astype(jnp.float32)))
            gae_lambda = adapt_lambda(gae_lambda, *steps).reshape(discounts.shape)
        next_rho = (
            jnp.ones(rollout.reward.shape) if ratios is None else jnp.roll(ratios, -1, axis=0)
        )
        return jnp.minimum(gae_lambda * next_rho, 1), jnp.minimum(value_lambda * next_rho, 1)

    def _compute_lambdas(self, episode_length: Scalar | None) -> tuple[Scalar, Scalar]:
        """Return λ for advantages and for value targets. A short bootstrap would lose the tails."""
        if self.trace_decay is not None:
            return self.trace_decay, self.trace_decay
        assert episode_length is not None
        rate = 1 / jnp.maximum(episode_length, 2)
        return 1 - jnp.sqrt(2 * rate), 1 - rate


def compute_rollout_log_probs(
    model: StochasticActorCritic, rollout: Trajectory
) -> Float[Array, "time envs"]:
    """Return the log-probability of each action in `rollout` under the policy of `model`."""
    steps = _flatten_steps((rollout.obs, rollout.action))
    return compute_log_probs(model.actor, model.inputs, *steps).reshape(rollout.reward.shape)


def _compute_importance_ratios(
    model: StochasticActorCritic, rollout: Trajectory
) -> Float[Array, "time envs"] | None:
    """Return π / μ for `model` and the behavior policy (decoupled PPO; Hilton et al. 2022)."""
    if LOG_PROB not in rollout.extras:
        return None
    ratios = jnp.exp(compute_rollout_log_probs(model, rollout) - rollout.extras[LOG_PROB])
    return jnp.minimum(ratios, MAX_IMPORTANCE_RATIO)


def _evaluate_critic(
    model: StochasticActorCritic, rollout: Trajectory, key: PRNGKeyArray
) -> CriticOutputs:
    """Evaluate the critic along one environment's `rollout`."""

    def evaluate_step(obs: Obs, key: PRNGKeyArray) -> tuple[Atoms, Atoms]:
        predicted, bootstrap = model.critic.compute_bootstrap(model.inputs(obs), None, key)
        return predicted.select_row(0), bootstrap.select_row(0)

    keys = jax.random.split(key, len(rollout.reward))
    returns, _ = jax.vmap(evaluate_step)(rollout.obs, keys)
    return CriticOutputs(returns, *jax.vmap(evaluate_step)(rollout.next_obs, keys))


def _flatten_steps(columns: Any) -> Any:
    """Merge the time and environment axes of `columns`."""
    return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), columns)
