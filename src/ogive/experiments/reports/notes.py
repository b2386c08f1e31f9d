"""Caveats that a reader needs to interpret a report's metrics."""

from collections.abc import Iterator, Sequence

import numpy as np

from ogive.config.risk import Risk
from ogive.distributions.distribution import Distribution
from ogive.evaluation.estimates import estimate_with_interval
from ogive.evaluation.repeats import describe_repeats
from ogive.experiments.reports.comparisons import GroupComparison
from ogive.experiments.reports.groups import TaskResults, find_differing_keys, group_by
from ogive.experiments.reports.log import EVALUATION, TRAINING
from ogive.experiments.reports.logged_runs import NON_LEARNING_SETTINGS, LoggedRun
from ogive.experiments.reports.text import format_count, format_interval, format_list

MIN_SEEDS = 5


def describe_runs(runs: Sequence[LoggedRun]) -> Iterator[str]:
    for matching in group_by((run for run in runs if run.left_out), lambda run: run.left_out):
        yield f"Left out ({matching[0].left_out}): {format_list(run.name for run in matching)}."
    if unfinished := [run.name for run in runs if not (run.finished or run.left_out)]:
        yield (
            f"{format_count(len(unfinished), 'unfinished run')}, still training or stopped, "
            f"shown apart and in no comparison: {format_list(unfinished)}."
        )
    yield from describe_errors("In", [(run.name, error) for run in runs for error in run.errors])


def describe_errors(prefix: str, errors: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield a note for each distinct error in `errors`, which are (directory, error) pairs."""
    for matching in group_by(errors, lambda pair: pair[1]):
        yield f"{prefix} {format_list(name for name, _ in matching)}: {matching[0][1]}"


def describe_tasks(tasks: Sequence[TaskResults]) -> Iterator[str]:
    groups = {f"{g.label} on {task.name}": g for task in tasks for g in task.groups}
    if sizes := {name: len(g.runs) for name, g in groups.items() if len(g.runs) < MIN_SEEDS}:
        counts = " to ".join(map(str, sorted({min(sizes.values()), max(sizes.values())})))
        names = "every group" if len(sizes) == len(groups) > 1 else format_list(sizes)
        yield (
            f"Too few seeds ({counts}) for {names}. With fewer than {MIN_SEEDS}, intervals are "
            "wide and a ranking may be noise."
        ) + " One seed gives no interval and no probability of improvement." * (1 in sizes.values())
    for task in tasks:
        yield from _generate_task_notes(task)
    for name, group in groups.items():
        if len(group.names) > 1:
            aliases = format_list(group.names[1:])
            yield f"{name} also stands for {aliases}: the settings are the same."
    varied = {
        name: find_differing_keys(
            {key: run.settings.get(key) for key in NON_LEARNING_SETTINGS} for run in group.runs
        )
        for name, group in groups.items()
    }
    if keys := [key for varied_keys in varied.values() for key in varied_keys]:
        yield (
            f"The runs of {format_list(name for name in varied if varied[name])} differ in "
            f"{format_list(keys, len(keys))}. They are pooled, as those do not affect learning."
        )
    if labels := [name for name, group in groups.items() if group.settings["risk"] != "mean"]:
        names = format_list(labels)
        yield f"Scores are mean returns, but these trained for a risk measure: {names}."


def describe_comparisons(comparisons: Sequence[GroupComparison]) -> Iterator[str]:
    for comparison in comparisons:
        varied = {
            name: find_differing_keys(g.settings for g in groups)
            for name, groups in comparison.agents.items()
        }
        differences = [f"{name} in {format_list(keys)}" for name, keys in varied.items() if keys]
        if differences:
            names = format_list(differences, separator="; ")
            yield f"Across {comparison.title}, an agent's own settings differ: {names}."
        candidates = (g for task in comparison.tasks for g in task.finished)
        used = {group for groups in comparison.agents.values() for group in groups}
        if absent := [group.label for group in candidates if group not in used]:
            names = format_list(absent)
            yield f"Not finished on all of {comparison.title}, so not in that comparison: {names}."


def _generate_task_notes(task: TaskResults) -> Iterator[str]:
    lengths = sorted({group.settings["training_steps"] for group in task.groups})
    if len(lengths) > 1:
        steps = format_list((f"{item:,}" for item in lengths), separator=" and ")
        yield (
            f"Runs on {task.name} differ in length: {steps} steps. They are never pooled, and a "
            "comparison between them favors the longer."
        )
    if task.metric == TRAINING:
        runs = (run for group in task.finished or task.groups for run in group.runs)
        unevaluated = format_list(run.name for run in runs if EVALUATION not in run.log.last)
        yield (
            f"All scores on {task.name} are training returns, exploration included, as there is "
            f"no evaluation in {unevaluated or 'a run that is left out'}."
        )
    evaluated = [group for group in task.finished if all(run.returns for run in group.runs)]
    scores = []
    for group in evaluated:
        episode_count = min(len(run.returns) for run in group.runs)
        if note := describe_repeats(group.distinct_episodes, episode_count):
            yield f"In the last evaluation of {group.label} on {task.name}: {note}"
        elif len(group.runs) == 1 and episode_count > 1:
            mean = estimate_with_interval(Distribution.mean, np.array(group.runs[0].returns))
            scores.append(f"{group.label}, {format_interval(mean)} over {episode_count:,} episodes")
    if scores:
        yield (
            f"On {task.name}, a score of one seed is of that agent alone, and its mean return has "
            f"this 95% interval: {format_list(scores, separator='; ')}."
        )
    for measure in task.measures:
        if sparse := [group for group in evaluated if not group.supports_measure(measure)]:
            min_episodes = Risk.parse(measure).min_episode_count
            yield (
                f"{measure} on {task.name} is left out for {format_list(g.label for g in sparse)}: "
                f"it needs {min_episodes:,} distinct evaluation episodes, and a run has "
                f"{min(item.distinct_episodes for item in sparse):,}. `ogive compare` runs more."
            )
    if any(run.settings["spaces"] for group in task.groups for run in group.runs):
        yield f"{task.name} had no id, so runs with the same spaces are taken to share it."
