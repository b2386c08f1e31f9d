"""N-step windows, computed from raw rewards at sampling time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ogive.core.trajectory import EXPLORED
from ogive.replay.storage import Storage

Transform = Callable[[Float[np.ndarray, "..."], Bool[np.ndarray, "..."]], Float[np.ndarray, "..."]]
"""From raw rewards, and whether their steps terminated, to the rewards that are learned from."""


def keep_reward(reward: Float[np.ndarray, "..."], terminated: Any) -> Float[np.ndarray, "..."]:
    """The identity `Transform`."""
    return reward


def compute_n_step_transitions(
    storage: Storage, slots: Int[np.ndarray, "..."], n_step: int, gamma: float, transform: Transform
) -> tuple[Float[np.ndarray, "... rewards"], Float[np.ndarray, "..."], Int[np.ndarray, "..."]]:
    """Return the rewards, discount and length of up to `n_step` steps from each slot.

    A termination or a slot with no step ends a window early. So does an exploratory action, as in
    Watkins's Q(λ): its cost is not due to the actions before it.
    """

    def read_steps(slots: Int[np.ndarray, "..."]) -> tuple[np.ndarray, np.ndarray]:
        rewards = storage.steps["rewards"].take(slots, axis=0)
        terminated = storage.steps["terminated"].take(slots)
        rewards[..., 0] = transform(rewards[..., 0], terminated)
        return rewards, terminated

    sums, terminated = read_steps(slots)
    is_active, length = ~terminated, np.ones_like(slots)
    for step in range(1, n_step):
        next_slots = (slots + step * storage.streams) % storage.size
        is_active &= storage.is_sampleable.take(next_slots) & ~storage.extras[EXPLORED].take(
            next_slots
        )
        if not is_active.any():
            break
        length += is_active
        rewards, ends = read_steps(next_slots)
        sums += gamma**step * is_active[..., None] * rewards
        terminated |= is_active & ends
        is_active &= ~terminated
    discount = (gamma ** np.arange(n_step + 1)).take(length) * ~terminated
    return sums.astype(np.float32), discount.astype(np.float32), length
