"""Behavior cloning: supervised learning of the baseline's actions, on a growing dataset."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ogive.algorithms.optimizers import Optimizer, OptState
from ogive.core.observations import PREVIOUS, Observations, concatenate_batches
from ogive.core.trajectory import Trajectory
from ogive.networks.compilation import disable_x64, jit
from ogive.networks.inputs import Obs
from ogive.networks.models import Model
from ogive.networks.modules import copy_statistics, replace_fields
from ogive.replay.sequences import encode_previous_actions

BATCH_SIZE, MAX_UPDATES_PER_CALL, MAX_CALL_BYTES = 256, 50, 2**26


class Cloner:
    """Fits the policy of `model` with `optimizer`, on sequences of `sequence_length` steps."""

    def __init__(self, model: Model, optimizer: Optimizer, sequence_length: int) -> None:
        self.model, self._optimizer, self._length = model, optimizer, sequence_length
        with disable_x64():
            self._opt_state = optimizer.init(getattr(model, model.policy_field))
        self._parts: list[tuple[Observations, np.ndarray]] = []

    def add_rollout(self, trajectory: Trajectory, labels: np.ndarray) -> None:
        """Add the valid steps of `trajectory` with their `labels`, one environment at a time."""
        valid, follows = trajectory.valid.T, ~trajectory.first.T
        obs = {name: column.swapaxes(0, 1)[valid] for name, column in trajectory.obs.items()}
        if self.model.recurrent_torsos:
            obs[PREVIOUS] = encode_previous_actions(trajectory.action.swapaxes(0, 1), follows)[
                valid
            ]
        self._parts.append((obs, labels.swapaxes(0, 1)[valid]))

    def fit_policy(self, update_count: int, rng: np.random.Generator, *, anneal: bool) -> float:
        """Take about `update_count` gradient steps, and return the last loss.

        With `anneal`, the learning rate falls linearly to 0.
        """
        obs, labels = map(concatenate_batches, zip(*self._parts, strict=True))
        self._parts = [(obs, labels)]
        batch_bytes = BATCH_SIZE * sum(column[0].nbytes for column in obs.values())
        size = int(np.clip(MAX_CALL_BYTES // batch_bytes, 1, MAX_UPDATES_PER_CALL))
        call_count = math.ceil(update_count / size)
        shape = (size, -(-BATCH_SIZE // self._length), 1)
        for call in range(call_count):
            starts = rng.integers(len(labels), size=shape)
            rows = (starts + np.arange(self._length)).reshape(size, -1) % len(labels)
            batches = {name: column[rows] for name, column in obs.items()}, labels[rows]
            lr_scale = np.float32(1 - anneal * call / call_count)
            self.model, self._opt_state, loss = _take_steps(
                self._optimizer, self.model, self._opt_state, batches, lr_scale
            )
        return float(loss)


@jit
def _take_steps(
    optimizer: Optimizer, model: Model, opt_state: OptState, batches: Any, lr_scale: Any
) -> tuple[Model, OptState, Float[Array, ""]]:
    field = model.policy_field

    def compute_loss(network: Any, obs: Obs, labels: Array) -> tuple[Array, Any]:
        clone = replace_fields(model, **{field: network})
        obs, torso = clone.policy_torso.precompute_features(clone.inputs, obs, None, None)
        updated = eqx.tree_at(lambda each: each.policy_torso, clone, torso)
        return jax.vmap(clone.compute_cloning_loss)(obs, labels).mean(), getattr(updated, field)

    def scan_step(carry: tuple[Any, OptState], batch: Any) -> tuple[Any, Array]:
        (loss, updated), gradient = jax.value_and_grad(compute_loss, has_aux=True)(carry[0], *batch)
        network, opt_state = optimizer.step(*carry, gradient, lr_scale)
        return (copy_statistics(network, updated), opt_state), loss

    start = getattr(model, field), opt_state
    (network, opt_state), losses = jax.lax.scan(scan_step, start, batches)
    return replace_fields(model, **{field: network}), opt_state, losses.mean()
