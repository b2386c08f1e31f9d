"""Parses one column of a table into numbers, label codes or a sort key."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl
from jaxtyping import Int, Shaped

from ogive.core.columns import normalize_text
from ogive.core.errors import OgiveError
from ogive.tables.numbers import DecimalMarks, Locate, find_quantities, parse_numbers
from ogive.tables.times import parse_times

MISSING_VALUES = ["na", "n/a", "#n/a", "nan", "null"]
PLACEHOLDERS = ["none", "-"]
"""Labels in a column of text, and missing values in a column of numbers."""
Kind = Literal["numbers", "text", "ids", "either", "time"]


@dataclass
class ColumnParser:
    """One column, which `Table.read` fills batch by batch.

    `either` becomes `text` for a categorical column or one with a value such as `007`. Otherwise
    the majority of the first batch decides. `ids` are labels in which case counts.
    """

    name: str
    kind: Kind
    after: "ColumnParser | None" = None
    """The column whose final observations this one holds. The two share their labels."""
    time_format: str | None = None
    has_integer_labels: bool = False
    is_stale: bool = False
    """Whether earlier batches were read as numbers before a later one showed labels."""
    _parts: list[Any] = field(default_factory=list)
    _codes: dict[str, int] = field(default_factory=dict)
    _spellings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._is_inferred = self.kind == "either"
        if self.after:
            self._codes, self._spellings = self.after._codes, self.after._spellings

    def add_batch(
        self, cells: pl.Series, rows: Int[np.ndarray, "rows"], where: str, marks: DecimalMarks
    ) -> None:
        """Parse a batch. `rows` and `where` locate errors, and `marks` are the whole table's."""
        locate = partial(_locate_cell, cells, rows, where)
        if self.after:
            self.kind = self.after.kind
        elif self._is_inferred and self.kind != "text":
            self._infer_kind(cells)
        if cells.dtype in (pl.Categorical, pl.Enum):
            cells = cells.cast(pl.String)
        numbers = parse_numbers(cells) if self.kind == "numbers" else None
        is_missing = cells.is_null()
        if cells.dtype == pl.String and not (numbers is not None and _are_finite(numbers)):
            is_missing |= cells.str.contains(f"(?i)^(?:{'|'.join(MISSING_VALUES)})$")
        if self.after:
            cells = cells.set(is_missing, None)
        elif location := locate(is_missing):
            raise OgiveError(f"{location}. Fill the value in, or remove its episode.")
        if numbers is not None:
            self._check_numbers(cells, numbers, locate, marks)
            self._parts.append(numbers.to_numpy())
        else:
            self._parts.append(cells if self.kind == "time" else self._encode_labels(cells, locate))

    def finish_parsing(
        self, rows: Int[np.ndarray, "rows"], where: str, marks: DecimalMarks
    ) -> None:
        """Parse a time column, whose format can only be inferred from all of its `rows`."""
        if self.kind != "time":
            return
        cells = pl.concat(self._parts, rechunk=True)
        locate = partial(_locate_cell, cells, rows, where)
        if (keys := parse_times(cells, self.time_format, locate)) is None:
            # A float64 cannot distinguish adjacent nanosecond timestamps.
            keys = cells.cast(pl.Int64, strict=False)
            if keys.has_nulls() or not (cells.dtype == pl.String or cells.dtype.is_integer()):
                self._check_numbers(cells, keys := parse_numbers(cells), locate, marks)
        self._parts = [keys.to_numpy()]

    def clear(self) -> None:
        """Drop the values that were added, and keep the kind."""
        self._parts, self.is_stale = [], False
        self._codes.clear()
        self._spellings.clear()

    def take_values(self) -> tuple[Shaped[np.ndarray, "rows"], tuple[Any, ...] | None]:
        """Return the values, with NaN for none. Text comes as codes, with its sorted labels."""
        values, self._parts = np.concatenate(self._parts), []
        if self.kind not in ("text", "ids"):
            return values, None
        convert = int if (self.after or self).has_integer_labels else str
        order = np.argsort(list(map(convert, self._codes)))
        codes = np.append(np.argsort(order), np.nan)[values]
        return codes, tuple(convert(self._spellings[index]) for index in order)

    def _infer_kind(self, cells: pl.Series) -> None:
        if cells.dtype != pl.String:
            is_numeric = cells.dtype.is_numeric() or cells.dtype == pl.Boolean
            self.kind = "numbers" if is_numeric else "text"
        elif cells.filter(cells.str.starts_with("0")).str.contains(r"^0\d+$").any():
            self.kind, self.is_stale = "text", bool(self._parts)
        elif self.kind == "either":
            is_number = parse_numbers(cells).is_not_null()
            if 2 * is_number.sum() < len(cells):
                is_number |= find_quantities(cells)
                is_number = is_number.filter(~cells.str.to_lowercase().is_in(PLACEHOLDERS))
            self.kind = "numbers" if 2 * is_number.sum() >= len(is_number) else "text"

    def _check_numbers(
        self, cells: pl.Series, numbers: pl.Series, locate: Locate, marks: DecimalMarks
    ) -> None:
        is_invalid = cells.is_not_null() & ~numbers.is_finite().fill_null(False)
        if location := locate(is_invalid):
            hint = " Save numbers without a currency, a unit or a separator of thousands."
            if self._is_inferred:
                hint += " For labels, make the column categorical, or put ' before each value."
            raise OgiveError(
                f"{location}, which is not a finite number.{hint * (cells.dtype == pl.String)}"
            )
        if cells.dtype == pl.String:
            marks.update(cells, locate)

    def _encode_labels(self, cells: pl.Series, locate: Locate) -> Int[np.ndarray, "rows"]:
        if self.kind == "ids" and cells.dtype == pl.String:  # noqa: SIM102
            if location := locate(cells.str.contains(r"^\d[.,]\d{1,5}E\+\d\d$")):
                raise OgiveError(
                    f"{location}, an id that a spreadsheet has rounded, so different ids may have "
                    "merged. Export the column as text."
                )
        if cells.dtype == pl.Datetime and self.kind == "text":
            cells = cells.dt.cast_time_unit("us")
        cells = cells.dt.to_string() if cells.dtype == pl.Duration else cells.cast(pl.String)
        spellings, codes = cells.drop_nulls().unique(maintain_order=True), []
        for spelling in spellings.to_list():
            # A spreadsheet's text marker, which `save` prefixes to values that look like formulas.
            label = spelling.removeprefix("'")
            key = label if self.kind == "ids" else normalize_text(label)
            codes.append(self._codes.setdefault(key, len(self._codes)))
            self._spellings += [label] * (len(self._spellings) < len(self._codes))
        indices = cells.cast(pl.Enum(spellings)).to_physical().cast(pl.Int32).fill_null(-1)
        return np.array([*codes, -1], np.int32)[indices.to_numpy()]


def _are_finite(numbers: pl.Series) -> bool:
    return not numbers.has_nulls() and bool(numbers.is_finite().all())


def _locate_cell(
    cells: pl.Series, rows: Int[np.ndarray, "rows"], where: str, mask: pl.Series
) -> str | None:
    if not mask.any():
        return None
    index = int(mask.arg_true()[0])
    value = "nothing" if cells[index] is None else f"{cells[index]!r:.40}"
    return f"{where}, row {rows[index]:,}, has {value} for {cells.name!r}"
