"""Regression of a critic on target distributions, shared by all algorithms."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ogive.algorithms.base import CriticState
from ogive.algorithms.optimizers import Optimizer, OptState
from ogive.distributions.atoms import Atoms
from ogive.networks.heads.base import HeadLoss, Metrics
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.modules import copy_statistics
from ogive.networks.torso import BatchNormExtraInputs
from ogive.networks.weight_noise import apply_training_noise


class CriticBatch(NamedTuple):
    obs: Obs
    target: Atoms
    weight: Float[Array, "*batch"] | None = None
    choice: Int[Array, "*batch"] | None = None
    """The index of the head's output to train, if it has several."""
    action: Float[Array, "*batch action"] | None = None
    """The action input, for a state-action critic."""
    extras: dict[str, Shaped[Array, "..."]] = {}  # noqa: RUF012
    history: Obs | None = None
    """The sequences that contain the observations, unless `obs` holds whole sequences."""
    extra_inputs: BatchNormExtraInputs | None = None


BatchLoss = Callable[[CriticBatch, Atoms, HeadLoss], tuple[Array, Any]]
"""Maps each example's prediction and loss to the batch's loss and metrics."""


def _compute_weighted_loss(
    batch: CriticBatch, predicted: Atoms, losses: HeadLoss
) -> tuple[Array, Any]:
    assert batch.weight is not None
    return jnp.mean(batch.weight * losses.loss), {}


def compute_sample_loss(
    inputs: ObservationNormalizer, critic: Any, example: CriticBatch, key: PRNGKeyArray
) -> tuple[Atoms, HeadLoss]:
    choice = 0 if example.choice is None else example.choice
    return critic.compute_loss(inputs(example.obs), example.action, choice, example.target, key)


def fit_critic(
    optimizer: Optimizer,
    inputs: ObservationNormalizer,
    state: CriticState,
    batches: Any,
    key: PRNGKeyArray,
    lr_scale: Float[Array, ""],
    make_batch: Callable[[Any, Any], CriticBatch] = lambda batch, critic: batch,
    batch_loss: BatchLoss = _compute_weighted_loss,
) -> tuple[CriticState, Float[Array, "updates batch"], Metrics]:
    """Take a gradient step for each entry on the first axis of `batches`.

    `make_batch` takes an entry and the critic before that step. Return the new state, each
    example's unweighted error before its step, and metrics.
    """

    def compute_loss(critic: Any, batch: CriticBatch, key: PRNGKeyArray) -> tuple[Array, Any]:
        critic = apply_training_noise(critic, jax.random.fold_in(key, len(batch.target.values)))
        keys = jax.random.split(key, len(batch.target.values))
        context = batch.history, batch.extra_inputs
        obs, critic = critic.precompute_features(inputs, batch.obs, batch.action, *context)
        batch = batch._replace(obs=obs, history=None)
        predicted, losses = jax.vmap(partial(compute_sample_loss, inputs, critic))(batch, keys)
        value, metrics = batch_loss(batch, predicted, losses)
        return value, (losses, metrics, critic)

    def scan_step(carry: tuple[Any, OptState], row: tuple[Any, PRNGKeyArray]) -> tuple[Any, Any]:
        batch, key = row
        (value, (losses, metrics, updated)), gradient = jax.value_and_grad(
            compute_loss, has_aux=True
        )(carry[0], make_batch(batch, carry[0]), key)
        metrics = jax.tree.map(jnp.mean, {"value_loss": value, **losses.metrics, **metrics})
        critic, opt_state = optimizer.step(*carry, gradient, lr_scale)
        return (copy_statistics(critic, updated), opt_state), (losses.error, metrics)

    keys = jax.random.split(key, len(jax.tree.leaves(batches)[0]))
    start = state.network, state.opt_state
    (critic, opt_state), (errors, metrics) = jax.lax.scan(scan_step, start, (batches, keys))
    state = state._replace(network=critic, opt_state=opt_state)
    return state, errors, jax.tree.map(jnp.mean, metrics)
