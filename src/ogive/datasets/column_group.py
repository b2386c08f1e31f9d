"""Finds the columns of an observation or an action, and resolves their labels and space."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int

from ogive.core.columns import Column, Columns, list_ranges, normalize_text
from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError
from ogive.datasets.saving import SavedSchema
from ogive.datasets.spaces import infer_action_space, infer_observation_space
from ogive.environments.matching import (
    find_prefixed,
    group_mask_columns,
    match_columns,
)
from ogive.tables.cells import ColumnParser, Kind
from ogive.tables.table import Table

Values = list[Float[np.ndarray, "rows"]]


@dataclass(frozen=True)
class TableOptions:
    """The checked arguments of `read_logs`."""

    observation: Sequence[str] | None
    action: Sequence[str] | None
    reward: str | None
    episode: str | None
    time: str | None
    truncated: str | None
    terminated: str | None
    action_probability: str | None
    time_format: str | None
    one_step_episodes: bool
    window_length: int | None
    labels: dict[str, tuple[Any, ...]]
    observation_space: spaces.Space | None
    action_space: spaces.Space | None


@dataclass
class ColumnGroup:
    """The columns of the observation or of the action, with their labels and space."""

    role: str
    cells: list[ColumnParser]
    columns: list[Column]
    space: spaces.Space | None
    is_ordered: bool
    saved: Columns | None
    """The schema that the columns, their labels and the space come from, if any."""
    is_inferred: bool
    """Whether the space is inferred from the values, now or before they were saved."""
    sorted_labels: list[str] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    """For each value of the space, the index of its column."""

    @staticmethod
    def from_table(
        table: Table, role: str, options: TableOptions, saved: SavedSchema | None
    ) -> "ColumnGroup":
        names, space = getattr(options, role), getattr(options, f"{role}_space")
        prefixed, schema = find_prefixed(table.names, role), saved and saved.env_spec.schema
        labels = {normalize_text(name): each for name, each in options.labels.items()}
        is_numbered = all(re.fullmatch(r"\w+(\.\d+)*", normalize_text(name)) for name in prefixed)
        is_ordered = bool(names) or len(prefixed) < 2 or is_numbered
        if saved and schema:
            columns = getattr(schema, role)
            known = {normalize_text(column.name) for column in columns}
            added = [name for name in prefixed if normalize_text(name) not in known]
            if added and not names:
                raise OgiveError(f"Its column {added[0]!r} is not in the schema.")
            is_ordered = bool(names) or role not in schema.sorted_roles
            names = [column.name for column in columns]
            if space is None and not known & labels.keys():
                labels = {normalize_text(column.name): column.labels for column in columns}
                space = getattr(saved.env_spec, f"{role}_space")
            else:
                schema = None
        if not (names := list(map(table.require_column, names or prefixed))):
            raise OgiveError(
                f"Say which columns hold the {role}, as {role}=. {table.where} has "
                f"{', '.join(table.names):.300}."
            )
        stripped = (name.removeprefix("'").strip() for name in names)
        columns = [Column(name, labels.get(normalize_text(name))) for name in stripped]
        is_numeric = schema or (role == "action" and isinstance(space, spaces.Box))

        def get_kind(column: Column) -> Kind:
            return (
                "text" if column.is_text else "numbers" if column.labels or is_numeric else "either"
            )

        cells = [ColumnParser(name, get_kind(x)) for name, x in zip(names, columns, strict=True)]
        is_inferred = role in schema.inferred_spaces if schema else space is None
        return ColumnGroup(role, cells, columns, space, is_ordered, schema, is_inferred)

    def take_values(
        self, order: Int[np.ndarray, "rows"], masks: list[str], rows: Int[np.ndarray, "rows"]
    ) -> Values:
        """Return each column's codes in the row `order`, and resolve the labels and the space."""
        parsed = [
            (values[order], labels) for values, labels in map(ColumnParser.take_values, self.cells)
        ]
        declared, is_inferred = self.columns, self.space is None
        self.columns = []
        for column, (_, labels) in zip(declared, parsed, strict=True):
            inferred_column = Column(column.name, labels)
            keeps_labels = inferred_column.is_text or (is_inferred and self.role == "observation")
            self.columns.append(inferred_column if keeps_labels and not column.labels else column)
        if is_inferred and self.role == "action":
            masked = group_mask_columns(masks, [column.name for column in declared])
            groups = {x.name: masked.get(x.name, ()) for x in declared if not x.labels}
            values = [
                encode_cells(column, *each)
                for column, each in zip(self.columns, parsed, strict=True)
            ]
            self.columns, self.space = infer_action_space(self.columns, values, groups, rows)
        pairs = zip(declared, self.columns, strict=True)
        self.sorted_labels = [new.name for old, new in pairs if new.labels and not old.labels]
        self.order = list(range(len(self.columns)))
        if self.space is None:
            self.space = infer_observation_space(self.columns)
            self.order.sort(key=lambda index: not self.columns[index].labels)
        elif self.saved:
            names = {column.name for column in self.columns}
            self.sorted_labels = [name for name in self.saved.sorted_labels if name in names]
            self.order = list(self.saved.order) if self.role == "observation" else self.order
        elif not is_inferred:
            names_in_order = [column.name for column in self.columns]
            self.order = match_columns(
                self.role, names_in_order, self.space, is_ordered=self.is_ordered
            )
            self.is_ordered = True
            self._check_labels(self.space)
        return [
            encode_cells(column, *each) for column, each in zip(self.columns, parsed, strict=True)
        ]

    def _check_labels(self, space: spaces.Space) -> None:
        is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        for index, bounds in zip(self.order, list_ranges(space), strict=True):
            name, labels = self.columns[index]
            if labels and self.role == "action" and (is_nested or not bounds.is_discrete):
                raise OgiveError(
                    "Text actions need no action_space, or a Discrete or MultiDiscrete one."
                )
            if labels and self.role == "observation" and not self.columns[index].is_text:
                raise OgiveError(f"Give {name!r} whole-number labels or a space, but not both.")
            if not (labels and bounds.is_discrete):
                continue
            # An unlabeled action could be selected, whereas an unlabeled observation never occurs.
            unlabeled_count = bounds.high + 1 - len(labels)
            if bounds.low or unlabeled_count < 0 or (unlabeled_count and self.role == "action"):
                raise BadValueError(
                    f"column {name!r} has {len(labels)} labels, and {space} has {bounds.low} to "
                    f"{bounds.high} for it. Leave {self.role}_space out, and give every label in "
                    f"the simulator's order, as labels={{{name!r}: [...]}}"
                )


def encode_cells(
    column: Column, values: Float[np.ndarray, "rows"], labels: Any
) -> Float[np.ndarray, "rows"]:
    """Convert what `ColumnParser.take_values` gave to the codes of `column`."""
    if labels is None or labels == column.labels:
        return values if labels else column.encode_values(values)
    used, inverse = np.unique(values.astype(int), return_inverse=True)
    return column.encode_values(np.array(labels, object)[used])[inverse]
