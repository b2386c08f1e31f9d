"""Reads a run's CSV log: intact, truncated by a killed process, or re-saved by a spreadsheet."""

from collections.abc import Sequence
from functools import partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ogive.core.errors import OgiveError
from ogive.tables.csv_file import CsvFile
from ogive.tables.numbers import DecimalMarks

_DECIMAL = r"^[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(?:[.,'\s]\d{3})+(?:[.,]\d+)?$"
_INTEGER_COLUMNS = ("time/total_timesteps", "steps", "l")
"""In these, a point or a comma can only separate thousands."""


class RunLog(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, ...]]
    """A cell for each column, with decimal points, sorted by the first required column."""
    title: str = ""
    """The lines above the header."""
    errors: Sequence[str] = ()
    """What is wrong with each line that is not a row."""
    rows_before_error: int = 0
    has_partial_line: bool = False
    """Whether the last line was skipped, because it is still being written or never will be."""

    def get_numbers(self, column: str) -> list[float | None]:
        """Return the values of `column`, with None where a row has no number."""
        index = self.columns.index(column) if column in self.columns else None
        cells = [None if index is None else row[index] for row in self.rows]
        return _cast_to_float(pl.Series(cells, dtype=pl.String)).to_list()


def read_run_log(path: Path, required: Sequence[str], complete_row_count: float = 0) -> RunLog:
    """Return the rows that have a number in each `required` column. A missing file has none.

    A spreadsheet may leave the last line without its newline, and so may a kill. That line is a
    row if the file is no longer in Ogive's form, or if it has all its cells and is among the first
    `complete_row_count` rows, which the caller knows to have been written in full.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        text = ""
    except OSError as error:
        raise OgiveError(f"Cannot read {path}: {error.strerror}.") from None
    was_crlf, text = "\r" in text, StringIO(text, newline=None).read()
    complete_lines, _, last_line = text.rpartition("\n")
    file = CsvFile(StringIO(text), required, multiline=False)
    if not set(file.names).issuperset(required):
        if not complete_lines.strip("\0 \n"):
            return RunLog([], [], has_partial_line=bool(last_line))
        raise OgiveError(
            f"{path} has no header with {', '.join(required)}. Save it as CSV in UTF-8 with the "
            "columns that it had, or move it away."
        )
    title = "".join(file.title_lines)
    cells, lines, counts, is_long = map(pl.concat, zip(*file.iter_batches(), strict=True))
    was_saved_again = file.separator != "," or was_crlf or text.startswith('"', len(title))
    has_partial_line = (
        not was_saved_again
        and bool(len(lines) and lines[-1] == text.count("\n") + 1)
        and (len(lines) > complete_row_count or counts[-1] < len(file.names))
    )
    if has_partial_line:
        cells, lines, is_long = cells[:-1], lines[:-1], is_long[:-1]
    cells = cells.select(pl.all().str.strip_chars().fill_null(""))
    if file.separator != "," or '"' in text[len(title) :].partition("\n")[2]:
        cells = _use_decimal_points(path, file, cells, lines)
    keys = [cells[:, file.names.index(name)] for name in required]
    numbers = list(map(_cast_to_float, keys))
    is_damaged = pl.select(pl.any_horizontal(is_long, *(x.is_null() for x in numbers))).to_series()
    errors = []
    for index in is_damaged.arg_true():
        problems = ["more cells than its header"] * is_long[index] + [
            f"{key[index]!r:.40} for {name}, which is not a number"
            for name, key, number in zip(required, keys, numbers, strict=True)
            if number[index] is None
        ]
        errors.append(f"{path}, line {lines[index]}, has {problems[0]}.")
    rows = cells.filter(~is_damaged).sort(
        pl.lit(numbers[0].filter(~is_damaged)), maintain_order=True
    )
    valid_count = is_damaged.arg_true()[0] if errors else len(rows)
    return RunLog(file.names, rows.rows(), title, errors, valid_count, has_partial_line)


def _use_decimal_points(
    path: Path, file: CsvFile, cells: pl.DataFrame, lines: pl.Series
) -> pl.DataFrame:
    """Convert decimal commas to points. Reject thousands separators: 1,234 is ambiguous."""

    def locate(name: str, column: pl.Series, mask: pl.Series) -> str | None:
        index = mask.arg_true().first()
        if index is None:
            return None
        return f"{path}, line {lines[index]}, has {column[index]} for {name}"

    marks, columns = DecimalMarks(allows_both=True), []
    for name, column in zip(file.names, cells, strict=True):
        column = column.str.replace(r"^−(\d)", "-${1}")
        is_decimal = column.str.contains(_DECIMAL)
        is_grouped = column.str.contains(_GROUPED) & (~is_decimal | (name in _INTEGER_COLUMNS))
        if location := locate(name, column, is_grouped):
            raise OgiveError(
                f"{location}, which may have a separator of thousands. Save its numbers in the "
                "General format."
            )
        marks.update(column.set(~is_decimal, None), partial(locate, name, column))
        columns.append(column.str.replace(",", ".").zip_with(is_decimal, column))
    marks.check_consistency(file.separator)
    return pl.DataFrame(columns)


def _cast_to_float(cells: pl.Series) -> pl.Series:
    return cells.cast(pl.Float64, strict=False)
