"""A sweep's job, the record stored in its directory, and the table of all results."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from ogive.core.disk import translate_write_errors, write_file
from ogive.core.errors import OgiveError
from ogive.logging.csv_logs import escape_formula, format_csv

RECORD = "sweep.json"
OUTPUT = "output.log"
RESULTS = "results.csv"
LOCK = ".sweep.lock"


class Job(NamedTuple):
    algo: str
    env: str
    variant: str
    seed: int
    steps: int
    settings: dict[str, Any]
    encoder: str | None
    directory: Path
    memory: int = 0
    """The estimated peak memory in bytes, set when the sweep is planned."""
    task: Callable[["Job"], "Record"] | None = None
    """A function that the worker calls instead of training and scoring a run."""

    @property
    def out(self) -> Path:
        return self.directory.parents[3]

    @property
    def name(self) -> str:
        """The directory, relative to the sweep's `out`."""
        return "/".join(self.directory.parts[-4:])

    @property
    def run_settings(self) -> dict[str, Any]:
        return self.settings | {"seed": self.seed, "total_steps": self.steps}


class Result(BaseModel):
    """A row of `results.csv`."""

    algo: str
    env: str
    variant: str
    seed: int
    steps: int
    score: float = Field(alias="return")
    best_return: float | None
    minutes: float


class Record(BaseModel):
    variant: str
    encoder: str | None = None
    identity: dict[str, str] = {}
    """The identity of the environment that produced the results."""
    result: Result | None = None
    earlier: list[Result] = []
    """The results at smaller step budgets, from which the run was extended."""
    error: str | None = None
    warnings: list[str] = []

    def write_json(self, directory: Path) -> None:
        write_file(directory / RECORD, json.dumps(self.model_dump(by_alias=True), indent=2) + "\n")


def read_record(directory: Path) -> Record | None:
    try:
        return Record.model_validate_json((directory / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise OgiveError(f"Cannot read {directory / RECORD}: {error.strerror}.") from None
    except ValidationError:
        raise OgiveError(
            f"{directory / RECORD} is damaged. Delete it, and the run is scored again."
        ) from None


def reset_record(job: Job) -> None:
    """Reset the record as `job` starts, keeping only the results at fewer steps."""
    old = read_record(job.directory) or Record(variant=job.variant)
    earlier = [row for row in (*old.earlier, old.result) if row and row.steps < job.steps]
    record = Record(
        variant=job.variant, encoder=job.encoder, identity=old.identity, earlier=earlier
    )
    record.write_json(job.directory)


def write_results(out: Path) -> None:
    """Write a row for each finished run in `out`, whichever sweep file defined it.

    Each run calls this as it ends, since the sweep process may have exited. A run that is being
    extended keeps its previous result until then.
    """
    with translate_write_errors(out / RESULTS), FileLock(out / ".results.lock"):
        latest: dict[tuple[str, str, str, int], Result] = {}
        for directory in sorted(path.parent for path in out.glob(f"*/*/*/seed-*/{RECORD}")):
            is_run = directory.name.removeprefix("seed-").isdigit()
            if is_run and (record := read_record(directory)):
                for result in filter(None, (*record.earlier, record.result)):
                    # A copy of a run directory is the same run.
                    key = result.env, result.algo, result.variant, result.seed
                    latest[key] = max(latest.get(key, result), result, key=lambda row: row.steps)
        rows = [[field.alias or name for name, field in Result.model_fields.items()]]
        for key in sorted(latest):
            cells = latest[key].model_dump().values()
            rows.append([escape_formula(cell) if isinstance(cell, str) else cell for cell in cells])
        write_file(out / RESULTS, format_csv(rows))
