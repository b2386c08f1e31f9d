"""The interface by which a feature takes part in the training loop."""

from abc import ABC, abstractmethod

from ogive.training.trainer import IterationResult


class TrainingHook(ABC):
    @abstractmethod
    def check_ready(self) -> None:
        """Raise `OgiveError` if training cannot start. Nothing has been written yet."""

    @abstractmethod
    def prepare_iteration(self, *, is_learning: bool) -> IterationResult | None:
        """Run before each iteration, or instead of it by returning a result.

        `is_learning` is false if the iteration belongs to the forecast phase.
        """

    @abstractmethod
    def finish_call(self) -> None:
        """Run at the end of `learn`, before its last evaluation. It may run twice."""
