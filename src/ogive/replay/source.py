"""The interface between a trainer and its replay or rollout buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from ogive.core.trajectory import Trajectory
from ogive.replay.n_step import Transform, keep_reward


class DataSource(ABC):
    """Stores trajectories, and samples batches."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of transitions that can be sampled."""

    @abstractmethod
    def add(self, trajectory: Trajectory, first_stream: int = 0) -> None:
        """Store `trajectory`. Each environment has a stream, numbered from `first_stream`."""

    @abstractmethod
    def sample(
        self, progress: float, rng: np.random.Generator, transform: Transform = keep_reward
    ) -> tuple[Any, Any]:
        """Return a batch for one learner call, and its indices. `progress` is from 0 to 1."""

    def update_priorities(
        self, slots: Any, errors: Float[np.ndarray, "..."], return_scale: float
    ) -> None:
        """Set priorities from unweighted `errors`. They and `return_scale` use reward units."""
        del slots, errors, return_scale

    def preload_demonstrations(self) -> Iterator[Trajectory]:
        """Store and yield the prerecorded episodes, unless they are already stored."""
        return iter(())

    def get_state(self) -> dict[str, Any] | None:
        return None

    def restore_state(self, state: Any) -> None:
        del state
