"""Local worker processes, whose method calls return futures."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ogive.processes.process import ObjectProcess

GRACE_SECONDS = 30
"""The time that a submitted function has to save and exit before it is killed."""


class Worker:
    def __init__(self, cls: type) -> None:
        self._process, self._executor = ObjectProcess(cls), ThreadPoolExecutor(1)

    def call(self, method: str, *arguments: Any) -> Future:
        def call_remote() -> Any:
            self._process.send_request(method, *arguments)
            return self._process.receive_response()

        return self._executor.submit(call_remote)

    def kill(self) -> None:
        self._process.kill()
        self._executor.shutdown()
        self._process.close_pipes()


class Submission(NamedTuple):
    """One function call in a dedicated worker process. `stop` lets it save before exiting."""

    future: Future
    stop: Callable[[], None]
    kill: Callable[[], None]


def submit(function: Callable[[], Any], **options: Any) -> Submission:
    """Run `function` in a new worker, with Popen `options`. The future resolves on its exit."""
    process = ObjectProcess(_Caller, GRACE_SECONDS, **options)

    def call_remote() -> Any:
        try:
            process.send_request("call", function)
            return process.receive_response()
        finally:
            process.kill(timeout=GRACE_SECONDS)
            process.close_pipes()

    return Submission(ThreadPoolExecutor(1).submit(call_remote), process.stop, process.kill)


class _Caller:
    def call(self, function: Callable[[], Any]) -> Any:
        return function()
