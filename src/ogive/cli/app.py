"""The `ogive` command. Each command imports lazily, so that `--help` is fast."""

import io
import sys
import warnings
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import ogive
from ogive.cli import comparison, evaluation, export, forecasting, report, sweep, training, tuning
from ogive.cli.options import Algo, Assignments, ConfigFile, Preset, read_overrides
from ogive.core.errors import OgiveError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(training.train)
app.command()(training.resume)
app.command("eval")(evaluation.evaluate)
app.command()(comparison.compare)
app.command()(forecasting.forecast)
app.command()(tuning.tune)
app.command()(sweep.sweep)
app.command()(report.report)
app.command()(export.export)


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Distributional reinforcement learning: train agents that learn their return distribution."""
    if version:
        print(f"ogive {ogive.__version__}")
        raise typer.Exit


@app.command()
def config(
    algo: Algo,
    env: Annotated[str | None, typer.Argument(help="The environment, for its defaults.")] = None,
    preset: Preset = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
) -> None:
    """Print the settings (hyperparameters) that a run would use, as commented YAML."""
    from ogive.builders.configuration import configure_agent
    from ogive.config.files import format_commented_yaml
    from ogive.config.resolve import resolve_settings
    from ogive.environments.source import EnvSource

    overrides = read_overrides(config, assignments, preset=preset)
    with redirect_stdout(sys.stderr):
        settings = (
            configure_agent(algo, EnvSource(env), overrides)[0]
            if env
            else resolve_settings(algo, overrides)
        )
    text = format_commented_yaml(settings)
    # Settings files are read as UTF-8, with which other encodings share only ASCII.
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    print(text if is_utf8 else text.encode("ascii", "namereplace").decode(), end="")


@app.command("list")
def list_algorithms() -> None:
    """List the algorithms."""
    from ogive.config.algorithms import ALGORITHMS

    format_row = "{:<9}{:<19}{:<13}{:<29}{}".format
    print(format_row("NAME", "LEARNER", "HEAD", "ACTIONS", "SUMMARY"))
    for name, entry in ALGORITHMS.items():
        actions = ", ".join(kind for kind in entry.family.actions if kind != "multi-discrete")
        print(format_row(name, entry.family.name, entry.head, actions, entry.summary))
    print("\nEvery learner takes every head, as in: --set head=fqf")


def main() -> None:
    """Run the CLI. An `OgiveError` exits with status 2 and a message, without a traceback."""

    def format_warning(message: Any, *_: Any, **__: Any) -> str:
        return f"Warning: {message}\n"

    warnings.formatwarning = format_warning
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="ogive")
    except OgiveError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
