"""Runs that differ only by seed form a group, and groups on the same problem share a task."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ogive.config.risk import Risk
from ogive.distributions.distribution import Distribution
from ogive.environments.identity import Identity, find_changed_keys
from ogive.evaluation.estimates import Estimate
from ogive.experiments.reports import statistics
from ogive.experiments.reports.atari import get_baseline_scores
from ogive.experiments.reports.log import DISTINCT_KEY, EVALUATION, TRAINING, Curve
from ogive.experiments.reports.logged_runs import NON_LEARNING_SETTINGS, LoggedRun
from ogive.experiments.reports.text import escape_text, format_setting, format_settings, join_words

TASK_SETTINGS = ("env", "env_kwargs", "sticky_actions", "eval_env", "spaces")


class ScoreRow(NamedTuple):
    """A row of a score table, shared by the HTML page, the CSV file and the terminal."""

    agent: str
    figures: dict[str, Estimate]
    """The metrics by name. The first is the IQM."""
    runs: int
    steps: int | None = None
    """The step of the scores, if they share one."""
    planned_steps: int | None = None
    """The step budget, for unfinished runs only."""


@dataclass(eq=False)
class Group:
    """One run for each seed. Either all have finished, or none has."""

    runs: list[LoggedRun]
    metric: str
    variants: list[str]
    names: list[str] = field(default_factory=list)
    """One name for each variant that has these settings. The first is displayed."""

    @property
    def label(self) -> str:
        return self.names[0] + ("" if self.finished else " (unfinished)")

    @property
    def finished(self) -> bool:
        return self.runs[0].finished

    @cached_property
    def settings(self) -> dict[str, Any]:
        return _get_agent_settings(self.runs[0])

    @cached_property
    def curves(self) -> list[Curve]:
        return [run.log.get_curve(self.metric) for run in self.runs]

    @property
    def steps(self) -> int:
        """The step of the scores: the final step, or the last one that every run has scored."""
        if self.finished:
            return self.runs[0].training_steps
        return int(min(curve.steps[-1] for curve in self.curves))

    @cached_property
    def scores(self) -> Float[np.ndarray, "runs"]:
        step = np.inf if self.finished else self.steps
        return np.array([np.interp(step, curve.steps, curve.values) for curve in self.curves])

    @cached_property
    def iqm(self) -> Estimate:
        return statistics.estimate_statistic(statistics.iqm, [self.scores])

    @property
    def distinct_episodes(self) -> int:
        """The minimum count of distinct episodes in any run's last evaluation."""
        return min(int(run.log.last.get(DISTINCT_KEY, len(run.returns))) for run in self.runs)

    def supports_measure(self, measure: str) -> bool:
        """Return whether every run's last evaluation has enough distinct episodes for `measure`."""
        return self.distinct_episodes >= Risk.parse(measure).min_episode_count

    def build_row(self, measures: Iterable[str], baselines: tuple[float, float] | None) -> ScoreRow:
        """`baselines` are the random and human scores. `measures` use the last evaluation."""
        iqm, mean = self.iqm, statistics.estimate_statistic(statistics.mean, [self.scores])
        metrics = {"IQM": iqm, "Mean": mean}
        if baselines:
            random_score, human_score = baselines
            gains = np.array([iqm, iqm.low, iqm.high]) - random_score
            normalized = gains / (human_score - random_score)
            metrics["Human-normalised IQM"] = Estimate(*normalized)
        if self.finished and all(run.returns for run in self.runs):
            for measure in filter(self.supports_measure, measures):
                scores = np.array([Distribution(run.returns).risk(measure) for run in self.runs])
                metrics[f"{measure} IQM"] = statistics.estimate_statistic(statistics.iqm, [scores])
        planned_steps = None if self.finished else self.runs[0].training_steps
        return ScoreRow(self.label, metrics, len(self.runs), self.steps, planned_steps)


@dataclass(eq=False)
class TaskResults:
    """The results on one environment configuration: best group first, unfinished ones last."""

    name: str
    env: str | None
    metric: str
    groups: list[Group]

    @property
    def source(self) -> str:
        return "evaluation" if self.metric == EVALUATION else "training"

    @property
    def finished(self) -> list[Group]:
        return [group for group in self.groups if group.finished]

    @property
    def measures(self) -> list[str]:
        """The risk measures that any agent optimized. Every agent is scored by each."""
        return sorted({group.settings["risk"] for group in self.finished} - {"mean"})

    @cached_property
    def rows(self) -> list[ScoreRow]:
        return [
            group.build_row(self.measures, get_baseline_scores(self.env)) for group in self.groups
        ]


