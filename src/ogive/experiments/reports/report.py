"""The contents of a report, independent of the output format."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ogive.core.errors import OgiveError
from ogive.experiments.reports import notes
from ogive.experiments.reports.agent_selection import RolloutOptions
from ogive.experiments.reports.baselines import BaselineComparison, compare_with_baselines
from ogive.experiments.reports.calibration import CalibratedRun, calibrate_groups
from ogive.experiments.reports.comparisons import GroupComparison, select_comparisons
from ogive.experiments.reports.groups import Group, TaskResults, group_into_tasks
from ogive.experiments.reports.logged_runs import LoggedRun, format_error, read_run
from ogive.experiments.reports.names import name_groups
from ogive.experiments.reports.text import escape_text

MAX_COMPARISONS = 4


@dataclass(frozen=True)
class Report:
    runs: list[LoggedRun]
    tasks: list[TaskResults]
    comparisons: list[GroupComparison]
    calibrated: list[CalibratedRun]
    beside_rules: list[BaselineComparison]
    notes: list[str]

    @property
    def groups(self) -> list[tuple[TaskResults, Group]]:
        return [(task, group) for task in self.tasks for group in task.groups]

    def iterate_runs(self) -> Iterator[tuple[LoggedRun, TaskResults | None, Group | None, float]]:
        """Yield every readable run, with its task, group and score if it has them."""
        for task, group in self.groups:
            for run, score in zip(group.runs, group.scores.tolist(), strict=True):
                yield run, task, group, score
        yield from ((run, None, None, math.nan) for run in self.runs if run.left_out)


def build_report(
    directories: Sequence[Path],
    options: RolloutOptions,
    earlier_notes: Sequence[str] = (),
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    runs, read_errors = [], []
    for directory in directories:
        try:
            runs.append(read_run(directory))
        except OgiveError as error:
            read_errors.append((str(directory), format_error(directory, error)))
    messages = list(notes.describe_errors("Left out", read_errors))
    if not runs:
        raise OgiveError(f"No run could be read. {escape_text(messages[0])}")
    tasks = group_into_tasks(runs)
    name_groups(tasks)
    compared = select_comparisons(tasks)
    messages += [*earlier_notes, *notes.describe_runs(runs), *notes.describe_tasks(tasks)]
    messages += notes.describe_comparisons(compared[:MAX_COMPARISONS])
    if len(compared) > MAX_COMPARISONS:
        messages.append(
            f"The agents share their environments in {len(compared)} ways, and the "
            f"{MAX_COMPARISONS} largest are compared. Report on fewer runs for the others."
        )
    calibrated, calibration_notes = calibrate_groups(tasks, options, announce)
    baselines, baseline_notes = compare_with_baselines(tasks, options, announce)
    messages = [escape_text(note) for note in messages + calibration_notes + baseline_notes]
    return Report(runs, tasks, compared[:MAX_COMPARISONS], calibrated, baselines, messages)
