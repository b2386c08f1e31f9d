"""JIT compilation of Ogive's functions, independent of the user's JAX configuration."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from ogive.core.compilation_scope import OGIVE_CODE
from ogive.core.errors import OgiveError

_jax_pids: list[int] = []
"""The ID of the process in which Ogive first used JAX."""


def is_forked() -> bool:
    """Return whether this is a fork, which lacks JAX's threads: a compiled call would deadlock."""
    return bool(_jax_pids) and _jax_pids[0] != os.getpid()


@contextmanager
def disable_x64() -> Iterator[None]:
    """Disable 64-bit types while Ogive creates arrays. A JAX simulator may need them enabled."""
    if not _jax_pids:
        _jax_pids.append(os.getpid())
    with jax.enable_x64(False), OGIVE_CODE:
        yield


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = jax.jit(function, **options)

    def call_compiled(*arguments: Any) -> Any:
        if is_forked():
            raise OgiveError(
                "This process was forked from one that had used JAX, so it can predict but not "
                "learn. Start it with multiprocessing.get_context('spawn'), or use joblib."
            )
        # Entering the context costs half as much as a small network's forward pass.
        if _jax_pids and not jax.enable_x64.value:
            with OGIVE_CODE:
                return compiled(*arguments)
        with disable_x64():
            return compiled(*arguments)

    return call_compiled
