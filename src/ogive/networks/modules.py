"""Utilities for Equinox modules: field replacement and parameter groups."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
from jax.tree_util import keystr, treedef_is_leaf

MAIN, FRACTIONS, STATISTICS = "main", "fractions", "statistics"
"""The parameter groups. Statistics are non-trainable state, which no gradient updates."""


def replace_fields[M: eqx.Module](module: M, **fields: Any) -> M:
    """Like `dataclasses.replace`, for any `__init__`. `eqx.tree_at` would traverse every layer."""
    children, structure = jax.tree.flatten_with_path(module, lambda node: node is not module)
    changed = [fields.pop(key.name, child) for (key,), child in children]
    assert not fields, f"{type(module).__name__} has no such fields, or they are static: {fields}"
    return jax.tree.unflatten(structure, changed)


def copy_statistics[M: eqx.Module](network: M, source: M) -> M:
    """Return the parameters of `network` with the statistics of `source`."""
    return jax.tree.map(
        lambda group, current, other: other if group == STATISTICS else current,
        label_parameter_groups(network),
        network,
        source,
    )


def label_parameter_groups(network: Any, group: str = MAIN) -> Any:
    """Return `network` with each array replaced by the name of its parameter group.

    A module assigns a field to a group with `eqx.field(metadata={"group": name})`.
    """
    children, structure = jax.tree.flatten_with_path(network, lambda node: node is not network)
    if treedef_is_leaf(structure) and children:
        return group
    fields = dataclasses.fields(network) if isinstance(network, eqx.Module) else ()
    field_groups = {f".{field.name}": field.metadata.get("group", group) for field in fields}
    return jax.tree.unflatten(
        structure,
        [
            label_parameter_groups(child, field_groups.get(keystr(path), group))
            for path, child in children
        ],
    )
