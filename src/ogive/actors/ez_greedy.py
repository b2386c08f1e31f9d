"""Temporally extended random actions until the first reward (εz-greedy; Dabney et al. 2021)."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ogive.core.trajectory import Trajectory

ZETA_EXPONENT = 2.0
"""A sample is repeated for n steps with probability proportional to 1 / n^ZETA_EXPONENT."""
MAX_DURATION = 256


class EzGreedy:
    """Repeats random actions, since independent ones cancel out and rarely explore far."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self._rng, self._rewards = rng, np.zeros(0, np.float32)
        self._draws, self._steps_left = np.zeros(shape, np.float32), np.zeros(shape[0], int)

    def repeat_noise(
        self, noise: Float[np.ndarray, "time envs ..."]
    ) -> Float[np.ndarray, "time envs ..."]:
        """Repeat rows of `noise`, greedy and random alike, so ε stays the random fraction."""
        held = np.empty_like(noise)
        for step, draws in enumerate(noise):
            expired = self._steps_left == 0
            durations = self._rng.zipf(ZETA_EXPONENT, expired.sum())
            self._draws[expired] = draws[expired]
            self._steps_left[expired] = np.minimum(durations, MAX_DURATION)
            self._steps_left -= 1
            held[step] = self._draws
        return held

    def observe_rewards(self, trajectory: Trajectory) -> bool:
        """Return whether two distinct rewards were seen. A terminal state counts as reward 0."""
        valid = trajectory.valid
        terminal_rewards = np.zeros(trajectory.terminated[valid].sum(), np.float32)
        self._rewards = np.unique(
            np.hstack([self._rewards, trajectory.reward[valid], terminal_rewards])
        )
        return len(self._rewards) > 1

    def get_state(self) -> dict[str, Any]:
        arrays = {"rewards": self._rewards, "draws": self._draws, "steps_left": self._steps_left}
        return {name: array.copy() for name, array in arrays.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._rewards = state["rewards"]
        if state["draws"].shape == self._draws.shape:
            self._draws, self._steps_left = np.array(state["draws"]), np.array(state["steps_left"])
