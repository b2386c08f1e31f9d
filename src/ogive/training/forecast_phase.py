"""The last phase of training: the policy is frozen, and a forecast is fitted to its episodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ogive.actors.actor import RolloutResult
from ogive.actors.exploration import Deployment
from ogive.networks.forecast import PolicyForecast
from ogive.networks.models import Model
from ogive.networks.modules import replace_fields
from ogive.replay.n_step import Transform
from ogive.training.trainer import IterationResult, Trainer

MIN_EPISODES, MIN_STEPS = 40, 1000
"""The shortest phase after early stopping."""


class ForecastRecorder(ABC):
    """Stores the frozen policy's rollouts, and fits the forecast to them."""

    begun_at: int | None = None
    """The run's step count when the policy was frozen. None while it learns."""

    @abstractmethod
    def is_worthwhile(self, steps_left: int, episode_lengths: Sequence[int]) -> bool:
        """Return whether enough episodes fit into `steps_left`, or the phase has already begun."""

    @abstractmethod
    def start_recording(self, steps: int, steps_left: int) -> None:
        """Start recording at the step count `steps`. Does nothing if it has started."""

    @abstractmethod
    def add_rollout(self, model: Model, collected: RolloutResult) -> bool:
        """Store `collected`. Returns False if an actor began it before the policy was frozen."""

    @abstractmethod
    def fit_forecast(self, model: Model, rewards: Transform) -> PolicyForecast | None:
        """Fit the forecast of `model`. Returns None if too few episodes were recorded."""

    @abstractmethod
    def get_state(self) -> dict[str, Any] | None:
        """Return what a checkpoint stores of an unfinished phase."""

    @abstractmethod
    def restore_state(self, state: dict[str, Any] | None) -> None:
        """Continue from `state`. None discards what was recorded."""


@dataclass(frozen=True)
class ForecastPhase:
    """Takes over the trainer's environments once its learning has ended."""

    trainer: Trainer
    recorder: ForecastRecorder

    def is_due(self, episode_lengths: Sequence[int]) -> bool:
        """Return whether the next iteration is this phase's, given recent `episode_lengths`."""
        steps_left = self.trainer.schedule.end - self.trainer.steps
        return not self.trainer.is_learning and self.recorder.is_worthwhile(
            steps_left, episode_lengths
        )

    def run_iteration(self) -> IterationResult:
        """Collect a rollout as `evaluate` would, and after the last one fit the forecast."""
        trainer = self.trainer
        trainer.finish_update()
        predictor = trainer.predictor()
        model = replace_fields(predictor.model, forecast=None)
        self.recorder.start_recording(trainer.steps, trainer.schedule.end - trainer.steps)
        deployment = Deployment(predictor.augmentations, trainer.settings.eval_deterministic)
        collected = trainer.collect_deployed(model.prune_for_acting(), deployment)
        if not self.recorder.add_rollout(model, collected):
            return IterationResult([], {})
        rewards = trainer.state.rewards.update_statistics(collected.trajectory, collected.actor)
        steps = trainer.steps + int(collected.trajectory.valid.sum())
        if steps >= trainer.schedule.end:
            trainer.set_forecast(self.recorder.fit_forecast(model, rewards))
        # Last, so that a run whose fit is interrupted has steps to resume.
        trainer.replace_state(step=steps, rewards=rewards)
        return IterationResult(collected.episodes, {})

    def start_early(self, episode_lengths: Sequence[int]) -> None:
        """End learning now. The phase shrinks with the run, if `episode_lengths` allow."""
        trainer, fraction = self.trainer, self.trainer.settings.forecast_share
        proportional_steps = fraction / (1 - fraction) * (trainer.steps - trainer.schedule.begun)
        mean_length = np.mean(episode_lengths or math.inf)
        episode_steps = (MIN_EPISODES + trainer.settings.streams) * mean_length
        planned_steps = trainer.schedule.end - trainer.learning_end
        steps = min(max(proportional_steps, episode_steps, MIN_STEPS), planned_steps)
        trainer.stop_learning(trainer.steps + math.ceil(steps))
