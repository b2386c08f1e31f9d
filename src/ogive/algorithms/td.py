"""The off-policy critic's update: n-step targets from a target network, then gradient steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PRNGKeyArray, Shaped

from ogive.algorithms.base import CriticState, CriticUpdate, LearnerState, Schedule
from ogive.algorithms.critic import CriticBatch, compute_sample_loss, fit_critic
from ogive.algorithms.optimizers import Optimizer
from ogive.algorithms.priorities import LearningPriority, compute_effective_sample_size
from ogive.algorithms.relabeling import relabel_budgets
from ogive.core.trajectory import DEMONSTRATED, EXPLORED, Batch, Trajectory
from ogive.distributions.advantages import compute_n_step_returns
from ogive.distributions.atoms import Atoms, Scalar
from ogive.distributions.scale import ReturnScale
from ogive.networks.heads.base import HeadLoss, Metrics
from ogive.networks.inputs import Obs
from ogive.networks.modules import replace_fields
from ogive.networks.torso import BatchNormExtraInputs

SCALE_WINDOW = 100_000
"""The number of recent samples in the returns' running standard deviation."""

Bootstrap = Callable[[Any, Any, Obs, PRNGKeyArray], Atoms]
"""Maps the online model, the target model and an observation to the return's distribution."""
NextReturns = Callable[[Batch, Key[Array, "batch"]], tuple[Atoms, BatchNormExtraInputs | None]]
"""Maps a minibatch to its bootstrap distributions, and any extra inputs for batch normalization."""
AuxiliaryLoss = Callable[[CriticBatch, Atoms, Scalar], tuple[Array, Metrics]]
"""Maps a minibatch, the critic's predictions and the returns' scale to a loss and its metrics."""


class TdUpdate(eqx.Module):
    """The hyperparameters of one off-policy critic."""

    gamma: Scalar
    optimizer: Optimizer
    learning_priority: LearningPriority | None
    n_step: int = eqx.field(static=True)
    samples_by_priority: bool = eqx.field(static=True)

    def init(self, network: Any) -> CriticState:
        """Return the initial state of the critic `network`, which is also its own target."""
        return CriticState(network, self.optimizer.init(network), ReturnScale.make_empty(), network)

    def __call__(
        self,
        state: LearnerState,
        name: str,
        batch: Batch,
        schedule: Schedule,
        key: PRNGKeyArray,
        compute_next_returns: NextReturns,
        auxiliary_losses: Sequence[AuxiliaryLoss] = (),
    ) -> CriticUpdate:
        """Update the critic `name` on each minibatch of `batch`, and then its target network."""
        critic, (target_key, loss_key) = state.critics[name], jax.random.split(key)
        batch = self.relabel_budgets(state, name, batch, jax.random.fold_in(target_key, 2**30))

        def compute_targets(row: tuple[Batch, Key[Array, "batch"]]) -> Any:
            z, extra_inputs = compute_next_returns(*row)
            return jax.vmap(Atoms.apply_bellman_backup)(
                z, row[0].reward, row[0].discount
            ), extra_inputs

        keys = jax.random.split(target_key, batch.reward.shape)
        targets, extra_inputs = jax.lax.map(compute_targets, (batch, keys))
        critic = _update_return_scale(critic, targets, schedule.returns_seen)
        samples = make_critic_batch(state.policy, batch.obs, batch.action, targets)._replace(
            weight=batch.weight,
            extras=batch.extras,
            history=batch.history,
            extra_inputs=extra_inputs,
        )
        loss = partial(self._compute_loss, critic.scale.floored_std, auxiliary_losses)
        inputs, lr_scale = state.policy.inputs, schedule.lr_scale
        critic, errors, metrics = fit_critic(
            self.optimizer, inputs, critic, samples, loss_key, lr_scale, batch_loss=loss
        )
        critic = critic._replace(target=update_target(critic.target, critic.network, schedule))
        metrics |= {
            "return_scale": critic.scale.floored_std,
            "mean_target": jnp.mean(targets.mean()),
        }
        if DEMONSTRATED in batch.extras:
            metrics["demo_share"] = jnp.mean(batch.extras[DEMONSTRATED])
        return CriticUpdate({name: critic}, errors if self.samples_by_priority else None, metrics)

    def relabel_budgets(
        self, state: LearnerState, name: str, batch: Batch, key: PRNGKeyArray
    ) -> Batch:
        """Return `batch` at CVaR budgets near the returns that the critic `name` predicts."""
        if self.n_step > 1:  # the later actions of an n-step window depend on its stored budget
            return batch
        critic = state.critics[name]
        model = replace_fields(state.model, critic=critic.network)
        return relabel_budgets(batch, model, critic.scale.floored_std, key)

    def compute_errors(
        self, bootstrap: Bootstrap, model: Any, trajectory: Trajectory, key: PRNGKeyArray
    ) -> Float[Array, "time envs"]:
        """Return the TD errors of a new `trajectory`, with `model` as its own target network.

        Its n-step windows are those that replay would form at once, so its end truncates them.
        """

        def compute_for_env(steps: Trajectory, key: PRNGKeyArray) -> Float[Array, "time"]:
            target_keys, loss_keys = jax.random.split(key, (2, len(steps.reward)))
            next_returns = jax.vmap(partial(bootstrap, model, model))(steps.next_obs, target_keys)
            discounts = jnp.where(steps.terminated, 0.0, self.gamma)
            boundaries = steps.first | steps.extras.get(EXPLORED, False)
            continues = jnp.append(~boundaries[1:], False)
            targets = compute_n_step_returns(
                steps.reward, discounts, continues, next_returns, self.n_step
            )
            critic_batch = make_critic_batch(model, steps.obs, steps.action, targets)
            loss = partial(compute_sample_loss, model.inputs, model.critic)
            return jax.vmap(loss)(critic_batch, loss_keys)[1].error

        keys = jax.random.split(key, trajectory.reward.shape[1])
        return jax.vmap(compute_for_env, (1, 0), 1)(trajectory, keys)

    def _compute_loss(
        self,
        return_scale: Scalar,
        auxiliary_losses: Sequence[AuxiliaryLoss],
        batch: CriticBatch,
        predicted: Atoms,
        losses: HeadLoss,
    ) -> tuple[Float[Array, ""], Metrics]:
        weight, metrics = batch.weight, {}
        assert weight is not None
        if self.learning_priority is not None:
            taken = jnp.zeros(len(weight), int) if batch.choice is None else batch.choice
            weight *= self.learning_priority(
                jax.vmap(Atoms.select_row)(predicted, taken), return_scale
            )
        if self.learning_priority is not None or self.samples_by_priority:
            metrics["effective_sample_size"] = compute_effective_sample_size(weight)
        loss = jnp.mean(weight * losses.loss)
        for compute_auxiliary_loss in auxiliary_losses:
            auxiliary_loss, new_metrics = compute_auxiliary_loss(batch, predicted, return_scale)
            loss, metrics = loss + auxiliary_loss, metrics | new_metrics
        return loss, metrics


