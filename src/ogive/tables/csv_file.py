"""Reads CSV text with Polars, in batches, and counts the cells of each row."""

import csv
from collections.abc import Iterator, Sequence
from io import StringIO, TextIOBase
from itertools import islice, product
from typing import Any, NamedTuple

import polars as pl

from ogive.tables import check_not_forked
from ogive.tables.header import MAX_HEADER_LINE, score_header

BATCH_CHARACTERS_PER_COLUMN = 2**19
MAX_BATCH_CHARACTERS = 2**26

_SIMPLE_CELL = r'(?:"[^"<sep>]*"|[^"<sep>]*)'
_STANDARD_CELL = r'(?:"(?:[^"]|"")*"|[^"<sep>]*)'
_ANY_CELL = r' *(?:"(?:[^"]|"")*"?)?[^<sep>\n]*'


class CsvBatch(NamedTuple):
    cells: pl.DataFrame
    """Text, or null, under the names "0", "1" and so on of the header's columns."""
    row_numbers: pl.Series
    cell_counts: pl.Series
    has_extra_cells: pl.Series
    """Whether a row has a value beyond the header's last column."""


class CsvFile:
    """A CSV reader that selects the header and separator matching most of `expected_names`.

    `text` must translate line ends to LF. Unless `multiline`, a quoted cell ends with its line, so
    that a damaged line affects no other.
    """

    def __init__(
        self, text: TextIOBase, expected_names: Sequence[str], *, multiline: bool = True
    ) -> None:
        check_not_forked()
        self._text, self._multiline = text, multiline
        lines = list(islice(text, MAX_HEADER_LINE)) or [""]
        header_index, self.separator = max(
            product(range(len(lines)), ",;\t|"),
            key=lambda pair: score_header(_split_line(lines[pair[0]], pair[1]), expected_names),
        )
        self.title_lines, self._head = lines[:header_index], "".join(lines[header_index:])
        self.names = [name.strip() for name in _split_line(self._head, self.separator)]

    def iter_batches(self) -> Iterator[CsvBatch]:
        """Yield the rows below the header that are not empty. Can be called once."""
        width, header_row = len(self.names), len(self.title_lines) + 1
        size = min(BATCH_CHARACTERS_PER_COLUMN * width, MAX_BATCH_CHARACTERS)
        remainder, first_row = self._head, header_row
        while text := remainder + self._text.read(size) + self._text.readline():
            content, remainder = text.encode(), ""
            records = pl.read_lines(content).to_series()
            counts = records.str.count_matches(self.separator, literal=True) + 1
            if '"' in text and not self._match_cells(records, _SIMPLE_CELL).all():
                if self._multiline and not self._match_cells(records, _STANDARD_CELL).all():
                    records = self._split_records(text)
                    if len(text) > size and len(records) > 1:  # the last may be incomplete
                        records, remainder = records[:-1], records[-1] + "\n"
                records = self._normalize_quotes(records, first_row)
                content = records.str.join("\n").cast(pl.Binary).item() + b"\n"
                pattern = self._fill_pattern(_STANDARD_CELL + "<sep>")
                counts = (records + self.separator).str.count_matches(pattern)
            column_count = min(max(width, counts.to_numpy().max()), 2 * width + 1)
            cells = pl.read_csv(
                content,
                has_header=False,
                separator=self.separator,
                schema={str(index): pl.String for index in range(column_count)},
                truncate_ragged_lines=True,
                missing_columns="insert",
                extra_columns="ignore",
            )
            has_extra = counts > column_count
            for column in cells.get_columns()[width:]:
                has_extra |= column.str.contains(r"\S").fill_null(False)
            rows = pl.int_range(first_row, first_row := first_row + len(records), eager=True)
            keep = records.str.contains(self._fill_pattern(r'[^\s"<sep>]')) & (rows > header_row)
            parts: Any = cells[:, :width], rows, counts, has_extra
            yield CsvBatch(*(part.filter(keep) for part in parts))

    def _fill_pattern(self, pattern: str) -> str:
        return pattern.replace("<sep>", rf"\x{ord(self.separator):02x}")

    def _match_cells(self, records: pl.Series, cell: str) -> pl.Series:
        return records.str.contains(self._fill_pattern(f"^{cell}(?:<sep>{cell})*$"))

    def _split_records(self, text: str) -> pl.Series:
        """Split at the line ends that are outside quoted cells."""
        pattern = self._fill_pattern(rf"{_ANY_CELL}(?:<sep>{_ANY_CELL})*(?:\n|$)")
        return pl.Series([text]).str.extract_all(pattern)[0].str.strip_suffix("\n")

    def _normalize_quotes(self, records: pl.Series, first_row: int) -> pl.Series:
        """Return `records` as RFC 4180 has them. Polars would join two rows at `12" pizza`."""
        is_malformed = ~self._match_cells(records, _STANDARD_CELL)
        line_counts = records.str.count_matches("\n", literal=True) + 1
        separator_counts = records.str.count_matches(self.separator, literal=True)
        has_ditto_marks = records.str.contains(self._fill_pattern(r'^[^"]*<sep>"[<sep>\n]')) & (
            separator_counts == line_counts * (len(self.names) - 1)
        )
        for index in ((line_counts > 1) & (is_malformed | has_ditto_marks)).arg_true():
            raise csv.Error(
                f'row {first_row + index:,} has a cell that starts with a quote (") and is not '
                "closed on that line. Close or remove the quote"
            )
        if not len(indices := is_malformed.arg_true()):
            return records
        rows = (_split_line(record, self.separator) for record in records[indices])
        quoted = (['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows)
        return records.scatter(indices, list(map(self.separator.join, quoted)))


def _split_line(text: str, separator: str) -> list[str]:
    """Return the cells of the first record of `text`. A quote inside a cell is literal."""
    reader = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return next(reader, []) or [""]
    except csv.Error:  # a cell is longer than csv.field_size_limit()
        return ["?"]
