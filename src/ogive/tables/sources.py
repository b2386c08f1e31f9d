"""Batches of rows from a CSV file, a workbook, a Parquet file or a frame."""

import csv
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.tables import WORKBOOK_SUFFIXES
from ogive.tables.csv_file import CsvFile
from ogive.tables.header import MAX_HEADER_LINE, score_header

BATCH_ROWS = 2**17

Batches = Iterator[tuple[pl.DataFrame, pl.Series]]
"""The requested columns, with null for an empty cell, and each row's number in the source."""


class FrameSource:
    """A Polars frame, and the interface of every source. `names` may repeat in the others."""

    separator, first_row = ",", 1

    def __init__(self, frame: pl.LazyFrame) -> None:
        self._frame, self.names = frame, frame.collect_schema().names()

    def count_rows(self) -> int:
        """Return the number of rows, or an estimate that serves a progress bar."""
        return self._frame.select(pl.len()).collect().item()

    def has_integer_labels(self, index: int) -> bool:
        """Return whether the column at `index` is categorical, with integers as categories."""
        return False

    def iter_batches(self, indices: Sequence[int]) -> Batches:
        """Yield the columns at `indices`."""
        frame = self._select_columns(indices)
        cleaned = (
            _clean_column(index, *x) for index, x in enumerate(frame.collect_schema().items())
        )
        first_row = self.first_row
        for batch in frame.select(cleaned).collect_batches(chunk_size=BATCH_ROWS):
            yield batch, pl.int_range(first_row, first_row := first_row + len(batch), eager=True)

    def _select_columns(self, indices: Sequence[int]) -> pl.LazyFrame:
        return self._frame.select(pl.nth(indices))


class PandasSource(FrameSource):
    """A pandas frame, converted by column, since `polars.from_pandas` would need PyArrow."""

    def __init__(self, frame: Any) -> None:
        self._pandas, self.names = frame, list(map(str, frame.columns))

    def count_rows(self) -> int:
        return len(self._pandas)

    def has_integer_labels(self, index: int) -> bool:
        dtype = self._pandas.dtypes.iloc[index]
        return dtype.name == "category" and dtype.categories.dtype.kind in "iu"

    def _select_columns(self, indices: Sequence[int]) -> pl.LazyFrame:
        return pl.LazyFrame([_convert_pandas(self._pandas.iloc[:, index]) for index in indices])


class WorkbookSource(FrameSource):
    """The sheet whose header has the most of `expected_names`."""

    def __init__(self, path: Path, expected_names: Sequence[str]) -> None:
        fastexcel = import_extra("fastexcel", "logs", "Reading a workbook")
        read = partial(
            pl.read_excel,
            path.read_bytes(),
            has_header=False,
            drop_empty_rows=False,
            drop_empty_cols=False,
            raise_if_empty=False,
        )
        try:
            options = {"skip_rows": 0, "n_rows": MAX_HEADER_LINE}
            heads: Any = read(sheet_id=0, infer_schema_length=0, read_options=options)
            scores = {
                (sheet, index): score_header(row, expected_names)
                for sheet, head in heads.items()
                for index, row in enumerate(head.rows())
            }
            if not scores:
                raise csv.Error("it is empty")
            sheet, index = max(scores, key=scores.__getitem__)
            for (other, _), (match_count, _) in scores.items():
                if other != sheet and match_count == scores[sheet, index][0] > 0:
                    raise csv.Error(
                        f"the sheets {sheet!r} and {other!r} both have the columns. Pass one as a "
                        "frame, from polars.read_excel(path, sheet_name=...)"
                    )
            # Reading numbers as text would round them to nine decimals.
            options = {"skip_rows": index + 1}
            frame: Any = read(sheet_name=sheet, infer_schema_length=None, read_options=options)
        except fastexcel.FastExcelError as error:
            raise csv.Error(str(error)) from None
        self.names = [name or "" for name in heads[sheet].row(index)]
        self._frame, self.first_row = frame.lazy(), index + 2
        _check_no_total(frame, self.first_row + len(frame) - 1)


