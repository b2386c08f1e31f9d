"""The base class and argument validation of the built-in tasks."""

import math
from abc import abstractmethod
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from ogive.core.errors import OgiveError


class Task(gym.Env):
    """Counts the episode's steps in `time`."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.reset_state()
        return self.get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated = self.apply_action(action)
        self.time += 1
        return (
            self.get_observation(),
            float(reward),
            bool(terminated),
            self.is_truncated(),
            self.get_info(),
        )

    def reset_state(self) -> None:
        """Set the initial state."""

    def get_observation(self) -> Any:
        return self.time

    @abstractmethod
    def apply_action(self, action: Any) -> tuple[float, bool]:
        """Apply `action`, and return the reward and whether the episode terminated."""

    def is_truncated(self) -> bool:
        return False

    def get_info(self) -> dict[str, Any]:
        """Return the info dict of the latest step."""
        return {}


def clip_to_fraction(action: Any) -> float:
    """Return the scalar in `action`, clipped to [0, 1]."""
    return min(max(np.asarray(action).item(), 0), 1)


def require_at_least(minimum: float, **values: float) -> list[float]:
    return [
        _validate_number(name, value, minimum, f"of {minimum} or more")
        for name, value in values.items()
    ]


def require_above(lower_bound: float, **values: float) -> list[float]:
    minimum = math.nextafter(lower_bound, math.inf)
    return [
        _validate_number(name, value, minimum, f"above {lower_bound}")
        for name, value in values.items()
    ]


def _validate_number(name: str, value: Any, minimum: float, expected: str) -> float:
    if not (isinstance(value, Real) and minimum <= float(value) < math.inf):
        raise OgiveError(f"{name} must be a number {expected}, not {value!r:.60}.")
    return float(value)
