"""The column names and labels of a tabular dataset, and conversion between rows and spaces."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Shaped

from ogive.core.actions import DiscreteActions
from ogive.core.observations import BadValueError
from ogive.core.structured_actions import iterate_leaves


def normalize_text(text: Any) -> str:
    """Return `text` in lowercase NFKC form without surrounding whitespace, for matching."""
    return unicodedata.normalize("NFKC", str(text)).strip().lower()


def normalize_label(label: Any) -> str:
    """Return the key by which a label matches, so that 10, 10.0 and "10" are one label."""
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return normalize_text(int(label) if is_whole else label).removeprefix("'")


class Column(NamedTuple):
    name: str
    labels: tuple[Any, ...] | None = None
    """The label of each integer code, or None for a numeric column."""

    @property
    def is_text(self) -> bool:
        return self.labels is not None and isinstance(self.labels[0], str)

    def encode_values(self, values: Any) -> Float[np.ndarray, "..."]:
        """Encode one cell, or an array or series of them."""
        cells = np.asarray(values, object if isinstance(values, list | tuple) else None)
        if cells.dtype.kind in "biuf":
            if self.labels is None:
                return cells
            unique_values, inverse = np.unique(cells, return_inverse=True)
            return np.array(self._encode(unique_values.tolist()), float)[inverse]
        if hasattr(values, "to_list"):  # NumPy would drop a series's time zone.
            flat = values.to_list()
        else:
            flat = (cells.astype(str) if cells.dtype.kind == "M" else cells).ravel().tolist()
        try:
            unique = list(dict.fromkeys(flat))
            code_by_cell = dict(zip(unique, self._encode(unique), strict=True))
        except TypeError:
            raise BadValueError(f"column {self.name!r} must hold one value a row") from None
        codes = np.fromiter(map(code_by_cell.__getitem__, flat), float, len(flat))
        return codes.reshape(cells.shape)

    def decode_codes(self, codes: Shaped[np.ndarray, "rows"]) -> Shaped[np.ndarray, "rows"]:
        """Decode `codes` to the column's labels."""
        if self.labels is None:
            return codes
        return np.array(self.labels, object if self.is_text else None)[codes.astype(int)]

    def _encode(self, cells: list[Any]) -> list[float]:
        if not self.is_text:
            try:
                cells = [float({"true": 1, "false": 0}.get(normalize_text(x), x)) for x in cells]
            except (TypeError, ValueError):
                raise BadValueError(f"column {self.name!r} must hold numbers") from None
        if self.labels is None:
            return cells
        for to_key in (normalize_label, _parse_datetime):
            code_by_key = {to_key(label): code for code, label in enumerate(self.labels)}
            keys = list(map(to_key, cells))
            unknown = [x for x, key in zip(cells, keys, strict=True) if key not in code_by_key]
            if not unknown:
                return [code_by_key[key] for key in keys]
        raise BadValueError(
            f"column {self.name!r} never held {unknown[0]!r:.60}, only {self.labels!s:.200}"
        )


def _parse_datetime(label: Any) -> Any:
    """Parse `label` as a datetime if possible: libraries format the same instant differently."""
    with suppress(ValueError):
        return datetime.fromisoformat(str(label))
    return normalize_label(label)


