"""The base builder of the algorithm families that learn from a replay buffer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ogive.actors.exploration import Exploration
from ogive.algorithms.optimizers import Optimizer
from ogive.algorithms.priorities import LearningPriority
from ogive.algorithms.td import TdUpdate
from ogive.builders.base import Builder
from ogive.builders.sizes import FLOAT_BYTES, IterationMemory
from ogive.config.families import OffPolicySettings
from ogive.core.columns import normalize_text
from ogive.core.errors import OgiveError
from ogive.core.trajectory import Trajectory
from ogive.datasets.from_minari import read_minari_logs
from ogive.datasets.holdout import split_holdout
from ogive.datasets.logs import IN_MEMORY_PREFIX
from ogive.datasets.reading import is_table
from ogive.datasets.source import read_logs_from_settings
from ogive.environments.options import ReturnOptions
from ogive.networks.compilation import disable_x64
from ogive.networks.options import NetworkOptions
from ogive.replay.buffer import OFFLINE_PREFIX, Replay
from ogive.replay.demonstrations import Demonstrations
from ogive.replay.sequences import SequenceReplay
from ogive.replay.table import ReplayOptions
from ogive.training.compiled_learner import compile_with_seed
from ogive.training.devices import move_to_cpu
from ogive.training.off_policy import OffPolicyOptions, OffPolicyTrainer
from ogive.training.offline import OfflineTrainer
from ogive.training.trainer import Trainer, TrainerComponents

S = TypeVar("S", bound=OffPolicySettings)


class OffPolicyBuilder(Builder[S]):
    def build_exploration(self, rng: np.random.Generator, actor: int, **given: Any) -> Exploration:
        """Build the exploration. With several actors, noise scales range from 0.5 to 2."""
        actor_count = self.settings.num_actors
        scale = 2 ** (2 * actor / (actor_count - 1) - 1) if actor_count > 1 else 1.0
        return super().build_exploration(rng, actor, noise_scale=scale)

    def build_data_source(self) -> Replay:
        settings = self.settings
        if self._offline and self._logs:
            is_trained, _ = split_holdout(self._logs, settings.holdout_fraction)
            self._logs = self._logs if is_trained.all() else self._logs.select_episodes(is_trained)
        load_demonstrations = (
            self._load_demonstrations if self._logs or settings.demonstrations else None
        )
        buffer_class = SequenceReplay if settings.memory else Replay
        name = (
            OFFLINE_PREFIX + self._logs.name
            if self._offline and self._logs
            else settings.demonstrations
        )
        return buffer_class(
            self.env_spec,
            settings.build_options(ReplayOptions, demonstrations=name),
            settings.streams,
            load_demonstrations,
        )

    def _load_demonstrations(self) -> Demonstrations:
        settings, logs, name = self.settings, self._logs, self.settings.demonstrations
        if not logs and name and name.startswith(IN_MEMORY_PREFIX):
            raise OgiveError(
                f"This agent's demonstrations were {name}, which this file does not hold. Give "
                "them again as demonstrations=, or None."
            )
        logs = logs or (
            read_logs_from_settings(name, dict(settings))
            if is_table(name)
            else read_minari_logs(name, self.env_spec)
        )
        arguments = (
            logs,
            self.env_spec,
            settings.build_options(ReturnOptions),
            self.build_augmentations(),
        )
        return Demonstrations(*arguments, time_limit=settings.time_limit)

    def _make_network_options(self) -> NetworkOptions:
        settings = self.settings
        noise = {"action": None, "noisy": settings.noisy_std, "parameter": 0.0}
        return settings.build_options(NetworkOptions, weight_noise=noise[settings.exploration])

    def _make_td_update(self, optimizer: Optimizer) -> TdUpdate:
        return self.settings.build_options(
            TdUpdate, optimizer=optimizer, learning_priority=self._make_learning_priority()
        )

    def _make_learning_priority(self) -> LearningPriority | None:
        settings = self.settings
        eta = settings.priority_alpha if settings.priority_eta is None else settings.priority_eta
        if not eta or settings.priority not in ("learning", "dual"):
            return None
        return LearningPriority(eta, settings.priority_epsilon, settings.priority_cap)

    def _check_augmentation_names(self) -> None:
        columns = self.env_spec.columns.observation if self.env_spec.columns else ()
        for name in {normalize_text(column.name) for column in columns} & set(
            self.env_spec.augmentations
        ):
            raise OgiveError(
                f"This agent adds {name} to its observations, and the logs have such a column. "
                "Rename the column."
            )

    def _make_trainer(self, parts: TrainerComponents) -> Trainer:
        settings = self.settings
        self._check_augmentation_names()
        options = settings.build_options(
            OffPolicyOptions,
            rollout_length=math.ceil(settings.round_steps / settings.num_envs),
            pretrain_updates=settings.pretrain_updates * (settings.demonstrations is not None),
        )
        return (OfflineTrainer if self._offline else OffPolicyTrainer)(parts, options)

    def _make_td_error_function(self) -> Callable[..., Any] | None:
        if not self.settings.samples_by_priority:
            return None
        with disable_x64():
            learner = move_to_cpu(self.build_learner())
        return partial(compile_with_seed(_compute_td_errors, self.settings.precision), learner)

    def _check_memory(self, size: IterationMemory) -> None:
        settings, compares_actions = self.settings, self.model_class.compares_actions
        actions = self.env_spec.actions.discrete_actions
        action_count = int(actions.counts.prod()) if compares_actions and actions else 1
        size.forwards += (action_count - 1) * size.atoms
        # Errors and risk measures compare every atom with every other.
        atom_pairs = size.atoms**2
        error_floats = (
            5 * atom_pairs * (settings.samples_by_priority and settings.head != "categorical")
        )
        risk_floats = action_count * atom_pairs * (not settings.measure.is_mean)
        batch_floats = settings.updates_per_call * 4 * (size.atoms + size.stored // FLOAT_BYTES)
        steps = max(settings.round_steps, settings.num_envs)
        floats_per_step = error_floats and error_floats + size.forwards
        size.check_available(
            steps,
            floats_per_step,
            settings.batch_size,
            error_floats + risk_floats + batch_floats,
            "round_steps",
        )


def _compute_td_errors(learner: Any, model: Any, trajectory: Trajectory, key: Any) -> Any:
    return learner.td.compute_errors(learner.compute_bootstrap, model, trajectory, key)
