"""Removes corrupt compilation cache entries, which JAX would warn about and never replace.

JAX writes `KEY-cache` in place, and then `KEY-atime`. Once both are on disk they get a marker, an
empty file whose name contains the entry's size. So validating the cache reads no entry.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ogive.core.disk import sync_path

ENTRY_SUFFIX, ATIME_SUFFIX, MARKER_SUFFIX = "-cache", "-atime", "-seal"


def list_cache_keys(directory: Path) -> set[str]:
    with suppress(OSError):
        names = os.listdir(directory)  # noqa: PTH208, several times faster than Path.iterdir
        return {name.removesuffix(ENTRY_SUFFIX) for name in names if name.endswith(ENTRY_SUFFIX)}
    return set()


def mark_entries_complete(directory: Path, keys: Iterable[str]) -> None:
    for key in keys:
        if (directory / f"{key}{ATIME_SUFFIX}").exists():
            sync_path(entry := directory / f"{key}{ENTRY_SUFFIX}")
            (directory / f"{key}-{entry.stat().st_size}{MARKER_SUFFIX}").touch()


def remove_corrupt_entries(directory: Path) -> None:
    """Delete corrupt entries in `directory`, and the markers of entries that JAX has evicted."""
    with FileLock(directory / ".lockfile", timeout=10):  # JAX's lock for reads and writes
        files = {file.name: file for file in os.scandir(directory)}
        valid_names: set[str] = set()
        for key in list_cache_keys(directory):
            entry = files[f"{key}{ENTRY_SUFFIX}"].stat()
            names = (
                f"{key}{ENTRY_SUFFIX}",
                f"{key}{ATIME_SUFFIX}",
                f"{key}-{entry.st_size}{MARKER_SUFFIX}",
            )
            if files.keys() >= {*names} and entry.st_mtime <= files[names[2]].stat().st_mtime:
                valid_names.update(names)
        for name in files.keys() - valid_names:
            if name.endswith((ENTRY_SUFFIX, ATIME_SUFFIX, MARKER_SUFFIX)):
                (directory / name).unlink(missing_ok=True)
