"""Runs an actor in a separate process: a local worker or a Ray actor."""

import signal
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ogive.actors.actor import Actor, RolloutResult
from ogive.actors.exploration import TrainingProgress
from ogive.environments.registry import deserialize_with_registry
from ogive.networks.models import Model

START_TIMEOUT_SECONDS = 120
"""The time allowed, in addition to `actor_timeout`, for process startup and imports."""


class ActorFailure(NamedTuple):
    report: str


class ActorWorker:
    """Returns a `ActorFailure` if the actor raises, exits or times out."""

    def start(
        self, path: list[str], recipe: bytes, index: int, start_seed: int
    ) -> ActorFailure | None:
        """Build the actor. `start_seed` differs at each restart, so samples never repeat."""

        def build_actor() -> None:
            make_actor, augmentations, self._timeout = deserialize_with_registry(path, recipe)
            self._actor: Actor = make_actor(index, start_seed, augmentations)

        jax.config.update("jax_platforms", "cpu")
        return _run_with_timeout(build_actor, 0)

    def collect(
        self, weights: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult | ActorFailure:
        model = jax.device_put(weights)
        return _run_with_timeout(
            lambda: self._actor.collect_rollout(model, length, progress), self._timeout
        )

    def close(self) -> ActorFailure | None:
        return _run_with_timeout(lambda: self._actor.close(), 0)


def _run_with_timeout(function: Callable[[], Any], timeout: float) -> Any:
    def raise_timeout(*_: Any) -> None:
        raise TimeoutError(
            f"a rollout took over {timeout:g} s. If that is expected, raise actor_timeout"
        )

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        return function()
    except (Exception, SystemExit):
        return ActorFailure(traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
