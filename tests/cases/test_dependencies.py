"""Nothing leaves the machine unasked, and dependencies are used as they really behave."""

import json
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from toy_tasks import Sides

from ogive.config.resolve import resolve_settings
from ogive.experiments.sweeps import launchers
from ogive.experiments.sweeps.job import Job
from ogive.experiments.sweeps.plan import _measure_simulator_bytes
from ogive.experiments.tuning.search import Search
from ogive.experiments.tuning.space import SearchSpace
from ogive.logging import trackers
from ogive.processes import memory

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
RUN = trackers.TrackedRun("id", "name", {"gamma": 0.9})


@pytest.mark.parametrize("user_values", [{}, {"ORT_DISABLE_TELEMETRY": "0"}])
def test_telemetry_is_off_unless_the_user_has_set_it(user_values):
    """The child imports none of those libraries."""
    env = {name: os.environ[name] for name in os.environ.keys() - SWITCHES.keys()} | user_values
    code = "import json, os, ogive; print(json.dumps(dict(os.environ)))"
    actual = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert {name: actual.get(name) for name in SWITCHES} == SWITCHES | user_values


def test_mlflow_run_is_tracked_when_another_job_creates_the_experiment(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := MagicMock())
    client = mlflow.MlflowClient()
    client.get_experiment_by_name.side_effect = [None, SimpleNamespace(experiment_id="7")]
    client.create_experiment.side_effect = RuntimeError("RESOURCE_ALREADY_EXISTS")
    client.search_runs.return_value = []
    with warnings.catch_warnings(action="error"):
        trackers.BackgroundTracker("mlflow", RUN).finish([], failed=False)
    assert client.create_run.call_args.args[0] == "7"
    assert client.set_terminated.call_args.args[1] == "FINISHED"


def test_tracker_failure_is_reported_at_once_and_retried(monkeypatch):
    tracker, reported = MagicMock(), threading.Event()
    tracker.start.side_effect = [ConnectionError("down"), None]
    tracker.log.side_effect = [ConnectionError("down"), None, None]
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", lambda _: tracker)
    monkeypatch.setitem(sys.modules, "mlflow", ModuleType("mlflow"))
    monkeypatch.setattr(
        warnings, "warn", warn := MagicMock(side_effect=lambda *_, **__: reported.set())
    )
    tracking = trackers.BackgroundTracker("mlflow", RUN)
    assert reported.wait(10)
    tracking.log(1, {})
    tracking.log(2, {})
    tracking.finish([], failed=False)
    assert [call.args[0] for call in tracker.log.call_args_list] == [1, 1, 2]
    assert tracker.finish.call_count == warn.call_count == 1


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        monkeypatch.setattr("ogive.processes.cgroups.CGROUP_ROOT", tmp_path)
        monkeypatch.setattr("ogive.processes.cgroups.MEMBERSHIP_FILE", tmp_path / "cgroup")
        for name, text in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 5000, "memory.stat": "anon 3000\nfile 1500"}),
        ("0::/slurm/job/task", {"slurm/job/memory.max": 2000, "slurm/job/task/memory.max": "max"}),
        ("0::/user.slice/a", {"user.slice/a/memory.high": 2000, "user.slice/memory.max": 4000}),
        (
            "5:cpu,cpuacct:/\n4:memory:/job/step\n0::/",
            {
                "memory/job/step/memory.limit_in_bytes": 9223372036854771712,
                "memory/job/memory.limit_in_bytes": 5000,
                "memory/job/memory.stat": "rss 0\ntotal_rss 3000\ntotal_cache 900",
            },
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2000}),
    ],
    ids=["container", "slurm", "systemd", "v1", "v1 container"],
)
def test_cgroup_memory_limit_is_seen(write_cgroups, monkeypatch, membership, files):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    write_cgroups(membership, files)
    assert memory.get_available_bytes() == 2000


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cgroup_cpu_quota_is_seen(write_cgroups, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    write_cgroups(membership, files)
    assert launchers.count_usable_cores() == expected


def count_late_failures(seed, directory):
    """Of trials 20 to 39, where the upper half of the range diverges."""
    space = SearchSpace("dppo", {"learning_rate": (1e-5, 1e-1)}, {})
    template = Job("dppo", "", "", seed, 1, {}, None, Path(directory))
    search = Search(template, space, {"learning_rate": 3e-4}, None, is_packed=False)
    for trial in search._suggest_trials(40):
        rate = trial.settings.get("learning_rate", 3e-4)
        trial.state, trial.scores = (
            ("failed", [1e9]) if rate > 1e-3 else ("complete", [-abs(np.log(rate / 3e-4))])
        )
        search.trials[trial.name] = trial
    return sum(trial.state == "failed" for trial in search.get_trials("search")[20:])


def test_search_avoids_settings_that_diverged(tmp_path):
    assert count_late_failures(0, tmp_path) <= 5


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (list(2 ** np.arange(5, 8)), [32, 64, 128]),
        (2 ** np.arange(5, 8), [32, 64, 128]),
        (range(32, 97, 32), [32, 64, 96]),
        ((np.int64(32), np.int64(64)), {"log": False, "low": 32, "high": 64}),
    ],
)
def test_space_accepts_numpy_values(values, expected):
    space = SearchSpace("dqn", {"batch_size": values, "hidden_sizes": [np.array([8, 8])]}, {})
    assert json.loads(json.dumps(space.plain)) == {"batch_size": expected, "hidden_sizes": [[8, 8]]}


class LargeSimulator(Sides):
    def __init__(self):
        super().__init__()
        self.table = np.ones(50 * 10**6, np.uint8)


def test_sweep_counts_the_memory_of_its_simulators(monkeypatch):
    monkeypatch.setitem(gym.registry, "Large-v0", EnvSpec("Large-v0", LargeSimulator))
    settings = resolve_settings("dppo", {"num_envs": 9})
    assert _measure_simulator_bytes("Large-v0", settings) == pytest.approx(500e6, rel=0.1)
