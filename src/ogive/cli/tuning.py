"""`ogive tune`."""

from pathlib import Path
from typing import Annotated

import typer

import ogive
from ogive.cli.options import (
    Algo,
    Assignments,
    ConfigFile,
    EncoderName,
    RiskSpec,
    parse_step_count,
    print_next_command,
    read_overrides,
)
from ogive.core.imports import import_encoder


def tune(
    algo: Algo,
    env: Annotated[str, typer.Argument(help="A Gymnasium id, or module:Id for your own.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The study directory, new or existing.")
    ] = Path("tuning"),
    steps: Annotated[str, typer.Option(metavar="N", help="Steps per training run.")] = "100000",
    trials: Annotated[int, typer.Option(help="Number of trials.")] = 30,
    seed: Annotated[int, typer.Option(help="Seeds the whole search.")] = 0,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The search space, as YAML.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", help="Parallel training runs.")] = 1,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run on the Ray cluster there.")
    ] = None,
    risk: RiskSpec = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    encoder: EncoderName = None,
) -> None:
    """Run a hyperparameter search. Rerun it to resume."""
    from ogive.config.files import read_settings
    from ogive.experiments.tuning.tune import BEST, PAGE

    given = read_overrides(config, assignments, risk=risk)
    fixed_settings = {
        name: given[name] for name in given if name not in ("algo", "env", "seed", "total_steps")
    }
    study = ogive.tune(
        algo,
        env,
        steps=parse_step_count(steps) or 0,
        trials=trials,
        seed=seed,
        out=out,
        space=read_settings(space) if space else None,
        jobs=jobs,
        ray=ray,
        encoder=import_encoder(encoder),
        **fixed_settings,
    )
    print(study, f"What mattered: {out / PAGE}", sep="\n")
    encoder_options = ["--encoder", encoder] if encoder else []
    print_next_command(
        "train", algo, env, "--steps", steps, "--config", str(out / BEST), *encoder_options
    )
