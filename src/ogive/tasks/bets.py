"""Choices between a certain reward (action 0) and a gamble."""

import numpy as np
from gymnasium import spaces

from ogive.tasks.base import Task


class Bet(Task):
    """A certain 0.5, or a bet that pays `loss` with probability `chance` and otherwise 1.

    The payment, times `scale`, comes `delay` steps after the choice. Actions meanwhile do nothing.
    """

    def __init__(
        self, loss: float = -2, chance: float = 0.1, scale: float = 1, delay: int = 0
    ) -> None:
        self._loss, self._chance, self._scale, self._delay = loss, chance, scale, delay
        self.observation_space = spaces.MultiDiscrete([delay + 2, 2])
        self.action_space = spaces.Discrete(2)

    def reset_state(self) -> None:
        self._betting = 0

    def get_observation(self) -> object:
        return np.array([self.time, self._betting])

    def apply_action(self, action: int) -> tuple[float, bool]:
        if self.time == 0:
            self._betting = int(action)
        if self.time < self._delay:
            return 0, False
        payoff = self._loss if self.np_random.random() < self._chance else 1
        return self._scale * (payoff if self._betting else 0.5), True


class Coin(Task):
    """An unobserved coin flip pays 0 or 10. Then choose 0, or a 50/50 gamble on +3 or -2."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Discrete(3), spaces.Discrete(2)

    def apply_action(self, action: int) -> tuple[float, bool]:
        heads = self.np_random.random() < 0.5
        if self.time == 0:
            return 10 * heads, False
        return (3 if heads else -2) * int(action), True
