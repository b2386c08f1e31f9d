"""The run directory: its write lock, and logs that stay consistent with its checkpoint."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ogive.checkpoints.file import read_checkpoint_checksum
from ogive.core.disk import (
    check_writable,
    lock_directory,
    sync_path,
    translate_write_errors,
    write_file,
)
from ogive.core.errors import OgiveError
from ogive.core.trajectory import Episode
from ogive.logging.csv_logs import EVALUATION_COLUMNS, CsvLog, MonitorLog
from ogive.logging.events import EventFiles
from ogive.logging.keys import STEPS

CHECKPOINT = "checkpoint.ogive"
BEST = "best.ogive"
CONFIG = "config.yaml"
PROGRESS = "progress.csv"
MONITOR = "monitor.csv"
EVALUATIONS = "evaluations.csv"
LOCK = ".ogive.lock"

_OUT_HINT = "Give another --out (out= in Python)"


class RunDirectory:
    """The directory of a new run or, given a checkpoint's log offsets in `marks`, of its run.

    A new run's directory must be empty, unless `exist_ok`.
    """

    def __init__(
        self, path: Path, marks: dict[str, Any] | None = None, *, exist_ok: bool = False
    ) -> None:
        self.path = path.absolute()  # a simulator may change the working directory
        self.checkpoint = self.path / CHECKPOINT
        self.best = self.path / BEST
        self._must_be_unused = marks is None and not exist_ok
        with translate_write_errors(self.path):
            if self._must_be_unused:
                self._check_unused()
            elif marks and not any((path / name).is_file() for name in (CHECKPOINT, BEST, CONFIG)):
                raise OgiveError(f"{path} holds no run to continue. Give the run's own directory.")
        if marks is None:
            check_writable(self.path / LOCK)
        self._known_checksum = read_checkpoint_checksum(self.checkpoint)
        self._locked_stat: os.stat_result | None = None
        marks = marks or {"progress": 0, "monitor": 0, "evaluations": 0, "events": {}}
        self._progress = CsvLog(self.path / PROGRESS, [STEPS], marks["progress"])
        self._monitor = MonitorLog(self.path / MONITOR, ["t", "r", "l"], marks["monitor"])
        self._eval_log = CsvLog(self.path / EVALUATIONS, EVALUATION_COLUMNS, marks["evaluations"])
        self._events = EventFiles(self.path, marks["events"])

    @contextmanager
    def open_for_writing(self, config: str, env_id: str | None) -> Iterator[None]:
        """Lock the directory, write `config`, and truncate the logs to their saved offsets."""
        with lock_directory(self.path / LOCK, "run"):
            with translate_write_errors(self.path):
                if self._must_be_unused:
                    self._check_unused()
                self._check_checkpoint_unchanged()
                write_file(self.path / CONFIG, config)
                self._must_be_unused, self._monitor.env_id = False, env_id
                self._progress.truncate_log()
                self._monitor.truncate_log(["r", "l", "t"])
                self._eval_log.truncate_log()
                self._events.truncate_log()
                self._locked_stat = self.path.stat()
            try:
                yield
            finally:
                self._locked_stat = None

    @contextmanager
    def guard_save(self) -> Iterator[None]:
        """Guard a write of the run's latest or best checkpoint against concurrent changes."""
        self._check_not_moved()
        if self._locked_stat is None:
            self._check_checkpoint_unchanged()
        try:
            yield
        finally:
            self._known_checksum = read_checkpoint_checksum(self.checkpoint)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._check_not_moved()
        self._progress.append_rows([{**metrics, STEPS: step}])
        self._events.add_scalars(step, metrics)

    def log_episodes(self, episodes: Sequence[Episode], seconds: float) -> None:
        """Log `episodes`, which ended after `seconds` of training."""
        self._check_not_moved()
        t = round(seconds, 6)
        rows = [{"r": round(float(each.score), 6), "l": each.length, "t": t} for each in episodes]
        self._monitor.append_rows(rows)

    def log_evaluation(self, step: int, returns: Sequence[float], lengths: Sequence[int]) -> None:
        self._check_not_moved()
        episodes = zip(returns, lengths, strict=True)
        self._eval_log.append_rows(
            [{"steps": step, "r": score, "l": length} for score, length in episodes]
        )

    def list_artifacts(self) -> list[Path]:
        """Return the run's artifacts, without the checkpoint, which may hold the replay buffer."""
        files = (self.path / name for name in (CONFIG, PROGRESS, MONITOR, EVALUATIONS, BEST))
        return [file for file in files if file.is_file()]

    def sync_log_offsets(self) -> dict[str, Any]:
        """Sync the logs to disk, and return their offsets as JSON."""
        tables = {
            "progress": self._progress,
            "monitor": self._monitor,
            "evaluations": self._eval_log,
        }
        for path in (*(table.path for table in tables.values()), self._events.path):
            with translate_write_errors(path):
                if path.exists():
                    sync_path(path)
        rows = {name: table.row_count for name, table in tables.items()}
        return rows | {"events": dict(self._events.sizes)}

    def _check_checkpoint_unchanged(self) -> None:
        if read_checkpoint_checksum(self.checkpoint) not in (None, self._known_checksum):
            raise OgiveError(
                f"The run in {self.path} has changed since this agent last read or wrote it, and "
                "continuing would undo that. Load it again, with ogive.load(directory, env, "
                "out=directory), or save this agent under another name."
            )

    def _check_not_moved(self) -> None:
        """Raise `OgiveError` if the directory was moved, deleted or replaced while locked."""
        if self._locked_stat and not (
            self.path.is_dir() and os.path.samestat(self._locked_stat, self.path.stat())
        ):
            raise OgiveError(f"Run directory {self.path} was moved or deleted during training.")

    def _check_unused(self) -> None:
        if self.path.is_file():
            raise OgiveError(f"{self.path} is a file, and a run needs a directory. {_OUT_HINT}.")
        if self.checkpoint.is_file():
            raise OgiveError(
                f"{self.path} already holds a run. {_OUT_HINT}, or continue it with: "
                f"ogive resume {shlex.quote(str(self.path))}"
            )
        if self.path.exists() and any(entry.name != LOCK for entry in self.path.iterdir()):
            raise OgiveError(f"{self.path} already holds files. {_OUT_HINT}.")
