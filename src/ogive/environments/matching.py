"""Matches a table's columns to a space's values, and mask columns to actions, by name."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from ogive.core.actions import Path
from ogive.core.columns import (
    Column,
    as_named_columns,
    flatten_to_columns,
    normalize_label,
    normalize_text,
)
from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import iterate_leaves

MASK_PREFIX = "action_mask"
MASK_PATTERN = re.compile(r"\s*action[ _]?mask[._ ]", re.IGNORECASE)


def get_sort_key(name: str) -> list[Any]:
    """Sort names alphabetically, with `observation.2` before `observation.10`."""
    return [
        int(x) if index % 2 else x
        for index, x in enumerate(re.split(r"(\d+)", normalize_text(name)))
    ]


def find_prefixed(names: Collection[Any], prefix: str) -> list[Any]:
    """Return the names that are `prefix`, or `prefix.` and more, in sorted order."""
    return sorted(
        (x for x in names if normalize_text(x).partition(".")[0] == prefix), key=get_sort_key
    )


def match_columns(
    role: str, names: Sequence[str], space: spaces.Space, *, is_ordered: bool
) -> list[int]:
    """Return the index in `names` of the column for each value of `space`.

    Args:
        role: "observation" or "action".
        names: A column belongs to the key of a Dict that its name is, or begins with.
        space: The space that the columns fill.
        is_ordered: Whether the user chose the order of `names`, which then orders one array.
    """
    expected = list(map(normalize_text, flatten_to_columns(role, space)))
    if len(expected) != len(names):
        raise BadValueError(
            f"the {role} has {len(names)} columns, and {space} has {len(expected)} values"
        )
    indices = {normalize_text(name): index for index, name in enumerate(names)}
    if indices.keys() == set(expected):
        return [indices[name] for name in expected]
    sizes = {path: math.prod(leaf.shape or ()) for path, leaf in iterate_leaves(space)}
    keyed = [path for path in sizes if any(isinstance(key, str) for key in path)]
    groups: dict[Path | None, list[int]] = {}
    for index, name in enumerate(names):
        groups.setdefault(_find_path(role, name, keyed), []).append(index)
    unmatched = [path for path in sizes if path not in groups]
    if (len(unmatched) > 1 and set(unmatched) & set(keyed)) or any(
        len(group) != sizes[path] for path, group in groups.items() if path is not None
    ):
        raise BadValueError(
            f"the {role} columns {', '.join(names):.200} do not match the keys of {space} by "
            f"name. Rename them as {', '.join(expected):.200}"
        )
    for group in groups.values():
        parts = [normalize_text(names[index]).rpartition(".") for index in group]
        is_numbered = all(stem and suffix.isdecimal() for stem, _, suffix in parts)
        if is_numbered and len({stem for stem, _, _ in parts}) == 1:
            group.sort(key=lambda index: get_sort_key(names[index]))
        elif len(group) > 1 and not is_ordered:
            raise BadValueError(
                f"the order of {', '.join(names[index] for index in group):.200} in {space} is "
                f"not known. Give read_logs {role}= with the columns in that order"
            )
    remaining = iter(groups.get(None, ()))
    return [
        x
        for path in sizes
        for x in groups.get(path) or [next(remaining) for _ in range(sizes[path])]
    ]


def _find_path(role: str, name: str, paths: Sequence[Path]) -> Path | None:
    """Return the one path whose keys, or else last key, are the longest prefix of `name`."""

    def split_words(*texts: Any) -> tuple[str, ...]:
        return tuple(re.findall(r"[^\W_]+", normalize_text(" ".join(map(str, texts)))))

    words, matches = split_words(name), dict[int, set[Path]]()
    for path in paths:
        for prefix in (split_words(role, *path), split_words(*path), split_words(path[-1])):
            if prefix and words[: len(prefix)] == prefix:
                matches.setdefault(len(prefix), set()).add(path)
    best = matches[max(matches)] if matches else set()
    return best.pop() if len(best) == 1 else None


def find_mask_columns(names: Collection[Any]) -> list[str]:
    """Return the names such as `action_mask.sell`, `action_mask_sell` or `Action Mask Sell`."""
    return sorted((name for name in names if MASK_PATTERN.match(str(name))), key=get_sort_key)


def _get_mask_suffix(name: str) -> str:
    return MASK_PATTERN.sub("", name, count=1).strip()


def list_mask_columns(env_spec: EnvironmentSpec) -> list[str]:
    """Return the name of each value of a concatenated mask, such as `action_mask.buy`."""
    choices = env_spec.action_choices
    return [
        ".".join([MASK_PREFIX, *[name.removeprefix("action.")] * (len(choices) > 1), str(label)])
        for name, labels in choices.items()
        for label in labels
    ]


def group_mask_columns(names: Sequence[str], actions: Collection[str]) -> dict[str, dict[str, str]]:
    """Return the mask column of each label, by action column. Empty unless all `names` have one."""
    groups: dict[str, dict[str, str]] = {}
    prefixes = {
        f"{x}.": action for action in actions for x in (action, action.removeprefix("action."))
    }
    prefixes |= {"": next(iter(actions))} if len(actions) == 1 else {}
    for name in names:
        suffix = _get_mask_suffix(name)
        if not (matches := [x for x in prefixes if suffix.lower().startswith(x.lower())]):
            return {}
        prefix = max(matches, key=len)
        groups.setdefault(prefixes[prefix], {})[suffix[len(prefix) :]] = name
    return groups


def join_mask_columns(
    table: Mapping[str, Any], env_spec: EnvironmentSpec
) -> Shaped[np.ndarray, "*rows actions"]:
    """Join mask columns by label or, if they are numbered from 0, by index.

    An action column that has no mask columns allows all of its actions.
    """
    choices, names = env_spec.action_choices, sorted(table, key=get_sort_key)
    if not choices:
        raise BadValueError("an action mask needs discrete actions. Leave its columns out")
    keys = {action: list(map(normalize_label, labels)) for action, labels in choices.items()}
    groups = {
        action: {normalize_label(label): table[name] for label, name in group.items()}
        for action, group in group_mask_columns(names, choices).items()
    }
    if groups and all(group.keys() == set(keys[action]) for action, group in groups.items()):
        columns = [groups[x][key] if x in groups else True for x in keys for key in keys[x]]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)
    expected = list_mask_columns(env_spec)
    is_numbered = list(map(_get_mask_suffix, names)) == list(map(str, range(len(expected))))
    if is_numbered and not has_sorted_text(env_spec):
        return np.stack([table[name] for name in names], axis=-1)
    raise BadValueError(
        f"the mask has the columns {', '.join(names):.200}, and the actions need "
        f"{', '.join(expected):.200}. Rename them, or give read_logs every action, in order, as "
        "labels= or action_space="
    )


def read_named_mask(rows: Any, mask: Any, env_spec: EnvironmentSpec) -> Any:
    """Return the mask for `predict`: from a dict by label or, without one, from mask columns."""
    is_nested = isinstance(env_spec.action_space, spaces.Dict)
    if mask is None and env_spec.masked and not env_spec.mask_leaves:
        table = as_named_columns(rows)
        table = {name: table[name] for name in find_mask_columns(table)}
    elif isinstance(mask, Mapping) and not is_nested:
        table = {f"{MASK_PREFIX}.{label}": value for label, value in mask.items()}
    elif mask is not None and has_sorted_text(env_spec) and not np.all(mask):
        example = dict.fromkeys(map(_get_mask_suffix, list_mask_columns(env_spec)), True)
        raise OgiveError(
            f"Give action_mask by label, such as {example!s:.200}, since read_logs was given no "
            "order of the actions as labels=."
        )
    else:
        return mask
    columns = {name: Column(name).encode_values(values) for name, values in table.items()}
    return join_mask_columns(columns, env_spec) if columns else None


def has_sorted_text(env_spec: EnvironmentSpec) -> bool:
    """Whether an action column has text labels whose order the user did not give."""
    schema = env_spec.schema
    return any(column.is_text and column.name in schema.sorted_labels for column in schema.action)
