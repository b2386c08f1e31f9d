"""The checkpoint file: a tree of arrays and JSON, in safetensors, with checksums.

Each array is a tensor, named by the JSON list of the keys that lead to it. The metadata holds
`ogive.format`, the version; `ogive.contents`, JSON of the tree with null for each array and
of each array's CRC-32; and `ogive.crc32`, the CRC-32 of that JSON.
"""

import json
import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, final

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ogive.checkpoints.migrations import FORMAT_VERSION, MIGRATIONS, migrate
from ogive.core.disk import write_atomically
from ogive.core.errors import OgiveError

BLOCK_BYTES = 2**23
"""A larger replay buffer array is read lazily from its file, in blocks of this size."""

# Follows the low four bytes of the header length. Distinguishes corruption from other formats.
_SIGNATURE = b'\0\0\0\0{"__metadata__":{"ogive.'


def write_checkpoint(path: Path, tree: dict[str, Any]) -> None:
    """Replace `path` atomically. Contiguous arrays are not copied."""
    arrays: dict[str, np.ndarray] = {}
    skeleton = _extract_arrays(tree, [], arrays)
    checksums = {name: _compute_checksum(array) for name, array in arrays.items()}
    contents = json.dumps({"tree": skeleton, "arrays": checksums})
    metadata = {
        "ogive.format": str(FORMAT_VERSION),
        "ogive.contents": contents,
        "ogive.crc32": str(_compute_header_checksum(contents, FORMAT_VERSION)),
    }
    with write_atomically(path) as temporary_path:
        save_file(arrays, temporary_path, metadata)


def read_checkpoint(path: Path, skip: Collection[str] = ()) -> dict[str, Any]:
    """Return the tree, migrated to the current format. Top-level keys in `skip` are not read."""
    with _wrap_errors(path):
        _check_signature(path)
        # A memory map would count each array twice in resident memory.
        file = safe_open(path, "np", backend="pread")
        metadata = file.metadata()
        _check_version(path, version := int(metadata["ogive.format"]))
        checksum = _compute_header_checksum(metadata["ogive.contents"], version)
        if checksum != int(metadata["ogive.crc32"]):
            raise _build_corruption_error(path, "its header fails its checksum")
        contents = json.loads(metadata["ogive.contents"])
        tree = {key: value for key, value in contents["tree"].items() if key not in skip}
        for name, checksum in contents["arrays"].items():
            keys = json.loads(name)
            if keys[0] not in skip:
                stored = StoredArray(path, file, name, checksum)
                is_large = keys[:2] == ["training", "replay"] and stored.bytes > BLOCK_BYTES
                array = stored.verify_blocks() if is_large else stored.read_all()
                reduce(getitem, keys[:-1], tree)[keys[-1]] = array
        migrate(tree, version)
        return tree


def is_forecast_file(path: Path) -> bool:
    """Return whether `path` holds a forecast. False if unreadable: `read_checkpoint` says why."""
    with suppress(OgiveError), _wrap_errors(path), safe_open(path, "np", backend="pread") as file:
        return '["forecast", "totals"]' in file.keys()  # noqa: SIM118
    return False


def read_checkpoint_checksum(path: Path) -> str | None:
    """Return the checksum that identifies the checkpoint at `path`, or None if it is unreadable."""
    with suppress(OgiveError), _wrap_errors(path), safe_open(path, "np", backend="pread") as file:
        return file.metadata()["ogive.crc32"]
    return None


@final
class StoredArray:
    """An array read lazily in blocks of rows. Its file stays open, so the path may be replaced."""

    def __init__(self, path: Path, file: Any, name: str, checksum: int) -> None:
        self._path, self._file, self._name, self._checksum = path, file, name, checksum
        self._rows = file.get_slice(name)
        self.shape = tuple(self._rows.get_shape())
        self.bytes = math.prod(self.shape) * _get_item_size(self._rows.get_dtype())

    @property
    def dtype(self) -> np.dtype:
        return self[:1].dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _wrap_errors(self._path):
            return self._rows[slice(*rows.indices(self.shape[0])[:2])]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read_all(),)

    def read_all(self) -> np.ndarray:
        with _wrap_errors(self._path):
            array = self._file.get_tensor(self._name)
        self._verify_checksum(_compute_checksum(array))
        return array

    def verify_blocks(self) -> "StoredArray":
        block_rows = max(BLOCK_BYTES * self.shape[0] // self.bytes, 1)
        blocks = (self[start : start + block_rows] for start in range(0, self.shape[0], block_rows))
        self._verify_checksum(_compute_block_checksum(self.dtype, self.shape, blocks))
        return self

    def _verify_checksum(self, checksum: int) -> None:
        if checksum != self._checksum:
            raise _build_corruption_error(self._path, f"the array {self._name} fails its checksum")


def _get_item_size(dtype: str) -> int:
    """Return the item size in bytes of a safetensors `dtype`, such as F32 or BOOL."""
    return int("".join(filter(str.isdigit, dtype)) or 8) // 8


@contextmanager
def _wrap_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise OgiveError(f"The checkpoint {path} does not exist. Check the path.") from None
    except OSError as error:
        raise OgiveError(f"Cannot read the checkpoint {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise _build_corruption_error(path, "it is truncated, or its header is corrupt") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise _build_corruption_error(path, "its header is corrupt") from error


def _extract_arrays(node: Any, keys: list[str], arrays: dict[str, np.ndarray]) -> Any:
    """Move the arrays of `node` into `arrays`, and return `node` with None for each."""
    if isinstance(node, StoredArray):
        node = node.read_all()
    if isinstance(node, np.ndarray | np.number | np.bool_):
        # safetensors writes the raw buffer and ignores strides.
        arrays[json.dumps(keys)] = np.asarray(node, node.dtype.newbyteorder("<"), order="C")
        return None
    if isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            raise TypeError(f"The keys under {keys} must be text, or JSON would change them.")
        return {key: _extract_arrays(child, [*keys, key], arrays) for key, child in node.items()}
    return node


def _compute_header_checksum(contents: str, version: int) -> int:
    """From format 3, the CRC starts from `version`, so that a corrupt version is detected."""
    return zlib.crc32(contents.encode(), version if version >= 3 else 0)


def _compute_checksum(array: np.ndarray) -> int:
    return _compute_block_checksum(array.dtype, array.shape, [array])


def _compute_block_checksum(
    dtype: np.dtype, shape: tuple[int, ...], blocks: Iterable[np.ndarray]
) -> int:
    """Return the CRC-32 of `dtype` and `shape`, followed by the bytes of `blocks`."""
    checksum = zlib.crc32(f"{dtype.name} {list(shape)}".encode())
    for block in blocks:
        checksum = zlib.crc32(block.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _check_signature(path: Path) -> None:
    with path.open("rb") as file:
        prefix = file.read(4 + len(_SIGNATURE))
    if not _SIGNATURE.startswith(prefix[4:]):
        hint = ": it is a zip file, as Stable-Baselines3 saves" if prefix[:4] == b"PK\3\4" else ""
        raise OgiveError(
            f"{path} is not an Ogive checkpoint{hint}. Give a run directory, or a file from "
            "`agent.save`."
        )


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise OgiveError(
            f"{path} has a newer format, version {version}, and this Ogive reads up to version "
            f"{FORMAT_VERSION}. Install a newer Ogive to load it."
        )
    if version < min(MIGRATIONS):
        raise _build_corruption_error(path, f"no Ogive wrote format version {version}")


def _build_corruption_error(path: Path, reason: str) -> OgiveError:
    return OgiveError(f"The checkpoint {path} is damaged: {reason}. Use another copy of it.")
