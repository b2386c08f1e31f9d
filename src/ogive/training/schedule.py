"""The step range of a run's schedules, and the start of its forecast phase."""

import math
from typing import NamedTuple


class TrainingSchedule(NamedTuple):
    """Schedules run from `start` to the forecast phase, or to `total_steps` if that is sooner."""

    automatic: bool
    """Whether `total_steps` came from a call to `learn`, so that a later call may move it."""
    start: int = 0
    begun: int = 0
    end: int = 0
    """The forecast phase is the last fraction of the steps from `begun` to `end`."""

    def extend_to(self, steps: int, stop: int) -> "TrainingSchedule":
        """Extend to `stop`, with progress at most one half so that short calls still learn."""
        return self._replace(start=max(2 * steps - stop, 0))

    def with_end(self, steps: int, end: int) -> "TrainingSchedule":
        """Set `end`. If the schedule had finished, the next forecast phase is of new steps only."""
        return self._replace(begun=steps if end > steps >= self.end else self.begun, end=end)

    def start_forecast_phase(
        self, steps: int, end: int, forecast_fraction: float
    ) -> "TrainingSchedule":
        """Return a schedule whose forecast phase starts at `steps` and lasts until `end`."""
        return self._replace(
            begun=math.floor(end - (end - steps + 1) / forecast_fraction)
            if forecast_fraction
            else self.begun,
            end=end,
        )

    def get_learning_end(self, forecast_fraction: float) -> float:
        return self.end - forecast_fraction * (self.end - self.begun)

    def compute_progress(self, steps: int, until: float) -> float:
        return min((steps - self.start) / max(until - self.start, 1), 1)
