"""`ogive export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ogive.cli.options import Best, EncoderName, RiskSpec, RunPath
from ogive.core.errors import OgiveError
from ogive.core.imports import import_encoder


def export(
    run: RunPath,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    best: Best = False,
    encoder: EncoderName = None,
    risk: RiskSpec = None,
) -> None:
    """Export a trained agent or a forecast to ONNX for deployment, verified in onnxruntime."""
    from ogive.checkpoints.file import is_forecast_file, read_checkpoint
    from ogive.export.forecast import OUTPUTS, write_forecast
    from ogive.export.writing import check_output_path, write_onnx
    from ogive.forecasting.forecaster import Forecaster
    from ogive.logging.checkpoint_lookup import find_checkpoint
    from ogive.saved_agent import load_policy

    checkpoint = find_checkpoint(run, best=best)
    check_output_path(onnx, checkpoint)
    if is_forecast_file(checkpoint):
        if risk is not None:
            raise OgiveError("--risk changes how an agent acts, and this file holds a forecast.")
        inputs = write_forecast(Forecaster.from_tree(read_checkpoint(checkpoint)), onnx)
        return _print_summary(f"{onnx}: a forecast", inputs, list(OUTPUTS))
    agent = load_policy(checkpoint, import_encoder(encoder))
    settings, augmentations = agent.predictor.settings, agent.predictor.env_spec.augmentations
    description = f"{onnx}: {settings.algo} after {agent.steps:,} steps"
    _print_summary(description, *write_onnx(agent, onnx, risk))
    if added := ("time left",) * (settings.time_limit == "horizon") + augmentations:
        print(
            f"The observation is that of `agent.wrap(env)`, with the {' and '.join(added)} in it."
        )
    columns = agent.predictor.env_spec.columns
    for column in (*columns.observation, *columns.action) if columns else ():
        if column.is_text:
            print(f"{column.name!r} is a code, counting from 0 through {column.labels!s:.200}.")
    for name in augmentations:
        print(f"The {name}'s start and limits are in the file's metadata, as JSON under `ogive`.")


def _print_summary(description: str, inputs: list[Any], outputs: list[str]) -> None:
    print(f"Wrote {description}, checked in onnxruntime.")
    for name, shape, dtype, *_ in inputs:
        print(f"Input: {name}, {dtype} [{', '.join(map(str, ('batch', *shape)))}]")
    print(f"Outputs: {', '.join(outputs)}")
