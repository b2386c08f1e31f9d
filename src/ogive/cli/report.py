"""`ogive report`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ogive.cli.policies import read_named_policies
from ogive.core.errors import OgiveError
from ogive.core.imports import import_encoder

MAX_REPORT_EPISODES = 10_000


def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="Run directories, or their parents.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The page. A CSV file is written beside it.")
    ] = Path("report.html"),
    env: Annotated[
        list[str] | None,
        typer.Option(
            "--env",
            metavar="ENV",
            help="An environment that was given as module:Id, or had no id. May be repeated.",
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:FUNCTION", help="A custom encoder. May be repeated."),
    ] = None,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]MODULE:FUNCTION",
            help="A baseline policy, to show beside the runs. May be repeated.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Episodes behind each agent's return distributions; 0 leaves those out.  "
            "[default: 100, or fewer if they are long]",
        ),
    ] = None,
) -> None:
    """Write a self-contained HTML report that compares runs across seeds."""
    from ogive.experiments.reports.logged_runs import find_runs

    if episodes is not None and not 0 <= episodes <= MAX_REPORT_EPISODES:
        raise OgiveError(f"--episodes must be from 0 to {MAX_REPORT_EPISODES:,}, not {episodes}.")
    runs, notes = find_runs(directories)  # rejects an invalid path before the slow imports

    from ogive.environments.registry import find_spec
    from ogive.experiments.reports import output
    from ogive.experiments.reports.agent_selection import RolloutOptions
    from ogive.experiments.reports.report import build_report
    from ogive.experiments.reports.text import escape_text

    page = output.validate_page_path(out, runs)
    with redirect_stdout(sys.stderr):  # an environment may print
        for name in env or ():
            find_spec(name)
        encoders = {name: import_encoder(name) for name in encoder or ()}
        baselines = {
            escape_text(name): each for name, each in read_named_policies(rule or []).items()
        }
        options = RolloutOptions(env or (), encoders, episodes, baselines)
        built_report = build_report(runs, options, notes, announce=partial(print, flush=True))
    output.write_report(built_report, page)
    output.print_report(built_report)
    print(escape_text(f"Wrote {out} and {out.with_suffix('.csv')}"))
