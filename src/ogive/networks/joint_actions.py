"""Multi-discrete actions as one joint action, so that Q-learning has an output for each."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def enumerate_joint_actions(counts: tuple[int, ...]) -> Int[np.ndarray, "combinations choices"]:
    """Enumerate the Cartesian product of `counts`, with the last component varying fastest."""
    strides = math.prod(counts) // np.cumprod(counts)
    return np.arange(math.prod(counts))[:, None] // strides % counts


class JointActions(eqx.Module):
    """Indexes the joint actions. For a single component, the index is the action itself."""

    counts: tuple[int, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def to_index(self, action: Int[Any, "..."]) -> Int[Any, "..."]:
        """Return the joint index of `action`, or of each action in a batch."""
        if not self.shape:
            return action
        strides = self.size // np.cumprod(self.counts, dtype=np.int32)
        return action.reshape(*action.shape[: -len(self.shape)], -1) @ strides

    def from_index(self, index: Int[Array, ""]) -> Int[Array, "*choices"]:
        if not self.shape:
            return index
        table = self._membership.argmax(axis=-1).reshape(self.size, -1).astype(np.float32)
        return (jax.nn.one_hot(index, self.size) @ table).astype(jnp.int32).reshape(self.shape)

    def compute_joint_mask(
        self, mask: Bool[Array, "*choices actions"]
    ) -> Bool[Array, "combinations"]:
        if not self.shape:
            return mask
        members = self._membership.reshape(self.size, -1).astype(np.float32)
        return members @ mask.ravel().astype(jnp.float32) == len(self.counts)

    def compute_max_marginals(
        self, scores: Float[Array, "combinations"]
    ) -> Float[Array, "*choices actions"]:
        """Return, for each action of each component, the maximum of `scores` over the others."""
        if not self.shape:
            return scores
        members = np.moveaxis(self._membership, 0, -1)
        return jnp.where(members, jnp.broadcast_to(scores, members.shape), -jnp.inf).max(axis=-1)

    @property
    def _membership(self) -> Bool[np.ndarray, "combinations *choices actions"]:
        actions = enumerate_joint_actions(self.counts).reshape(-1, *self.shape)
        return actions[..., None] == np.arange(max(self.counts))
