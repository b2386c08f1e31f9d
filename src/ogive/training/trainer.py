"""The base class of the on-policy and off-policy trainers."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from ogive.actors.actor import RolloutResult
from ogive.actors.collector import Collector
from ogive.actors.exploration import Deployment, TrainingProgress
from ogive.algorithms.base import Learner, LearnerState, Schedule
from ogive.config.schema import Settings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Episode, Trajectory
from ogive.environments.augmentations import StateAugmentation
from ogive.environments.wrappers import estimate_horizon
from ogive.evaluation.predictor import Predictor
from ogive.networks.compilation import disable_x64
from ogive.networks.forecast import PolicyForecast
from ogive.networks.models import Model
from ogive.networks.modules import replace_fields
from ogive.normalization.observations import Normalizer
from ogive.normalization.rewards import RewardTransform
from ogive.replay.source import DataSource
from ogive.training.compiled_learner import NONFINITE_WEIGHTS, CompiledLearner
from ogive.training.devices import (
    get_cpu_device,
    make_device_transfer,
    move_to_cpu,
    select_learner_device,
)
from ogive.training.schedule import TrainingSchedule
from ogive.training.state import TrainState, make_key

MIN_TUNING_EPISODES = 500
"""With fewer episodes, the critic ranks an augmentation's initial values better than a forecast."""
MIN_NORMALIZATION_WINDOW = 10_000
REWARD_UNIT_METRICS = ("train/mean_target", "train/v_min", "train/v_max")


class IterationResult(NamedTuple):
    episodes: list[Episode]
    metrics: dict[str, float]


class SampledBatch(NamedTuple):
    batch: Any
    """On the learner's device."""
    indices: Any
    """In the replay buffer."""
    seed: np.int32
    """Of the update's JAX key."""


class DivergedError(OgiveError):
    """An update was not finite, and has been discarded."""


class TrainerComponents(NamedTuple):
    """The components that a builder passes to a trainer."""

    settings: Settings
    env_spec: EnvironmentSpec
    model: Model
    collector: Collector
    rewards: RewardTransform
    data: DataSource
    learner: Learner
    normalizer: Normalizer


