"""The on-policy iteration in which the simulator and the learner run in parallel."""

from typing import Any

import numpy as np

from ogive.algorithms.dgae import compute_rollout_log_probs
from ogive.core.trajectory import LOG_PROB, Trajectory
from ogive.training.compiled_learner import compile_with_seed
from ogive.training.on_policy import OnPolicyTrainer
from ogive.training.trainer import IterationResult, TrainerComponents


class OverlappedTrainer(OnPolicyTrainer):
    """Updates on the previous rollout while it collects the next with the pre-update weights.

    The policy lag is always one iteration, so a seed reproduces the run on any number of cores.
    """

    def __init__(self, parts: TrainerComponents, rollout_length: int, max_growth: int) -> None:
        super().__init__(parts, rollout_length, max_growth, rollout=None)

    def _run_iteration(self) -> IterationResult:
        self.finish_update()
        model, policy, metrics = self.state.learner.model, self.state.learner.policy, {}
        previous = self.state.carry["rollout"]
        pending = previous and self._begin_update(Trajectory(**previous))
        try:
            collected = self._collect_rollout(model)
            rollout = collected.trajectory
            policy = self._move_to_cpu(policy)
            log_probs = compile_with_seed(_compute_log_probs, self.settings.precision)(
                policy, rollout, 0
            )
            rollout.extras[LOG_PROB] = np.asarray(log_probs)
        finally:
            if pending:
                pending.wait()
        if pending:
            metrics = self._end_update(pending)
            self.finish_update()
        self._observe_rollout(collected)
        self._update_carry(rollout=rollout._asdict())
        steps = self.steps + int(rollout.valid.sum())
        # Update at once on the first rollout, whose statistics the next one needs, and on the last,
        # which has no later iteration.
        if not self.state.carry["critic_metrics"] or steps >= self.learning_end:
            metrics = self._end_update(self._begin_update(rollout))
            self._update_carry(rollout=None)
        self.replace_state(step=steps)
        return IterationResult(collected.episodes, metrics)


def _compute_log_probs(policy: Any, rollout: Trajectory, _key: Any) -> Any:
    return compute_rollout_log_probs(policy, rollout)
