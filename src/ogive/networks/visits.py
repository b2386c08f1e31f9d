"""State-action visit counts, for an observation that is a single discrete value.

Such states do not generalize, so the value estimate of a rarely taken action is mostly noise. A
value penalty would bias the distribution, so action selection is constrained instead, as in BCQ
(Fujimoto et al. 2019) and SPIBB (Laroche et al. 2019).
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ogive.core.observations import Leaf
from ogive.core.trajectory import Trajectory
from ogive.networks.inputs import Obs
from ogive.networks.joint_actions import JointActions
from ogive.networks.modules import replace_fields

MIN_RELATIVE_COUNT = 0.3
"""In a rare state, an action is supported at this fraction of the most frequent action's count."""


class VisitCounts(eqx.Module):
    counts: Float[Array, "states actions"]
    leaf: Leaf = eqx.field(static=True)
    enough: int = eqx.field(static=True)

    def __init__(self, leaf: Leaf, action_count: int, min_visits: int) -> None:
        self.counts = jax.device_put(np.zeros((leaf.features, action_count), np.float32))
        self.leaf, self.enough = leaf, min_visits

    def __call__(self, scores: Float[Array, "actions"], obs: Obs) -> Float[Array, "actions"]:
        """Return `scores`, with rarely taken actions ranked below all the others."""
        counts = self.counts[self._get_state_indices(obs[self.leaf.name])[0]]
        is_supported = counts >= jnp.minimum(self.enough, MIN_RELATIVE_COUNT * counts.max())
        return jnp.where(is_supported, scores, scores - 2 * jnp.ptp(scores))

    def update_counts(self, trajectory: Trajectory, actions: JointActions) -> Self:
        counts, valid = np.array(self.counts), trajectory.valid
        states = self._get_state_indices(trajectory.obs[self.leaf.name][valid])
        np.add.at(counts, (states, actions.to_index(trajectory.action)[valid]), 1)
        return replace_fields(self, counts=jax.device_put(counts, self.counts.sharding))

    def _get_state_indices(self, values: Int[Any, "..."]) -> Int[Any, "n"]:
        return values.ravel().astype("int32") - self.leaf.starts[0]