class Trainer(ABC):
    """Collects and learns, one iteration at a time. Its state can be saved between iterations."""

    def __init__(self, parts: TrainerComponents, rollout_length: int, **carry: Any) -> None:
        self._base_rollout_length = rollout_length
        self._forecast: PolicyForecast | None = parts.model.forecast
        self.settings, self._env_spec = parts.settings, parts.env_spec
        self.collector, self._data = parts.collector, parts.data
        self.schedule = TrainingSchedule(automatic=self.settings.total_steps is None)
        self._device = select_learner_device(self.settings.device)
        learner_state = parts.learner.init(replace_fields(parts.model, forecast=None))
        learner, learner_state = jax.device_put((parts.learner, learner_state), self._device)
        self._learner = CompiledLearner(learner, self.settings.precision)
        self._threads = ThreadPoolExecutor(2, "ogive-learner")
        self._episode_length = np.float32(1)
        self._anchor_weight: np.float32 | None = None
        key = make_key(self.settings.seed)
        self.state = TrainState(learner_state, parts.normalizer, parts.rewards, key, carry)

    def initialize_state(
        self,
        steps: int,
        schedule: TrainingSchedule,
        saved: dict[str, Any] | None,
        augmentations: tuple[StateAugmentation, ...],
    ) -> None:
        """Initialize the trainer at `steps`, restoring the state in `saved` if it is given."""
        self.schedule = schedule
        self.replace_state(step=steps, augmentations=augmentations)
        if saved:
            self.state = self.state.replace_from_tree(saved)
            self._data.restore_state(saved.get("replay"))
            if saved["seed"] == self.settings.seed:
                self.collector.restore_state(saved["actor"])
            else:
                self.replace_state(key=make_key(self.settings.seed))
        elif steps:  # the weights already have a return offset
            self.replace_state(rewards=self.state.rewards.fix_return_offset())
        self._publish_predictor()

    @property
    def steps(self) -> int:
        return self.state.step

    def replace_state(self, **fields: Any) -> None:
        """Replace these `fields` of the training state."""
        self.state = self.state._replace(**fields)

    def schedule_until(self, stop: int) -> None:
        """Schedule training until `stop`, extending `total_steps` unless the user set it."""
        if self.schedule.automatic and stop > (self.settings.total_steps or 0):
            self.schedule = self.schedule.extend_to(self.steps, stop)
            self.settings = self.settings.model_copy(update={"total_steps": stop})
            self._publish_predictor()
        self.schedule = self.schedule.with_end(
            self.steps, max(stop, self.settings.total_steps or 0)
        )

    def stop_learning(self, end: int) -> None:
        """End learning at the current step, and the whole run at the step count `end`."""
        self.schedule = self.schedule.start_forecast_phase(
            self.steps, end, self.settings.forecast_share
        )
        self.settings = self.settings.model_copy(update={"total_steps": end})
        self._publish_predictor()

    @property
    def is_learning(self) -> bool:
        return self.steps < self.learning_end

    def run_iteration(self, episode_lengths: Sequence[int] = ()) -> IterationResult:
        """Collect and update once, given recent `episode_lengths`. Discards any forecast."""
        self._forecast = None
        steps_per_env = self.steps / self.settings.streams + self._rollout_length
        self._episode_length = np.float32(np.mean(episode_lengths or steps_per_env))
        try:
            return self._run_iteration()
        finally:
            self._publish_predictor()

    @property
    def has_backlog(self) -> bool:
        """Whether so many updates are pending that the next iteration collects nothing."""
        return False

    @property
    def has_forecast(self) -> bool:
        return self._forecast is not None

    def set_forecast(self, forecast: PolicyForecast | None) -> None:
        """Publish `forecast` with the current weights, until the next update."""
        self._forecast = forecast
        self._publish_predictor()

    def collect_deployed(self, model: Model, deployment: Deployment) -> RolloutResult:
        """Collect a rollout of `model` as `deployment` describes it, without learning from it."""
        return self.collector.collect_rollout(
            model, self._rollout_length, self._training_progress._replace(deployment=deployment)
        )

    def add_rollout(self, collected: RolloutResult) -> None:
        """Count a rollout that no update is made from now, and update the statistics from it."""
        self._observe_rollout(collected)
        learner = self._update_statistics(self.state.learner, collected.trajectory)
        self.replace_state(learner=learner, step=self.steps + int(collected.trajectory.valid.sum()))

    def start_from_clone(self, clone: Model) -> None:
        """Initialize the learner again, with `clone` as its policy and its anchor."""
        clone = jax.device_put(clone, self._device)
        with disable_x64():
            state = self._learner.learner.init(self.state.learner.model.replace_policy(clone))
        self.replace_state(learner=jax.device_put(state._replace(anchor=clone), self._device))
        self._publish_predictor()

    def set_anchor_weight(self, weight: float) -> None:
        """Set the anchor's weight in the next updates. 0 discards the anchor."""
        self._anchor_weight = np.float32(weight) if weight else None
        if not weight:
            self.replace_state(learner=self.state.learner._replace(anchor=None))

    def replace_model(self, model: Model) -> None:
        """Act by `model`, and learn from its weights. Discards any forecast."""
        self.replace_state(learner=self.state.learner.replace_model(model))
        self.set_forecast(None)

    def make_predictor(self, model: Model) -> Predictor:
        """Return the agent with the weights of `model`."""
        return _make_predictor(model, self._env_spec, self.settings, self.state.augmentations)

    def finish_update(self) -> None:  # noqa: B027
        """Wait for any update that is still running after its iteration."""

    def get_timings(self) -> dict[str, float]:
        """Return the wall-clock metrics since the last call."""
        return self.collector.get_timings()

    def start_collecting(self) -> None:
        self.collector.start(self.steps, self.predictor().augmentations)

    def get_state(self) -> dict[str, Any]:
        """Return the training state, without the model."""
        self.finish_update()
        others = {"actor": self.collector.get_state(), "replay": self._data.get_state()}
        return self.state.to_tree() | others | {"seed": self.settings.seed}

    @abstractmethod
    def _run_iteration(self) -> IterationResult: ...

    def _publish_predictor(self) -> None:
        """Make `predictor()` return the current agent, from any thread, without side effects."""
        get_model, augmentations = self._make_model_getter(), self.state.augmentations
        env_spec, settings, forecast = self._env_spec, self.settings, self._forecast

        def predictor() -> Predictor:
            model = replace_fields(get_model(), forecast=forecast)
            return _make_predictor(model, env_spec, settings, augmentations)

        self.predictor = cache(predictor)

    def _make_model_getter(self) -> Callable[[], Model]:
        """Return a function that gives the current model, after any running update finishes."""
        model = self.state.learner.model
        return lambda: model

    def _move_to_cpu(self, model: Model) -> Model:
        return model if self._device == get_cpu_device() else move_to_cpu(model)

    def _collect_rollout(self, model: Model, *, needs_critic: bool = False) -> RolloutResult:
        # An augmentation's tracker may also read the critic.
        weights = model if needs_critic or self.state.augmentations else model.prune_for_acting()
        return self.collector.collect_rollout(
            self._move_to_cpu(weights), self._rollout_length, self._training_progress
        )

    def _observe_rollout(self, collected: RolloutResult) -> None:
        """Update reward statistics, augmentations, the env spec and the horizon from a rollout."""
        trajectory = collected.trajectory
        self.replace_state(
            rewards=self.state.rewards.update_statistics(trajectory, collected.actor)
        )
        self._update_augmentations(trajectory)
        self._env_spec = self._env_spec.update_from_observations(trajectory.obs)
        if self.settings.time_limit == "horizon" and self._env_spec.horizon is None:
            self._env_spec = dataclasses.replace(
                self._env_spec, horizon=estimate_horizon(trajectory)
            )

    def _update_augmentations(self, trajectory: Trajectory) -> None:
        rewards, old = self.state.rewards, self.state.augmentations
        return_range = rewards.range.astype(float) + rewards.return_offset
        new = tuple(each.update_from_rollout(trajectory, return_range) for each in old)
        self.replace_state(augmentations=new)

    def _update_statistics(self, state: LearnerState, trajectory: Trajectory) -> LearnerState:
        """Return `state` with observation statistics and visit counts updated by `trajectory`."""
        model = state.policy.update_statistics(trajectory)
        normalizer, statistics = self.state.normalizer.update_statistics(
            model.inputs, trajectory.obs, trajectory.valid, self._normalization_window
        )
        self.replace_state(normalizer=normalizer)
        if statistics:
            statistics = make_device_transfer(self._device)(statistics)
            model = replace_fields(
                model, inputs=replace_fields(model.inputs, statistics=statistics)
            )
        return state._replace(policy=model)

    def _fix_return_offset(self) -> None:
        """Call before each update. Only the first call can change the return offset."""
        rewards, learner = self.state.rewards.fix_return_offset(), self.state.learner

        def replace_offset(node: Any) -> Any:
            offset = rewards.return_offset
            return node.replace_objective(return_offset=offset) if _is_model(node) else node

        if rewards.return_offset != learner.policy.objective.return_offset:
            learner = jax.tree.map(replace_offset, learner, is_leaf=_is_model)
        self.replace_state(rewards=rewards, learner=learner)

    def _make_schedule(self, polyak: np.float32 | None = None) -> Schedule:
        progress, returns_seen = np.float32(self._progress_fraction), self.state.rewards.range
        return Schedule(
            self._lr_scale,
            returns_seen,
            polyak,
            self._episode_length,
            progress,
            self._anchor_weight,
        )

    def _update_carry(self, **entries: Any) -> None:
        self.replace_state(carry=self.state.carry | entries)

    def _sample_batch(self) -> SampledBatch:
        """Sample what one update needs, with the next key."""
        self.state, rng = self.state.split_key()
        batch, indices = self._data.sample(self._progress_fraction, rng, self.state.rewards)
        if self._device != get_cpu_device():  # images are transferred as uint8
            batch = jax.device_put(batch, self._device)
        return SampledBatch(batch, indices, np.int32(rng.integers(2**31)))

    @property
    def _rollout_length(self) -> int:
        """The steps per environment in the next iteration."""
        return self._base_rollout_length

    @property
    def _normalization_window(self) -> float:
        """The steps that observation statistics cover. An untrained policy's states must fade."""
        fraction = self.settings.normalization_window
        return max(fraction * self.steps, MIN_NORMALIZATION_WINDOW) if fraction < 1 else math.inf

    @property
    def _training_progress(self) -> TrainingProgress:
        return TrainingProgress(self.steps, self.settings.total_steps or 1)

    @property
    def _progress_fraction(self) -> float:
        return self.schedule.compute_progress(
            self.steps, min(self.settings.total_steps or 1, self.learning_end)
        )

    @property
    def learning_end(self) -> float:
        """The step count at which learning ends and the forecast phase starts."""
        return self.schedule.get_learning_end(self.settings.forecast_share)

    @property
    def _lr_scale(self) -> np.float32:
        return np.float32(1 - (1 - self.settings.final_rate_share) * self._progress_fraction)

    def _commit_update(
        self, state: LearnerState, metrics: dict[str, jax.Array]
    ) -> dict[str, float]:
        """Adopt `state` and return its metrics. Raise `DivergedError` if any is not finite."""
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        if nonfinite_names := [name for name, value in values.items() if not math.isfinite(value)]:
            metric_name = next(
                (f"train/{name}" for name in nonfinite_names if name != NONFINITE_WEIGHTS),
                NONFINITE_WEIGHTS,
            )
            raise DivergedError(
                f"At step {self.steps}, {metric_name} stopped being "
                "finite. The agent keeps its previous weights. "
                "Lower learning_rate, or set max_grad_norm."
            )
        self.replace_state(learner=state)
        train_metrics = {
            f"train/{name}": value for name, value in values.items() if name != NONFINITE_WEIGHTS
        }
        for name in train_metrics.keys() & REWARD_UNIT_METRICS:
            train_metrics[name] += self.state.rewards.return_offset
        learning_rate = self.settings.learning_rate * float(self._lr_scale)
        return train_metrics | {"train/learning_rate": learning_rate}


def _make_predictor(
    model: Model,
    env_spec: EnvironmentSpec,
    settings: Settings,
    augmentations: tuple[StateAugmentation, ...],
) -> Predictor:
    """Return the predictor of `model` on the CPU, with the initial budget that it rates best."""
    estimator = Predictor(model := move_to_cpu(model), env_spec, settings)
    if augmentations and model.forecast and model.forecast.episodes < MIN_TUNING_EPISODES:
        estimator = estimator.without_forecast()
    deployed = (each.select_initial_budget(estimator.predict_returns) for each in augmentations)
    return Predictor(model, env_spec, settings, tuple(deployed))


def _is_model(node: Any) -> bool:
    return isinstance(node, Model)