@dataclass(frozen=True)
class Columns:
    """A dataset's schema, beside the spaces of its `EnvironmentSpec`."""

    observation: tuple[Column, ...]
    action: tuple[Column, ...]
    """In the order of the action space's values."""
    order: tuple[int, ...]
    """For each value of the observation space, the index of its column."""
    inferred_spaces: tuple[str, ...] = ()
    """Which of "observation" and "action" have a space that was inferred from their values."""
    sorted_roles: tuple[str, ...] = ()
    """Which of the two have columns in alphabetical order, since the user gave none."""
    sorted_labels: tuple[str, ...] = ()
    """The names of the columns whose labels are sorted, since the user gave no order."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Columns":
        fields: dict[str, Any] = {key: tuple(value) for key, value in data.items()}
        for role in ("observation", "action"):
            fields[role] = tuple(Column(name, x and tuple(x)) for name, x in data[role])
        return Columns(**fields)

    def to_json(self) -> dict[str, Any]:
        return {key: list(value) for key, value in asdict(self).items()} | {
            role: [[name, labels and list(labels)] for name, labels in getattr(self, role)]
            for role in ("observation", "action")
        }

    @property
    def has_text(self) -> bool:
        return any(column.labels for column in self.observation)

    @property
    def has_number_categories(self) -> bool:
        """Whether an observation column has integers as its labels."""
        return any(column.labels and not column.is_text for column in self.observation)

    def read_rows(
        self, rows: Any, space: spaces.Space, augmentations: Sequence[str]
    ) -> tuple[Any, dict[str, Float[np.ndarray, "rows"]]] | None:
        """Extract the observation and the `augmentations` from a row, rows or a frame.

        Return None if `rows` is not tabular, in which case it may be an element of `space`.
        """
        columns = [*self.observation, *map(Column, augmentations)]
        keys = space.keys() if isinstance(space, spaces.Dict) else None
        if isinstance(rows, dict) and rows.keys() == keys and not (augmentations or self.has_text):
            return None
        if (cells := self._select_cells(rows, [column.name for column in columns])) is None:
            return None
        codes = [column.encode_values(each) for column, each in zip(columns, cells, strict=True)]
        if len({each.shape for each in codes}) > 1:
            raise BadValueError("columns differ in length")
        added_codes = map(np.ravel, codes[len(self.observation) :])
        added_values = dict(zip(augmentations, added_codes, strict=True))
        return unflatten_columns(space, iter(codes[index] for index in self.order)), added_values

    def decode_actions(self, actions: Any) -> Any:
        """Decode a batch of `actions` to the dataset's labels."""
        if not any(column.labels for column in self.action):
            return actions
        codes = actions.reshape(len(actions), len(self.action)).T
        cells = list(map(Column.decode_codes, self.action, codes))
        return np.stack(cells, axis=-1).reshape(actions.shape)

    def encode_actions(self, action: Any) -> Any:
        """Encode the labels of one `action`, or of a batch, as integer codes."""
        if not any(column.labels for column in self.action):
            return action
        if len(self.action) == 1:
            return self.action[0].encode_values(action)
        cells = np.moveaxis(np.atleast_1d(np.asarray(action, object)), -1, 0)
        if len(cells) != len(self.action):
            raise BadValueError(f"the action needs a value for each of {len(self.action)} columns")
        return np.stack(list(map(Column.encode_values, self.action, cells)), axis=-1)

    def _select_cells(self, rows: Any, names: list[str]) -> Sequence[Any] | None:
        cells_by_name = {
            normalize_text(key): cells for key, cells in as_named_columns(rows).items()
        }
        if any(normalize_text(column.name) in cells_by_name for column in self.observation):
            for name in (name for name in names if normalize_text(name) not in cells_by_name):
                raise BadValueError(f"row has no column {name!r}")
            return [cells_by_name[normalize_text(name)] for name in names]
        if not cells_by_name and "observation" in self.sorted_roles:
            raise BadValueError(
                f"row must give {', '.join(names):.200} by name, since read_logs was given no "
                "order of them as observation="
            )
        if cells_by_name or not self.has_text:
            return None
        if not self.has_number_categories and np.asarray(rows).dtype.kind in "iuf":
            return None
        cells = np.moveaxis(np.atleast_1d(np.asarray(rows, object)), -1, 0)
        if len(cells) != len(names):
            raise BadValueError(f"row needs a value for each of {', '.join(names)}")
        return list(cells)


def as_named_columns(rows: Any) -> dict[Any, Any]:
    """Return the columns of a frame, a dict, a pandas row or a list of dicts. Others have none."""
    if isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
        return {key: [row.get(key) for row in rows] for key in rows[0]}
    keys = rows.keys() if hasattr(rows, "keys") else getattr(rows, "columns", ())
    return {key: rows[key] for key in keys}


def unflatten_columns(space: spaces.Space, columns: Iterator[Float[np.ndarray, "*rows"]]) -> Any:
    """Build an element or batch of `space`, consuming one of `columns` per scalar value."""
    if isinstance(space, spaces.Dict):
        return {key: unflatten_columns(part, columns) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten_columns(part, columns) for part in space)
    shape = space.shape or ()
    stacked = np.stack([next(columns) for _ in range(math.prod(shape))], axis=-1)
    return stacked.reshape((*stacked.shape[:-1], *shape))


def flatten_to_columns(name: str, space: spaces.Space, batch: Any = None) -> dict[str, Any]:
    """Flatten `batch` to named columns. If `batch` is None, the values are None."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        part_columns = (
            flatten_to_columns(f"{name}.{key}", x, None if batch is None else batch[key])
            for key, x in parts
        )
        return {name: column for part in part_columns for name, column in part.items()}
    size = math.prod(space.shape or ())
    columns = [None] * size if batch is None else np.reshape(batch, (-1, size)).T
    names = [f"{name}.{index}" for index in range(size)] if size > 1 else [name]
    return dict(zip(names, columns, strict=True))


class ValueRange(NamedTuple):
    """The bounds of one value in a space."""

    low: Any
    high: Any
    is_discrete: bool
    dtype: Any

    def list_values(self) -> list[int]:
        return list(range(self.low, self.high + 1))


def list_ranges(space: spaces.Space) -> list[ValueRange]:
    """Return a range for each of `flatten_to_columns`."""
    ranges = []
    for _, leaf in iterate_leaves(space):
        if isinstance(leaf, spaces.Box):
            low, high = leaf.low, leaf.high
        else:
            layout = DiscreteActions(leaf)  # type: ignore[arg-type]
            low, high = layout.to_env(0 * layout.counts), layout.to_env(layout.counts - 1)
        bounds = zip(np.ravel(low).tolist(), np.ravel(high).tolist(), strict=True)
        ranges += [ValueRange(*x, not isinstance(leaf, spaces.Box), leaf.dtype) for x in bounds]
    return ranges


def fill_space(role: str, space: spaces.Space, values: list[Float[np.ndarray, "rows"]]) -> Any:
    if (size := len(flatten_to_columns(role, space))) != len(values):
        raise BadValueError(f"the {role} has {len(values)} columns, and {space} has {size} values")
    return unflatten_columns(space, iter(values))
