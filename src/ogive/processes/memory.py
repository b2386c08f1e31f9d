"""Checks memory requirements up front, so that a run does not fail hours later."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil

from ogive.core.errors import OgiveError
from ogive.processes.cgroups import read_free_bytes

_requirements: ContextVar[list[int] | None] = ContextVar("needs", default=None)


def get_available_bytes() -> int:
    return max(min([psutil.virtual_memory().available, *read_free_bytes()]), 0)


def get_private_bytes() -> int:
    """Return this process's resident memory, without the mapped files that Linux reports."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def record_memory_requirement(required_bytes: int) -> None:
    """Record that an agent will allocate `required_bytes`."""
    if (requirements := _requirements.get()) is not None:
        requirements.append(required_bytes)


@contextmanager
def collect_memory_requirements() -> Iterator[list[int]]:
    """Collect the recorded memory requirements. A sweep sums them over concurrent runs."""
    requirements: list[int] = []
    token = _requirements.set(requirements)
    try:
        yield requirements
    finally:
        _requirements.reset(token)


def check_buffer_memory(buffer_size: int, slot_bytes: int, hint: str = "Set buffer_size") -> None:
    required_bytes, available = buffer_size * slot_bytes, get_available_bytes()
    record_memory_requirement(required_bytes)
    if required_bytes > available:
        raise OgiveError(
            f"A replay of {buffer_size:,} slots needs {required_bytes / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB of memory is available. "
            f"{hint} well below {available // slot_bytes:,} slots."
        )
