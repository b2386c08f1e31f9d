"""Formatting of names, settings and numbers as short strings."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ogive.evaluation.estimates import Estimate

MAX_VALUE_LENGTH = 80
MAX_LISTED = 4


def escape_text(text: object) -> str:
    """Escape control characters and a file name's undecodable bytes, as `ascii` does."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_setting(value: Any) -> str:
    """Format `value`. A long one is truncated and ends in a checksum, to keep it distinct."""
    text = escape_text(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
    )
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return f"{text[: MAX_VALUE_LENGTH - 10]}… {zlib.crc32(text.encode()):08x}"


def format_settings(values: Mapping[str, Any]) -> str:
    return " ".join(
        f"{escape_text(name)}={format_setting(value)}" for name, value in values.items()
    )


def join_words(*words: str) -> str:
    return " ".join(filter(None, words))


def format_list(names: Iterable[object], limit: int = MAX_LISTED, separator: str = ", ") -> str:
    words = list(dict.fromkeys(map(str, names)))
    suffix = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return separator.join(words[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def format_percent(value: float) -> str:
    return f"{value:.0%}"


def format_interval(estimate: Estimate, to_text: Callable[[float], str] = format_number) -> str:
    return f"{to_text(estimate.low)} to {to_text(estimate.high)}" if estimate.has_interval else ""