class CsvSource(FrameSource):
    def __init__(self, path: Path, expected_names: Sequence[str]) -> None:
        self._path, self._expected_names = path, expected_names
        with path.open(encoding="utf-8-sig") as text:
            file = CsvFile(text, expected_names)
        self.names, self.separator = file.names, file.separator
        if "\0" in "".join(self.names):
            raise UnicodeError
        if not any(self.names):
            raise csv.Error("it is empty")

    def count_rows(self) -> int:
        with self._path.open("rb") as file:
            return sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b""))

    def iter_batches(self, indices: Sequence[int]) -> Batches:
        """Yield the columns at `indices`. Reject ragged rows, whose cells may have shifted."""
        min_count = max(index for index, name in enumerate(self.names, 1) if name)
        expected_count, last_batch = 0, None
        with self._path.open(encoding="utf-8-sig") as text:
            for batch in CsvFile(text, self._expected_names).iter_batches():
                cells, rows, counts, has_extra_cells = batch
                if cells.is_empty():
                    continue
                # Exporters end every row with a separator, or only the header.
                expected_count = expected_count or max(min_count, counts.mode().sort()[0])
                for index in (has_extra_cells | (counts != expected_count)).arg_true():
                    is_long = has_extra_cells[index] or counts[index] > expected_count
                    problem = (
                        "more cells than the header, perhaps from a comma in a number"
                        if is_long
                        else f"too few cells: {counts[index]}, where {expected_count} are expected"
                    )
                    raise csv.Error(f"row {rows[index]:,} has {problem}. Correct or remove it")
                yield cells.select(_strip_text(pl.nth(indices))), rows
                last_batch = batch
        if last_batch:
            _check_no_total(last_batch.cells, last_batch.row_numbers[-1])


def open_source(source: Any, expected_names: Sequence[str]) -> FrameSource:
    """Open a path by its suffix, or a frame. `expected_names` identify a file's header."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.suffix.lower() == ".parquet":
            return FrameSource(pl.scan_parquet(path, glob=False))
        source_type = WorkbookSource if path.suffix.lower() in WORKBOOK_SUFFIXES else CsvSource
        return source_type(path, expected_names)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return FrameSource(source.lazy())
    if hasattr(source, "infer_objects") and hasattr(source, "columns"):
        return PandasSource(source)
    raise OgiveError(
        "Logs are read from a CSV or Parquet file, a workbook, a pandas or Polars frame, or a "
        f"Minari dataset, not from {source!r:.60}."
    )


def _check_no_total(cells: pl.DataFrame, last_row: int) -> None:
    """Reject a final totals row, which would be read as one more step."""
    for column in cells.select(pl.col(pl.String)):
        pattern = r"(?i)^\s*(?:(?:grand )?totals?|sum):?\s*$"
        if column.tail(1).str.contains(pattern).any() and column.str.contains(pattern).sum() == 1:
            raise csv.Error(f"its last row, {last_row:,}, is a {column[-1]!r} row. Remove it")


def _clean_column(index: int, name: str, dtype: pl.DataType) -> pl.Expr:
    cells = pl.nth(index)
    if dtype.is_nested() or dtype == pl.Object:
        raise _build_array_error(name)
    if dtype in (pl.Categorical, pl.Enum):
        return _strip_text(cells.cast(pl.String)).cast(pl.Categorical)
    if dtype in (pl.String, pl.Null):
        return _strip_text(cells.cast(pl.String))
    return cells.fill_nan(None) if dtype.is_float() else cells


def _strip_text(cells: pl.Expr) -> pl.Expr:
    return cells.str.strip_chars().replace("", None)


def _convert_pandas(cells: Any) -> pl.Series:
    name, array = str(cells.name), cells.to_numpy()
    is_categorical = cells.dtype.name == "category" and array.dtype.kind not in "mM"
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] == "s":
        array = array.astype(f"{array.dtype.kind}8[us]")
    if array.dtype != object and not is_categorical:
        return pl.Series(name, array)
    if np.ndim(next(iter(array), 0)):
        raise _build_array_error(name)
    text = cells.astype(object).astype(str).to_numpy(object, copy=True)
    text[cells.isna().to_numpy()] = None
    return pl.Series(name, text.tolist(), pl.Categorical if is_categorical else pl.String)


def _build_array_error(name: str) -> OgiveError:
    return OgiveError(f"The column {name!r} holds arrays. Give each value a column of its own.")
