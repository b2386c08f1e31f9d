"""The off-policy iteration: actors fill the replay buffer while the learner samples from it."""

import threading
import time
from collections import defaultdict
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ogive.actors.actor import RolloutResult
from ogive.core.trajectory import Trajectory, compute_returns_to_go
from ogive.environments.augmentations import StateAugmentation
from ogive.training.schedule import TrainingSchedule
from ogive.training.trainer import IterationResult, SampledBatch, Trainer, TrainerComponents


@dataclass(frozen=True)
class OffPolicyOptions:
    rollout_length: int
    num_actors: int
    samples_by_priority: bool
    learning_starts: int
    train_freq: int
    gradient_steps: int
    updates_per_call: int
    pretrain_updates: int
    target_update_interval: int
    polyak: float


class OffPolicyTrainer(Trainer):
    """Each iteration runs the updates that are pending from earlier steps, while it collects.

    This keeps the replay ratio whichever side is slower. The two sides share no state until both
    have finished, so a lock-step run is reproducible.
    """

    def __init__(self, parts: TrainerComponents, options: OffPolicyOptions) -> None:
        # `pending_work` is the pending update count times `train_freq`, which keeps it an integer.
        counts = ("stored_steps", "pending_work", "update_count", "pretraining_updates")
        super().__init__(parts, options.rollout_length, **dict.fromkeys(counts, 0))
        self._options, self._learn = options, self._learner.update
        if parts.learner.has_actor:
            self._learn = partial(self._learner.update_concurrently, self._threads)
        self._timing_totals: dict[str, float] = defaultdict(float)

    def initialize_state(
        self,
        steps: int,
        schedule: TrainingSchedule,
        saved: dict[str, Any] | None,
        augmentations: tuple[StateAugmentation, ...],
    ) -> None:
        super().initialize_state(steps, schedule, saved, augmentations)
        pretraining = self._options.pretrain_updates
        self._update_carry(
            pretraining_updates=min(self.state.carry["pretraining_updates"], pretraining)
        )
        for trajectory in self._data.preload_demonstrations():
            self._observe_demonstrations(trajectory)
            self._update_carry(pretraining_updates=pretraining)
        self._publish_predictor()

    def _observe_demonstrations(self, episodes: Trajectory) -> None:
        rewards = self.state.rewards.update_statistics(episodes, actor=-1)
        learner_rewards = rewards(episodes.reward, episodes.terminated)[:, 0]
        is_last = np.roll(episodes.first[:, 0], -1)
        returns = compute_returns_to_go(learner_rewards, self.settings.gamma, is_last)
        learner = self._update_statistics(self.state.learner, episodes)
        self.replace_state(rewards=rewards.extend_range(returns), learner=learner)

    def _run_iteration(self) -> IterationResult:
        if self.state.carry["pretraining_updates"] > 0:
            metrics, _ = self._run_update()
            self._add_counts(pretraining_updates=-self._options.updates_per_call)
            return IterationResult([], metrics)
        if self.has_backlog:
            metrics, _ = self._run_update()
            self._add_counts(pending_work=-self._call_work)
            return IterationResult([], metrics)
        model, collected, stop_event = self.state.learner.model, None, threading.Event()
        update_future = self._threads.submit(self._run_pending_updates, stop_event)
        try:
            collected = self._collect_rollout(model, needs_critic=self._options.samples_by_priority)
            wait([update_future])
        finally:
            # Even on an exception, stop the learner and store what the actor collected.
            stop_event.set()
            wait([update_future])
            if collected:
                self.add_rollout(collected)
        metrics = update_future.result() | {"train/n_updates": self.state.carry["update_count"]}
        return IterationResult(collected.episodes, metrics | collected.metrics)

    @property
    def has_backlog(self) -> bool:
        rollout_work = self._rollout_length * self.settings.num_envs * self._options.gradient_steps
        return self.state.carry["pending_work"] > 2 * rollout_work + self._call_work

    @property
    def _call_work(self) -> int:
        return self._options.updates_per_call * self._options.train_freq

    def get_timings(self) -> dict[str, float]:
        totals, self._timing_totals = self._timing_totals, defaultdict(float)
        timings = super().get_timings()
        if totals["steps"]:
            actor_count = max(self._options.num_actors, 1)
            timings["time/actors_fps"] = actor_count * totals["steps"] / totals["acting"]
        if totals["updates"]:
            steps = totals["updates"] * self._options.train_freq / self._options.gradient_steps
            timings["time/learner_fps"] = steps / totals["learning"]
        return timings

    def add_rollout(self, collected: RolloutResult) -> None:
        """Also store the rollout, and add its updates to those that are pending."""
        options, valid = self._options, collected.trajectory.valid
        self._data.add(collected.trajectory, collected.actor * valid.shape[1])
        steps = int(valid.sum())
        self._record_timings(steps=steps, acting=collected.seconds)
        self._add_counts(stored_steps=steps)
        steps_after_warmup = min(
            steps, max(self.state.carry["stored_steps"] - options.learning_starts, 0)
        )
        self._add_counts(pending_work=steps_after_warmup * options.gradient_steps)
        super().add_rollout(collected)

    def _run_pending_updates(self, stop_event: threading.Event) -> dict[str, float]:
        cost, prefetched = self._call_work, None
        metrics: dict[str, float] = {}
        while (
            self.state.carry["pending_work"] >= cost and len(self._data) and not stop_event.is_set()
        ):
            metrics, prefetched = self._run_update(
                prefetched, prefetch=self.state.carry["pending_work"] >= 2 * cost
            )
            self._add_counts(pending_work=-cost)
        return metrics

    def _run_update(
        self, sampled: SampledBatch | None = None, *, prefetch: bool = False
    ) -> tuple[dict[str, float], SampledBatch | None]:
        """Run one compiled update call. With `prefetch`, sample the next batch while it runs."""
        updates, start_time = self._options.updates_per_call, time.perf_counter()
        self._fix_return_offset()
        batch, slots, seed = sampled or self._sample_batch()
        schedule = self._make_schedule(self._compute_polyak_rate())
        state, errors, raw_metrics = self._learn(self.state.learner, batch, schedule, seed)
        prefetched = self._sample_batch() if prefetch else None
        metrics = self._commit_update(state, raw_metrics)
        if errors is not None:
            self._data.update_priorities(slots, np.asarray(errors), metrics["train/return_scale"])
        self._add_counts(update_count=updates)
        self._record_timings(updates=updates, learning=time.perf_counter() - start_time)
        return metrics, prefetched

    def _add_counts(self, **increments: int) -> None:
        self._update_carry(**{name: self.state.carry[name] + n for name, n in increments.items()})

    def _record_timings(self, **increments: float) -> None:
        for name, increment in increments.items():
            self._timing_totals[name] += increment

    def _compute_polyak_rate(self) -> np.float32:
        """Return the next call's target network update rate: at most one update per interval."""
        options, update_count = self._options, self.state.carry["update_count"]
        updates = options.updates_per_call
        interval = options.target_update_interval * options.gradient_steps
        before, after = (
            count * options.train_freq // interval
            for count in (update_count, update_count + updates)
        )
        target_update_count = (
            updates if options.target_update_interval == 1 else min(after - before, updates)
        )
        return np.float32(1 - (1 - options.polyak) ** target_update_count)
