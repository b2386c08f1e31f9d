"""Validation of a sweep against its environments and the runs already in its directory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ogive
from ogive.config.resolve import resolve_settings
from ogive.config.schema import Settings
from ogive.core.disk import translate_write_errors
from ogive.core.errors import OgiveError
from ogive.experiments.sweeps.directories import find_conflicts, get_job_state
from ogive.experiments.sweeps.job import Job
from ogive.processes.memory import collect_memory_requirements, get_private_bytes

MAX_LISTED = 10
LEARNER_BYTES, ACTOR_BYTES, ENV_WORKER_BYTES = 500 * 10**6, 250 * 10**6, 60 * 10**6
"""Each process's memory for libraries and compiled code, with a small network and simulator."""


@dataclass(frozen=True)
class ProcessOptions:
    num_envs: int
    env_workers: int
    num_actors: int = 0
    ray_address: str | None = None


def plan_sweep(jobs: list[Job], encoder: Any = None) -> list[Job]:
    """Return the unfinished jobs with memory estimates. Runs cheap checks first; writes nothing."""
    variants = defaultdict(list)
    for job in jobs:
        variants[job.directory.parent].append(job)
    for first, *_ in variants.values():
        with _add_error_context(first):
            resolve_settings(first.algo, first.run_settings)
    _check_directories(list(variants.values()))
    pending = [job for job in jobs if get_job_state(job) != "finished"]
    unfinished = {job.directory.parent: job for job in pending}
    memory = {parent: _estimate_job_bytes(job, encoder) for parent, job in unfinished.items()}
    return [job._replace(memory=memory[job.directory.parent]) for job in pending]


def _check_directories(variants: list[list[Job]]) -> None:
    import jax

    from ogive.builders.configuration import configure_agent
    from ogive.environments.source import EnvSource
    from ogive.training.devices import check_platforms

    check_platforms()
    jax.config.update("jax_platforms", "cpu")  # leave the GPU to the runs
    conflicts: list[str] = []
    for seeds in variants:
        with _add_error_context(first := seeds[0]), closing(EnvSource(first.env)) as source:
            settings = configure_agent(first.algo, source, first.run_settings)[0]
        with translate_write_errors(first.directory.parent):
            conflicts += find_conflicts(seeds, settings, source.identity)
    if conflicts:
        overflow = [f"and {len(conflicts) - MAX_LISTED} more"] * (len(conflicts) > MAX_LISTED)
        raise OgiveError(
            "These directories contain runs that conflict with the sweep file:"
            + "".join(f"\n  {line}" for line in conflicts[:MAX_LISTED] + overflow)
            + "\nNothing was changed. Restore the file, give the new settings a variant or an out "
            "of their own, or move those directories."
        )


def _estimate_job_bytes(job: Job, encoder: Any) -> int:
    with _add_error_context(job):
        settings, memory = resolve_run(job.algo, job.env, encoder, job.run_settings)
        return memory + _measure_simulator_bytes(job.env, settings)


def _measure_simulator_bytes(env: str, settings: Settings) -> int:
    """Return the memory of a run's environments, from the growth on constructing one more."""
    from ogive.environments.options import EnvOptions
    from ogive.environments.source import EnvSource

    options = settings.build_options(ProcessOptions)
    actor_count = 0 if options.ray_address else max(options.num_actors, 1)
    with closing(EnvSource(env)) as source:
        before = get_private_bytes()
        source.infer_spec(replace(settings.build_options(EnvOptions), env_workers=0, num_actors=0))
        copy_bytes = max(get_private_bytes() - before, 0)
        return copy_bytes * (actor_count * (1 if source.fixed_count else options.num_envs) + 1)


def resolve_run(
    algo: str, env: Any, encoder: Any, settings: dict[str, Any]
) -> tuple[Settings, int]:
    """Return a run's settings and memory in bytes. Building the agent also validates them."""
    with collect_memory_requirements() as allocations:
        agent = ogive.Agent(algo, env, encoder=encoder, **settings | {"device": "cpu"})
        agent.close()
    options = agent.config.build_options(ProcessOptions)
    actor_count = 0 if options.ray_address else options.num_actors
    env_workers = min(options.env_workers, options.num_envs) * max(actor_count, 1)
    process_bytes = LEARNER_BYTES + actor_count * ACTOR_BYTES + env_workers * ENV_WORKER_BYTES
    resolved = agent.config.model_copy(update={"device": settings.get("device", "auto")})
    return resolved, sum(allocations) + process_bytes


@contextmanager
def _add_error_context(job: Job) -> Iterator[None]:
    context = f"{job.algo} on {job.env}, variant {job.variant}"
    try:
        yield
    except OgiveError as error:
        raise OgiveError(f"{context}: {error}") from None
    except Exception as error:
        error.add_note(f"This came from checking {context}. Nothing was trained.")
        raise
