"""Stored transitions, and their sampling probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import ACTOR_ERROR, EXPLORED, Batch, Trajectory
from ogive.replay.n_step import Transform, compute_n_step_transitions
from ogive.replay.priorities import Priorities
from ogive.replay.storage import Storage

MAX_CANDIDATES = 2**20


@dataclass(frozen=True)
class ReplayOptions:
    buffer_size: int
    batch_size: int
    updates_per_call: int
    n_step: int
    gamma: float
    samples_by_priority: bool
    priority_alpha: float
    priority_beta: float
    priority_epsilon: float
    demonstrations: str | None
    demo_priority_bonus: float
    sequence_length: int = 1
    n_step_share: float = 1.0
    """After this fraction of training, windows have one step."""


class Table:
    def __init__(
        self,
        env_spec: EnvironmentSpec,
        options: ReplayOptions,
        size: int,
        streams: int,
        bonus: float = 0.0,
    ) -> None:
        self._options, self._storage = options, Storage(env_spec, size, streams)
        alpha, epsilon = options.priority_alpha, options.priority_epsilon + bonus
        self._priorities = (
            Priorities(self._storage, alpha, epsilon) if options.samples_by_priority else None
        )

    def __len__(self) -> int:
        return self._storage.count

    @property
    def total_priority(self) -> float:
        """The sum of the priorities, which are all 1 under uniform sampling."""
        return len(self) if self._priorities is None else self._priorities.total

    def add(self, trajectory: Trajectory, first_stream: int) -> None:
        changed = self._storage.add(trajectory, first_stream)
        if self._priorities is not None:
            self._priorities.reset_priorities(changed)

    def sample_slots(
        self, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "updates batch"], Float[np.ndarray, "updates batch"]]:
        """Return slots sampled with replacement, and their priorities."""
        if self._priorities is not None:
            return self._priorities.sample_slots(shape, rng)
        # Rejection sampling: some slots in use hold no transition.
        sample_count, extent = shape[0] * shape[1], self._storage.extent
        candidate_count = min(int(1.1 * sample_count * extent / len(self)) + 16, MAX_CANDIDATES)
        slots = np.empty(0, np.int64)
        while len(slots) < sample_count:
            candidates = rng.integers(extent, size=candidate_count)
            slots = np.concatenate(
                [slots, candidates[self._storage.is_sampleable.take(candidates)]]
            )
        return slots[:sample_count].reshape(shape), np.ones(shape)

    def gather_batch(
        self, slots: Int[np.ndarray, "..."], transform: Transform, n_step: int
    ) -> Batch:
        """Return the n-step transitions that start at `slots`, without weights."""
        return self._gather_transitions(slots, transform, n_step)[0]

    def _gather_transitions(
        self, slots: Int[np.ndarray, "..."], transform: Transform, n_step: int
    ) -> tuple[Batch, Int[np.ndarray, "..."]]:
        """Return the transitions, and the number of steps that each spans."""
        storage, gamma = self._storage, self._options.gamma
        rewards, discount, steps = compute_n_step_transitions(
            storage, slots, n_step, gamma, transform
        )
        both = storage.get_observations(
            np.stack([slots, (slots + steps * storage.streams) % storage.size])
        )
        obs, next_obs = ({name: pair[side] for name, pair in both.items()} for side in (0, 1))
        action = storage.steps["action"].take(slots, axis=0)
        names = storage.extras.keys() - {EXPLORED, ACTOR_ERROR}
        extras = {name: storage.extras[name].take(slots, axis=0) for name in names}
        return Batch(obs, action, rewards, discount, next_obs, None, extras), steps

    def update_priorities(
        self, slots: Int[np.ndarray, "n"], errors: Float[np.ndarray, "n"], return_scale: float
    ) -> None:
        if self._priorities is not None:
            self._priorities.update_priorities(slots, errors, return_scale)

    def get_state(self) -> dict[str, Any]:
        state = {"storage": self._storage.get_state()}
        if self._priorities is not None:
            state["priorities"] = self._priorities.get_state()
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        moves = self._storage.restore_state(state["storage"])
        if self._priorities is not None:
            self._priorities.restore_state(state.get("priorities"), moves)
