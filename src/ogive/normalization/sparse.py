"""Scales for observations that are mostly 0, such as contact forces."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np

from ogive.core.observations import Leaf, Observations
from ogive.core.trajectory import Flags
from ogive.networks.inputs import Statistics
from ogive.normalization.observations import Normalizer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseNormalizer(Normalizer):
    """Scales each feature by its magnitude when it is nonzero.

    Its standard deviation is far smaller, so dividing by that would let such features dominate.
    """

    counts: dict[str, np.ndarray] = field(default_factory=dict)
    """For each feature, the nonzero count and the total count."""

    def _update_leaf_statistics(
        self, leaf: Leaf, old: Statistics, obs: Observations, valid: Flags
    ) -> tuple[Self, Statistics]:
        if leaf.kind != "vector":
            return super()._update_leaf_statistics(leaf, old, obs, valid)
        # Statistics loaded without counts are treated as those of features that are never 0.
        old_counts = self.counts.get(leaf.name, np.array([old.count, old.count], float))
        nonzero = np.count_nonzero(obs[leaf.name][valid], axis=0)
        new_counts = old_counts + np.stack([nonzero, np.full_like(nonzero, valid.sum())])
        std = np.asarray(old.deviation) * _sqrt_nonzero_fraction(old_counts)
        normalizer, new = super()._update_leaf_statistics(
            leaf, old._replace(deviation=std), obs, valid
        )
        std = np.float32(new.deviation / _sqrt_nonzero_fraction(new_counts))
        counts = self.counts | {leaf.name: new_counts}
        return replace(normalizer, counts=counts), new._replace(deviation=std)


def _sqrt_nonzero_fraction(counts: np.ndarray) -> np.ndarray:
    nonzero, total = np.maximum(counts, 1)
    return np.sqrt(nonzero / total)
