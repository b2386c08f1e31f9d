"""The exception that users see, and helpers for its messages."""

import difflib
import math
import platform
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any

PYTHON_3_14_EXTRAS = ("atari", "box2d", "demos", "onnx", "ray")
"""The extras whose libraries have no build for a later Python."""
GYMNAX_INSTALL_COMMAND = "pip install --no-deps --ignore-requires-python gymnax"
"""gymnax declares caps on Python, JAX and Gymnasium that it does not need."""


class OgiveError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `word` in `known`, if there is one."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def make_missing_extra_error(extra: str, needed_by: str) -> OgiveError:
    """Return the error that says how to install `extra`, which the feature `needed_by` imports."""
    command = f'pip install ".[{extra}]"'
    if extra == "gymnax":
        command += f" && {GYMNAX_INSTALL_COMMAND}"
    hint = "In the directory that you installed Ogive from, run"
    if extra in PYTHON_3_14_EXTRAS and sys.version_info >= (3, 15):
        version = platform.python_version()
        hint = f"It needs Python 3.14, and has no build for {version}. {hint} under 3.14"
    return OgiveError(f"{needed_by} needs Ogive's {extra!r} extra. {hint}: {command}")


def validate_integer(name: str, value: object, minimum: int) -> int:
    """Validate `value` as an integer of at least `minimum`. Integral floats such as `1e6` pass."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else None
    if number is None or not minimum <= number < math.inf or number % 1:
        raise OgiveError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
    return int(number)


def validate_probability(name: str, value: object) -> float:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else None
    if number is None or not 0 <= number <= 1:
        raise OgiveError(f"{name} must be one number from 0 to 1, not {value!r:.60}.")
    return float(number)
