"""Ogive's assumptions about its dependencies, output streams and platform."""

import io
import os
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import pytest
from reports.helpers import write_fake_run
from toy_tasks import make_small_agent

import ogive
from ogive.cli.app import app, main
from ogive.cli.options import read_overrides
from ogive.config.resolve import resolve_settings
from ogive.experiments.sweeps.job import Job
from ogive.experiments.sweeps.launchers import make_ray_launcher
from ogive.processes.ray_cluster import RayCluster
from ogive.training import devices

JOB = Job("dqn", "CartPole-v1", "default", 0, 10, {}, None, Path("out/env/dqn/default/seed-0"))


@pytest.fixture
def ray(monkeypatch):
    """A mock of Ray with a single-node cluster."""
    ray = MagicMock(exceptions=SimpleNamespace(RayError=LookupError))
    ray.is_initialized.return_value = False
    ray.cluster_resources.return_value = resources = {"CPU": 12.0, "memory": 8e9}
    ray.nodes.return_value = [{"Alive": True, "Resources": resources}]
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(socket, "create_connection", MagicMock())
    return ray


def test_ray_version_mismatch_is_explained(ray):
    ray.init.side_effect = RuntimeError("Version mismatch: The cluster was started with:\n Ray: 9")
    with pytest.raises(ogive.OgiveError, match=r"Ray: 9\. Install the cluster's versions"):
        RayCluster("127.0.0.1:6379")


@pytest.mark.parametrize(
    ("gpus", "job_count", "device", "expected"),
    [
        (2, 4, "auto", 0.5),
        (2, 11, "gpu", 0.1666),
        (4, 2, "auto", 1),
        (2, 4, "cpu", 0),
        (0, 4, "auto", 0),
    ],
)
def test_ray_job_requests_gpu_fraction(ray, gpus, job_count, device, expected):
    ray.cluster_resources()["GPU"] = gpus
    launcher = make_ray_launcher(RayCluster("127.0.0.1:6379"), [JOB] * job_count, None)
    launcher.start(JOB._replace(settings={"device": device}))
    assert ray.remote.call_args.kwargs["num_gpus"] == expected


@pytest.mark.parametrize(("needed", "expected"), [(3 * 10**9, 3e9), (9 * 10**9, 8e9)])
def test_ray_memory_request_is_capped_at_node_memory(ray, needed, expected):
    make_ray_launcher(RayCluster("127.0.0.1:6379"), [JOB], None).start(JOB._replace(memory=needed))
    assert ray.remote.call_args.kwargs["memory"] == expected


def test_jax_platforms_without_cpu_is_rejected(request):
    before = jax.config.jax_platforms
    request.addfinalizer(lambda: jax.config.update("jax_platforms", before))
    devices.get_cpu_device()  # JAX is now initialized, and will not try the new platform
    devices.get_cpu_device.cache_clear()
    jax.config.update("jax_platforms", "cuda")
    with pytest.raises(ogive.OgiveError, match="JAX_PLATFORMS=cuda,cpu"):
        make_small_agent("dppo")


@pytest.fixture(params=["cp1252", "ascii"])
def capture_output(request, monkeypatch, tmp_path):
    """A function that runs a command with a non-Unicode stdout, and returns the bytes."""

    def run_command(*arguments):
        stream = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="0"):
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "argv", ["ogive", *arguments])
            main()
        return stream.buffer.getvalue()

    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.mark.parametrize("algo", ["dtrpo", "fqf", "d4pg"])
def test_config_output_round_trips_on_non_unicode_stream(capture_output, algo):
    Path("saved.yaml").write_bytes(capture_output("config", algo))
    assert resolve_settings(algo, read_overrides(Path("saved.yaml"), None)) == resolve_settings(
        algo, {}
    )


def test_other_commands_print_to_non_unicode_stream(capture_output):
    for command in app.registered_commands:
        assert b"Usage" in capture_output(command.name or command.callback.__name__, "--help")
    assert b"dppo" in capture_output("list")
    write_fake_run(Path("run"), 1, variant="γ")
    out = capture_output("report", "run", "--episodes", "0", "--out", "γ.html")
    assert rb"dqn \u03b3" in out and rb"Wrote \u03b3.html" in out


@pytest.fixture
def windows(monkeypatch):
    for module, name in [(os, "killpg"), (signal, "SIGKILL"), (signal, "SIGALRM")]:
        monkeypatch.delattr(module, name)
    monkeypatch.setattr("subprocess.Popen", None)


@pytest.mark.parametrize(
    "given",
    [{"env_workers": 1}, {"num_actors": 1}, {"num_actors": 1, "ray_address": "127.0.0.1:1"}],
)
def test_windows_rejects_workers_before_writing(windows, ray, tmp_path, given):
    with pytest.raises(ogive.OgiveError, match=f"{next(iter(given))} .* on Windows"):
        make_small_agent("dqn", out=tmp_path / "run", **given).learn(10)
    assert not (tmp_path / "run").exists()


def test_windows_rejects_sweeps(windows, command):
    assert "ogive sweep needs Linux or macOS" in command("sweep any.yaml", status=2)
