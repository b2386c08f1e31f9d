"""Buffers that sample sequences, for recurrent agents."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ogive.core.observations import PREVIOUS, SEQUENCE_INDEX
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Batch, Trajectory
from ogive.replay.buffer import Replay, Slots
from ogive.replay.n_step import Transform, keep_reward
from ogive.replay.rollout_buffer import RolloutBuffer
from ogive.replay.table import ReplayOptions, Table


def encode_previous_actions(
    action: Shaped[np.ndarray, "..."], follows: Bool[np.ndarray, "*batch time"]
) -> Float[np.ndarray, "*batch time previous"]:
    """Return the `PREVIOUS` observation entry for steps in chronological order."""
    shifted_actions = np.roll(action.reshape(*follows.shape, -1), 1, axis=-2)
    previous = np.concatenate([follows[..., None], shifted_actions], axis=-1, dtype=np.float32)
    previous[..., 0, 0] = 0
    return previous


@dataclasses.dataclass
class SequenceRollout(RolloutBuffer):
    """Concatenates the environments' steps, and shuffles whole sequences of them."""

    sequence_length: int

    def add(self, trajectory: Trajectory, first_stream: int = 0) -> None:
        def concatenate_envs(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: concatenate_envs(array) for name, array in column.items()}
            return column.swapaxes(0, 1).reshape(-1, 1, *column.shape[2:])

        first = trajectory.first.copy()
        first[0] = True
        sequence = Trajectory(*map(concatenate_envs, trajectory._replace(first=first)))
        sequence.obs[PREVIOUS] = encode_previous_actions(
            sequence.action[:, 0], ~sequence.first[:, 0]
        )[:, None]
        super().add(sequence)

    def _sample_batch_indices(
        self, steps: int, batch_size: int, epochs: int, rng: np.random.Generator
    ) -> Int[np.ndarray, "updates batch"]:
        length = self.sequence_length
        sequence_indices = super()._sample_batch_indices(
            math.ceil(steps / length), max(batch_size // length, 1), epochs, rng
        )
        rows = length * sequence_indices[..., None] + np.arange(length, dtype=np.int32)
        return rows.reshape(len(rows), -1) % steps


class SequenceTable(Table):
    """Samples the window around a transition, with the preceding steps for burn-in.

    Each transition's position in its window is uniform. See R2D2 (Kapturowski et al. 2019).
    """

    def sample_slots(
        self, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "updates batch time"], Float[np.ndarray, "updates batch 1"]]:
        """Return windows of slots, and the mean priority of the transitions in each."""
        anchors, length = super().sample_slots(shape, rng)[0], self._options.sequence_length
        slots = self._offset_slots(
            anchors, np.arange(length) - rng.integers(length, size=(*shape, 1))
        )
        is_stored = self._storage.is_sampleable.take(slots)
        priorities = (
            is_stored if self._priorities is None else self._priorities.get_priorities(slots)
        )
        return slots, priorities.sum(-1, keepdims=True) / is_stored.sum(-1, keepdims=True)

    def gather_batch(
        self, slots: Int[np.ndarray, "... time"], transform: Transform, n_step: int
    ) -> Batch:
        """Gather `slots`. An empty slot is padded with a transition of its window, at weight 0.

        A window with fewer transitions is sampled less often, so each of them has a higher weight.
        """
        storage, length = self._storage, self._options.sequence_length
        is_stored = storage.is_sampleable.take(slots)
        positions = np.where(is_stored, np.arange(length), is_stored.argmax(axis=-1, keepdims=True))
        batch, steps = self._gather_transitions(
            np.take_along_axis(slots, positions, -1), transform, n_step
        )
        batch.obs[SEQUENCE_INDEX] = (length + positions).astype(np.int32)
        batch.next_obs[SEQUENCE_INDEX] = (length + positions + steps).astype(np.int32)
        history_slots = self._offset_slots(
            slots[..., 0], np.arange(-length, length + self._options.n_step)
        )
        follows = np.roll(storage.is_sampleable.take(history_slots), 1, axis=-1)
        previous = encode_previous_actions(
            storage.steps["action"].take(history_slots, axis=0), follows
        )
        history = storage.get_observations(history_slots) | {PREVIOUS: previous}
        return batch._replace(
            weight=is_stored / is_stored.mean(axis=-1, keepdims=True), history=history
        )

    def update_priorities(
        self, slots: Int[np.ndarray, "n"], errors: Float[np.ndarray, "n"], return_scale: float
    ) -> None:
        is_stored = self._storage.is_sampleable.take(slots)
        super().update_priorities(slots[is_stored], errors[is_stored], return_scale)

    def _offset_slots(
        self, slots: Int[np.ndarray, "..."], steps: Int[np.ndarray, "... time"]
    ) -> Int[np.ndarray, "... time"]:
        return (slots[..., None] + steps * self._storage.streams) % self._storage.size


class SequenceReplay(Replay):
    """A replay buffer whose batches are concatenated windows."""

    table_class = SequenceTable

    def __init__(self, env_spec: EnvironmentSpec, options: ReplayOptions, *others: Any) -> None:
        window_count = math.ceil(options.batch_size / options.sequence_length)
        super().__init__(env_spec, dataclasses.replace(options, batch_size=window_count), *others)

    def sample_batches(
        self,
        updates: int,
        beta: float,
        rng: np.random.Generator,
        n_step: int | None = None,
        transform: Transform = keep_reward,
    ) -> tuple[Batch, Slots]:
        def flatten_windows(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: flatten_windows(array) for name, array in column.items()}
            return column.reshape(updates, -1, *column.shape[3:])

        (*steps, history), slots = super().sample_batches(updates, beta, rng, n_step, transform)
        return Batch(*map(flatten_windows, steps))._replace(history=history), flatten_windows(slots)
