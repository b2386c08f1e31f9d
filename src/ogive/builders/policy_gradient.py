"""PPO, TRPO and A2C."""

import dataclasses
import math

from ogive.actors.pool import LockstepPool
from ogive.algorithms.a2c import A2c
from ogive.algorithms.base import Learner
from ogive.algorithms.dgae import Dgae
from ogive.algorithms.ppo import Ppo
from ogive.algorithms.trpo import Trpo
from ogive.builders.base import Builder
from ogive.builders.sizes import IterationMemory
from ogive.config.algorithms import ALGORITHMS
from ogive.config.families import PolicyGradientSettings
from ogive.networks.models import StochasticActorCritic
from ogive.replay.rollout_buffer import RolloutBuffer
from ogive.replay.sequences import SequenceRollout
from ogive.training.on_policy import OnPolicyTrainer
from ogive.training.overlapped import OverlappedTrainer
from ogive.training.trainer import Trainer, TrainerComponents

LEARNERS: dict[str | None, type[Learner]] = {"clipped": Ppo, "trust-region": Trpo, "single": A2c}
MAX_GROWTH, MAX_GROWN_BYTES = 3, 2**28
"""A rollout grows by a factor of at most `MAX_GROWTH` squared, and up to `MAX_GROWN_BYTES`."""


class PolicyGradientBuilder(Builder[PolicyGradientSettings]):
    model_class = StochasticActorCritic
    pool_class = LockstepPool

    def build_learner(self) -> Learner:
        settings, optimizer = self.settings, self._make_optimizer()
        learner_class = LEARNERS[ALGORITHMS[settings.algo].policy_step]
        if learner_class is A2c:  # momentum would come from the rollouts of older policies
            optimizer = dataclasses.replace(optimizer, momentum=0.0)
        dgae = settings.build_options(
            Dgae, optimizer=self._make_optimizer(settings.critic_learning_rate)
        )
        return settings.build_options(learner_class, dgae=dgae, optimizer=optimizer)

    def build_data_source(self) -> RolloutBuffer:
        settings = self.settings
        buffer_class = SequenceRollout if settings.memory else RolloutBuffer
        return settings.build_options(buffer_class, usual_steps=self._rollout_steps)

    def _make_trainer(self, parts: TrainerComponents) -> Trainer:
        size, growth = IterationMemory(self.env_spec, self._make_network_options()), 1
        if self.settings.grow_rollouts:
            max_factor = MAX_GROWN_BYTES // (
                self._rollout_steps * size.compute_step_bytes(_count_floats_per_step(size))
            )
            growth = min(max(math.isqrt(max_factor), 1), MAX_GROWTH)
        trainer_class = OverlappedTrainer if self.settings.overlap else OnPolicyTrainer
        return trainer_class(parts, self.settings.rollout_length, growth)

    def _check_memory(self, size: IterationMemory) -> None:
        batch_size = min(self.settings.batch_size, self._rollout_steps)
        size.check_available(
            self._rollout_steps, _count_floats_per_step(size), batch_size, 0, "rollout_steps"
        )

    @property
    def _rollout_steps(self) -> int:
        return self.settings.rollout_length * self.settings.streams


def _count_floats_per_step(size: IterationMemory) -> int:
    """Targets are computed for the whole rollout at once, and sampling compares all atom pairs."""
    return size.atoms**2 + 2 * size.forwards
