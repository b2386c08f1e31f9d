"""The rollout buffer, which an on-policy learner uses for a few epochs and then discards."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from ogive.core.trajectory import Minibatches, Trajectory
from ogive.replay.n_step import Transform, keep_reward
from ogive.replay.source import DataSource


@dataclass
class RolloutBuffer(DataSource):
    """A rollout of k² times `usual_steps` gets as many updates, on batches of k times the size."""

    batch_size: int
    n_epochs: int
    usual_steps: int

    def __post_init__(self) -> None:
        self._rollout: Trajectory | None = None

    def __len__(self) -> int:
        return 0 if self._rollout is None else self._rollout.reward.size

    def add(self, trajectory: Trajectory, first_stream: int = 0) -> None:
        self._rollout = trajectory

    def sample(
        self, progress: float, rng: np.random.Generator, transform: Transform = keep_reward
    ) -> tuple[Minibatches, None]:
        steps, rollout, self._rollout = len(self), self._rollout, None
        assert rollout
        growth = max(math.isqrt(steps // self.usual_steps), 1)
        rows = self._sample_batch_indices(
            steps, growth * self.batch_size, max(self.n_epochs // growth, 1), rng
        )
        reward = transform(rollout.reward, rollout.terminated)
        return Minibatches(rollout.replace_reward(reward), rows), None

    def _sample_batch_indices(
        self, steps: int, batch_size: int, epochs: int, rng: np.random.Generator
    ) -> Int[np.ndarray, "updates batch"]:
        """Return each epoch's shuffled row indices, in equal batches of at least `batch_size`."""
        batch_count = max(steps // batch_size, 1)
        size = steps // batch_count
        rows = np.tile(np.arange(steps, dtype=np.int32), (epochs, 1))
        return rng.permuted(rows, axis=1)[:, : batch_count * size].reshape(-1, size)
