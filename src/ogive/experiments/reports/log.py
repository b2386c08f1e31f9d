"""A reader for a run's logs that tolerates partial writes and corrupt rows."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ogive.core.errors import OgiveError
from ogive.logging.csv_logs import EVALUATION_COLUMNS
from ogive.logging.keys import STEPS, STOPPED
from ogive.logging.run_directory import EVALUATIONS, PROGRESS
from ogive.tables.run_log import RunLog, read_run_log

ELAPSED_KEY, DISTINCT_KEY = "time/time_elapsed", "eval/distinct_episodes"
EVALUATION, TRAINING = "eval/mean_reward", "rollout/ep_rew_mean"

_COLUMNS = (STOPPED, STEPS, ELAPSED_KEY, EVALUATION, TRAINING, DISTINCT_KEY)
_INFO_RE = re.compile(r"(?:eval|rollout)/(?:info/|(?=success_rate$))(.+)")
_MAX_MAGNITUDE = 1e30


class Curve(NamedTuple):
    steps: Float[np.ndarray, "logs"]
    seconds: Float[np.ndarray, "logs"]
    values: Float[np.ndarray, "logs"]


@dataclass(frozen=True)
class ProgressLog:
    rows: dict[int, dict[str, float]]
    """Keyed by step, in ascending order."""
    damaged: list[str]

    @property
    def steps(self) -> int:
        return max(self.rows, default=0)

    @property
    def last(self) -> dict[str, float]:
        return self.rows.get(self.steps, {})

    @property
    def info(self) -> dict[str, float]:
        """The latest value of each `log_info` metric, from evaluation if logged, else training."""
        latest = {name: value for row in self.rows.values() for name, value in row.items()}
        matches = (
            (_INFO_RE.fullmatch(name), latest[name]) for name in sorted(latest, reverse=True)
        )
        return {match[1]: value for match, value in matches if match}

    def get_curve(self, metric: str) -> Curve:
        rows = [
            (row[STEPS], row[ELAPSED_KEY], row[metric])
            for row in self.rows.values()
            if metric in row
        ]
        return Curve(*np.reshape(rows, (-1, 3)).T)


def read_log(directory: Path, checkpointed_rows: int = 0, total_steps: int = 0) -> ProgressLog:
    """Accept an unterminated last line if it is within `checkpointed_rows` or ends the run."""
    path = directory / PROGRESS
    table = read_run_log(path, (STEPS, ELAPSED_KEY), checkpointed_rows)
    log = _parse_progress(path, table)
    if table.has_partial_line and log.steps < total_steps:
        full_log = _parse_progress(path, read_run_log(path, (STEPS, ELAPSED_KEY), math.inf))
        return full_log if full_log.steps >= total_steps else log
    return log


def read_returns(directory: Path, steps: int) -> list[float]:
    """Return the evaluation returns at `steps`, or [] if any may be missing: a tail needs all."""
    table = read_run_log(directory / EVALUATIONS, EVALUATION_COLUMNS, math.inf)
    if table.errors:
        raise OgiveError(table.errors[0])
    pairs = zip(table.get_numbers("steps"), table.get_numbers("r"), strict=True)
    returns = [score for step, score in pairs if step == steps and score is not None]
    is_valid = all(abs(value) < _MAX_MAGNITUDE for value in returns)
    return returns if is_valid and not table.has_partial_line else []


def _parse_progress(path: Path, table: RunLog) -> ProgressLog:
    indices = {
        x: table.columns.index(x) for x in table.columns if x in _COLUMNS or _INFO_RE.fullmatch(x)
    }
    rows: dict[int, dict[str, float]] = {}
    errors = list(table.errors)
    for cells in table.rows:
        raw = {name: cells[index] for name, index in indices.items() if cells[index]}
        if invalid := [name for name, cell in raw.items() if not _is_usable(cell)]:
            errors.append(
                f"{path} has {raw[invalid[0]]!r:.40} for {invalid[0]} at step {raw[STEPS]}."
            )
        else:
            row = {name: float(cell) for name, cell in raw.items()}
            rows.setdefault(int(row[STEPS]), {}).update(row)
    return ProgressLog(dict(sorted(rows.items())), errors)


def _is_usable(cell: str) -> bool:
    with suppress(ValueError):
        return abs(float(cell)) < _MAX_MAGNITUDE
    return False
