"""The interface through which a trainer collects rollouts, and its in-process implementation."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ogive.actors.actor import Actor, RolloutResult
from ogive.actors.exploration import TrainingProgress
from ogive.environments.augmentations import StateAugmentation
from ogive.networks.models import Model

MakeActor = Callable[[int, int, Sequence[StateAugmentation]], Actor]
"""Takes the actor's index, a seed that differs at each restart, and the state augmentations."""


class Collector(ABC):
    """Collects a rollout with a given model."""

    ray_address: str | None = None
    """The address of the Ray cluster that it joins, if any."""

    @abstractmethod
    def start(self, steps: int, augmentations: Sequence[StateAugmentation]) -> None:
        """Prepare for `collect_rollout`. Does nothing if it has started."""

    @abstractmethod
    def collect_rollout(
        self, model: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult:
        """Collect `length` steps in each of one actor's environments."""

    def pause(self) -> None:
        """Suspend collection until the next `start`."""
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Close the environments and processes. `start` may be called again."""

    def get_timings(self) -> dict[str, float]:
        """Return the wall-clock metrics since the last call."""
        return {}

    def get_state(self) -> dict[str, Any] | None:
        """Return the state of the episodes in progress, or None if it cannot be restored."""
        return None

    def restore_state(self, state: dict[str, Any] | None) -> None:
        """Restore `state`. Call before `start`."""
        del state


class LocalCollector(Collector):
    """Runs one actor in this process. `borrowed` means that the user owns the environment."""

    def __init__(self, make_actor: MakeActor, *, borrowed: bool) -> None:
        self._make_actor, self._borrowed = make_actor, borrowed
        self._actor: Actor | None = None
        self._actor_state: dict[str, Any] | None = None

    def start(self, steps: int, augmentations: Sequence[StateAugmentation]) -> None:
        if self._actor is None:
            actor = self._make_actor(0, steps, augmentations)
            self._close_actor = weakref.finalize(self, actor.close)
            if self._actor_state:
                actor.restore_state(self._actor_state)
            self._actor = actor

    def collect_rollout(
        self, model: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult:
        assert self._actor
        return self._actor.collect_rollout(model, length, progress)

    def pause(self) -> None:
        """Close the actor if the environment is borrowed, since the user may step it meanwhile."""
        if self._borrowed:
            self.close()

    def close(self) -> None:
        if self._actor:
            self._actor_state, self._actor = self._actor.get_state(), None
            self._close_actor()

    def get_state(self) -> dict[str, Any] | None:
        return self._actor.get_state() if self._actor else self._actor_state

    def restore_state(self, state: dict[str, Any] | None) -> None:
        self._actor_state = state
