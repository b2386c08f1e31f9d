"""A battery that trades against spiky prices."""

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from ogive.tasks.base import Task, clip_to_fraction

PRICES = (2, 0, 3)
"""The base price at night, at noon and in the evening. Only the noon price spikes."""
NOON, SPIKE_PROBABILITY, SPIKE_PRICE = 1, 0.1, 12
DAYS, CAPACITY = 2, 2


class Battery(Task):
    """Starts empty, and commits to its next charge before the price is known.

    The action is the target charge, as a fraction of capacity. The observation is the one-hot
    period and the current charge.
    """

    def __init__(self) -> None:
        self._periods = DAYS * len(PRICES)
        self.observation_space = spaces.Box(0, 1, (self._periods + 1,))
        self.action_space = spaces.Box(0, 1, (1,))

    def reset_state(self) -> None:
        self._charge = 0.0

    def get_observation(self) -> Float[np.ndarray, "7"]:
        return np.append(np.arange(self._periods) == self.time, self._charge).astype(np.float32)

    def apply_action(self, action: Float[np.ndarray, "1"]) -> tuple[float, bool]:
        previous_charge, self._charge = self._charge, clip_to_fraction(action)
        period = self.time % len(PRICES)
        is_spike = period == NOON and self.np_random.random() < SPIKE_PROBABILITY
        price = SPIKE_PRICE if is_spike else PRICES[period]
        return price * CAPACITY * (previous_charge - self._charge), self.time == self._periods - 1
