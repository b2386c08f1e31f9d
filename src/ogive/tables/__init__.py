"""Table reading with Polars. The submodules import Polars; this module does not."""

import os
from functools import cache

from ogive.core.errors import OgiveError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *WORKBOOK_SUFFIXES)

_get_first_reader_pid = cache(os.getpid)


def check_not_forked() -> None:
    """Call before using Polars, which deadlocks in a fork of a process that has used it."""
    if _get_first_reader_pid() != os.getpid():
        raise OgiveError(
            "This process was forked from one that had read a table, so Polars has no threads in "
            "it. Start it with multiprocessing.get_context('spawn'), or read before forking."
        )
