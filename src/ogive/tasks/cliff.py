"""A short, slippery path along a cliff's edge, and a slow, safe one inland.

row 1   ~ ~ ~ ~ ~ ~     rough ground: a step from it costs 2
row 0   S / / / / G     the edge: a step that ends on a / falls with probability 0.05
"""

import numpy as np
from gymnasium import spaces

from ogive.tasks.base import Task

ROWS, COLUMNS = 2, 6
SLIP_PROBABILITY, GOAL_REWARD = 0.05, 20
MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))
"""Up, right, down and left."""


class SlipperyCliff(Task):
    """A step from the edge costs 1. The goal pays 20, and a fall ends the episode without it."""

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([ROWS, COLUMNS])
        self.action_space = spaces.Discrete(len(MOVES))

    def reset_state(self) -> None:
        self._row = self._column = 0

    def get_observation(self) -> object:
        return np.array([self._row, self._column])

    def apply_action(self, action: int) -> tuple[float, bool]:
        cost, (up, right) = 1 + self._row, MOVES[action]
        self._row = min(max(self._row + up, 0), ROWS - 1)
        self._column = min(max(self._column + right, 0), COLUMNS - 1)
        if (self._row, self._column) == (0, COLUMNS - 1):
            return GOAL_REWARD - cost, True
        return (
            -cost,
            self._row == 0 and self._column > 0 and self.np_random.random() < SLIP_PROBABILITY,
        )