def init_off_policy_state(
    model: Any, critics: dict[str, CriticState], policy_opt_state: Any = None
) -> LearnerState:
    """Return the state of `model` and its `critics`, with the policy as its own target."""
    state = LearnerState(None, critics, policy_opt_state).replace_model(model)
    return state._replace(target_policy=state.policy)


def bootstrap_from_target(bootstrap: Bootstrap, state: LearnerState) -> NextReturns:
    """Return `bootstrap` for a minibatch, with the recurrent state of the target networks."""
    model, target = state.model, state.target_model

    def compute_next_returns(batch: Batch, keys: Key[Array, "batch"]) -> tuple[Atoms, None]:
        obs = target.unroll_recurrent_state(batch.next_obs, batch.history)
        return jax.vmap(partial(bootstrap, model, target))(obs, keys), None

    return compute_next_returns


def select_anchor_actions(anchor: Any, batch: Batch) -> Shaped[Array, "batch ..."]:
    """Return the deterministic actions of `anchor` on one minibatch, with its own memory."""
    obs = anchor.unroll_recurrent_state(batch.obs, batch.history)
    return jax.vmap(anchor.select_greedy_action)(obs)


def make_critic_batch(
    model: Any, obs: Obs, action: Shaped[Array, "..."], targets: Atoms
) -> CriticBatch:
    """Return the samples with `action` as an output of the critic of `model`, or as its input."""
    if model.compares_actions:
        return CriticBatch(obs, targets, choice=model.actions.to_index(action))
    return CriticBatch(obs, targets, action=action)


def update_target[T](target: T, online: T, schedule: Schedule) -> T:
    """Return `target` after a Polyak step towards `online`."""
    return jax.tree.map(lambda old, new: old + schedule.polyak * (new - old), target, online)


def update_target_policy(state: LearnerState, schedule: Schedule) -> LearnerState:
    """Return `state` after a Polyak step of its target policy."""
    target = replace_fields(state.target_policy, inputs=state.policy.inputs)
    return state._replace(target_policy=update_target(target, state.policy, schedule))


def _update_return_scale(
    critic: CriticState, targets: Atoms, returns_seen: Float[Array, "2"]
) -> CriticState:
    """Update the statistics of returns, and rescale both networks so that they predict the same."""
    flat = jax.tree.map(lambda column: column.reshape(-1, column.shape[-1]), targets)
    weights = jnp.ones(len(flat.values))
    scale = critic.scale.extend_range(returns_seen).update_statistics(flat, weights, SCALE_WINDOW)
    network, target = critic.network.rescale_outputs(scale), critic.target.rescale_outputs(scale)
    return critic._replace(network=network, target=target, scale=scale)
