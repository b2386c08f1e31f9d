"""The persistent compilation cache for Ogive's code.

JAX has one cache per process, and stores whatever took longer than a threshold to compile. It
notifies listeners when a compilation starts and ends, so the threshold is set to infinity while
user code compiles. Calls of code that is already compiled have no overhead.
"""

import math
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from platformdirs import user_cache_path

from ogive.core.compilation_scope import OGIVE_CODE
from ogive.training.cache_files import (
    list_cache_keys,
    mark_entries_complete,
    remove_corrupt_entries,
)
from ogive.training.executables import release_executables_near_limit

MAX_CACHE_BYTES = 2**28
MIN_COMPILE_SECONDS = 0.01

_DIRECTORY_OPTION = "jax_compilation_cache_dir"
_SIZE_OPTION = "jax_compilation_cache_max_size"
_THRESHOLD_OPTION = "jax_persistent_cache_min_compile_time_secs"
_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


def configure_cache(*, on: bool) -> None:
    """Enable or disable the cache. Does nothing if the user has set JAX's cache directory."""
    release_executables_near_limit()
    ogive_directory = user_cache_path("ogive", appauthor=False)
    own_values = None, str(ogive_directory), str(_cache.directory)
    if jax.config.values[_DIRECTORY_OPTION] not in own_values:
        return
    directory = None
    if on:
        with suppress(OSError):
            ogive_directory.mkdir(0o700, parents=True, exist_ok=True)
            directory = ogive_directory if os.access(ogive_directory, os.W_OK) else None
    _cache.set_directory(directory)


class _Cache:
    def __init__(self) -> None:
        self.directory: Path | None = None
        self._lock = threading.RLock()
        self._user_options: dict[str, Any] = {}
        """The user's values of the options that are overridden."""
        self._compiling: dict[int, set[str] | None] = {}
        """By thread id: the cache keys before its compilation, or None if it compiles user code."""

    def set_directory(self, directory: Path | None) -> None:
        with self._lock:
            self._defer_to_user_directory()
            if directory == self.directory:
                return
            self._release_directory()
            if directory:
                with suppress(OSError):
                    remove_corrupt_entries(directory)
                self.directory = directory
                self._user_options[_SIZE_OPTION] = jax.config.values[_SIZE_OPTION]
                jax.config.update(_SIZE_OPTION, MAX_CACHE_BYTES)
            jax.config.update(_DIRECTORY_OPTION, directory and str(directory))
            reset_cache()

    def on_compile_start(self, event: str, *_: Any, **__: Any) -> None:
        if event != _COMPILATION_EVENT:
            return
        with self._lock:
            self._defer_to_user_directory()
            if self.directory:
                previous_keys = list_cache_keys(self.directory) if OGIVE_CODE.depth else None
                self._compiling[threading.get_ident()] = previous_keys
                self._set_threshold()

    def on_compile_end(self, event: str, *_: Any, **__: Any) -> None:
        if event != _COMPILATION_EVENT:
            return
        with self._lock:
            previous_keys = self._compiling.pop(threading.get_ident(), None)
            self._set_threshold()
            if self.directory and previous_keys is not None:
                with suppress(OSError):
                    new_keys = list_cache_keys(self.directory) - previous_keys
                    mark_entries_complete(self.directory, new_keys)

    def _set_threshold(self) -> None:
        if self._compiling:
            self._user_options.setdefault(_THRESHOLD_OPTION, jax.config.values[_THRESHOLD_OPTION])
            is_compiling_user_code = None in self._compiling.values()
            jax.config.update(
                _THRESHOLD_OPTION, math.inf if is_compiling_user_code else MIN_COMPILE_SECONDS
            )
        elif _THRESHOLD_OPTION in self._user_options:
            jax.config.update(_THRESHOLD_OPTION, self._user_options.pop(_THRESHOLD_OPTION))

    def _defer_to_user_directory(self) -> None:
        """Reset the cache if the user set another directory: JAX would keep using the first."""
        if self.directory and jax.config.values[_DIRECTORY_OPTION] != str(self.directory):
            self._release_directory()
            reset_cache()

    def _release_directory(self) -> None:
        if self.directory and jax.config.values[_SIZE_OPTION] == MAX_CACHE_BYTES:
            jax.config.update(_SIZE_OPTION, self._user_options[_SIZE_OPTION])
        self.directory = None


_cache = _Cache()
jax.monitoring.register_scalar_listener(_cache.on_compile_start)
jax.monitoring.register_event_duration_secs_listener(_cache.on_compile_end)