def group_into_tasks(runs: Iterable[LoggedRun]) -> list[TaskResults]:
    """Group `runs` into tasks, and set `left_out` on each run that is excluded."""
    tasks = []
    for name, task_runs in _split_by_problem(runs):
        metric = _select_common_metric(task_runs)
        same_settings = group_by(task_runs, lambda run: _make_key(_get_agent_settings(run)))
        groups = [group for members in same_settings for group in _build_groups(members, metric)]
        groups.sort(key=lambda group: (not group.finished, -group.iqm))
        if groups:
            tasks.append(TaskResults(name, task_runs[0].settings["env"], metric, groups))
    return sorted(tasks, key=lambda task: task.name)


def find_differing_keys(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the keys that have more than one value among the mappings that contain them."""
    values = defaultdict(set)
    for mapping in settings:
        for name, value in mapping.items():
            values[name].add(_make_key(value))
    return [name for name, distinct in values.items() if len(distinct) > 1]


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def _get_agent_settings(run: LoggedRun) -> dict[str, Any]:
    excluded = ("seed", *TASK_SETTINGS, *NON_LEARNING_SETTINGS)
    settings = {name: value for name, value in run.settings.items() if name not in excluded}
    return settings | {"training_steps": run.training_steps}


def _select_common_metric(runs: list[LoggedRun]) -> str:
    """Choose one metric for all of `runs`, as evaluation and training returns are incomparable."""
    if finished := [run for run in runs if run.finished]:
        scored = (run.log.last for run in finished if run.log.last.keys() & {EVALUATION, TRAINING})
        return EVALUATION if all(EVALUATION in last for last in scored) else TRAINING
    return EVALUATION if any(len(run.log.get_curve(EVALUATION).steps) for run in runs) else TRAINING


def _build_groups(runs: list[LoggedRun], metric: str) -> list[Group]:
    by_seed: dict[int, LoggedRun] = {}
    for run in sorted(runs, key=lambda run: (run.seed, -run.log.steps)):
        if not (metric in run.log.last if run.finished else len(run.log.get_curve(metric).steps)):
            run.left_out = "no score" if run.finished else "no score yet"
        elif by_seed.setdefault(run.seed, run) is not run:
            run.left_out = "repeated seed"
    variants = sorted({run.variant for run in runs})
    parts = group_by(by_seed.values(), lambda run: run.finished)
    return [Group(part, metric, variants) for part in parts]


def _split_by_problem(runs: Iterable[LoggedRun]) -> Iterator[tuple[str, list[LoggedRun]]]:
    """Yield the name and the runs of each task."""
    tasks = group_by(runs, lambda run: _make_key([run.settings[name] for name in TASK_SETTINGS]))
    for task_runs in tasks:
        problems: list[tuple[Identity, list[LoggedRun]]] = []
        ambiguous = []
        for run in sorted(task_runs, key=lambda run: -len(run.identity)):
            matches = [pair for pair in problems if not find_changed_keys(pair[0], run.identity)]
            if not matches:
                problems.append((dict(run.identity), [run]))
            elif len(matches) == 1:
                matches[0][0].update(run.identity)
                matches[0][1].append(run)
            else:
                ambiguous.append(run)
        identities = [identity for identity, _ in problems]
        for identity, members in problems:
            changed = (find_changed_keys(identity, other) for other in identities)
            extra = {keys[0]: identity[keys[0]] for keys in changed if keys}
            env = members[0].settings["env"]
            label = env or extra.pop("class", identity.get("class"))
            name = _format_task_name(members[0].settings, label)
            yield join_words(name, format_settings(extra)), members
        for members in group_by(ambiguous, lambda run: _make_key(run.identity)):
            name = _format_task_name(members[0].settings, members[0].settings["env"])
            yield f"{name} (identity unknown, as in {members[0].name})", members


def _format_task_name(settings: Mapping[str, Any], label: str | None) -> str:
    overrides = {name: settings[name] for name in TASK_SETTINGS[2:] if settings[name] is not None}
    kwargs = format_setting(settings["env_kwargs"]) if settings["env_kwargs"] else ""
    return join_words(
        escape_text(label or "Unnamed environment"), kwargs, format_settings(overrides)
    )


def _make_key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
