"""Arguments and options that several commands share, and their parsers."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ogive.core.errors import OgiveError, validate_integer
from ogive.core.imports import import_user_module

Algo = Annotated[str, typer.Argument(help="A name from `ogive list`.")]
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
Preset = Annotated[str | None, typer.Option(help="`default`, or `paper` for the publication's.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, as YAML.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated."),
]
RiskSpec = Annotated[
    str | None, typer.Option(metavar="SPEC", help="A risk measure, such as cvar:0.1.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the best agent, not the last.")]
EnvWorkers = Annotated[int, typer.Option(help="Processes that step a slow simulator.")]
EncoderName = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="A custom encoder network.")
]
EnvOverride = Annotated[
    str | None, typer.Option(help="The environment. Needed for one given as module:Id.")
]


def read_overrides(
    file: Path | None, assignments: list[str] | None, **flags: Any
) -> dict[str, Any]:
    """Return the settings in `file`, migrated, and overridden by `assignments` and `flags`."""
    from ogive.config.files import parse_assignments, read_settings
    from ogive.config.versions import upgrade_settings

    overrides = parse_assignments(assignments or [])
    for name, value in flags.items():
        if value is not None and overrides.setdefault(name, value) != value:
            raise OgiveError(
                f"{name} is given twice, as {value} and as {overrides[name]}; keep one."
            )
    return (upgrade_settings(read_settings(file), str(file)) if file else {}) | overrides


def parse_step_count(text: str | None) -> int | None:
    """Parse `--steps`, such as `1000000`, `1_000_000` or `1e6`."""
    try:
        return None if text is None else validate_integer("--steps", float(text), 1)
    except ValueError:
        raise OgiveError(f"--steps takes a number such as 100000 or 1e6, not {text!r}.") from None


def resolve_env_id(given: str | None, saved: str | None) -> str:
    """Return the environment id, `given` or `saved`. A `saved` id never triggers an import."""
    if given:
        return given
    if saved is None:
        raise OgiveError("This agent's environment had no id. Name one with --env.")
    if ":" in saved:
        raise OgiveError(
            "This agent's environment lies in a module, and a checkpoint never has one imported. "
            f"If you trust that module, add: --env {shlex.quote(saved)}"
        )
    return saved


def resolve_env(name: str | None) -> Any:
    """Return the function or class that `module:function` names. An id is returned unchanged."""
    module, _, attribute = (name or "").rpartition(":")
    return getattr(import_user_module(module, "--eval-env"), attribute, name) if module else name


def print_next_command(*arguments: str) -> None:
    """Print the next command, with the program path as typed: its venv may not be activated."""
    program = "ogive" if shutil.which("ogive") == sys.argv[0] else sys.argv[0]
    print("Next:", shlex.join([program, *arguments]))
