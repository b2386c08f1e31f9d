"""`ogive sweep`."""

import sys
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ogive.cli.options import EncoderName, print_next_command
from ogive.core.errors import OgiveError, validate_integer
from ogive.core.imports import import_encoder, import_extra


def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="YAML with algos, envs, seeds, steps and out.")
    ],
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", metavar="N", help="Parallel runs.  [default: one per core, if they fit]"
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run on the Ray cluster there.")
    ] = None,
    encoder: EncoderName = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and list its runs, writing nothing.")
    ] = False,
) -> None:
    """Train a grid of runs in parallel. Rerun it to skip finished runs and resume the rest."""
    from ogive.core.disk import lock_directory
    from ogive.experiments.sweeps import display, launchers
    from ogive.experiments.sweeps.file import read_sweep
    from ogive.experiments.sweeps.job import LOCK, RESULTS, write_results
    from ogive.experiments.sweeps.plan import plan_sweep
    from ogive.experiments.sweeps.running import run_jobs
    from ogive.logging.progress import open_live_display
    from ogive.processes.process import check_platform
    from ogive.processes.ray_cluster import RayCluster

    check_platform("ogive sweep", "Train each run with `ogive train`")
    jobs = None if jobs is None else validate_integer("--jobs", jobs, 1)
    if ray is not None:
        _check_address(ray)
    out, runs = read_sweep(file, encoder)
    with ExitStack() as stack:
        # Lock an existing directory before reading it. Create a new one only after validation.
        if is_locked := out.exists() and not dry_run:
            stack.enter_context(lock_directory(out / LOCK, "sweep"))
        with redirect_stdout(sys.stderr):
            pending = plan_sweep(runs, import_encoder(encoder))
        display.print_plan(runs, listed=dry_run)
        if ray and pending and not dry_run:
            launcher = launchers.make_ray_launcher(
                stack.enter_context(closing(RayCluster(ray))), pending, jobs
            )
        else:  # runs that are meant for a cluster need no memory here
            launcher = launchers.make_local_launcher([] if ray else pending, jobs)
        if dry_run:
            return
        if not is_locked:
            stack.enter_context(lock_directory(out / LOCK, "sweep"))
        write_results(out)
        stack.callback(write_results, out)  # a run may be killed between its record and its row
        with open_live_display() as draw:
            run_jobs(pending, launcher, progress := display.SweepProgress(len(pending), draw))
        failed = display.print_summary(runs, progress.records)
    print(f"Results: {out / RESULTS}")
    if failed:
        raise typer.Exit(1)
    options = sorted({f"--env={job.env}" for job in runs if ":" in job.env})
    print_next_command("report", str(out), *options, *[f"--encoder={encoder}"] if encoder else [])


def _check_address(address: str) -> None:
    from ogive.config.values import validate_address

    import_extra("ray", "ray", "--ray")
    try:
        validate_address(address)
    except ValueError as error:
        raise OgiveError(f"--ray cannot be {address!r}: {error}.") from None
