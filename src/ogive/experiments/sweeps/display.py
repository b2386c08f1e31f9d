"""Terminal output of a sweep: its plan, progress and summary."""

import math
import os
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from time import monotonic

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ogive.experiments.sweeps.directories import get_job_state
from ogive.experiments.sweeps.job import OUTPUT, Job, Record, read_record
from ogive.experiments.sweeps.running import JobListener
from ogive.logging.keys import STEPS
from ogive.logging.progress import Draw, print_line
from ogive.logging.run_directory import PROGRESS

FRAME_INTERVAL_SECONDS = 1.0
LINE_INTERVAL_SECONDS = 30.0
MAX_BARS = 16
TAIL_BYTES = 8192
LABELS = {
    "finished": "finished",
    "resume": "to resume",
    "extend": "to train on to more steps",
    "new": "to start",
}


def print_plan(jobs: list[Job], *, listed: bool) -> None:
    states = {job.directory: get_job_state(job) for job in jobs}
    if listed:
        print(*(f"{state:<10}{directory}" for directory, state in states.items()), sep="\n")
    counts = Counter[str](states.values())
    summary = ", ".join(f"{counts[key]:,} {text}" for key, text in LABELS.items() if counts[key])
    print(f"Runs of {jobs[0].steps:,} steps: {summary}.", flush=True)


def print_summary(jobs: list[Job], ended: dict[Path, Record]) -> int:
    """Print each combination's score and each failure. Return the failure count."""
    job_records = ((job, ended.get(job.directory) or read_record(job.directory)) for job in jobs)
    outcomes = [(job, record) for job, record in job_records if record]
    groups = defaultdict(list)
    for job, record in outcomes:
        groups[job.env, job.algo, job.variant].append(record)
    rows = [("ENV", "ALGO", "VARIANT", "FINISHED", "RETURN")]
    for names, records in groups.items():
        scores = [record.result.score for record in records if record.result]
        score = f"{statistics.fmean(scores):.5g}" if scores else ""
        score += f" ± {statistics.stdev(scores):.3g}" if len(scores) > 1 else ""
        rows.append((*names, f"{len(scores)}/{len(records)}", score))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), "", sep="\n")
    if extended := sum(bool(record.earlier) for _, record in outcomes):
        print(f"{extended} resumed from fewer steps, on schedules that began for that budget.")
    job_by_warning = {text: job for job, record in reversed(outcomes) for text in record.warnings}
    for text, job in job_by_warning.items():
        print(f"Warning from {job.name}: {text}", file=sys.stderr)
    failures = [(job, record) for job, record in outcomes if not record.result]
    for job, record in failures:
        print(f"Failed: {job.name}: {record.error}\n  Its output: {job.directory / OUTPUT}")
    if failures:
        print(f"{len(failures)} of {len(outcomes)} failed. The same command retries them.")
    return len(failures)


class SweepProgress(JobListener):
    """Shows progress bars if `draw` is set, and otherwise a periodic status line.

    It reads the runs' logs, so it works across machines.
    """

    def __init__(self, job_count: int, draw: Draw | None) -> None:
        self.records: dict[Path, Record] = {}
        """The records of the runs that have ended, by directory."""
        self._job_count, self._draw, self._start_time = job_count, draw, monotonic()
        self._last_display_time = -math.inf if draw else self._start_time

    def on_job_end(self, job: Job, record: Record) -> None:
        self.records[job.directory] = record
        outcome = f"return {record.result.score:.5g}" if record.result else "FAILED"
        print_line(f"[{len(self.records)}/{self._job_count}] {job.name}: {outcome}")
        if self._draw:
            self._last_display_time = -math.inf

    def show_progress(self, running: Collection[Job]) -> None:
        interval = FRAME_INTERVAL_SECONDS if self._draw else LINE_INTERVAL_SECONDS
        if monotonic() - self._last_display_time < interval:
            return
        self._last_display_time = monotonic()
        rows = [(job.name, *_read_progress(job)) for job in running]
        done = len(self.records) + sum(fraction for _, fraction, _ in rows)
        failure_count = sum(record.result is None for record in self.records.values())
        status = f"{len(self.records)}/{self._job_count} ended, {len(rows)} running"
        status += f", {failure_count} failed" if failure_count else ""
        status += f", {timedelta(seconds=int(monotonic() - self._start_time))} so far"
        if self._draw is None:
            print_line(f"{done / self._job_count:.0%}: {status}")
            return
        bars = Table.grid(padding=(0, 1))
        for name, fraction, score in rows[:MAX_BARS]:
            bar, note = ProgressBar(1, fraction, width=16), Text(score, no_wrap=True)
            bars.add_row(Text(name, overflow="fold"), bar, f"{fraction:4.0%}", note)
        total_bar = Table.grid(padding=(0, 1))
        total_bar.add_row(ProgressBar(self._job_count, done, width=24), status)
        self._draw([bars, total_bar])


def _read_progress(job: Job) -> tuple[float, str]:
    """Return the progress fraction and training return in the last complete row of the log."""
    with suppress(OSError, ValueError, LookupError), (job.directory / PROGRESS).open("rb") as file:
        names, first_row = file.readline().decode().strip().split(","), file.tell()
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, first_row))
        row = dict(zip(names, file.read().decode().split("\n")[-2].split(","), strict=True))
        fraction, score = float(row[STEPS]) / job.steps, row.get("rollout/ep_rew_mean")
        return min(fraction, 1), f"return {float(score):.5g}" if score else ""
    return 0, ""
