"""Finds a table's header below any title lines."""

from collections.abc import Iterable, Sequence

from ogive.core.columns import normalize_text

MAX_HEADER_LINE = 10


def normalize_name(name: str | None) -> str:
    """Drop case, surrounding spaces and the apostrophe with which a spreadsheet marks text."""
    return normalize_text((name or "").removeprefix("'"))


def score_header(cells: Sequence[str | None], expected_names: Iterable[str]) -> tuple[int, int]:
    """Return how many `expected_names` are among `cells`, then how many cells are not empty."""
    names = list(filter(None, map(normalize_name, cells)))
    return len(set(names).intersection(map(normalize_name, expected_names))), len(names)
