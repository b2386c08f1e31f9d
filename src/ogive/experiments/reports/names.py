"""Group names, which distinguish groups within a task and match them across tasks."""

from collections.abc import Sequence
from statistics import multimode
from typing import NamedTuple

from ogive.experiments.reports.groups import Group, TaskResults, find_differing_keys, group_by
from ogive.experiments.reports.text import format_settings, join_words

MAX_SETTINGS = 3
_PRIMARY_SETTINGS = ("preset", "head", "risk_scope", "encoder")
"""Settings that imply others, and so are preferred in a name."""


class _Entry(NamedTuple):
    task: TaskResults
    group: Group
    stem: str
    """The algorithm and variant, plus the objective and step count where those differ."""


def name_groups(tasks: Sequence[TaskResults]) -> None:
    entries = []
    has_risk = any(group.settings["risk"] != "mean" for task in tasks for group in task.groups)
    for task in tasks:
        for peers in group_by(task.groups, _format_objective):
            finished = [group for group in peers if group.finished]
            runs = (run for group in finished or peers for run in group.runs)
            modal_steps = max(multimode(run.training_steps for run in runs))
            for group in peers:
                algo, steps = group.settings["algo"], group.settings["training_steps"]
                objective = _format_objective(group) if has_risk else ""
                steps_suffix = "" if steps == modal_steps else f"({steps:,} steps)"
                stems = (
                    join_words(
                        algo, variant, "" if objective in variant else objective, steps_suffix
                    )
                    for variant in group.variants
                )
                entries += [_Entry(task, group, stem) for stem in stems]
    group_by_name: dict[tuple[TaskResults, str], Group] = {}
    for same_stem in group_by(entries, lambda entry: entry.stem):
        keys, has_more = _find_distinguishing_settings(same_stem)
        for task, group, stem in same_stem:
            name = join_words(
                stem, format_settings({key: group.settings[key] for key in keys}), "…" * has_more
            )
            # A variant's name may collide with a name generated from other runs' settings.
            while group_by_name.setdefault((task, name), group).settings != group.settings:
                name += "′"
            group.names.append(name)


def _format_objective(group: Group) -> str:
    return format_settings({"risk": group.settings["risk"]})


def _find_distinguishing_settings(entries: list[_Entry]) -> tuple[list[str], bool]:
    """Return enough settings to distinguish `entries` on each task, and whether more differ."""
    by_task = group_by(entries, lambda entry: entry.task)
    varying = (
        name
        for part in by_task
        for name in find_differing_keys(entry.group.settings for entry in part)
    )
    names = sorted(dict.fromkeys(varying), key=lambda name: name not in _PRIMARY_SETTINGS)
    if len(names) <= MAX_SETTINGS:
        return names, False

    def count_distinct(keys: list[str]) -> int:
        return len(
            {(task, *(repr(group.settings[name]) for name in keys)) for task, group, _ in entries}
        )

    selected: list[str] = []
    for name in names:
        if count_distinct([*selected, name]) > count_distinct(selected):
            selected.append(name)
    return selected, len(selected) < len(names)
