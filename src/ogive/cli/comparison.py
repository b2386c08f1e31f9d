"""`ogive compare`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import ogive
from ogive.cli.options import Best, EncoderName, EnvOverride, EnvWorkers
from ogive.cli.policies import infer_env_id, read_named_policies
from ogive.core.errors import OgiveError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def compare(
    policies: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]POLICY...", help="Run directory, checkpoint or module:function."
        ),
    ],
    env: EnvOverride = None,
    episodes: Annotated[int | None, typer.Option(help="Per policy. Default: 200 or more.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the episodes.")] = 0,
    risk: Annotated[str, typer.Option(metavar="SPEC", help="Shown beside the mean.")] = "cvar:0.1",
    best: Best = False,
    encoder: EncoderName = None,
    env_workers: EnvWorkers = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the returns, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Evaluate agents and baseline policies on the same episodes, and print their differences."""
    from ogive.core.disk import write_atomically

    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise OgiveError(f"--plot takes a {', '.join(PLOT_SUFFIXES)} file, not {plot.name!r}.")
    plot = plot and plot.absolute()  # a simulator may change the working directory
    # A simulator or a policy may print, and stdout must hold only the JSON object.
    with redirect_stdout(sys.stderr):
        policies_by_name = read_named_policies(policies, best, encoder)
        env = infer_env_id(policies_by_name.values(), env)
        comparison = ogive.compare(
            policies_by_name, env, episodes, seed, risk=risk, env_workers=env_workers
        )
    if as_json:
        summary = comparison.as_dict()
        for group in ("policies", "differences", "info"):
            for row in summary[group].values():
                row |= {name: each.as_dict() for name, each in row.items() if each is not None}
        returns = {name: result.returns.tolist() for name, result in comparison.items()}
        print(json.dumps({"env": env} | summary | {"returns": returns}))
    else:
        print(comparison)
    if plot:
        figure: Any = comparison.plot().figure
        with write_atomically(plot) as temporary_path:
            figure.savefig(temporary_path, format=plot.suffix[1:].lower())
