"""Bounds the compiled code that a long-lived process keeps in memory.

JAX keeps every executable, and each CPU kernel takes memory mappings: about 600 for an agent
with new shapes. At Linux's limit, `vm.max_map_count`, the next compilation aborts the process.
"""

import gc
import sys
from pathlib import Path
from typing import Any

import jax

_retained_mapping_count = 0
"""The mappings that were left after the last release."""
_has_compiled = True
"""Whether JAX has compiled or loaded code since the last count, which reads up to 5 MB."""


def count_mappings() -> int:
    """Return the number of memory mappings in this process."""
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def get_mapping_limit() -> int:
    """Return `vm.max_map_count`."""
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def release_executables_near_limit() -> None:
    """Clear JAX's in-memory caches once three quarters of the free mappings are used.

    Live agents are unaffected, except that their next call loads or compiles its code again.
    """
    global _has_compiled, _retained_mapping_count
    if sys.platform != "linux" or not _has_compiled:
        return
    _has_compiled = False
    if 4 * count_mappings() > _retained_mapping_count + 3 * get_mapping_limit():
        jax.clear_caches()
        gc.collect()
        _retained_mapping_count = count_mappings()


def _record_compilation(event: str, *_: Any, **__: Any) -> None:
    global _has_compiled
    if event == "/jax/core/compile/backend_compile_duration":
        _has_compiled = True


jax.monitoring.register_event_duration_secs_listener(_record_compilation)
