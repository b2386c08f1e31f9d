"""End-to-end tests of `ogive export`."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.helpers import make_time_limited_env, make_untrained_agent, randomize_weights
from extras import skip_without

CUMSUM = jnp.cumsum
STANDALONE_SCRIPT = """
import json, sys
sys.modules.update(jax=None, jaxlib=None, equinox=None, ogive=None, jax2onnx=None)
import numpy, onnxruntime
feed = {"observation": numpy.load("observations.npy")}
print(json.dumps(onnxruntime.InferenceSession("out/agent.onnx").run(None, feed)[0].tolist()))
"""


@pytest.fixture
def export(command):
    make_untrained_agent("dqn", make_time_limited_env).save("run/checkpoint.ogive")
    return lambda line, status=0: command(f"export {line}", status, quiet=True)


def list_library_attributes():
    modules = jax, jax.lax, jax.nn, jnp, eqx, eqx.nn, eqx.nn.Linear, eqx.nn.Conv
    return [(module, name, value) for module in modules for name, value in vars(module).items()]


@skip_without("onnx")
def test_best_agent_runs_standalone_and_export_has_no_side_effects(export, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX2ONNX_ENABLE_STACKTRACE_METADATA", "1")
    monkeypatch.setattr(logging.root, "handlers", [])
    best, before = (
        randomize_weights(make_untrained_agent("dqn", make_time_limited_env)),
        list_library_attributes(),
    )
    best.save("run/best.ogive")
    assert "observation, float32 [batch, 3]" in export("run --best --onnx out/agent.onnx")

    assert [path.name for path in Path("out").iterdir()] == ["agent.onnx"]
    graph = Path("out/agent.onnx").read_bytes()
    assert b".py" not in graph and bytes(tmp_path) not in graph
    assert all(vars(module)[name] is value for module, name, value in before if callable(value))
    assert jnp.cumsum is CUMSUM and jnp.cumsum.__module__.startswith("jax.")
    assert not logging.root.handlers and logging.root.isEnabledFor(logging.ERROR)

    observations = np.random.default_rng(0).standard_normal((30, 3), np.float32)
    np.save("observations.npy", observations)
    actions = json.loads(subprocess.check_output([sys.executable, "-c", STANDALONE_SCRIPT]))
    assert actions == best.predict(observations, deterministic=True)[0].tolist()
    assert len(set(actions)) > 1


@skip_without("onnx")
def test_failed_verification_keeps_old_file(export, monkeypatch):
    randomize_weights(make_untrained_agent("dqn", make_time_limited_env)).save("agent.ogive")
    Path("agent.onnx").write_text("old")
    monkeypatch.setattr("ogive.export.conversion._to_env", lambda actions, action: 3 - action)
    message = export("agent.ogive --onnx agent.onnx", 2)
    assert "failed its check: its actions" in message and "agent.onnx was not written" in message
    assert Path("agent.onnx").read_text() == "old"


def make_callback_encoder(space, key):
    return lambda x: jax.pure_callback(np.tanh, x, x, vmap_method="expand_dims")


@skip_without("onnx")
def test_unconvertible_encoder_is_reported(export):
    make_untrained_agent("dqn", make_time_limited_env, encoder=make_callback_encoder).save(
        "own.ogive"
    )
    assert "--encoder" in export("own.ogive --onnx own.onnx", 2)
    message = export(f"own.ogive --onnx own.onnx --encoder {__name__}:make_callback_encoder", 2)
    assert "pure_callback" in message and "Your encoder" in message
    assert not Path("own.onnx").exists()


def test_invalid_arguments_are_rejected(export, monkeypatch):
    saved = Path("run/checkpoint.ogive").read_bytes()
    Path("renamed.bin").write_bytes(saved)
    assert "names a checkpoint" in export("run --onnx run/../run/checkpoint.ogive", 2)
    assert "names a checkpoint" in export("renamed.bin --onnx run/../renamed.bin", 2)
    assert Path("run/checkpoint.ogive").read_bytes() == Path("renamed.bin").read_bytes() == saved
    assert "ends in .onnx" in export("run --onnx run/config.yaml", 2)
    assert "is a directory" in export("run --onnx run", 2)
    assert "holds no best.ogive" in export("run --best --onnx agent.onnx", 2)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    assert 'pip install ".[onnx]"' in export("run --onnx agent.onnx", 2)
