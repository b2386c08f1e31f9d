"""Dict and Tuple actions, encoded as one vector: discrete parts first, then continuous parts."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Shaped

from ogive.core.actions import (
    ActionLayout,
    ActionPart,
    ContinuousActions,
    DiscreteActions,
    Path,
    RawActions,
)
from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError

MAX_ACTIONS = 2**16


class StructuredActions(ActionLayout):
    """Parts keep the space's order. If all are discrete or all continuous, so is the layout."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, *, raw: bool) -> None:
        self.space = space
        layouts = {path: make_action_layout(part, raw=raw) for path, part in iterate_leaves(space)}
        discrete = {path: x for path, x in layouts.items() if isinstance(x, DiscreteActions)}
        continuous = {path: x for path, x in layouts.items() if isinstance(x, ContinuousActions)}
        columns, size = {}, 0
        for path, layout in (*discrete.items(), *continuous.items()):
            columns[path] = slice(size, size := size + math.prod(layout.shape))
        self.parts = tuple(ActionPart(path, each, columns[path]) for path, each in layouts.items())
        if discrete:
            counts = [each.counts.ravel() for each in discrete.values()]
            self.discrete_actions = DiscreteActions(spaces.MultiDiscrete(np.concatenate(counts)))
        if continuous:
            low, high = np.hstack([each.bounds for each in continuous.values()])
            self.continuous_actions = ContinuousActions(spaces.Box(low, high, dtype=np.float64))
        groups = [each for each in (self.discrete_actions, self.continuous_actions) if each]
        self.shape, self.output_shape = (size,), (sum(math.prod(x.output_shape) for x in groups),)
        self.kind, self.dtype = "mixed", np.float32
        if len(groups) == 1:
            self.kind, self.dtype = groups[0].kind, groups[0].dtype
            self.output_shape = groups[0].output_shape
        self._storage_dtype = np.float64 if raw else self.dtype

    def to_env(self, actions: Shaped[np.ndarray, "batch n"]) -> Any:
        return build_nested_value(self.space, (), self.split_by_path(actions).get)

    def to_env_sequence(self, actions: Shaped[np.ndarray, "batch n"]) -> list[Any]:
        parts = self.split_by_path(actions)
        rows = (
            {
                path: parts[path][(row, ...) if layout.continuous_actions else row]
                for path, layout, _ in self.parts
            }
            for row in range(len(actions))
        )
        return [build_nested_value(self.space, (), row.get) for row in rows]

    def from_env(self, actions: Any) -> Shaped[np.ndarray, "batch n"]:
        return self._encode_parts(actions, lambda layout, given: layout.from_env(given))

    def from_env_single(self, action: Any) -> Shaped[np.ndarray, "n"]:
        return self._encode_parts(
            action, lambda layout, given: layout.from_env_single(given)[None]
        )[0]

    def read_mask(self, mask: Any, rows: int) -> Bool[np.ndarray, "rows choices actions"]:
        """Also accept a `mask` nested like the space. A missing part allows every action."""
        if not self.discrete_actions:
            return super().read_mask(mask, rows)
        if isinstance(mask, Mapping) or (
            isinstance(mask, tuple) and isinstance(self.space, spaces.Tuple)
        ):
            by_path = _flatten_by_path(self.space, mask, "action mask", require_all=False)
            joined = []
            for path, layout, _ in self.parts:
                if layout.discrete_actions:
                    exists = layout.discrete_actions.valid_action_mask
                    part_mask = exists if by_path.get(path) is None else by_path[path]
                    joined.append(layout.read_mask(part_mask, rows)[:, exists])
            mask = np.hstack(joined)
        return self.discrete_actions.read_mask(mask, rows)

    def _encode_parts(
        self, actions: Any, encode: Callable[..., Any]
    ) -> Shaped[np.ndarray, "batch n"]:
        by_path = _flatten_by_path(self.space, actions, "action", require_all=True)
        parts = []
        for part in sorted(self.parts, key=lambda part: part.columns.start):
            try:
                parts.append(encode(part.layout, by_path[part.path]))
            except BadValueError as error:
                raise BadValueError(f"in {_format_path('action', part.path)}, {error}") from None
        if len(set(map(len, parts))) > 1:
            raise BadValueError("the action's parts hold batches of different sizes")
        joined = np.hstack([part.reshape(len(part), -1) for part in parts])
        return joined.astype(self._storage_dtype)


def make_action_layout(space: spaces.Space, *, raw: bool = False) -> ActionLayout:
    layout: ActionLayout
    if isinstance(space, spaces.Box):
        layout = RawActions(space) if raw else ContinuousActions(space)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        layout = DiscreteActions(space)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        layout = StructuredActions(space, raw=raw)
    else:
        raise OgiveError(
            f"Ogive cannot act in a {type(space).__name__} space. It takes Box, Discrete, "
            "MultiDiscrete and MultiBinary, and Dict and Tuple of those."
        )
    if not 0 < np.prod(layout.output_shape, dtype=float) <= MAX_ACTIONS:
        raise OgiveError(f"{space} is past the limit of 1 to {MAX_ACTIONS:,} actions.")
    return layout


def _get_children(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def iterate_leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if (children := _get_children(space)) is None:
        yield path, space
    for key, child in (children or {}).items():
        yield from iterate_leaves(child, (*path, key))


def build_nested_value(space: spaces.Space, path: Path, get_value: Callable[[Path], Any]) -> Any:
    if (children := _get_children(space)) is None:
        return get_value(path)
    parts = {
        key: build_nested_value(child, (*path, key), get_value) for key, child in children.items()
    }
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def _flatten_by_path(
    space: spaces.Space, tree: Any, name: str, *, require_all: bool, path: Path = ()
) -> dict[Path, Any]:
    """Return the value in `tree` for each leaf of `space`. `require_all` forbids gaps."""
    if (children := _get_children(space)) is None:
        return {path: tree}
    if tree is None and not require_all:
        return {}
    if isinstance(space, spaces.Tuple):
        is_valid = isinstance(tree, tuple | list) and len(tree) == len(children)
        expected, keys = f"a tuple of {len(children)} parts", set(children)
    else:
        keys = set(tree) if isinstance(tree, Mapping) else {None}
        is_valid = keys == children.keys() if require_all else keys <= children.keys()
        expected = f"a dict with the keys {list(children)}"
    if not is_valid:
        raise BadValueError(
            f"the {_format_path(name, path)} must be {expected}, and it is {tree!r:.60}"
        )
    parts = (
        _flatten_by_path(children[k], tree[k], name, require_all=require_all, path=(*path, k))
        for k in keys
    )
    return {leaf: value for part in parts for leaf, value in part.items()}


def _format_path(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)
