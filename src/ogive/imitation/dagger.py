"""DAgger (Ross et al. 2011): clone the baseline, on the states that the clone itself visits."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ogive.actors.actor import Actor
from ogive.actors.exploration import TrainingProgress
from ogive.algorithms.optimizers import Optimizer
from ogive.config.schema import Settings
from ogive.environments.global_rngs import use_seeded_globals
from ogive.environments.options import EnvOptions, ReturnOptions
from ogive.environments.source import EnvSource
from ogive.imitation.cloning import Cloner
from ogive.imitation.teacher import LABEL, DaggerExploration, Teacher
from ogive.networks.models import Model
from ogive.networks.modules import replace_fields
from ogive.training.devices import move_to_cpu
from ogive.training.state import make_clone
from ogive.training.trainer import IterationResult, Trainer

ROLLOUT_COUNT, TEACHER_ROLLOUT_COUNT = 20, 4
"""The baseline acts in the first rollouts, and the clone in the others."""
UPDATES_PER_STEP, LEARNING_RATE = 0.25, 3e-3
"""Half of the updates come between the rollouts, and half after the last."""
MAX_DATASET_BYTES = 2**29


@dataclass(frozen=True)
class Dagger:
    """Runs in one environment of `source`, so that `baseline` sees each episode in order."""

    baseline: Any
    source: EnvSource
    trainer: Trainer

    def clone_baseline(self, steps: int) -> tuple[Model, IterationResult]:
        """Take about `steps`, which the trainer counts and stores, and return the clone."""
        trainer, settings = self.trainer, self.trainer.settings
        step_bytes = 4 * sum(leaf.features for leaf in trainer.predictor().env_spec.leaves)
        steps = min(steps, MAX_DATASET_BYTES // step_bytes)
        rng, episodes = np.random.default_rng([settings.seed, 8]), []
        optimizer = settings.build_options(Optimizer, learning_rate=LEARNING_RATE, optimizer="soap")
        model = trainer.predictor().model
        cloner = Cloner(
            make_clone(model), optimizer, settings.sequence_length if settings.memory else 1
        )
        update_count = math.ceil(UPDATES_PER_STEP * steps / 2)
        with self._open_actor(settings, rng) as (actor, exploration):
            length = math.ceil(steps / ROLLOUT_COUNT / exploration.shape[0])
            stream_count = max(settings.streams // exploration.shape[0], 1)
            for index in range(ROLLOUT_COUNT):
                exploration.follows_teacher = index < TEACHER_ROLLOUT_COUNT
                progress = TrainingProgress(trainer.steps, steps)
                # A budget's sampler reads the critic at a truncation.
                acting = replace_fields(cloner.model, critic=cloner.model.critic or model.critic)
                collected = actor.collect_rollout(acting, length, progress)
                cloner.add_rollout(collected.trajectory, collected.trajectory.extras.pop(LABEL))
                collected.trajectory.first[0] = True  # each goes to the next stream of replay
                trainer.add_rollout(collected._replace(actor=index % stream_count))
                episodes += collected.episodes
                inputs = move_to_cpu(trainer.state.learner.policy.inputs)
                cloner.model = replace_fields(cloner.model, inputs=inputs)
                cloner.fit_policy(math.ceil(update_count / ROLLOUT_COUNT), rng, anneal=False)
        loss = cloner.fit_policy(update_count, rng, anneal=True)
        return cloner.model, IterationResult(episodes, {"train/cloning_loss": loss})

    @contextmanager
    def _open_actor(
        self, settings: Settings, rng: np.random.Generator
    ) -> Iterator[tuple[Actor, DaggerExploration]]:
        env_spec = self.trainer.predictor().env_spec
        options = settings.build_options(EnvOptions, logged=env_spec)
        envs = self.source.open(1, replace(options, env_workers=0, num_actors=0))
        with closing(envs), use_seeded_globals((settings.seed, 8)):
            teacher = Teacher(self.baseline, envs, has_time_left=settings.time_limit == "horizon")
            shape = envs.num_envs, *env_spec.actions.output_shape
            exploration = DaggerExploration(rng, shape, teacher)
            augmentations = self.trainer.state.augmentations
            trackers = [each.make_tracker(envs.num_envs, rng) for each in augmentations]
            returns = settings.build_options(ReturnOptions)
            yield Actor(0, envs, exploration, returns, trackers, None), exploration
