"""Distributional reinforcement learning: agents that learn the whole distribution of their return.

The names below are the public surface. Each is imported on first use, so `import ogive` is quick
and starts no JAX backend.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ogive.agent import Agent, load
    from ogive.core.errors import OgiveError
    from ogive.datasets.reading import read_logs
    from ogive.distributions.distribution import Distribution, directional_metric
    from ogive.environments.compiled.from_gymnax import from_gymnax
    from ogive.evaluation.calibration import calibrate
    from ogive.evaluation.comparison import compare
    from ogive.evaluation.evaluate import evaluate
    from ogive.evaluation.recording import record
    from ogive.experiments.tuning.tune import tune
    from ogive.forecasting.forecast import forecast

__all__ = [
    "Agent",
    "Distribution",
    "OgiveError",
    "calibrate",
    "compare",
    "directional_metric",
    "evaluate",
    "forecast",
    "from_gymnax",
    "load",
    "read_logs",
    "record",
    "tune",
]

_HOMES = {
    "Agent": "ogive.agent",
    "Distribution": "ogive.distributions.distribution",
    "OgiveError": "ogive.core.errors",
    "calibrate": "ogive.evaluation.calibration",
    "compare": "ogive.evaluation.comparison",
    "directional_metric": "ogive.distributions.distribution",
    "evaluate": "ogive.evaluation.evaluate",
    "forecast": "ogive.forecasting.forecast",
    "from_gymnax": "ogive.environments.compiled.from_gymnax",
    "load": "ogive.agent",
    "read_logs": "ogive.datasets.reading",
    "record": "ogive.evaluation.recording",
    "tune": "ogive.experiments.tuning.tune",
}

# Dependencies read these on import, and worker processes inherit them. The user's own values stay.
_PRIVACY_DEFAULTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # jax2onnx depends on huggingface-hub
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
}
os.environ.update({name: x for name, x in _PRIVACY_DEFAULTS.items() if name not in os.environ})


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("ogive")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'ogive' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
