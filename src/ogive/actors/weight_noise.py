"""Weight noise: one sample per environment, held for several steps for coherent exploration."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

INITIAL_SCALE = 0.1
SCALE_RANGE = (1e-6, 10.0)
ADAPTATION_FACTOR = 1.02
"""The factor by which parameter noise grows or shrinks after each iteration."""


class WeightNoise:
    """If `scale` is None, it starts at `INITIAL_SCALE` and is tuned by `adapt_scale`."""

    def __init__(
        self, rng: np.random.Generator, num_envs: int, max_steps: int, scale: float | None
    ) -> None:
        self._rng, self._max_steps, self._scale = rng, max_steps, scale or INITIAL_SCALE
        self._draws = np.zeros((num_envs, 0), np.float32)
        self._ages = np.zeros(num_envs, int)

    def sample_noise(
        self, size: int, first: Bool[np.ndarray, "envs"], steps: int = 1
    ) -> Float[np.ndarray, "envs size"]:
        """Return noise for the next `steps`, resampled at each episode and after `max_steps`."""
        expired = first | (self._ages >= self._max_steps)
        if self._draws.shape != (len(first), size):
            self._draws, expired = np.empty((len(first), size), np.float32), np.ones_like(first)
        self._draws[expired] = self._rng.standard_normal((expired.sum(), size), np.float32)
        self._ages = np.where(expired, 0, self._ages) + steps
        return np.float32(self._scale) * self._draws

    def adapt_scale(self, distance: float, target_distance: float) -> float:
        """Adapt the scale in proportion to the error, to match rare action changes on average."""
        relative_error = np.clip(1 - distance / max(target_distance, 1e-9), -10, 1)
        self._scale = float(np.clip(self._scale * ADAPTATION_FACTOR**relative_error, *SCALE_RANGE))
        return self._scale

    def get_state(self) -> dict[str, Any]:
        return {"scale": self._scale, "draws": self._draws.copy(), "ages": self._ages}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._scale = state["scale"]
        if len(state["ages"]) == len(self._ages):
            self._draws, self._ages = np.array(state["draws"]), state["ages"]
