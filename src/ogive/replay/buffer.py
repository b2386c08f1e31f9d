"""The replay buffer of off-policy agents."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from ogive.core.errors import OgiveError
from ogive.core.observations import concatenate_batches
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import DEMONSTRATED, Batch, Trajectory
from ogive.processes.memory import check_buffer_memory
from ogive.replay import priorities
from ogive.replay.columns import get_slot_bytes
from ogive.replay.demonstrations import Demonstrations
from ogive.replay.n_step import Transform, keep_reward
from ogive.replay.source import DataSource
from ogive.replay.table import ReplayOptions, Table

OFFLINE_PREFIX = "only "
"""Prefixes the saved name of a dataset that an agent learns from offline."""

Slots = Int[np.ndarray, "updates batch"]
"""A batch's indices, valid until the next `add`. A demonstration's slot s is ~s."""


class Replay(DataSource):
    """Each environment's latest transitions, and any demonstrations, which are never evicted."""

    table_class: ClassVar[type[Table]] = Table

    def __init__(
        self,
        env_spec: EnvironmentSpec,
        options: ReplayOptions,
        streams: int,
        read_demonstrations: Callable[[], Demonstrations] | None = None,
    ) -> None:
        self._env_spec, self._options = env_spec, options
        check_buffer_memory(options.buffer_size, self._get_slot_bytes(env_spec))
        self._experience = self.table_class(env_spec, options, options.buffer_size, streams)
        self._read_demonstrations, self._name = read_demonstrations, options.demonstrations
        self.demonstrations: Table | None = None

    def __len__(self) -> int:
        return len(self._experience) + len(self.demonstrations or ())

    def add(self, trajectory: Trajectory, first_stream: int = 0) -> None:
        self._experience.add(trajectory, first_stream)

    def preload_demonstrations(self) -> Iterator[Trajectory]:
        if self._read_demonstrations and self.demonstrations is None:
            table = self.allocate_demonstrations((episodes := self._read_demonstrations()).slots)
            for episode in episodes:
                table.add(episode, 0)
                yield episode

    def allocate_demonstrations(self, slots: int) -> Table:
        """Allocate the demonstrations. Frame stacks are stored whole: their padding may differ."""
        whole = dataclasses.replace(self._env_spec, stacked_frames=0)
        check_buffer_memory(slots, self._get_slot_bytes(whole), "Give demonstrations of")
        bonus = self._options.demo_priority_bonus
        self.demonstrations = self.table_class(whole, self._options, slots, 1, bonus)
        return self.demonstrations

    def sample(
        self, progress: float, rng: np.random.Generator, transform: Transform = keep_reward
    ) -> tuple[Batch, Slots]:
        options = self._options
        beta = options.priority_beta + (1 - options.priority_beta) * progress
        n_step = 1 if progress > options.n_step_share else options.n_step
        return self.sample_batches(options.updates_per_call, beta, rng, n_step, transform)

    def sample_batches(
        self,
        updates: int,
        beta: float,
        rng: np.random.Generator,
        n_step: int | None = None,
        transform: Transform = keep_reward,
    ) -> tuple[Batch, Slots]:
        """Return a batch for each update, with importance weights scaled to a maximum of 1."""
        if not len(self):
            raise OgiveError("Replay holds no transition to learn from. Raise learning_starts.")
        shape, n_step = (updates, self._options.batch_size), n_step or self._options.n_step
        if self.demonstrations is None:
            slots, probabilities = self._experience.sample_slots(shape, rng)
            batch = self._experience.gather_batch(slots, transform, n_step)
        else:
            batch, slots, probabilities = self._sample_both_tables(
                self.demonstrations, shape, rng, n_step, transform
            )
        weight = (probabilities.min(axis=1, keepdims=True) / probabilities) ** beta
        weight = weight if batch.weight is None else weight * batch.weight
        return batch._replace(weight=weight.astype(np.float32)), slots

    def update_priorities(
        self, slots: Slots, errors: Float[np.ndarray, "updates batch"], return_scale: float
    ) -> None:
        own = slots >= 0
        self._experience.update_priorities(slots[own], errors[own], return_scale)
        if self.demonstrations is not None:
            self.demonstrations.update_priorities(~slots[~own], errors[~own], return_scale)

    def get_state(self) -> dict[str, Any]:
        """Return views of the rows in use, which must be saved before the buffer changes."""
        if self.demonstrations is None:
            return self._experience.get_state()
        demos = self.demonstrations.get_state() | {"name": self._name}
        return self._experience.get_state() | {"demonstrations": demos}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, from any replay buffer whose transitions fit in this one."""
        self._experience.restore_state(state)
        demos = state.get("demonstrations")
        name = self._options.demonstrations
        # The dataset of an offline agent is kept, unless another is given.
        if demos and (
            demos["name"] == name or (name is None and demos["name"].startswith(OFFLINE_PREFIX))
        ):
            self._name = demos["name"]
            self.allocate_demonstrations(demos["storage"]["rows"]).restore_state(demos)

    def _sample_both_tables(
        self,
        demonstrations: Table,
        shape: tuple[int, int],
        rng: np.random.Generator,
        n_step: int,
        transform: Transform,
    ) -> tuple[Batch, Slots, Float[np.ndarray, "updates batch"]]:
        """Sample from both tables, as if they were one."""
        share = demonstrations.total_priority / (
            demonstrations.total_priority + self._experience.total_priority
        )
        order = rng.permutation(shape[0] * shape[1]).reshape(shape)
        demos = rng.binomial(order.size, share)
        parts = []
        for table, count in ((demonstrations, demos), (self._experience, order.size - demos)):
            if count:
                (slots,), (probabilities,) = table.sample_slots((1, count), rng)
                marked = slots if table is self._experience else ~slots
                batch = table.gather_batch(slots, transform, n_step)
                batch.extras[DEMONSTRATED] = marked < 0
                parts.append((*batch, marked, probabilities))

        def shuffle_column(columns: Any) -> Any:
            whole = None if columns[0] is None else concatenate_batches(columns)
            if isinstance(whole, dict):
                return {name: array[order] for name, array in whole.items()}
            return None if whole is None else whole[order]

        *fields, slots, probabilities = map(shuffle_column, zip(*parts, strict=True))
        return Batch(*fields), slots, probabilities

    def _get_slot_bytes(self, env_spec: EnvironmentSpec) -> int:
        return get_slot_bytes(env_spec) + priorities.SLOT_BYTES * self._options.samples_by_priority
