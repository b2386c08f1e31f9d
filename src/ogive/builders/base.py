"""The base class that builds an algorithm family's components from its settings."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from ogive.actors.actor import Actor
from ogive.actors.collector import Collector, LocalCollector
from ogive.actors.compiled import CompiledActor
from ogive.actors.exploration import Exploration
from ogive.actors.pool import ActorPool, PoolOptions
from ogive.algorithms.base import Learner
from ogive.algorithms.optimizers import Optimizer
from ogive.builders.sizes import IterationMemory, WeightCountingGenerator
from ogive.config.schema import Settings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.logs import Logs
from ogive.datasets.source import LogSource
from ogive.environments.augmentations import StateAugmentation
from ogive.environments.compiled.batch import JaxEnvs
from ogive.environments.options import EnvOptions, ReturnOptions
from ogive.environments.source import EnvSource
from ogive.forecasting.network import MAX_QUANTILES, QUANTILE_COUNT
from ogive.forecasting.recorder import CorrectionRecorder
from ogive.networks.compilation import disable_x64
from ogive.networks.custom import CustomEncoder, Encoder
from ogive.networks.models import Model
from ogive.networks.options import NetworkOptions
from ogive.normalization.observations import Normalizer
from ogive.normalization.rewards import RewardTransform
from ogive.replay.source import DataSource
from ogive.risk.budget import Budget
from ogive.training.cache import configure_cache
from ogive.training.devices import get_cpu_device, move_to_cpu
from ogive.training.trainer import Trainer, TrainerComponents


class Builder[S: Settings](ABC):
    """Passes each component the settings that it needs. Only builders know the algorithm family."""

    model_class: ClassVar[type[Model]]
    exploration_class: ClassVar[type[Exploration]] = Exploration
    pool_class: ClassVar[type[ActorPool]] = ActorPool

    _logs: Logs | None = None
    """The dataset to train on, if it was passed as an object."""
    _offline = False

    def __init__(self, settings: S, env_spec: EnvironmentSpec) -> None:
        self.settings, self.env_spec = settings, env_spec

    def build_model(self, encoder: Encoder | None = None, seed: int | None = None) -> Model:
        """Return a newly initialized model on the CPU."""
        configure_cache(on=self.settings.compilation_cache)
        rng = WeightCountingGenerator(self.settings.seed if seed is None else seed)
        options = dataclasses.replace(self._make_network_options(), encoder=encoder)
        with jax.default_device(get_cpu_device()), disable_x64():
            model = move_to_cpu(self.model_class(self.env_spec, options, rng))
        for node in jax.tree.leaves(model, lambda node: isinstance(node, CustomEncoder)):
            if self.settings.num_actors and isinstance(node, CustomEncoder):
                node.check_importable()
        return model

    def build_augmentations(self) -> tuple[StateAugmentation, ...]:
        """Return the state augmentations that the agent observes, in their initial state."""
        if not self.settings.episode_risk:
            return ()
        return (
            Budget(returns=self.settings.build_options(ReturnOptions), risk=self.settings.measure),
        )

    def build_trainer(
        self, source: EnvSource, model: Model, demonstrations: Logs | None = None
    ) -> Trainer:
        self._offline = isinstance(source, LogSource)
        self._logs = getattr(source, "logs", demonstrations)
        self._check_memory(IterationMemory(self.env_spec, self._make_network_options()))
        settings, collector = self.settings, self._make_collector(source)
        # A user-defined support and an unscaled loss are in reward units, so apply no offset.
        has_support = (settings.v_min, settings.v_max) != (None, None)
        rewards = RewardTransform(
            settings.gamma,
            model.objective.return_offset,
            settings.limit_reward_outlier,
            implied_range=None if has_support or not settings.scale_returns else [],
        )
        data, learner = self.build_data_source(), self.build_learner()
        parts = model, collector, rewards, data, learner, self._make_normalizer()
        with disable_x64():
            return self._make_trainer(TrainerComponents(settings, self.env_spec, *parts))

    def make_forecast_recorder(self) -> CorrectionRecorder:
        """Return the recorder of the forecast phase."""
        return self.settings.build_options(
            CorrectionRecorder, quantiles=self._count_forecast_quantiles()
        )

    def build_actor(
        self,
        source: EnvSource,
        index: int,
        start_seed: int,
        augmentations: Sequence[StateAugmentation],
    ) -> Actor:
        """Build the actor with this `index`. May run in another process."""
        settings, returns = self.settings, self.settings.build_options(ReturnOptions)
        configure_cache(on=settings.compilation_cache)
        rng = np.random.default_rng([settings.seed, 1, index, start_seed])
        envs = source.open(
            settings.num_envs, settings.build_options(EnvOptions, logged=self.env_spec)
        )
        if envs.num_envs != settings.num_envs:
            envs.close()
            raise OgiveError(
                f"The vector environment has {envs.num_envs} environments, and num_envs is "
                f"{settings.num_envs}. Set num_envs={envs.num_envs}."
            )
        trackers = [augmentation.make_tracker(envs.num_envs, rng) for augmentation in augmentations]
        exploration = self.build_exploration(rng, index)
        # Ogive's own calls are in 32 bits, and a simulator may need 64.
        is_compiled = isinstance(envs, JaxEnvs) and not jax.enable_x64.value
        actor_class: type[Actor] = CompiledActor if is_compiled else Actor
        return actor_class(
            index, envs, exploration, returns, trackers, self._make_td_error_function()
        )

    def build_exploration(
        self, rng: np.random.Generator, actor: int, **overrides: Any
    ) -> Exploration:
        shape = (self.settings.num_envs, *self.env_spec.actions.output_shape)
        return self.settings.build_options(
            self.exploration_class, rng=rng, shape=shape, **overrides
        )

    @abstractmethod
    def build_learner(self) -> Learner: ...

    @abstractmethod
    def build_data_source(self) -> DataSource: ...

    @abstractmethod
    def _make_trainer(self, parts: TrainerComponents) -> Trainer: ...

    @abstractmethod
    def _check_memory(self, size: IterationMemory) -> None:
        """Raise if an iteration of this `size` needs more memory than is available."""

    def _make_normalizer(self) -> Normalizer:
        return Normalizer()

    def _make_network_options(self) -> NetworkOptions:
        return self.settings.build_options(NetworkOptions)

    def _count_forecast_quantiles(self) -> int:
        """Return enough quantiles to resolve the risk measure's tail, and at least the head's."""
        head_quantiles = self.settings.num_quantiles * (
            self.settings.head not in ("scalar", "categorical")
        )
        return min(
            max(QUANTILE_COUNT, head_quantiles, math.ceil(1 / self.settings.measure.tail_fraction)),
            MAX_QUANTILES,
        )

    def _make_collector(self, source: EnvSource) -> Collector:
        if not self.settings.num_actors:
            return LocalCollector(partial(self.build_actor, source), borrowed=source.is_instance)
        if source.is_instance:
            raise OgiveError(
                "Each actor makes environments of its own, and an instance cannot be cloned. "
                "Give an id or a function that makes one, or leave num_actors at 0."
            )
        # Use a new builder: this one may hold a dataset, which actors do not need.
        actor = type(self)(self.settings, self.env_spec).build_actor
        return self.pool_class(partial(actor, source), self.settings.build_options(PoolOptions))

    def _make_td_error_function(self) -> Callable[..., Any] | None:
        """Return the function that computes new transitions' TD errors, or None if unused."""
        return None

    def _make_optimizer(self, learning_rate: float | None = None) -> Optimizer:
        return self.settings.build_options(
            Optimizer, learning_rate=learning_rate or self.settings.learning_rate
        )
