"""Gives each environment its own copy of its constructor's arguments."""

import copy
import inspect
import io
import mmap
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ogive.core.errors import OgiveError

MIN_MAPPED_BYTES = 2**18
MIN_SHALLOW_LENGTH = 1000
_MMAP_OPTIONS: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.version_info >= (3, 13) and sys.platform != "win32":
    _MMAP_OPTIONS["trackfd"] = False  # or each map would hold a file descriptor


def make_copier(value: Any) -> Callable[[], Any]:
    """Return a function that makes independent copies of `value`, as it is now.

    Large arrays, also inside frames and objects, are copy-on-write: copies share each page until
    they write to it. An object that cannot be pickled, such as a connection, is shared.
    """
    with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
        (snapshot := _Snapshot(value)).make_copy()
        return snapshot.make_copy
    if type(value) is dict:
        by_key = {key: make_copier(item) for key, item in value.items()}
        return lambda: {key: make_copy() for key, make_copy in by_key.items()}
    if type(value) in (list, tuple):
        copiers = list(map(make_copier, value))
        return lambda: type(value)(make_copy() for make_copy in copiers)
    return lambda: value


class _Snapshot:
    """A pickle that stays in this process. Code and large data are kept outside of it."""

    def __init__(self, value: Any) -> None:
        self._external: list[Callable[[], Any]] = []
        self._indices: dict[int, tuple[int, Any]] = {}
        stream, get_index = io.BytesIO(), self._get_index

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return get_index(part)

        Pickler(stream).dump(value)
        self._pickled = stream.getvalue()

    def make_copy(self) -> Any:
        parts = [make_part() for make_part in self._external]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return parts[index]

        return Unpickler(io.BytesIO(self._pickled)).load()

    def _get_index(self, part: Any) -> int | None:
        if id(part) not in self._indices:
            if (make_part := _make_external_copier(part)) is None:
                return None
            self._indices[id(part)] = len(self._external), part  # which keeps the id in use
            self._external.append(make_part)
        return self._indices[id(part)][0]


def _make_external_copier(part: Any) -> Callable[[], Any] | None:
    """Return a function that copies `part` without pickle, or None if it is to be pickled."""
    cls = type(part)
    if cls in (np.ndarray, np.memmap) and part.nbytes >= MIN_MAPPED_BYTES:
        if not part.flags.writeable:
            return lambda: part
        return partial(np.copy, part) if _contains_only_scalars(part) else _map_copy_on_write(part)
    if cls is list and len(part) >= MIN_SHALLOW_LENGTH and _contains_only_scalars(part):
        return list(part).copy
    package = str(cls.__module__).partition(".")[0]
    if package == "polars":  # its buffers are copy-on-write
        return partial(copy.copy, part)
    is_code = inspect.isclass(part) or inspect.isroutine(part) or inspect.ismodule(part)
    is_immutable = cls is object or package in ("jax", "jaxlib", "pyarrow")
    is_code |= cls.__module__ == "ogive.agent"  # such as an opponent
    is_long_text = cls in (str, bytes) and len(part) >= MIN_SHALLOW_LENGTH
    return (lambda: part) if is_code or is_immutable or is_long_text else None


def _contains_only_scalars(items: Any) -> bool:
    if isinstance(items, np.ndarray):
        return items.dtype.hasobject and _contains_only_scalars(items.ravel().tolist())
    return {*map(type, items)} <= {int, float, bool, str, np.float32, np.float64, type(None)}


def _map_copy_on_write(array: np.ndarray) -> Callable[[], np.ndarray] | None:
    if array.dtype.hasobject:
        return None
    shape, dtype, is_fortran = array.shape, array.dtype, array.flags.fnc
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        (array.T if is_fortran else array).tofile(file)
        file.flush()
    except OSError as error:
        raise OgiveError(
            f"Cannot write an environment argument of {array.nbytes:,} bytes to a temporary file: "
            f"{error}. Set TMPDIR, or pass an array with flags.writeable = False."
        ) from error

    def map_array() -> np.ndarray:
        buffer = mmap.mmap(file.fileno(), 0, **_MMAP_OPTIONS)
        return np.ndarray(shape, dtype, buffer, order="F" if is_fortran else "C")

    weakref.finalize(map_array, file.close)
    return map_array
