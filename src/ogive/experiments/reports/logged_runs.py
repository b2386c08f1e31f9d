"""Discovery and reading of run directories. Takes no lock, and imports no module they name."""

import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ogive.checkpoints.file import read_checkpoint
from ogive.checkpoints.migrations import migrate_settings
from ogive.config.files import read_settings, serialize_settings
from ogive.config.resolve import validate_settings
from ogive.config.schema import RUNTIME_SETTINGS
from ogive.core.errors import OgiveError
from ogive.environments.identity import Identity
from ogive.experiments.reports.log import ProgressLog, read_log, read_returns
from ogive.experiments.reports.text import escape_text, format_list, format_setting, format_settings
from ogive.logging.keys import STOPPED
from ogive.logging.run_directory import CHECKPOINT, CONFIG, MONITOR, PROGRESS

SWEEP_RECORD = "sweep.json"
NON_LEARNING_SETTINGS = ("eval_interval", "eval_episodes", *RUNTIME_SETTINGS)
"""Settings that affect a run's monitoring or placement, but not what it learns."""
_MARKERS = ((CONFIG,), (CHECKPOINT,), (PROGRESS, MONITOR))


@dataclass(eq=False)
class LoggedRun:
    directory: Path
    name: str
    settings: dict[str, Any]
    """From config.yaml, plus the checkpoint's `encoder`, `eval_env`, `spaces` and `earlier`."""
    variant: str
    log: ProgressLog
    returns: list[float]
    """The episode returns of the last evaluation."""
    errors: list[str]
    identity: Identity = field(default_factory=dict)
    """The identity of the environment, and of `eval_env` under keys prefixed `eval_env`."""
    left_out: str = ""
    """The reason that the run is excluded from every group."""

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def finished(self) -> bool:
        return STOPPED in self.log.last or self.log.steps >= (self.settings["total_steps"] or 1)

    @property
    def state(self) -> str:
        if self.left_out:
            return f"left out: {self.left_out}"
        return "finished" if self.finished else "unfinished"

    @property
    def training_steps(self) -> int:
        """`total_steps`, or the logged steps if a later `learn` call exceeded it."""
        planned_steps = self.settings["total_steps"] or 0
        was_extended = sum(step >= planned_steps for step in self.log.rows) > 1
        return self.log.steps if was_extended else planned_steps


def is_run_directory(directory: Path) -> bool:
    """Require two marker files: other tools write one too, and a damaged run may lack one."""
    if directory.name.startswith("seed-") and os.path.lexists(directory / SWEEP_RECORD):
        return True
    return sum(any(os.path.lexists(directory / name) for name in names) for names in _MARKERS) >= 2


