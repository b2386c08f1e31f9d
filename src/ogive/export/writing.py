"""The export pipeline: convert an agent, verify the graph, and only then write it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import ogive
from ogive.config.risk import Risk
from ogive.core.disk import check_writable, translate_write_errors, write_file
from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.evaluation.predictor import Predictor
from ogive.export.signature import GraphInput, Signature, build_array_names
from ogive.networks.compilation import disable_x64
from ogive.saved_agent import SavedAgent

METADATA_SETTINGS = {"algo", "head", "gamma", "risk", "time_limit", "clip_rewards"}
"""The settings that are stored in the graph's metadata. `env_kwargs` may hold a private path."""


def write_onnx(
    agent: SavedAgent, path: Path, risk: str | None = None
) -> tuple[list[GraphInput], list[str]]:
    """Export `agent` to `path`, replacing any file, and return the inputs and output names."""
    signature = Signature(predictor := agent.predictor.with_risk(risk))
    metadata = {"version": ogive.__version__, "steps": agent.steps}
    metadata |= predictor.settings.model_dump(include=METADATA_SETTINGS) | predictor.added_leaves
    metadata["risk"] = str(Risk.parse(risk or metadata["risk"]))
    if columns := predictor.env_spec.columns:
        metadata["columns"] = columns.to_json()
    metadata["source"] = "forecast" if predictor.model.forecast else "critic"
    outputs = _get_output_dtypes(predictor)
    with enter_conversion():
        from ogive.export.check import MismatchError, verify_graph
        from ogive.export.conversion import convert_agent

        try:
            graph = convert_agent(
                signature, predictor.env_spec, outputs, {"ogive": json.dumps(metadata)}
            )
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            raise _build_export_error(
                agent, path, f"jax2onnx cannot convert this agent ({reason})"
            ) from error
    try:
        with disable_x64():
            verify_graph(graph, predictor, signature)
    except MismatchError as error:
        raise _build_export_error(agent, path, f"The graph failed its check: {error}") from error
    write_file(path, graph)
    return signature.inputs, list(outputs)


def check_output_path(path: Path, checkpoint: Path) -> None:
    check_writable(path)
    with translate_write_errors(path):
        if path.is_dir():
            raise OgiveError(
                f"{path} is a directory. Give --onnx a file, such as {path / 'policy.onnx'}."
            )
        if path.suffix == ".ogive" or (path.exists() and path.samefile(checkpoint)):
            raise OgiveError(
                f"--onnx {path} names a checkpoint, which the export must not replace. "
                "Give a name such as policy.onnx."
            )
        if path.suffix.lower() != ".onnx":
            raise OgiveError(f"--onnx takes a file that ends in .onnx, not {str(path)!r}.")


def _get_output_dtypes(predictor: Predictor) -> dict[str, Any]:
    """Return the dtype of each graph output, by name."""
    types = {part.path: part.layout.space.dtype for part in predictor.env_spec.actions.parts}
    floats = ["values", "weights"] + ["next_state"] * (predictor.model.init_carry() is not None)
    action = zip(build_array_names("action", types), types.values(), strict=True)
    return dict(action) | dict.fromkeys(floats, np.float32)


def _build_export_error(agent: SavedAgent, path: Path, cause: str) -> OgiveError:
    hint = "Please report it as a bug, with the versions of jax, jax2onnx and onnxruntime."
    if agent.encoder_seed is not None:
        hint = (
            "Your encoder may use an operation that does not convert; write it with simpler ones."
        )
    return OgiveError(f"{cause}, so {path} was not written. {hint}")


@contextmanager
def enter_conversion() -> Iterator[None]:
    """Import the ONNX dependencies, silence them, and undo jax2onnx's root logger changes."""
    handlers, disabled = logging.root.handlers[:], logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), disable_x64():
            for module in ("onnxruntime", "jax2onnx"):
                import_extra(module, "onnx", "ogive export")
            yield
    finally:
        logging.disable(disabled)
        logging.root.handlers[:] = handlers
