"""The offline RL iteration: updates from a dataset, each of which counts as a step."""

from ogive.core.trajectory import Trajectory
from ogive.networks.inference import Inference
from ogive.training.off_policy import OffPolicyTrainer
from ogive.training.trainer import IterationResult


class OfflineTrainer(OffPolicyTrainer):
    def start_collecting(self) -> None:
        """Do nothing: offline training has no environment."""

    @property
    def learning_end(self) -> float:
        """The end of the run: without an environment there is no forecast phase."""
        return self.schedule.end

    def _observe_demonstrations(self, trajectory: Trajectory) -> None:
        super()._observe_demonstrations(trajectory)
        self._update_augmentations(trajectory)

    def _run_iteration(self) -> IterationResult:
        metrics, _ = self._run_update()
        self.replace_state(step=self.steps + self._options.updates_per_call)
        if self.state.augmentations:
            returns = Inference(self._move_to_cpu(self.state.learner.model)).predict_returns
            state, rng = self.state.split_key()
            resampled = tuple(each.resample_budgets(returns, rng) for each in state.augmentations)
            self.replace_state(augmentations=resampled, key=state.key)
        return IterationResult([], metrics | {"train/n_updates": self.state.carry["update_count"]})
