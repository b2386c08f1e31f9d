"""The CSV logs. Each counts its rows, so that it can be truncated to those of a checkpoint."""

import csv
import io
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ogive.core.disk import append_bytes, translate_write_errors, write_file
from ogive.core.errors import OgiveError

EVALUATION_COLUMNS = ("steps", "r", "l")


class CsvLog:
    """A CSV log whose header grows with new columns. Rows are ordered by `required[0]`.

    A log that another program has saved is rewritten in Ogive's format before a row is appended. It
    is parsed only then and on resuming, so a new run does not import Polars.
    """

    def __init__(self, path: Path, required: Sequence[str], row_count: int = 0) -> None:
        self.path, self._required, self.row_count = path, required, row_count
        self._columns: list[str] = []
        self._header = ""
        self._last_stamp: tuple[int, int] | None = None

    def append_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if not rows:
            return
        # If the directory was deleted, `append` raises. A rewrite would recreate it.
        if self.path.parent.exists():
            self.truncate_log(list(rows[0]))
        text = format_csv([row.get(name, "") for name in self._columns] for row in rows)
        append_bytes(self.path, text.encode())
        self.row_count += len(rows)
        self._last_stamp = self._get_stamp()

    def truncate_log(self, columns: Sequence[str] = ()) -> None:
        """Truncate the file to `row_count` rows, and add those of `columns` that are new."""
        is_unchanged = self._last_stamp is not None and self._last_stamp == self._get_stamp()
        if is_unchanged and set(columns).issubset(self._columns):
            return
        with translate_write_errors(self.path):
            content = self.path.read_bytes() if self.path.exists() else b""
        if is_unchanged:
            title, body = self._header, content.decode().removeprefix(self._header)
        else:
            title, self._columns, body = self._read_counted_rows()
        new_columns = [name for name in columns if name not in self._columns]
        all_columns = self._columns + new_columns
        header = self._build_title(title) + (format_csv([all_columns]) if all_columns else "")
        # No cell holds a line break, so each one ends a row.
        text = header + body.replace("\n", "," * len(new_columns) + "\n")
        if text.encode() != content:
            write_file(self.path, text)
        self._columns, self._header, self._last_stamp = all_columns, header, self._get_stamp()

    def _read_counted_rows(self) -> tuple[str, list[str], str]:
        """Return the file's title, its columns, and its first `row_count` rows in Ogive's form."""
        if not self.row_count:
            return "", [], ""
        from ogive.tables.run_log import read_run_log

        log = read_run_log(self.path, self._required, self.row_count)
        if log.errors and log.rows_before_error < self.row_count:
            raise OgiveError(f"{log.errors[0]} Correct or delete that line, and try again.")
        rows = log.rows[: self.row_count]
        columns, self.row_count = log.columns if rows else [], len(rows)
        # A spreadsheet may add empty columns.
        while columns and not columns[-1] and not any(row[len(columns) - 1] for row in rows):
            columns.pop()
        return log.title, columns, format_csv(row[: len(columns)] for row in rows)

    def _build_title(self, old_title: str) -> str:
        return ""

    def _get_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_size, status.st_mtime_ns
        return None


class MonitorLog(CsvLog):
    """A CSV log with a JSON line above its header, as Stable-Baselines3's `Monitor` writes."""

    env_id: str | None = None
    _start_time: float | None = None

    def _build_title(self, old_title: str) -> str:
        """Regenerate the JSON line, since a spreadsheet splits and quotes it."""
        match = re.search(r"t_start\W+(\d+(\.\d+)?)", old_title)
        self._start_time = float(match[1]) if match else self._start_time or time.time()
        return f"#{json.dumps({'t_start': self._start_time, 'env_id': self.env_id})}\n"


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@＝＋－＠")) else cell


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
