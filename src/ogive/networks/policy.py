"""The policy interface. Training, `predict`, evaluation and export all call the same `step`."""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Shaped

from ogive.networks.inputs import Obs
from ogive.networks.layers import Rng

Carry = Float[Array, "size"] | None
"""A policy's recurrent state, passed from one step of an episode to the next."""


class PolicyStep(NamedTuple):
    action: Shaped[Any, "..."]
    carry: Float[Any, "... size"] | None = None
    extras: dict[str, Shaped[Any, "..."]] | None = None
    """Extras to store with this step for the learner, such as a log-probability."""


class Policy(eqx.Module):
    """Acts on one raw observation, with the noise given. Zero noise gives the greedy action."""

    def init_carry(self) -> Float[np.ndarray, "size"] | None:
        return None

    @abstractmethod
    def step(self, carry: Carry, obs: Obs, noise: Float[Array, "..."]) -> PolicyStep: ...

    @abstractmethod
    def sample_noise(self, rng: Rng, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        """Sample the noise that a trained policy uses when `deterministic` is false."""
