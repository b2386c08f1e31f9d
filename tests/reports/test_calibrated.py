"""Calibration of saved agents' return distributions in a report."""

import csv
import itertools
import shutil
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from extras import require_extra
from reports.helpers import build_report_from, has_note, write_fake_run

import ogive
from ogive.evaluation import estimates
from ogive.experiments.reports import calibration, rollouts
from ogive.experiments.reports.output import render_csv, render_html

SOURCE = """
import equinox as eqx, gymnasium as gym, numpy as np

class Steady(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)
    length = 3

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(2, np.float32), 1.0, self.time >= self.length, False, {}

def encoder(space, key):
    return eqx.nn.Linear(2, 8, key=key)

gym.register("Steady-v0", Steady)
"""
ENV = "steady_task:Steady-v0"
CHARTS = (
    *("From the start", "Coverage", "Where returns fell", "Along the median episode"),
    *("Fractions at the start", "Fractions along the episode"),
)
UNTRAINED = {"hidden_sizes": 8, "num_quantiles": 4, "num_envs": 1, "round_steps": 4, "gamma": 0.5}


def unload_env_module():
    sys.modules.pop("steady_task", None)
    gym.registry.pop("Steady-v0", None)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """A directory with the environment's module, and two runs that stop before any update."""
    runs_directory = tmp_path_factory.mktemp("home")
    (runs_directory / "steady_task.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(runs_directory)
        from steady_task import Steady, encoder

        kwargs = UNTRAINED | {"eval_interval": 0}
        ogive.Agent("fqf", ENV, out=runs_directory / "named", **kwargs).learn(8)
        ogive.Agent("qrdqn", Steady, out=runs_directory / "coded", encoder=encoder, **kwargs).learn(
            8
        )
        yield runs_directory
    unload_env_module()


@pytest.fixture(autouse=True)
def reduce_resamples(monkeypatch):
    """Every episode has the same return, so more resamples would give the same intervals."""
    monkeypatch.setattr(estimates, "RESAMPLES", 5)


@pytest.fixture
def env_module(runs_directory):
    return __import__("steady_task")


def test_env_module_is_imported_only_when_requested(runs_directory):
    unload_env_module()
    report = build_report_from(runs_directory / "named", episodes=12, envs=["CartPole-v1"])
    assert not report.calibrated and "steady_task" not in sys.modules
    assert has_note(report, f"add: --env {ENV}") and has_note(
        report, "--env CartPole-v1 was not used"
    )
    report = build_report_from(runs_directory / "named", episodes=12, envs=[ENV])
    (calibrated,) = report.calibrated
    assert calibrated.predictions.realised.tolist() == [1.75, 1.5, 1] * 12
    assert calibrated.figures["Realised mean"] == pytest.approx(1.75)
    assert calibrated.verdict == "predictions too low"
    page = render_html(report)
    assert all(f'alt="Chart: {title}"' in page for title in CHARTS) and calibrated.verdict in page
    assert '"episodes",12,' in render_csv(report)


def test_encoder_and_unnamed_env_must_be_passed_again(runs_directory, env_module):
    assert has_note(
        build_report_from(runs_directory / "coded", episodes=1), "had no id. Name one with --env"
    )
    assert has_note(
        build_report_from(runs_directory / "coded", episodes=1, envs=[ENV]),
        "--encoder MODULE:FUNCTION",
    )
    kwargs = {"envs": ["CartPole-v1", ENV], "encoders": {"steady_task:encoder": env_module.encoder}}
    (calibrated,) = build_report_from(runs_directory / "coded", episodes=2, **kwargs).calibrated
    assert (calibrated.env, calibrated.verdict) == (ENV, "too few episodes to judge")


def test_recorded_encoder_is_matched_by_name_and_never_imported(tmp_path):
    (write_fake_run(tmp_path / "a", 1, "fqf") / "sweep.json").write_text(
        '{"encoder": "absent:wide"}'
    )
    report = build_report_from(tmp_path, episodes=1, encoders={"absent:narrow": print})
    assert has_note(report, "Add: --encoder absent:wide")


def test_infinite_episodes_are_truncated(runs_directory, env_module, monkeypatch):
    monkeypatch.setattr(env_module.Steady, "length", np.inf)
    monkeypatch.setattr(rollouts, "MAX_EPISODE_STEPS", 4)
    monkeypatch.setattr(rollouts, "STEP_BUDGET", 60)
    (calibrated,) = build_report_from(
        runs_directory / "named", episodes=None, envs=[ENV]
    ).calibrated
    assert np.bincount(calibrated.predictions.episode).tolist() == [4] * 20
    assert "stopped 20 long episodes" in calibrated.check.notes[1]


def test_atari_episode_truncates_at_step_limit(tmp_path, monkeypatch):
    require_extra("atari")
    monkeypatch.setattr(rollouts, "MAX_EPISODE_STEPS", 3)
    small = {"image_encoder": "pooled", "hidden_sizes": 4, "num_quantiles": 4, "buffer_size": 100}
    agent = ogive.Agent("qrdqn", "ALE/Pong-v5", env_kwargs={"frameskip": 2}, num_envs=1, **small)
    agent.save(
        write_fake_run(tmp_path / "a", 1, "qrdqn", env="ALE/Pong-v5") / "checkpoint.ogive",
        policy_only=True,
    )
    (calibrated,) = build_report_from(tmp_path, episodes=1).calibrated
    assert calibrated.predictions.time.tolist() == [0, 1, 2]
    assert any("stopped 1 long episode." in note for note in calibrated.check.notes)


def test_simulator_with_own_scenario_order_repeats_no_scenario(
    runs_directory, env_module, monkeypatch
):
    def reset(self, **kwargs):
        self.length = 1 + next(self.__dict__.setdefault("order", itertools.count()))
        return original_reset(self, **kwargs)

    original_reset = env_module.Steady.reset
    monkeypatch.setattr(env_module.Steady, "reset", reset)
    (calibrated,) = build_report_from(runs_directory / "named", episodes=12, envs=[ENV]).calibrated
    lengths = np.bincount(calibrated.predictions.episode)
    assert len(lengths) == len(set(lengths)) == 12


def test_verdict_does_not_depend_on_wall_time(runs_directory, env_module, monkeypatch):
    monkeypatch.setattr(env_module.Steady, "length", 1)
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, itertools.count(getattr(time, clock)(), 60).__next__)
    (calibrated,) = build_report_from(
        runs_directory / "named", episodes=None, envs=[ENV]
    ).calibrated
    assert calibrated.predictions.realised.tolist() == [1] * 100
    assert calibrated.verdict == "predictions too low"


