"""The scheduler: runs jobs concurrently until all have ended or the sweep is stopped."""

import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress

from ogive.core.errors import OgiveError
from ogive.experiments.sweeps.job import Job, Record, reset_record
from ogive.experiments.sweeps.launchers import Launcher
from ogive.logging.progress import print_line
from ogive.processes.interrupts import STOP_SIGNALS, Interrupts
from ogive.processes.workers import GRACE_SECONDS, Submission

POLL_SECONDS = 0.25


class JobListener(ABC):
    @abstractmethod
    def on_job_end(self, job: Job, record: Record) -> None:
        """Handle the `record` of a `job` that has ended."""

    def show_progress(self, running: Collection[Job]) -> None:  # noqa: B027
        """Display the `running` jobs. Called several times a second."""


def run_jobs(jobs: Iterable[Job], launcher: Launcher, listener: JobListener) -> None:
    """Run `jobs`, consuming the iterable lazily as `launcher` has free slots."""
    pending, interrupts = iter(jobs), Interrupts()
    running: dict[Submission, Job] = {}
    with interrupts.defer_signals(*(signal.SIGINT, *STOP_SIGNALS) * launcher.uses_workers):
        try:
            while True:
                interrupts.deliver_pending()
                while len(running) < launcher.at_once and (job := next(pending, None)):
                    try:
                        reset_record(job)
                        running[launcher.start(job)] = job
                    except OgiveError as error:
                        listener.on_job_end(job, Record(variant=job.variant, error=str(error)))
                if not running:
                    return
                wait([run.future for run in running], POLL_SECONDS, FIRST_COMPLETED)
                for run in [run for run in running if run.future.done()]:
                    finished = running.pop(run)
                    listener.on_job_end(finished, _get_record(finished, run.future))
                listener.show_progress(running.values())
        except BaseException:
            _stop_runs(running)
            raise


def _get_record(job: Job, future: Future) -> Record:
    if (error := future.exception()) is None:
        return future.result()
    reason = str(getattr(error, "cause", None) or error).strip()  # Ray wraps what a task raised
    hint = ". If memory ran out, lower --jobs." if f"signal {signal.SIGKILL} " in reason else ""
    return Record(variant=job.variant, error=f"Its worker did not finish: {reason}{hint}")


def _stop_runs(runs: Collection[Submission]) -> None:
    """Let `runs` checkpoint. Kill them after `GRACE_SECONDS`, or on a second signal."""
    futures, deadline = [run.future for run in runs], time.monotonic() + GRACE_SECONDS
    try:
        with suppress(KeyboardInterrupt, SystemExit):
            for run in runs:
                run.stop()
            print_line("Stopping. Run the same command to resume.", sys.stderr)
            with Interrupts().defer_signals(signal.SIGINT, *STOP_SIGNALS):
                time.sleep(POLL_SECONDS)  # launchers often forward one signal twice
            with (interrupts := Interrupts()).defer_signals(signal.SIGINT, *STOP_SIGNALS):
                while wait(futures, POLL_SECONDS).not_done and time.monotonic() < deadline:
                    interrupts.deliver_pending()
    finally:
        for run in runs:
            if not run.future.done():
                run.kill()
