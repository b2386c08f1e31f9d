"""Launchers, which set where jobs run (locally or on a Ray cluster) and their concurrency."""

import math
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ogive.core.disk import translate_write_errors
from ogive.core.errors import OgiveError
from ogive.experiments.sweeps.job import OUTPUT, RECORD, Job
from ogive.experiments.sweeps.worker import main
from ogive.processes.cgroups import read_cpu_quotas
from ogive.processes.memory import get_available_bytes
from ogive.processes.ray_cluster import RayCluster
from ogive.processes.workers import Submission, submit

THREAD_VARS = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Launcher(NamedTuple):
    start: Callable[[Job], Submission]
    at_once: int
    uses_workers: bool = True
    """Whether jobs run in separate processes, to which a stop signal must be forwarded."""


def make_inline_launcher() -> Launcher:
    """Return a launcher that runs each job's `task` synchronously."""

    def start_job(job: Job) -> Submission:
        assert job.task
        future: Future = Future()
        future.set_result(job.task(job))
        return Submission(future, lambda: None, lambda: None)

    return Launcher(start_job, 1, uses_workers=False)


def make_local_launcher(jobs: list[Job], concurrency: int | None) -> Launcher:
    """Run `concurrency` jobs at once (default: one per core), if the largest fit in memory."""
    cpus, available = count_usable_cores(), get_available_bytes()
    requirements = sorted((job.memory for job in jobs), reverse=True)
    totals = list(accumulate(requirements[: concurrency or cpus]))
    max_jobs = max(sum(total <= available for total in totals), 1)  # one job is known to fit
    if max_jobs < len(totals):
        if concurrency:
            raise OgiveError(
                f"{len(totals):,} runs at once need {totals[-1] / 1e9:,.1f} GB, and "
                f"{available / 1e9:,.1f} GB of memory is available. Pass --jobs {max_jobs} or "
                "omit it, or lower buffer_size."
            )
        print(f"Available memory limits concurrent runs to {max_jobs}.", flush=True)
    return Launcher(partial(_start_worker, threads=max(cpus // max_jobs, 1)), max_jobs)


def make_ray_launcher(cluster: RayCluster, jobs: list[Job], concurrency: int | None) -> Launcher:
    """Run `concurrency` jobs at once (default: one per CPU), dividing the GPUs evenly."""
    nodes = cluster.list_node_resources()
    cpus, gpu_count = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    job_count = min(concurrency or max(int(cpus), 1), len(jobs))

    def start_job(job: Job) -> Submission:
        on_gpu = gpu_count and job.settings.get("device") != "cpu"
        # Round down to Ray's resolution of 1/10,000: rounding up would leave a job unscheduled.
        fraction = 10_000 // math.ceil(job_count / gpu_count) / 10_000 if on_gpu else 0
        # Ray never schedules a request above a node's memory, so such a job gets a whole node.
        limit = max(node.get("memory", 0) for node in nodes if node.get("GPU", 0) >= fraction)
        task = partial(_start_on_node, job._replace(directory=job.directory.absolute()), Path.cwd())
        return cluster.submit(
            task, num_cpus=1, num_gpus=fraction, memory=int(min(job.memory, limit))
        )

    return Launcher(start_job, job_count)


def count_usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cpus, *read_cpu_quotas()])


def _start_worker(job: Job, threads: int, cwd: Path | None = None) -> Submission:
    env = dict.fromkeys(THREAD_VARS, str(threads)) | {"PYTHONIOENCODING": ":backslashreplace"}
    # By default JAX preallocates most of a GPU's memory, which leaves none for a second run.
    env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    run = partial(main, job._replace(directory=job.directory.absolute()))
    with (
        translate_write_errors(job.directory / OUTPUT),
        (job.directory / OUTPUT).open("ab") as output,
    ):
        return submit(run, env=env, cwd=cwd, stdout=output, stderr=output)


def _start_on_node(job: Job, cwd: Path) -> Submission:
    if not (job.directory / RECORD).is_file():
        raise OgiveError(
            f"The node {socket.gethostname()} cannot access {job.directory}. Set out to a "
            "directory that every node mounts at the same path."
        )
    return _start_worker(job, threads=1, cwd=cwd if cwd.is_dir() else None)