def test_group_limit_is_applied_and_noted(runs_directory, env_module, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_CALIBRATED", 1)
    for seed, score in enumerate([30, 10, 20]):
        directory = write_fake_run(tmp_path / f"best-{seed}", score, "fqf", env=ENV, seed=seed)
        shutil.copy(runs_directory / "named/checkpoint.ogive", directory)
    write_fake_run(tmp_path / "worse", 1, "iqn", env=ENV)
    write_fake_run(tmp_path / "scalar", 99, "dqn", env=ENV, forecast_share=0)
    report = build_report_from(tmp_path, episodes=2, envs=[ENV])
    assert [calibrated.run.seed for calibrated in report.calibrated] == [2]
    assert has_note(report, "for iqn", "Only 1") and has_note(report, "for dqn", "scalar head")
    (tmp_path / "best-2/checkpoint.ogive").write_bytes(b"")
    assert build_report_from(tmp_path, episodes=2, envs=[ENV]).calibrated[0].run.seed == 1


def test_env_error_skips_only_calibration(runs_directory, env_module, monkeypatch):
    monkeypatch.setattr(env_module.Steady, "step", lambda *_: 1 / 0)
    report = build_report_from(runs_directory / "named", episodes=2, envs=[ENV])
    assert report.tasks and not report.calibrated and has_note(report, "ZeroDivisionError")


def test_baseline_policies_are_compared_and_failures_noted(runs_directory, env_module, monkeypatch):
    def reward_action(self, action):
        return np.zeros(2, np.float32), 10.0 * action - 5, True, False, {}

    monkeypatch.setattr(env_module.Steady, "step", reward_action)
    rules = {
        "<i>one": lambda _: 1,
        "zero": lambda _: 0,
        "other": lambda observation: observation[7],
    }
    report = build_report_from(runs_directory / "named", episodes=10, envs=[ENV], rules=rules)
    (baseline,) = report.beside_rules
    means = {name: result.mean() for name, result in baseline.table.items()}
    assert means == {"<i>one (rule)": 5, "zero (rule)": -5, "fqf": -5}
    assert has_note(report, "The rule other cannot run", "IndexError")
    page = render_html(report)
    assert "fqf - &lt;i&gt;one (rule)" in page and "<i>one" not in page
    rows = csv.DictReader(render_csv(report).splitlines())
    differences = [row["value"] for row in rows if row["versus"] and row["measure"] == "mean"]
    assert differences == ["-10.0", "0.0"]
