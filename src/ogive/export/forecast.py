"""Exports a forecast to ONNX. The graph maps an observation and a step to a distribution."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import ogive
from ogive.core.disk import write_file
from ogive.core.errors import OgiveError
from ogive.core.observations import REMAINDER
from ogive.environments.augmentations import read_augmented_observation
from ogive.export.probes import PROBE_COUNT, sample_probes
from ogive.export.signature import GraphInput, Signature
from ogive.export.writing import enter_conversion
from ogive.forecasting.forecaster import Forecaster
from ogive.forecasting.network import NO_STEP

OUTPUTS = {"values": np.float32, "weights": np.float32, "familiar": np.bool_}


def write_forecast(forecaster: Forecaster, path: Path) -> list[GraphInput]:
    """Export `forecaster` to `path`, replacing any file there, and return the graph's inputs."""
    signature = Signature(forecaster)
    # The probes are mostly out of distribution, so real observations replace half of them.
    obs, examples = sample_probes(forecaster), forecaster.examples
    for name in examples.keys() & obs.keys():
        rows = examples[name].astype(float) + examples.get(name + REMAINDER, 0)
        obs[name][: len(rows)] = rows
    observation, nested = signature.to_graph_inputs(obs), signature.to_predict_observation(obs)
    signature.inputs.append(GraphInput("step", (), "int64"))
    metadata = {"version": ogive.__version__, "gamma": forecaster.gamma}
    metadata |= {"episodes": len(forecaster.totals)}
    if columns := forecaster.env_spec.columns:
        metadata["columns"] = columns.to_json()

    def predict_row(*arrays: Any) -> tuple[Any, ...]:
        values, in_support = signature.model(signature.to_model_inputs(arrays[:-1]), arrays[-1])
        weights = 0 * values + jnp.float32(1 / len(values))
        return values + forecaster.return_offset, weights, in_support

    with enter_conversion():
        from ogive.export.check import TOLERANCE, run_graph
        from ogive.export.conversion import convert_function

        graph = convert_function(predict_row, signature, OUTPUTS, {"ogive": json.dumps(metadata)})
    steps = np.linspace(NO_STEP, forecaster.model.reader.last_step, PROBE_COUNT).astype(np.int64)
    parsed_obs, _ = read_augmented_observation(replace(forecaster.env_spec, columns=None), nested)
    expected, expected_mask = forecaster.predict_returns(parsed_obs, steps)
    for values, _, in_support in run_graph(graph, observation | {"step": steps}).values():
        matches = np.abs(values - expected).max(axis=1) <= TOLERANCE * np.abs(expected).max()
        # Rounding may move an observation across the boundary of the support.
        has_crossed = in_support != expected_mask
        if has_crossed.sum() > 1 or not (matches | has_crossed).all():
            raise OgiveError(
                f"The graph differs from the forecast, so {path} was not written. Please report "
                "it as a bug, with the versions of jax, jax2onnx and onnxruntime."
            )
    write_file(path, graph)
    return signature.inputs
