"""The on-policy iteration: collect a rollout, then update on it."""

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax

from ogive.algorithms.base import CriticUpdate, LearnerState
from ogive.core.trajectory import Trajectory
from ogive.networks.heads.base import Metrics
from ogive.networks.models import Model
from ogive.training.compiled_learner import NONFINITE_WEIGHTS
from ogive.training.trainer import IterationResult, Trainer, TrainerComponents

STEPS_BEFORE_GROWTH, MIN_ITERATIONS = 200_000, 100


class PendingUpdate(NamedTuple):
    metrics: Metrics
    policy: Future[tuple[LearnerState, Metrics]]
    critic: Future[CriticUpdate]

    def wait(self) -> None:
        wait([self.policy])
        wait([self.critic])


class OnPolicyTrainer(Trainer):
    """The critic update overlaps the next rollout, so its metrics lag by one iteration."""

    def __init__(
        self, parts: TrainerComponents, rollout_length: int, max_growth: int, **carry: Any
    ) -> None:
        super().__init__(parts, rollout_length, critic_metrics={}, **carry)
        self._max_growth = max_growth
        self._critic_future: Future[CriticUpdate] | None = None

    def _run_iteration(self) -> IterationResult:
        if (
            self.state.augmentations or self.settings.memory
        ):  # otherwise acting never reads the critic
            self.finish_update()
        collected = self._collect_rollout(self.state.learner.model)
        self.finish_update()
        self._observe_rollout(collected)
        metrics = self._end_update(self._begin_update(collected.trajectory))
        self.replace_state(step=self.steps + int(collected.trajectory.valid.sum()))
        return IterationResult(collected.episodes, metrics)

    def _begin_update(self, rollout: Trajectory) -> PendingUpdate:
        self._data.add(rollout)
        self._fix_return_offset()
        schedule = self._make_schedule()
        batch, _, seed = self._sample_batch()
        state, samples, metrics = self._learner.prepare(self.state.learner, batch, schedule, seed)
        arguments = self._update_statistics(state, rollout), samples, schedule
        critic = self._threads.submit(
            _call_blocking, self._learner.update_critic, *arguments, seed ^ 1
        )
        policy = self._threads.submit(
            _call_blocking, self._learner.update_policy, *arguments, ~seed
        )
        return PendingUpdate(metrics, policy, critic)

    def _end_update(self, pending: PendingUpdate) -> dict[str, float]:
        """Wait for the policy update, and leave the critic update running."""
        state, metrics = pending.policy.result()
        policy_metrics = self._commit_update(state, pending.metrics | metrics)
        self._critic_future = pending.critic
        if not self.state.carry["critic_metrics"]:  # so that the first log row has every column
            self.finish_update()
        return self.state.carry["critic_metrics"] | policy_metrics

    def finish_update(self) -> None:
        if self._critic_future is None:
            return
        wait([self._critic_future])  # if interrupted, the future is kept for the next call
        critic_future, self._critic_future = self._critic_future, None
        critic_update = critic_future.result()
        metrics = self._commit_update(
            critic_update.apply_to(self.state.learner), critic_update.metrics
        )
        self._update_carry(critic_metrics=metrics)
        self._publish_predictor()

    @property
    def _rollout_length(self) -> int:
        """The rollout length. Long runs use fewer, longer rollouts, which cover rare outcomes."""
        min_steps = max(
            STEPS_BEFORE_GROWTH, MIN_ITERATIONS * self._base_rollout_length * self.settings.streams
        )
        growth = math.isqrt((self.schedule.end - self.schedule.begun) // min_steps)
        return self._base_rollout_length * min(max(growth, 1), self._max_growth) ** 2

    def _make_model_getter(self) -> Callable[[], Model]:
        state, critic_future = self.state.learner, self._critic_future

        def get_model() -> Model:
            if critic_future is None or critic_future.result().metrics[NONFINITE_WEIGHTS] != 0:
                return state.model
            return critic_future.result().apply_to(state).model

        return get_model


def _call_blocking(call: Callable[..., Any], *arguments: Any) -> Any:
    return jax.block_until_ready(call(*arguments))
