"""Slow environments, stepped in parallel by worker processes."""

import dataclasses
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError, Observations, concatenate_batches
from ogive.environments.base import Envs, Step
from ogive.environments.options import EnvOptions
from ogive.environments.registry import deserialize_with_registry, serialize_with_registry
from ogive.environments.serial import Placement, SerialEnvs
from ogive.processes.process import ObjectProcess

CLOSE_TIMEOUT_SECONDS = 5


class ParallelEnvs(Envs):
    """Each worker steps some of the rows, with the seeds that they would have in one process."""

    def __init__(
        self, source: Any, num_envs: int, options: EnvOptions, placement: Placement
    ) -> None:
        self._placement = placement
        self._rows = np.array_split(np.arange(num_envs), min(options.env_workers, num_envs))
        self._payload = serialize_with_registry(source, dataclasses.replace(options, env_workers=0))
        self._workers: list[ObjectProcess] = []
        env_spec, may_repeat = self._start_workers()
        super().__init__(env_spec, num_envs)
        self.may_repeat = may_repeat

    def _reset(self, seed: int) -> Observations:
        if not self._workers:
            _, self.may_repeat = self._start_workers()
        return concatenate_batches(self._call_all("_reset", [(seed,)] * len(self._rows)))

    def _skip_episodes(self, counts: Int[np.ndarray, "envs"]) -> Observations:
        return concatenate_batches(
            self._call_all("_skip_episodes", ((counts[rows],) for rows in self._rows))
        )

    def _set_episode_stride(self, copies: int) -> None:
        self._call_all("_set_episode_stride", [(copies,)] * len(self._rows))

    def _step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step:
        if not self._workers:
            raise BadValueError("an environment's worker process was lost")
        steps = self._call_all("_step", ((actions[rows],) for rows in self._rows))
        info = [each for step in steps for each in step.info or [{}] * len(step.reward)]
        arrays = map(concatenate_batches, zip(*(step[:-1] for step in steps), strict=True))
        return Step(*arrays)._replace(info=info if any(info) else ())

    def get_state(self) -> dict[str, Any] | None:
        """Return the state in the format of `SerialEnvs`, so that the worker count can change."""
        try:
            parts = self._call_all("get_state", [()] * len(self._workers))
        except OgiveError:
            return None  # a checkpoint matters more than the episodes in progress
        if not parts or None in parts:
            return None
        return {
            "seed": parts[0]["seed"],
            "episodes": [count for part in parts for count in part["episodes"]],
            "actions": {row: taken for part in parts for row, taken in part["actions"].items()},
            "skips": [count for part in parts for count in part["skips"]],
            "stride": parts[0]["stride"],
        }

    def restore_state(self, state: dict[str, Any]) -> Observations | None:
        if len(state["episodes"]) != self.num_envs:
            return None
        self.may_repeat &= not any(state.get("skips", ()))
        by_row = state.keys() & {"episodes", "skips"}
        shard = (
            state | {key: [state[key][row] for row in rows] for key in by_row}
            for rows in self._rows
        )
        parts = self._call_all("restore_state", ((each,) for each in shard))
        return None if None in parts else concatenate_batches(parts)

    def get_raw_observations(self) -> list[Any]:
        parts = self._call_all("get_raw_observations", [()] * len(self._rows))
        return [observation for part in parts for observation in part]

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.send_request("call", "close")
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for worker in workers:
            worker.kill(max(deadline - time.monotonic(), 0.1))
            worker.close_pipes()

    def _start_workers(self) -> Any:
        self._workers = [ObjectProcess(_EnvWorker) for _ in self._rows]
        shards = (
            (sys.path, self._payload, len(rows), self._placement._replace(first_row=int(rows[0])))
            for rows in self._rows
        )
        return self._call_all("open", shards)[0]

    def _call_all(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Call `method` on all workers. Any failure closes them all, and a reset restarts them."""
        try:
            for worker, shard in zip(self._workers, arguments, strict=True):
                worker.send_request("call", method, *shard)
            # A worker whose response is left unread would never get to close its simulators.
            responses = [_receive_response(worker) for worker in self._workers]
            for response in responses:
                if isinstance(response, OgiveError):
                    raise response
            return responses
        except BaseException:
            self.close()
            raise


def _receive_response(worker: ObjectProcess) -> Any:
    try:
        return worker.receive_response()
    except ChildProcessError as error:
        return BadValueError(f"an environment's worker process was lost: {error}")


class _EnvWorker:
    """One worker's environments. Errors are returned, not raised."""

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self if method == "open" else self._envs, method)(*arguments)
        except OgiveError as error:
            return error
        except (Exception, SystemExit):
            return OgiveError(f"An environment failed in its worker.\n{traceback.format_exc()}")

    def open(self, path: list[str], payload: bytes, count: int, placement: Placement) -> Any:
        # At a shutdown every process gets a signal, and the run needs this one for its checkpoint.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        source, options = deserialize_with_registry(path, payload)
        self._envs = source.open_in_process(count, options, placement)
        if not isinstance(self._envs, SerialEnvs):
            raise OgiveError("env_workers needs single environments. Set it to 0, or give one.")
        self._rng_context = ExitStack()  # never exited: nothing else here uses the global RNGs
        self._rng_context.enter_context(self._envs.use_env_rngs())
        return self._envs.env_spec, self._envs.may_repeat
