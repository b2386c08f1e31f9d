"""Workers on a Ray cluster. Ray schedules them, routes calls, and stops them with the run."""

import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.processes.workers import GRACE_SECONDS, Submission

MAX_RETRIES = 3
"""Retries of a submission after the loss of its node or of Ray's worker process."""
_KEEP_CHILDREN_RUNTIME_ENV = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}
"""Ray kills a task when its client dies. The task's worker then detects that, saves and exits."""


class RayCluster:
    """Connects to the cluster at `host:port`, and never starts one."""

    def __init__(self, address: str) -> None:
        self._ray = import_extra("ray", "ray", "ray_address")
        self._owns_connection = not self._ray.is_initialized()
        if self._owns_connection:
            self._connect(address)
        elif (current_address := self._ray.get_runtime_context().gcs_address) != address:
            raise OgiveError(
                f"This process has already joined the Ray cluster at {current_address}, and "
                f"ray_address is {address}. Give that address, or call ray.shutdown() first."
            )

    def list_node_resources(self) -> list[dict[str, float]]:
        """Return the resources of each live node, such as `CPU`, `GPU` and `memory`."""
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def launch(self, cls: type) -> "RayProcess":
        # A nominal CPU fraction: actors often wait on a simulator, so they may outnumber cores.
        remote = self._ray.remote(num_cpus=0.01, scheduling_strategy="SPREAD")(cls)
        return RayProcess(self._ray, remote.remote())

    def submit(self, start: Callable[[], Submission], **resources: float) -> Submission:
        """Call `start` on a node with `resources`, and return a local proxy for its worker."""
        remote = self._ray.remote(
            **resources, max_retries=MAX_RETRIES, runtime_env=_KEEP_CHILDREN_RUNTIME_ENV
        )
        task = remote(_run_submission).remote(start)
        cancel = partial(self._ray.cancel, task)
        return Submission(task.future(), stop=cancel, kill=partial(cancel, force=True))

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()

    def _connect(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        try:
            # Ray itself would retry a wrong address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            self._ray.init(address=address, logging_level="WARNING")
        except (OSError, RuntimeError, self._ray.exceptions.RayError) as error:
            hint = "Start one with `ray start --head`, and give the address that it prints."
            if "version mismatch" in str(error).lower():
                hint = "Install the cluster's versions of Ray and Python here."
            elif "token" in str(error).lower():
                hint = "Copy ~/.ray/auth_token from the cluster's head to this machine."
            reason = str(error).strip().rstrip(".")
            raise OgiveError(f"Cannot join a Ray cluster at {address}: {reason}. {hint}") from None


class RayProcess:
    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray, self._handle = ray, handle

    def call(self, method: str, *arguments: Any) -> Future:
        return getattr(self._handle, method).remote(*arguments).future()

    def kill(self) -> None:
        self._ray.kill(self._handle)


def _run_submission(start: Callable[[], Submission]) -> Any:
    """Run `start` and poll: cancellation raises `KeyboardInterrupt` only between waits."""
    future, stop, kill = start()
    try:
        while wait([future], 0.2).not_done:
            pass
    except KeyboardInterrupt:
        stop()
        if wait([future], GRACE_SECONDS).not_done:
            kill()
        raise
    return future.result()
