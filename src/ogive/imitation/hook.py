"""A run with a baseline: clone it, fit the critic, fine-tune, and deploy the best snapshot."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ogive.checkpoints.arrays import flatten_pytree, restore_pytree
from ogive.core.errors import OgiveError
from ogive.datasets.source import LogSource
from ogive.environments.rollout import EndlessEpisodeError
from ogive.environments.source import EnvSource
from ogive.evaluation.callable_policy import CallablePolicy
from ogive.evaluation.episodes import get_predictor, resolve_env_options
from ogive.evaluation.estimates import estimate_difference
from ogive.evaluation.evaluate import Evaluation, evaluate_runner, make_runner
from ogive.imitation.dagger import Dagger
from ogive.imitation.record import CLONE, LATEST, MIDDLE, PREVIOUS, BaselineRecord
from ogive.networks.models import Model
from ogive.training.hooks import TrainingHook
from ogive.training.trainer import IterationResult, Trainer

MAX_CLONING_FRACTION, MIN_CLONING_STEPS = 0.4, 500
WARMUP_FRACTION, ANCHORED_FRACTION = 0.025, 0.25
"""The fractions of the run in which only the critic learns, and in which the clone attracts."""
ANCHOR_WEIGHT = 0.1
"""The weight of the distance from the clone in the policy's loss, when fine-tuning starts."""
EVALUATION_FRACTION, MIN_EVALUATION_STEPS = 0.03, 20_000
"""A policy's evaluation takes this fraction of the run's steps, or up to the minimum if larger."""
MIN_EPISODES, MAX_EPISODES = 20, 4000


