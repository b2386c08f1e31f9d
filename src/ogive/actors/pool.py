"""A pool of actor processes, which are restarted when they fail."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import jax

from ogive.actors.actor import RolloutResult
from ogive.actors.collector import Collector, MakeActor
from ogive.actors.exploration import TrainingProgress
from ogive.actors.worker import START_TIMEOUT_SECONDS, ActorFailure, ActorWorker
from ogive.core.errors import OgiveError
from ogive.core.observations import concatenate_batches
from ogive.core.trajectory import Trajectory
from ogive.environments.augmentations import StateAugmentation
from ogive.environments.registry import serialize_with_registry
from ogive.networks.models import Model
from ogive.processes.process import check_platform
from ogive.processes.ray_cluster import RayCluster, RayProcess
from ogive.processes.workers import Worker

CLOSE_TIMEOUT_SECONDS = 5
GRACE_SECONDS = 10
"""An actor reports its own timeout, with a traceback. The pool waits this much longer for it."""


@dataclass
class _ActorHandle:
    index: int
    process: Worker | RayProcess
    reply: Future = field(default_factory=Future)
    asked: float = 0.0
    deadline: float = math.inf
    restarts: int = 0

    def send_request(self, timeout: float, method: str, *arguments: Any) -> None:
        self.reply, self.asked = self.process.call(method, *arguments), time.monotonic()
        self.deadline = self.asked + timeout + GRACE_SECONDS


@dataclass(frozen=True)
class PoolOptions:
    num_actors: int
    ray_address: str | None
    actor_timeout: float
    max_actor_restarts: int


class ActorPool(Collector):
    """Each actor has at most one pending rollout, and starts the next when that one is consumed.

    So a slow learner applies backpressure to the actors, and memory stays bounded.
    """

    def __init__(self, make_actor: MakeActor, options: PoolOptions) -> None:
        self._make_actor, self._options = make_actor, options
        self.ray_address = options.ray_address
        self._actors: list[_ActorHandle] = []
        self._policy_lags: list[int] = []
        self._exit_stack = ExitStack()

    def start(self, steps: int, augmentations: Sequence[StateAugmentation]) -> None:
        check_platform("num_actors", "Set it to 0")
        self._payload = serialize_with_registry(
            self._make_actor, augmentations, self._options.actor_timeout
        )
        self._launch: Callable[[type], Worker | RayProcess] = Worker
        if address := self.ray_address:
            self._launch = self._exit_stack.enter_context(closing(RayCluster(address))).launch

    def collect_rollout(
        self, model: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult:
        """Return the earliest requested finished rollout. Its actor continues with `model`."""
        weights = jax.device_get(model)
        self._launch_missing_actors(progress.steps)
        while True:
            actor = _wait_for_actor(self._actors)
            reply = _receive_response(actor)
            if isinstance(reply, ActorFailure):
                self._restart_actor(actor, reply, progress.steps)
                continue
            actor.send_request(self._options.actor_timeout, "collect", weights, length, progress)
            if reply is not None:
                self._policy_lags.append(progress.steps - reply.asked_at)
                return reply

    def get_timings(self) -> dict[str, float]:
        policy_lags, self._policy_lags = self._policy_lags, []
        restarts = sum(actor.restarts for actor in self._actors)
        return (
            {"actors/weights_age": fmean(policy_lags), "actors/restarts": restarts}
            if policy_lags
            else {}
        )

    def close(self) -> None:
        """Let simulators close before killing them, since they may hold external resources."""
        actors, self._actors = self._actors, []
        wait([actor.process.call("close") for actor in actors], CLOSE_TIMEOUT_SECONDS)
        for actor in actors:
            actor.process.kill()
        self._exit_stack.close()

    def _launch_missing_actors(self, steps: int) -> None:
        while len(self._actors) < self._options.num_actors:
            self._actors.append(_ActorHandle(len(self._actors), self._launch(ActorWorker)))
            self._start_actor(self._actors[-1], steps)

    def _start_actor(self, actor: _ActorHandle, steps: int) -> None:
        timeout = START_TIMEOUT_SECONDS + self._options.actor_timeout
        actor.send_request(
            timeout, "start", sys.path, self._payload, actor.index, steps + actor.restarts
        )

    def _restart_actor(self, actor: _ActorHandle, failure: ActorFailure, steps: int) -> None:
        actor.process.kill()
        if actor.restarts >= self._options.max_actor_restarts:
            self._actors.remove(actor)
            raise OgiveError(
                f"Actor {actor.index} failed after {actor.restarts} restarts, which is the limit "
                f"that max_actor_restarts sets.\n{failure.report}"
            )
        cause = failure.report.strip().splitlines()[-1]
        warnings.warn(f"Restarting actor {actor.index} at step {steps}: {cause}", stacklevel=2)
        actor.process, actor.restarts = self._launch(ActorWorker), actor.restarts + 1
        self._start_actor(actor, steps)


class LockstepPool(ActorPool):
    """All actors collect each rollout with the same weights, so the data is on-policy.

    A run is therefore reproducible from its seed, unless an actor has been restarted.
    """

    def collect_rollout(
        self, model: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult:
        weights, starting = jax.device_get(model), not self._actors
        self._launch_missing_actors(progress.steps)
        rollouts: dict[int, RolloutResult] = {}
        for actor in () if starting else self._actors:
            actor.send_request(self._options.actor_timeout, "collect", weights, length, progress)
        while pending := [actor for actor in self._actors if actor.index not in rollouts]:
            actor = _wait_for_actor(pending)
            if isinstance(reply := _receive_response(actor), ActorFailure):
                self._restart_actor(actor, reply, progress.steps)
            elif reply is None:  # it has just started
                actor.send_request(
                    self._options.actor_timeout, "collect", weights, length, progress
                )
            else:
                rollouts[actor.index] = reply
        self._policy_lags.append(0)
        return _concatenate_rollouts([rollouts[index] for index in sorted(rollouts)])


def _concatenate_rollouts(rollouts: list[RolloutResult]) -> RolloutResult:
    """Concatenate `rollouts` along the environment axis."""

    def swap_time_and_env(tree: Any) -> Any:
        return jax.tree.map(lambda column: column.swapaxes(0, 1), tree)

    parts = (swap_time_and_env((*rollout.trajectory, rollout.ended)) for rollout in rollouts)
    *fields, ended = swap_time_and_env(
        [concatenate_batches(column) for column in zip(*parts, strict=True)]
    )
    episodes = [episode for rollout in rollouts for episode in rollout.episodes]
    return rollouts[0]._replace(trajectory=Trajectory(*fields), ended=ended, episodes=episodes)


def _wait_for_actor(actors: list[_ActorHandle]) -> _ActorHandle:
    """Return the first of `actors` that has responded or passed its deadline."""
    while True:
        now = time.monotonic()
        ready = [actor for actor in actors if actor.reply.done() or actor.deadline <= now]
        if ready:
            return min(ready, key=lambda actor: actor.asked)
        timeout = min(actor.deadline for actor in actors) - now
        wait([actor.reply for actor in actors], timeout, FIRST_COMPLETED)


def _receive_response(actor: _ActorHandle) -> RolloutResult | ActorFailure | None:
    if not actor.reply.done():
        return ActorFailure(
            "The actor did not respond in time. If it is slow, raise actor_timeout."
        )
    if (error := actor.reply.exception()) is not None:
        return ActorFailure(f"Its process was lost: {str(error).strip()}")
    return actor.reply.result()