def find_runs(roots: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Return each run directory under `roots` once, by its first path, and notes on the search."""
    runs: list[Path] = []
    visited: set[Path] = set()
    errors: list[OSError] = []
    for root in roots:
        if not os.path.isdir(root):  # noqa: PTH112, for Path.is_dir raises without permission
            raise OgiveError(
                f"There is no directory at {escape_text(root)}. Pass a directory of runs."
            )
        for name, children, _ in os.walk(root, onerror=errors.append, followlinks=True):
            directory = Path(name)
            children.sort()
            if (real_path := directory.resolve()) in visited:
                children.clear()
                continue
            visited.add(real_path)
            if is_run_directory(directory):
                runs.append(directory)
    notes = [f"Cannot search {error.filename}: {error.strerror}." for error in errors]
    if not runs:
        raise OgiveError(
            f"There is no run in {format_list(map(escape_text, roots))}. Pass a directory that "
            f"`ogive train` or `ogive sweep` wrote. {escape_text(' '.join(notes[:1]))}".strip()
        )
    ancestors = {
        parent for run in runs for path in (run, run.resolve()) for parent in (path, *path.parents)
    }
    empty_roots = [root for root in roots if not {root, root.resolve()} & ancestors]
    return runs, notes + [f"There is no run in {root}." for root in empty_roots]


def read_run(directory: Path) -> LoggedRun:
    record = _read_sweep_record(directory)
    if "error" in record and not os.path.lexists(directory / CONFIG):
        raise OgiveError(f"It failed before it began: {record['error']:.300}")
    raw_settings = migrate_settings(read_settings(directory / CONFIG))
    if "algo" not in raw_settings or "total_steps" not in raw_settings:
        raise OgiveError(f"Its {CONFIG} is damaged, or is not Ogive's.")
    settings = serialize_settings(validate_settings(raw_settings["algo"], raw_settings))
    settings |= {"encoder": None, "eval_env": None, "spaces": None, "earlier": None}
    checkpointed_rows, checkpoint_error, identity = 0, "", {}
    try:
        checkpoint = read_checkpoint(directory / CHECKPOINT, skip=["training", "model"])
        checkpointed_rows = checkpoint.get("logs", {}).get("progress", 0)
        problem = checkpoint.get("problem", {"env": {}, "eval_env": None})
        eval_identity = (problem["eval_env"] or {}).items()
        identity = problem["env"] | {f"eval_env {key}": value for key, value in eval_identity}
        has_name = bool(settings["env"] or identity)
        settings |= _read_implicit_settings(directory / CHECKPOINT, checkpoint, has_name)
    except OgiveError as error:
        checkpoint_error = format_error(directory, error)
    log, errors = read_log(directory, checkpointed_rows, settings["total_steps"] or 0), []
    if log.damaged:
        errors.append(f"Damaged rows are skipped. {format_error(directory, log.damaged[0])}")
    errors += [f"It failed in its sweep: {record['error']:.300}"] if "error" in record else []
    if checkpoint_error and log.rows:
        errors.append(
            f"{checkpoint_error} The logs are used, but its encoder and eval_env are unknown."
        )
    try:
        returns = read_returns(directory, log.steps)
    except OgiveError as error:
        returns = []
        errors.append(f"{format_error(directory, error)} Its group gets no risk measures.")
    settings["encoder"] = record.get("encoder", settings["encoder"])
    variant = record.get("variant", "default")
    variant = "" if variant == "default" else format_setting(variant)
    name = escape_text(directory)
    return LoggedRun(directory.resolve(), name, settings, variant, log, returns, errors, identity)


def format_error(directory: Path, error: OgiveError | str) -> str:
    """Format `error` without `directory`, so that runs with the same error share a note."""
    return str(error).replace(f"{directory}{os.sep}", "")


def _read_implicit_settings(
    file: Path, checkpoint: dict[str, Any], has_name: bool
) -> dict[str, Any]:
    """Return the settings that config.yaml lacks: those passed as code or changed on resume."""
    settings, stages = {}, []
    for steps, previous in checkpoint.get("history", {}).get("earlier_settings", ()):
        changed = {
            name: previous[name]
            for name in sorted(previous.keys() - {*NON_LEARNING_SETTINGS, "total_steps"})
        }
        stages += [f"{format_settings(changed)} until step {steps:,}"] if changed else []
    if stages:
        settings["earlier"] = "; ".join(stages)
    if checkpoint.get("encoder_seed") is not None:
        arrays = read_checkpoint(file, skip=["training"])["model"].values()
        settings["encoder"] = f"own ({sum(array.size for array in arrays):,} weights in all)"
    if checkpoint.get("history", {}).get("had_eval_env"):
        settings["eval_env"] = "own"
    if not has_name:
        spaces = {key: value for key, value in checkpoint["interface"].items() if "space" in key}
        settings["spaces"] = f"{zlib.crc32(json.dumps(spaces, default=repr).encode()):08x}"
    return settings


def _read_sweep_record(directory: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        record = json.loads((directory / SWEEP_RECORD).read_bytes())
        return {key: value for key, value in record.items() if isinstance(value, str)}
    return {}
