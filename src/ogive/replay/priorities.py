"""Prioritized experience replay (Schaul et al. 2016), invariant to the reward scale."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ogive.core.trajectory import ACTOR_ERROR
from ogive.replay.placement import Move
from ogive.replay.storage import Storage
from ogive.replay.sum_tree import SumTree

SLOT_BYTES = 13
"""The bytes of an error, a leaf of the sum tree and its share of the inner nodes."""
LOG_LIMIT = 200.0
"""Keeps every priority positive, and their sum finite, at any α."""


class Priorities:
    """p = (error / return_scale + ε)^α. Errors are stored in reward units, as the scale changes.

    A transition starts from its actor's error, as in Ape-X. Without one, the ratio is 1.
    """

    def __init__(self, storage: Storage, alpha: float, epsilon: float) -> None:
        self._storage, self._alpha, self._epsilon = storage, alpha, epsilon
        self._tree = SumTree(storage.size)
        self._errors = np.zeros(storage.size, np.float32)
        self._return_scale: float | None = None

    @property
    def total(self) -> float:
        return self._tree.total

    def reset_priorities(self, slots: Int[np.ndarray, "n"]) -> None:
        """Initialize the priorities of `slots`, which gained or lost a transition."""
        self._errors[slots] = self._storage.extras[ACTOR_ERROR][slots]
        self._tree.set_leaves(slots, self._compute_priorities(slots))

    def sample_slots(
        self, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "updates batch"], Float[np.ndarray, "updates batch"]]:
        """Return slots, stratified within each batch, and their priorities."""
        fractions = (np.arange(shape[1]) + rng.random(shape)) / shape[1]
        slots = self._tree.find_leaves(fractions.ravel()).reshape(shape)
        return slots, self.get_priorities(slots)

    def get_priorities(self, slots: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        return self._tree.leaves.take(slots)

    def update_priorities(
        self, slots: Int[np.ndarray, "n"], errors: Float[np.ndarray, "n"], return_scale: float
    ) -> None:
        """Store `errors`. A slot that was sampled twice takes its larger error."""
        errors = np.abs(np.asarray(errors, np.float32))
        if not (np.isfinite(errors).all() and 0 < return_scale < math.inf):
            return  # The learner has diverged, and the buffer must remain valid.
        self._errors[slots] = 0
        np.maximum.at(self._errors, slots, errors)
        if self._return_scale is not None and 0.5 < return_scale / self._return_scale < 2:
            self._tree.set_leaves(slots, self._compute_priorities(slots))
        else:
            self._return_scale = float(return_scale)
            self._tree.reset_leaves(self._compute_priorities(slice(self._storage.extent)))

    def get_state(self) -> dict[str, Any]:
        return {"errors": self._storage.view_rows(self._errors), "unit": self._return_scale}

    def restore_state(self, state: dict[str, Any] | None, moves: list[Move]) -> None:
        """Restore `state` after the storage. Without a state, every transition counts as new."""
        used = slice(self._storage.extent)
        self._errors[used], self._return_scale = self._storage.extras[ACTOR_ERROR][used], None
        if state is not None:
            for move in moves:
                move.copy_slots(state["errors"], self._storage.view_rows(self._errors))
            self._return_scale = state["unit"]
        self._tree.reset_leaves(self._compute_priorities(used))

    def _compute_priorities(self, slots: Int[np.ndarray, "n"] | slice) -> Float[np.ndarray, "n"]:
        """Return the priorities, which are equal until the learner reports a return scale."""
        errors = self._errors[slots].astype(float)
        relative = (
            np.where(errors < 0, 1, errors / self._return_scale) if self._return_scale else 1.0
        )
        logs = self._alpha * np.log(relative + self._epsilon)
        bounded = np.minimum(np.maximum(logs, -LOG_LIMIT), LOG_LIMIT)
        return np.exp(bounded) * self._storage.is_sampleable[slots]
