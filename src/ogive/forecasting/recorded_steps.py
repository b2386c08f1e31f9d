"""Computes each step's return from the interleaved steps of many environments."""

import math

import numpy as np

from ogive.core.trajectory import compute_returns_to_go
from ogive.evaluation.outcomes import Outcomes, StepColumns
from ogive.forecasting.fitting import TruncationBootstraps

RECORD_PARTS = "steps", "kept", "finals"
"""All steps; the summaries of the retained steps; and those of the states at truncations."""
STEP_COLUMNS = "stream", "reward", "terminated", "ended", "kept", "final"
"""Per step. `stream` is one environment of one actor; `final` indexes the finals, or is -1."""
SPAN_HORIZONS = 5


def compute_decorrelation_span(gamma: float) -> float:
    """Return the number of steps after which returns under `gamma` are nearly uncorrelated."""
    return math.inf if gamma == 1 else math.ceil(SPAN_HORIZONS / (1 - gamma))


def compute_outcomes(
    parts: dict[str, StepColumns], gamma: float
) -> tuple[Outcomes, TruncationBootstraps, int]:
    """Return the retained steps, their truncation states, and the count of completed episodes.

    A long episode counts as a new one every `compute_decorrelation_span(gamma)` steps.
    """
    steps = parts["steps"]
    order = np.argsort(steps["stream"], kind="stable")
    _, reward, terminated, ended, sampled, final = (steps[name][order] for name in STEP_COLUMNS)
    rows, ends = np.arange(len(order)), terminated | (final >= 0)
    starts = np.roll(ended | (final >= 0), 1)
    end, time = rows[ends][np.cumsum(ends) - ends], rows - rows[starts][np.cumsum(starts) - 1]
    discount = ~terminated[end] * gamma ** (1.0 + end - rows)
    span = min(compute_decorrelation_span(gamma), len(order) + 1)
    _, episode = np.unique(np.cumsum(time % span == 0)[sampled], return_inverse=True)
    summary_rows = (np.cumsum(steps["kept"]) - 1)[order][sampled]
    summaries = {name: column[summary_rows] for name, column in parts["kept"].items()}
    returns = compute_returns_to_go(reward, gamma, ends)
    data = Outcomes(episode, time[sampled], summaries, returns[sampled], discount[sampled])
    completed = ended | (time % span == span - 1)
    truncations = TruncationBootstraps(parts["finals"], np.maximum(final[end][sampled], 0))
    return data, truncations, int(completed.sum())