@dataclass
class BaselineHook(TrainingHook):
    """`baseline` is needed only until it has been cloned and evaluated."""

    record: BaselineRecord
    baseline: Any
    trainer: Trainer
    source: EnvSource
    eval_source: EnvSource

    def __post_init__(self) -> None:
        self._needs_baseline_returns = "baseline" not in self.record.evaluations
        self._needs_comparison = "agent" not in self.record.evaluations

    def check_ready(self) -> None:
        if self.record.cloned_at is None and self.baseline is None:
            raise OgiveError(
                "This run has not yet cloned its baseline, and a checkpoint holds no code. Give it "
                "again, as baseline= or --baseline module:function."
            )

    def prepare_iteration(self, *, is_learning: bool) -> IterationResult | None:
        record, trainer, self._needs_comparison = self.record, self.trainer, True
        record.evaluations = _without(record.evaluations, "agent")
        if record.cloned_at is None:
            return self._clone_baseline()
        self._evaluate_baseline()
        if not is_learning:
            self._deploy_best_snapshot()
            return None
        if record.deployed == LATEST:
            record.snapshots = record.snapshots | {PREVIOUS: record.snapshots[LATEST]}
        elif record.deployed:
            trainer.replace_model(self._load_snapshot(LATEST))
        record.deployed, record.snapshots = None, _without(record.snapshots, LATEST)
        if trainer.steps >= record.warm_until:
            if CLONE not in record.snapshots:
                self._take_snapshot(CLONE)
            is_halfway = 2 * trainer.steps >= record.warm_until + trainer.learning_end
            if is_halfway and MIDDLE not in record.snapshots:
                self._take_snapshot(MIDDLE)
        trainer.set_anchor_weight(self._compute_anchor_weight())
        return None

    def finish_call(self) -> None:
        """Deploy the best snapshot, and evaluate it on episodes that took no part in the choice."""
        record, is_needed, self._needs_comparison = self.record, self._needs_comparison, False
        if record.cloned_at is None or not is_needed:
            return
        self._deploy_best_snapshot()
        self._evaluate_baseline()
        if baseline := record.evaluations.get("baseline"):
            policy, episodes = self.trainer.predictor(), len(baseline["returns"])
            if result := self._evaluate(policy, episodes, record.test_seed):
                record.set_evaluation("agent", result)

    def _clone_baseline(self) -> IterationResult:
        record, trainer = self.record, self.trainer
        max_steps = max(int(MAX_CLONING_FRACTION * self._run_steps), MIN_CLONING_STEPS)
        steps = min(trainer.settings.cloning_steps, max_steps)
        with self._pause_collector():
            clone, result = Dagger(self.baseline, self.source, trainer).clone_baseline(steps)
        self._evaluate_baseline()
        trainer.start_from_clone(clone)
        record.cloned_at = trainer.steps
        record.warm_until = trainer.steps + math.ceil(
            max(steps / 4, WARMUP_FRACTION * self._run_steps)
        )
        record.anchored_until = record.warm_until + int(ANCHORED_FRACTION * self._run_steps)
        return result

    def _evaluate_baseline(self) -> None:
        """Store the baseline's test returns, if they are missing and it is available."""
        if not self._needs_baseline_returns or self.baseline is None:
            return
        record, self._needs_baseline_returns = self.record, False
        record.test_seed = self._make_seed(1)
        try:
            result = self._evaluate_within_budget(self.baseline, record.test_seed)
        except OgiveError:
            raise
        except Exception as error:
            raise OgiveError(f"Evaluating the baseline raised {error!r}.") from error
        if result:
            record.set_evaluation("baseline", result)
            record.is_paired = self.eval_source.seeds_each_episode

    def _compute_anchor_weight(self) -> float:
        record, steps = self.record, self.trainer.steps
        if steps < record.warm_until:
            return 1.0
        remaining = max(record.anchored_until - steps, 0)
        return ANCHOR_WEIGHT * (remaining / max(record.anchored_until - record.warm_until, 1)) ** 2

    def _take_snapshot(self, name: str) -> None:
        self.trainer.finish_update()
        state = self.trainer.state.learner
        model = state.model.replace_policy(state.anchor) if name == CLONE else state.model
        self.record.snapshots = self.record.snapshots | {name: flatten_pytree(model)}

    def _load_snapshot(self, name: str) -> Model:
        return restore_pytree(self.trainer.state.learner.model, self.record.snapshots[name])

    def _deploy_best_snapshot(self) -> None:
        record, trainer = self.record, self.trainer
        if record.deployed:
            return
        while trainer.has_backlog:  # the updates for the cloning steps
            trainer.set_anchor_weight(1)
            trainer.run_iteration()
        is_warm = CLONE in record.snapshots
        for name in [LATEST] if is_warm else [LATEST, CLONE]:
            self._take_snapshot(name)
        try:
            if (best := self._select_snapshot()) != LATEST:
                trainer.replace_model(self._load_snapshot(best))
            record.deployed = best
        finally:
            record.snapshots = record.snapshots if is_warm else _without(record.snapshots, CLONE)

    def _select_snapshot(self) -> str:
        """Compare the snapshots on the same episodes. The clone wins within noise."""
        seed, measure = self._make_seed(0), self.trainer.settings.risk

        def load_predictor(name: str) -> Any:
            return self.trainer.make_predictor(self._load_snapshot(name))

        if (clone := self._evaluate_within_budget(load_predictor(CLONE), seed)) is None:
            return LATEST
        gains = {CLONE: 0.0}
        for name in sorted(self.record.snapshots.keys() - {CLONE}):
            if result := self._evaluate(load_predictor(name), len(clone.returns), seed):
                gain = estimate_difference(
                    lambda z: z.risk(measure), result.returns, clone.returns, clone.clusters
                )
                # The 95% interval is about four standard errors wide.
                if not gain.has_interval or gain > (gain.high - gain.low) / 4:
                    gains[name] = gain
        return max(gains, key=gains.__getitem__)

    def _evaluate_within_budget(self, policy: Any, seed: int) -> Evaluation | None:
        """Evaluate `policy` on as many episodes as the budget in steps allows."""
        run_steps, measure = self._run_steps, self.trainer.settings.measure
        budget = max(EVALUATION_FRACTION * run_steps, min(run_steps, MIN_EVALUATION_STEPS))
        if (pilot := self._evaluate(policy, 2, seed)) is None:
            return None
        min_count = max(MIN_EPISODES, measure.min_episode_count)
        episodes = max(int(min(budget / pilot.lengths.mean(), MAX_EPISODES)), min_count)
        return self._evaluate(policy, episodes, seed)

    def _evaluate(self, policy: Any, episodes: int, seed: int) -> Evaluation | None:
        """Return the evaluation of `policy`, or None with a warning if an episode never ends."""
        own_options = self.trainer.predictor().env_options
        options = resolve_env_options(own_options, self.eval_source, None)
        runner = make_runner(policy, self.eval_source, episodes, seed, None, options)
        with self._pause_collector():
            try:
                return evaluate_runner(runner)
            except EndlessEpisodeError as error:
                warnings.warn(f"{error} This policy is left out of the comparison.", stacklevel=2)
                return None

    @contextmanager
    def _pause_collector(self) -> Iterator[None]:
        """Take the environment from the collector, if it is the user's only instance."""
        if self.source.is_instance:
            self.trainer.collector.pause()
        yield
        if self.source.is_instance:
            self.trainer.start_collecting()

    def _make_seed(self, stream: int) -> int:
        return int(
            np.random.SeedSequence([self.trainer.settings.seed, 9, stream]).generate_state(1)[0]
        )

    @property
    def _run_steps(self) -> int:
        return self.trainer.schedule.end


def check_baseline(baseline: Any, record: BaselineRecord | None, source: EnvSource) -> None:
    """Raise unless `baseline` is a policy, and a run with `record` on `source` can use one."""
    if isinstance(source, LogSource):
        raise OgiveError("baseline= needs a simulator to run in, and env is a dataset.")
    if record is None:
        raise OgiveError(
            "baseline= is where a new agent starts, and this one has started already. To compare "
            "the two, use ogive.compare."
        )
    if get_predictor(baseline) is None:
        CallablePolicy(baseline, deterministic=True)


def _without(entries: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key != name}
