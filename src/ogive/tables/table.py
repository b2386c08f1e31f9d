"""Reads a file or a data frame into validated columns."""

import csv
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Int

from ogive.core.errors import OgiveError, format_suggestion
from ogive.tables import check_not_forked
from ogive.tables.cells import ColumnParser
from ogive.tables.header import normalize_name
from ogive.tables.numbers import DecimalMarks
from ogive.tables.sources import open_source


class Table:
    """A table with columns `names`. A file's header is the row with most of `expected_names`."""

    def __init__(self, source: Any, expected_names: Sequence[str]) -> None:
        check_not_forked()
        is_path = isinstance(source, str | os.PathLike)
        self.where = str(Path(source).expanduser()) if is_path else "the frame"
        with self._explain_errors():
            self._source = open_source(source, expected_names)
        self.names = self._source.names
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices.setdefault(normalize_name(name), []).append(index)

    def find_column(self, name: str) -> str | None:
        """Return the table's spelling of `name`, or None if it has no such column."""
        matches = self._indices.get(normalize_name(name), [])
        if len(matches) > 1:
            raise OgiveError(f"{self.where} has two columns that are named {name!r}. Rename one.")
        return self.names[matches[0]] if matches else None

    def require_column(self, name: str) -> str:
        """Return the table's spelling of `name`, or raise `OgiveError` if it has no such column."""
        if (match := self.find_column(name)) is None:
            raise OgiveError(
                f"{self.where} has no column {name!r}.{format_suggestion(name, self.names)} "
                f"Its header is {', '.join(self.names):.300}."
            )
        return match

    def read_columns(
        self,
        columns: Sequence[ColumnParser],
        track: Callable[[int], AbstractContextManager[Any]] | None = None,
    ) -> Int[np.ndarray, "rows"]:
        """Fill `columns`, and return each row's number in the table. Empty rows are left out.

        `track` takes the row count, and opens a progress display that has `advance`.
        """
        names = list(dict.fromkeys(self.require_column(column.name) for column in columns))
        indices = {name: self._indices[normalize_name(name)][0] for name in names}
        row_parts, marks = [], DecimalMarks()
        for column in columns:
            column.has_integer_labels = self._source.has_integer_labels(indices[column.name])
        with (
            self._explain_errors(),
            track(self._source.count_rows()) if track else nullcontext() as display,
        ):
            for batch, rows in self._source.iter_batches(list(indices.values())):
                batch.columns = names
                if display:
                    display.advance(len(batch))
                has_value = batch.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
                if len(batch := batch.filter(has_value)):
                    row_parts.append(rows.filter(has_value).to_numpy())
                    for column in columns:
                        column.add_batch(batch[column.name], row_parts[-1], self.where, marks)
        if not row_parts:
            raise OgiveError(f"{self.where} has no rows.")
        if any(column.is_stale for column in columns):
            for column in columns:
                column.clear()
            return self.read_columns(columns, track)
        row_numbers = np.concatenate(row_parts)
        with self._explain_errors():
            for column in columns:
                column.finish_parsing(row_numbers, self.where, marks)
        marks.check_consistency(self._source.separator)
        return row_numbers

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise OgiveError(
                f"Cannot read {self.where}: it is not UTF-8 text. Save it as CSV in UTF-8."
            ) from None
        except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
            reason = getattr(error, "strerror", None) or str(error).strip().splitlines()[0]
            raise OgiveError(f"Cannot read {self.where}: {reason}.") from None
