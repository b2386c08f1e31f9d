"""`ogive forecast`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import typer

import ogive
from ogive.cli.options import Best, EncoderName, EnvWorkers, print_next_command, read_overrides
from ogive.cli.policies import infer_env_id, read_policy
from ogive.core.errors import OgiveError


def forecast(
    policy: Annotated[
        str, typer.Argument(help="A run directory, a checkpoint, module:function or `logged`.")
    ],
    env: Annotated[str | None, typer.Option(help="The environment, or a file of logs.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new .ogive file.")] = None,
    episodes: Annotated[int, typer.Option(help="Episodes to learn from.")] = 500,
    gamma: Annotated[float, typer.Option(help="Discount factor; 1 is undiscounted.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Seeds the episodes and the fit.")] = 0,
    check: Annotated[int, typer.Option(metavar="N", help="Test calibration on N episodes.")] = 0,
    best: Best = False,
    encoder: EncoderName = None,
    env_workers: EnvWorkers = 0,
    columns: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A column of the logs.")
    ] = None,
) -> None:
    """Fit a policy's return distribution from any state. With logs, by off-policy evaluation."""
    from ogive.checkpoints.file import is_forecast_file
    from ogive.core.disk import translate_write_errors
    from ogive.datasets.reading import TABLE_ARGUMENTS, is_table
    from ogive.datasets.source import read_logs_from_settings
    from ogive.evaluation.calibration import MAX_CALIBRATION_EPISODES

    if not 0 <= check <= MAX_CALIBRATION_EPISODES:
        raise OgiveError(f"--check takes up to {MAX_CALIBRATION_EPISODES:,} episodes, not {check}.")
    if out and (out.suffix != ".ogive" or (out.exists() and not is_forecast_file(out))):
        raise OgiveError(f"{out} is no forecast. Give --out a new file that ends in .ogive.")
    if out:
        with translate_write_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=out.parent).close()
    file = out and out.absolute()  # a simulator may change the working directory
    with redirect_stdout(sys.stderr):
        is_behavior_policy = policy == "logged" and is_table(env)
        evaluated = None if is_behavior_policy else read_policy(policy, best, encoder)
        source: Any = infer_env_id([evaluated], env)
        if is_table(source):
            if check:
                raise OgiveError("--check plays fresh episodes, and logs cannot be played.")
            policy_settings = dict(getattr(evaluated, "settings", {}))
            column_settings = read_overrides(None, columns)
            for name in column_settings.keys() - TABLE_ARGUMENTS:
                raise OgiveError(
                    f"--set takes {', '.join(TABLE_ARGUMENTS)} here, and not {name!r}."
                )
            source = read_logs_from_settings(source, policy_settings | column_settings)
        fitted = ogive.forecast(
            evaluated, source, gamma=gamma, episodes=episodes, seed=seed, env_workers=env_workers
        )
    print(f"From an episode's start: {fitted.start}", flush=True)
    if file:
        fitted.save(file)
    if check:
        print(ogive.calibrate(fitted, source, check, seed, policy=evaluated))
    if out:
        print_next_command("export", str(out), "--onnx", str(out.with_suffix(".onnx")))
