"""A sum tree, for batched sampling in proportion to changing weights."""

import numpy as np
from jaxtyping import Float, Int

FANOUT = 16
MAX_TOP_NODES = 4096
"""The top level is searched with one cumulative sum."""
BELOW_ONE = 1 - 2.0**-52


class SumTree:
    """A parent is recomputed from its children, so rounding errors do not accumulate."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > MAX_TOP_NODES:
            size, depth = -(-size // FANOUT), depth + 1
        self._levels = [np.zeros(size * FANOUT**level) for level in range(depth, -1, -1)]
        self.leaves = self._levels[0]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set_leaves(self, index: Int[np.ndarray, "n"], weights: Float[np.ndarray, "n"]) -> None:
        """Set the leaves at `index`. A repeated index must have one weight."""
        self.leaves[index] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            index = index // FANOUT
            parents[index] = children.reshape(-1, FANOUT).take(index, axis=0).sum(axis=1)

    def reset_leaves(self, weights: Float[np.ndarray, "n"]) -> None:
        """Set the first leaves, and zero the rest."""
        self.leaves[: len(weights)], self.leaves[len(weights) :] = weights, 0
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            parents[:] = children.reshape(-1, FANOUT).sum(axis=1)

    def find_leaves(self, fractions: Float[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
        """Return the leaf at each fraction of the total. Its weight is never zero."""
        cumulative = np.concatenate([[0.0], self._levels[-1].cumsum()])
        mass = np.minimum(fractions, BELOW_ONE) * cumulative[-1]
        index = cumulative.searchsorted(mass, side="right") - 1
        mass -= cumulative[index]
        columns = np.arange(len(index))
        cumulative = np.zeros((FANOUT + 1, len(index)))
        for level in self._levels[-2::-1]:
            children = level.reshape(-1, FANOUT).take(index, axis=0)
            for child in range(FANOUT):  # Several times as fast as `cumsum` on short rows.
                np.add(cumulative[child], children[:, child], out=cumulative[child + 1])
            # Rounding may leave more mass than these children hold.
            mass = np.minimum(mass, cumulative[-1] * BELOW_ONE)
            passed = (cumulative[1:] <= mass).sum(axis=0, dtype=np.uint8)
            mass -= cumulative[passed, columns]
            index = index * FANOUT + passed
        return index
