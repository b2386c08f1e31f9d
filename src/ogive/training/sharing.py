"""Utilities for sharing an agent between threads, and sending it to other processes."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle


class FairLock:
    """A reentrant lock that a waiting thread acquires before the releasing thread can again."""

    def __init__(self) -> None:
        self._queue_lock, self._lock = threading.Lock(), threading.Lock()
        self._owner_thread_id: int | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._owner_thread_id == threading.get_ident():
            yield
            return
        with self._queue_lock:
            self._lock.acquire()
        try:
            self._owner_thread_id = threading.get_ident()
            yield
        finally:
            self._owner_thread_id = None
            self._lock.release()


@dataclass(frozen=True)
class CloudpickleWrapper:
    """Pickles user code or objects, including lambdas. An unpicklable `value` becomes None."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        with suppress(Exception):  # by reference if possible: Equinox cannot rebuild a class
            pickle.loads(pickle.dumps(self.value))
            return CloudpickleWrapper, (self.value,)
        with suppress(Exception):
            _load_wrapper(payload := cloudpickle.dumps(self.value))  # some fail only on loading
            return _load_wrapper, (payload,)
        return CloudpickleWrapper, (None,)


def _load_wrapper(payload: bytes) -> CloudpickleWrapper:
    return CloudpickleWrapper(cloudpickle.loads(payload))
