"""Inspection of a job's directory: a finished run, a partial run, or a conflicting one."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ogive.checkpoints.migrations import migrate_settings
from ogive.config.files import read_settings, serialize_settings
from ogive.config.resolve import validate_settings
from ogive.config.schema import RUNTIME_SETTINGS, Settings
from ogive.core.errors import OgiveError
from ogive.environments.identity import Identity, format_changes
from ogive.experiments.sweeps.job import OUTPUT, RECORD, Job, read_record
from ogive.logging.run_directory import BEST, CHECKPOINT, CONFIG, PROGRESS

JobState = Literal["new", "resume", "extend", "finished"]


def get_job_state(job: Job) -> JobState:
    """Return the state of `job`, whose directory must have no conflict."""
    record = read_record(job.directory)
    if record and record.result:
        return "finished" if record.result.steps == job.steps else "extend"
    return "resume" if (job.directory / CHECKPOINT).exists() else "new"


def find_conflicts(group: list[Job], settings: Settings, identity: Identity) -> Iterator[str]:
    """Yield a variant's conflicts. Seeds outside `group` count: a name means one configuration."""
    first, jobs = group[0], {job.directory: job for job in group}
    current = serialize_settings(settings) | {"variant": first.variant, "encoder": first.encoder}
    for directory in sorted(first.directory.parent.glob("seed-*")):
        job = jobs.get(directory)
        if not (job or directory.name.removeprefix("seed-").isdigit()):
            continue
        if _has_trained(directory) and (directory / CONFIG).is_file():
            reason = _find_run_conflict(directory, job, current, first.settings)
            reason = reason or _find_env_changes(directory, identity)
        else:
            reason = _find_file_conflict(directory) if job else ""
        if reason:
            yield f"{directory}: {reason}"


def format_differences(
    saved: Mapping[str, Any], current: Mapping[str, Any], explicit: Collection[str]
) -> str:
    """Describe the changed settings. `eval_episodes` counts only if it is in `explicit`."""
    ignored = {*RUNTIME_SETTINGS, "seed", "total_steps", *{"eval_episodes"}.difference(explicit)}
    return "; ".join(
        f"{name} was {saved[name]!r:.80} and is now {current[name]!r:.80}"
        for name in saved
        if name not in ignored
        and saved[name] != current[name]
        and repr(saved[name]) != repr(current[name])  # NaN differs from itself
    )


def _find_run_conflict(
    directory: Path, job: Job | None, current: dict[str, Any], explicit: Collection[str]
) -> str:
    try:
        saved = serialize_settings(
            validate_settings(current["algo"], migrate_settings(read_settings(directory / CONFIG)))
        )
    except OgiveError as error:
        return str(error)
    if record := read_record(directory):
        saved |= {"variant": record.variant, "encoder": record.encoder}
    if (changed := format_differences(saved, current, explicit)) or job is None:
        return changed
    if saved["seed"] != job.seed:
        return f"its seed is {saved['seed']}"
    if (saved["total_steps"] or 0) > job.steps:
        return f"it is a run of {saved['total_steps']:,} steps, and steps is now {job.steps:,}"
    if get_job_state(job) != "finished" and not (directory / CHECKPOINT).is_file():
        return f"it has no {CHECKPOINT} to resume from"
    return ""


def _find_env_changes(directory: Path, identity: Identity) -> str:
    """Compare `identity` with that of the run's results. A resume checks a run with no results."""
    record = read_record(directory)
    changes = format_changes(record.identity, identity) if record else ""
    return changes and f"its environment has changed: {changes}"


def _find_file_conflict(directory: Path) -> str:
    if not directory.is_dir():
        return "it is not a directory"
    if _has_trained(directory):
        return f"it has no {CONFIG} to check its settings by"
    names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    return "its files are not a run's" if names - {OUTPUT} and RECORD not in names else ""


def _has_trained(directory: Path) -> bool:
    """Return whether training started: a run writes a checkpoint before its first step."""
    if any((directory / name).exists() for name in (CHECKPOINT, BEST, PROGRESS)):
        return True
    record = read_record(directory)
    return bool(record and (record.result or record.earlier))
