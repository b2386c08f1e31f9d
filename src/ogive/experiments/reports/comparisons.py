"""Comparisons of agents over the tasks on which all of them have finished runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, combinations_with_replacement, product
from typing import Literal

import numpy as np
from jaxtyping import Float

from ogive.evaluation.estimates import Estimate
from ogive.experiments.reports import statistics
from ogive.experiments.reports.atari import get_baseline_scores
from ogive.experiments.reports.groups import Group, ScoreRow, TaskResults, group_by
from ogive.experiments.reports.text import format_list

MAX_PAIRED_AGENTS = 6
"""With more agents than this, only the best is compared with each of the others."""


@dataclass(eq=False)
class GroupComparison:
    tasks: list[TaskResults]
    agents: dict[str, list[Group]]
    """Each agent's group on each task."""

    @property
    def title(self) -> str:
        return format_list(task.name for task in self.tasks)

    @property
    def scale(self) -> Literal["human-normalised", "raw", "normalised"]:
        if get_baseline_scores(self.tasks[0].env):
            return "human-normalised"
        return "raw" if len(self.tasks) == 1 else "normalised"

    @cached_property
    def scores(self) -> dict[str, list[Float[np.ndarray, "_runs"]]]:
        """Each agent's normalized scores, best agent first."""
        baselines = [self._get_baselines(index) for index in range(len(self.tasks))]
        scores = {
            name: [
                (g.scores - low) / (high - low)
                for g, (low, high) in zip(groups, baselines, strict=True)
            ]
            for name, groups in self.agents.items()
        }
        return dict(sorted(scores.items(), key=lambda item: (-statistics.iqm(item[1]), item[0])))

    @cached_property
    def rows(self) -> list[ScoreRow]:
        aggregates = {"IQM": statistics.iqm, "Mean": statistics.mean}
        if len(self.tasks) > 2:
            aggregates["Median"] = statistics.median
        rows = []
        for agent, scores in self.scores.items():
            metrics = {
                name: statistics.estimate_statistic(statistic, scores)
                for name, statistic in aggregates.items()
            }
            rows.append(ScoreRow(agent, metrics, sum(map(len, scores))))
        return rows

    @cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The probability of improvement, for pairs of agents with several runs on every task."""
        replicated = (name for name, scores in self.scores.items() if min(map(len, scores)) > 1)
        pairs = list(combinations(agents := list(replicated), 2))
        if len(agents) > MAX_PAIRED_AGENTS:
            pairs = pairs[: len(agents) - 1]
        return {
            (agent, other): statistics.estimate_improvement(self.scores[agent], self.scores[other])
            for agent, other in pairs
        }

    def _get_baselines(self, index: int) -> tuple[float, float]:
        """Return the scores on task `index` that normalize to 0 and 1."""
        if self.scale != "normalised":
            return get_baseline_scores(self.tasks[index].env) or (0, 1)
        groups = [agent_groups[index] for agent_groups in self.agents.values()]
        lowest = min(curve.values.min() for group in groups for curve in group.curves)
        best = max(group.scores.max() for group in groups)
        return (lowest, best) if lowest < best else (best - max(abs(best), 1), best)


def select_comparisons(tasks: Sequence[TaskResults]) -> list[GroupComparison]:
    """Return the largest comparison, then each that covers a new pair of agents on a task."""
    suites = group_by(tasks, lambda task: get_baseline_scores(task.env) is None)
    candidates = [option for suite in suites for option in _generate_candidates(suite)]
    candidates.sort(
        key=lambda option: (len(option.agents) < 2, -len(option.agents) * len(option.tasks))
    )
    selected: list[GroupComparison] = []
    covered: set[tuple[TaskResults, tuple[str, str]]] = set()
    for option in candidates:
        pairings = set(
            product(option.tasks, combinations_with_replacement(sorted(option.agents), 2))
        )
        if pairings - covered and (len(option.agents) > 1 or option.scale == "human-normalised"):
            selected.append(option)
            covered |= pairings
    return selected


def _generate_candidates(tasks: list[TaskResults]) -> Iterator[GroupComparison]:
    """Yield a comparison for each set of tasks that one agent has, or two agents share."""
    lookup = {(name, task): g for task in tasks for g in task.finished for name in g.names}
    names = sorted({group.names[0] for group in lookup.values()})
    task_sets = dict.fromkeys(
        tuple(task for task in tasks if (name, task) in lookup) for name in names
    )
    pairs = combinations_with_replacement(task_sets, 2)
    for shared in filter(None, dict.fromkeys(tuple(t for t in a if t in b) for a, b in pairs)):
        agents: dict[tuple[Group, ...], str] = {}
        for name in names:
            if all((name, task) in lookup for task in shared):
                agents.setdefault(tuple(lookup[name, task] for task in shared), name)
        yield GroupComparison(list(shared), {name: list(groups) for groups, name in agents.items()})
