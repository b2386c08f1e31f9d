"""A chain MDP that requires deep exploration (Osband et al. 2016)."""

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from ogive.tasks.base import Task


class Chain(Task):
    """From the second state, go left (0) or right (1), for `length` + 9 steps.

    Going left in the first state pays 0.001, and going right in the last pays 1.
    """

    def __init__(self, length: int = 40) -> None:
        self._length = length
        self.observation_space, self.action_space = spaces.Box(0, 1, (length,)), spaces.Discrete(2)

    def reset_state(self) -> None:
        self._state = 1

    def get_observation(self) -> Float[np.ndarray, "length"]:
        return (np.arange(self._length) <= self._state).astype(np.float32)

    def apply_action(self, action: int) -> tuple[float, bool]:
        next_state = self._state + (1 if action else -1)
        self._state = min(max(next_state, 0), self._length - 1)
        return {-1: 0.001, self._length: 1}.get(next_state, 0), False

    def is_truncated(self) -> bool:
        return self.time >= self._length + 9
