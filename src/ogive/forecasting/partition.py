"""A k-d partition of logged transitions, in whose leaves transitions are exchangeable.

A query descends to one leaf and never backtracks, so its cost does not grow with the columns.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

MIN_SPLIT_SIZE, MIN_LEAF_SIZE, MAX_DEPTH = 20, 3, 40
MAX_DEVIATIONS = 5.0
"""A query is inside a leaf up to this many of the leaf's standard deviations from its mean."""

Coordinates = Float[np.ndarray, "rows coordinates"]
Indices = Int[np.ndarray, "rows"]


class Partition:
    """Splits each node at the mean of the coordinate whose variance in it is largest.

    Args:
        coordinates: Of the transitions, scaled by importance.
        groups: Transitions of different groups never share a leaf.
        group_count: Queries may name any group below it, even an empty one.
    """

    def __init__(self, coordinates: Coordinates, groups: Indices, group_count: int) -> None:
        leaves, active = groups.astype(np.int64), np.arange(len(groups))
        levels, first, count = [], 0, group_count
        for depth in range(MAX_DEPTH + 1):
            nodes, points = leaves[active] - first, coordinates[active]
            membership = csr_array(
                (np.ones(len(nodes)), (nodes, np.arange(len(nodes)))), (count, len(nodes))
            )
            sizes = np.bincount(nodes, minlength=count)[:, None]
            means = (membership @ points / np.maximum(sizes, 1)).astype(np.float32)
            offsets = points - means[nodes]
            variances = membership @ offsets**2 / np.maximum(sizes, 1)
            above = membership @ (offsets > 0)
            feasible = (np.minimum(above, sizes - above) >= MIN_LEAF_SIZE) & (depth < MAX_DEPTH)
            gains = variances * feasible * (sizes >= MIN_SPLIT_SIZE)
            axes, splits = gains.argmax(axis=1), gains.any(axis=1)
            children = np.where(splits, first + count + 2 * (np.cumsum(splits) - 1), -1)
            levels.append((axes, children, means, np.sqrt(variances).astype(np.float32)))
            leaves[active] = np.where(
                splits[nodes],
                children[nodes] + (offsets[np.arange(len(nodes)), axes[nodes]] > 0),
                leaves[active],
            )
            active, first, count = active[splits[nodes]], first + count, 2 * int(splits.sum())
            if not count:
                break
        self._axes, self._children, self._means, self._stds = map(
            np.concatenate, zip(*levels, strict=True)
        )
        self._members, self.sizes = np.argsort(leaves), np.bincount(leaves, minlength=first)

    def find_leaves(self, coordinates: Coordinates, groups: Indices) -> Indices:
        leaves = groups.astype(np.int64)
        active = np.flatnonzero(self._children[leaves] >= 0)
        while len(active):
            nodes = leaves[active]
            axes = self._axes[nodes]
            above = coordinates[active, axes] > self._means[nodes, axes]
            leaves[active] = self._children[nodes] + above
            active = active[self._children[leaves[active]] >= 0]
        return leaves

    def measure_distances(self, coordinates: Coordinates, leaves: Indices) -> Coordinates:
        """Return how far outside its leaf each query lies in each coordinate. Negative inside."""
        return np.abs(coordinates - self._means[leaves]) - MAX_DEVIATIONS * self._stds[leaves]

    def make_sampler(
        self, weights: Float[np.ndarray, "transitions"], rng: np.random.Generator
    ) -> Callable[[Indices], Indices]:
        """Return a function that draws a member of each leaf, in proportion to `weights`."""
        cumulative, ends = np.append(0, np.cumsum(weights[self._members])), np.cumsum(self.sizes)
        lows, highs = cumulative[ends - self.sizes], cumulative[ends]

        def sample_members(leaves: Indices) -> Indices:
            targets = lows[leaves] + (highs[leaves] - lows[leaves]) * rng.random(len(leaves))
            positions = cumulative.searchsorted(targets, "right") - 1
            return self._members[np.minimum(positions, ends[leaves] - 1)]

        return sample_members
