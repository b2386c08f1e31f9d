"""Atomic, durable file writes that survive a killed process, a power failure or a full disk."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ogive.core.errors import OgiveError

_FSYNC_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` once it is written and synced.

    It is in its own directory, because safetensors creates a second temporary file beside it. Stale
    directories from killed writers are removed first.
    """
    prefix = f".{path.name}.partial-"
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in path.parent.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(stale, ignore_errors=True)
        with TemporaryDirectory(prefix=prefix, dir=path.parent) as temp_directory:
            temp_path = Path(temp_directory, "draft")
            temp_path.touch()
            default_mode = temp_path.stat().st_mode
            yield temp_path
            if temp_path.stat().st_mode != default_mode:  # safetensors lets only the owner read
                with suppress(OSError):  # some file systems keep no modes
                    temp_path.chmod(default_mode)
            sync_path(temp_path)
            temp_path.replace(path)
        # The rename is done. Windows, and many network and virtual disks, cannot sync a directory.
        with suppress(OSError):
            sync_path(path.parent)


def write_file(path: Path, content: str | bytes) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def lock_directory(lock: Path, writer: str) -> Iterator[None]:
    """Create the directory of `lock` and lock it. `writer` names the holder: run or sweep."""
    with ExitStack() as stack:
        with translate_write_errors(lock.parent):
            lock.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise OgiveError(
                    f"{lock.parent} is in use: another {writer} is writing it. Stop that {writer}, "
                    "or wait for it to end."
                ) from None
        yield


def path_exists(path: Path) -> bool:
    """Return whether `path` exists, and raise `OSError` where that cannot be determined.

    From Python 3.14, `Path.exists` is also false for a name that is too long or a denied directory.
    """
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def check_writable(path: Path) -> None:
    """Raise `OgiveError` unless `path` can be created or replaced. Writes nothing."""
    with translate_write_errors(path):
        absolute = path.absolute()
        parent = next(filter(path_exists, (absolute, *absolute.parents)))
        if parent != absolute and not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise OgiveError(f"Cannot write {path}: {parent} is not a writable directory.")
        for name in absolute.relative_to(parent).parts:
            path_exists(parent / name)  # raises for a name that is too long


def append_bytes(path: Path, content: bytes) -> None:
    with translate_write_errors(path), path.open("ab") as file:
        file.write(content)


def sync_path(path: Path) -> None:
    """Flush `path` to disk with fsync, if its file system supports that."""
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OgiveError(
            f"Cannot write {path}: {reason}. Check the path, its permissions and the disk's "
            "free space."
        ) from error
