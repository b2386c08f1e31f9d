"""Converts networks and optimizer states to and from a checkpoint's named arrays."""

import itertools
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from ogive.core.errors import OgiveError

STORED_NAMES = {
    # Models
    "inputs": "observations",
    "statistics": "",
    "actor": "policy",
    "critic": "critic",
    "action_bounds": "action_bounds",
    # Networks
    "network": "",
    "torso": "",
    "images": "image_encoder",
    "custom": "user_encoder",
    "weights": "",
    "memory": "gru",
    "reader": "reader",
    "from_input": "input_gates",
    "from_state": "state_gates",
    "layers": "layer",
    "head": "head",
    "readout": "",
    "hidden": "last_hidden",
    "output": "output",
    "basis": "action_basis",
    "log_gains": "log_gains",
    "embedding": "level_embedding",
    "proposal": "fraction_proposal",
    "dense": "",
    "weight": "weight",
    "bias": "bias",
    "spread": "std",
    "center": "return_mean",
    "unit": "return_std",
    "ends": "support",
    # Learners
    "critics": "critics",
    "target": "target",
    "target_policy": "target",
    "policy_opt_state": "policy_optimizer",
    "opt_state": "optimizer",
    "inner_states": "",
    "inner_state": "",
    "mu": "first_moment",
    "nu": "second_moment",
    "scale": "returns",
    "advantages": "advantages",
    "moments": "",
    "low": "min",
    "high": "max",
    # Statistics
    "mean": "mean",
    "mean_remainder": "mean_remainder",
    "deviation": "std",
    "variance": "variance",
    "count": "count",
}
"""Maps each field to its component in a stored array name. Other fields use their own name.

The right side is the file format. To rename a field, change only the left.
"""


def flatten_pytree(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {_get_stored_name(path): np.asarray(leaf) for path, leaf in leaves}
    assert len(arrays) == len(leaves), "Two arrays share a stored name."
    return arrays


def restore_pytree[T](template: T, arrays: dict[str, np.ndarray]) -> T:
    """Return `template` with each leaf replaced by its entry in `arrays`, on the leaf's device."""

    def restore_leaf(path: Any, leaf: jax.Array) -> jax.Array:
        array = arrays.get(_get_stored_name(path))
        if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise OgiveError(
                f"The checkpoint is damaged: {_get_stored_name(path)} does not fit its settings."
            )
        return jax.device_put(array, leaf.sharding)

    return jax.tree.map_with_path(restore_leaf, template)


def _get_stored_name(path: Any) -> str:
    parts = (
        STORED_NAMES.get(key.name, key.name)
        if isinstance(key, GetAttrKey)
        else keystr((key,), simple=True)
        for outer, key in itertools.pairwise((None, *path))
        if getattr(outer, "name", "") != "inner_state"  # an index in an optimizer chain
    )
    return "/".join(filter(None, parts))
