"""An object in a subprocess, whose methods are called over a pipe.

Every worker is one of these. The process runs this module and not the user's script, so scripts
need no main guard.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ogive.core.errors import OgiveError


def check_platform(feature: str, hint: str) -> None:
    """Raise on Windows, which lacks the process groups and signals that workers need."""
    if sys.platform == "win32" or not hasattr(os, "killpg"):
        raise OgiveError(
            f"{feature} needs Linux or macOS, and does not work on Windows. {hint}, or use WSL."
        )


class ObjectProcess:
    """Runs in its own process group, so that a simulator's subprocesses are killed with it.

    It also exits when its parent does: at once, or `grace` seconds after a SIGHUP to save.
    `options` are for `subprocess.Popen`. Without them it uses the CPU, and prints to stderr.
    """

    def __init__(self, cls: type, grace: float = 0, **options: Any) -> None:
        check_platform("env_workers", "Set it to 0")
        defaults: dict[str, Any] = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "stdout": 2}
        # Responses use a dedicated pipe, so that printed output cannot corrupt them.
        read_fd, write_fd = os.pipe()
        self._responses = os.fdopen(read_fd, "rb")
        with os.fdopen(write_fd, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", __name__, *map(str, (os.getpid(), write_fd, grace))],
                stdin=subprocess.PIPE,
                pass_fds=[write_fd],
                start_new_session=True,
                **defaults | options,
            )
        self._grace_seconds = grace
        self._send_message(cls)

    def send_request(self, method: str, *arguments: Any) -> None:
        self._send_message((method, arguments))

    def receive_response(self) -> Any:
        try:
            return pickle.load(self._responses)
        except (EOFError, pickle.UnpicklingError):
            self.kill(timeout=self._grace_seconds or 5)  # a simulator's thread may keep it alive
        if (status := self._process.wait()) >= 0:
            raise ChildProcessError(f"it exited with status {status}")
        raise ChildProcessError(f"it was ended by signal {-status} ({signal.strsignal(-status)})")

    def stop(self) -> None:
        """Send SIGTERM, so that the process saves and exits."""
        self._process.terminate()

    def kill(self, timeout: float = 0) -> None:
        """Kill the process group, after up to `timeout` seconds for it to finish and exit."""
        assert self._process.stdin
        if timeout:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close_pipes(self) -> None:
        """Close the pipes of a process that was killed."""
        with suppress(BrokenPipeError), self._responses:
            self._process.__exit__(None, None, None)

    def _send_message(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive_response` reports the loss
            if not self._process.stdin.closed:
                pickle.dump(message, self._process.stdin, protocol=5)
                self._process.stdin.flush()


def _serve_requests(parent_pid: int, response_fd: int, grace: float) -> None:
    def kill_group_if_orphaned() -> None:
        """Kill the group if the parent died. A live parent kills it after reading the status."""
        if os.getppid() != parent_pid and os.getpid() == os.getpgrp():
            os.killpg(0, signal.SIGKILL)

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        if grace:
            os.kill(os.getpid(), signal.SIGHUP)
            time.sleep(grace)
        kill_group_if_orphaned()

    threading.Thread(target=monitor_parent, daemon=True).start()
    atexit.register(kill_group_if_orphaned)
    # Requests get a private copy of stdin, in case the simulator reads that.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A simulator's subprocess must not keep the response pipe open after this process exits.
    os.set_inheritable(response_fd, False)
    os.register_at_fork(after_in_child=lambda: os.dup2(0, response_fd, inheritable=False))
    with suppress(EOFError, BrokenPipeError), os.fdopen(response_fd, "wb") as responses:
        instance = pickle.load(requests)()
        while True:
            method, arguments = pickle.load(requests)
            pickle.dump(getattr(instance, method)(*arguments), responses, protocol=5)
            responses.flush()
    if not grace:  # otherwise it exits as usual, which flushes what the simulator left open
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve_requests(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
