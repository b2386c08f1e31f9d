"""Resolves a user-supplied path to a checkpoint file."""

import os
import shlex
from itertools import islice
from pathlib import Path

from ogive.core.disk import path_exists
from ogive.core.errors import OgiveError
from ogive.logging.run_directory import BEST, CHECKPOINT, CONFIG

_MAX_SEARCHED_DIRECTORIES = 1000


def find_checkpoint(path: Path, *, best: bool = False) -> Path:
    """Return the checkpoint in the run directory `path`, or `path` itself if it is a file."""
    try:
        if not path_exists(path):
            raise OgiveError(f"There is no run directory or checkpoint at {path}. Check the path.")
        if not path.is_dir():
            if best and path.name != BEST:
                raise OgiveError(
                    f"--best takes a run directory, and {path} is a file. Leave it out."
                )
            return path
        checkpoint = path / (BEST if best else CHECKPOINT)
        if path_exists(checkpoint):
            return checkpoint
        if best and (path / CHECKPOINT).is_file():
            hint = "An evaluation during training writes it. Leave out --best to use the latest."
        elif (path / BEST).is_file():
            hint = f"Give {path / BEST} to use the best agent so far."
        elif (path / CONFIG).is_file():
            hint = "Its run has not reached a first checkpoint. If it has stopped, train again."
        elif nested_run := _find_nested_run(path):
            hint = f"Give one of the runs in it, such as {shlex.quote(str(nested_run))}"
        else:
            hint = "Give the directory that a run wrote, or a file from `agent.save`."
    except OSError as error:
        raise OgiveError(f"Cannot read {path}: {error.strerror}.") from None
    raise OgiveError(f"{path} holds no {checkpoint.name}. {hint}")


def _find_nested_run(path: Path) -> Path | None:
    """Return a run directory under `path`. The search is bounded: `path` may be a whole disk."""
    for name, children, files in islice(os.walk(path), _MAX_SEARCHED_DIRECTORIES):
        if CHECKPOINT in files:
            return Path(name)
        children[:] = sorted(child for child in children if not child.startswith("."))
    return None
