"""End-to-end tests of the command line."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from extras import skip_without

from ogive import evaluate
from ogive.cli.options import read_overrides
from ogive.config.algorithms import ALGORITHMS
from ogive.config.resolve import resolve_settings

# Learning is tested in `tests/training`. No agent updates here, so only acting is compiled.
SMALL_AGENT_OPTIONS = (
    "--set hidden_sizes=4 --set num_envs=1 --set round_steps=16 --set buffer_size=1000 "
    "--set learning_starts=1e6 --set eval_episodes=2"
)


@pytest.fixture
def ogive(command, short_fits):
    return command


def test_train_then_eval_repeat_and_resume(ogive):
    out = ogive(
        f"train qrdqn CartPole-v1 --steps 2e2 --seed 5 --out 'my run' {SMALL_AGENT_OPTIONS}"
    )
    *progress, score, next_command = out.splitlines()
    assert "steps/s" in progress[0] and "left" in progress[0] and "\x1b" not in out
    assert score.startswith("Score: ")
    assert "after 208 steps" in ogive(next_command.removeprefix("Next: ogive "))
    assert len(json.loads(ogive("eval 'my run' --best --json --episodes 3"))["returns"]) == 3

    directory = Path("my run")
    names = {"config.yaml", "progress.csv", "monitor.csv", "checkpoint.ogive", "best.ogive"}
    assert names < {path.name for path in directory.iterdir()}
    assert list(directory.glob("events.out.tfevents.*"))
    rows = list(csv.DictReader((directory / "progress.csv").read_text().splitlines()))
    assert {"time/total_timesteps", "rollout/ep_rew_mean", "eval/mean_reward"} < rows[-1].keys()

    assert score in ogive("train qrdqn CartPole-v1 --config 'my run/config.yaml'")
    repeated = Path("runs/qrdqn-CartPole-v1-1/evaluations.csv")
    assert repeated.read_text() == (directory / "evaluations.csv").read_text()

    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert "already holds a run" in ogive("train dqn CartPole-v1 --out 'my run'", 2)
    assert before == {path: path.read_bytes() for path in directory.iterdir()}

    assert "give a larger --steps" in ogive("resume 'my run'")
    assert "has taken 208" in ogive("resume 'my run' --steps 100", 2)
    assert "304/300" in ogive("resume 'my run' --steps 300")


def test_risk_is_saved_reported_and_changed(ogive, monkeypatch):
    risk = "--risk cvar:0.75 --set risk_scope=step"
    ogive(f"train qrdqn ogive/Coin-v0 --steps 16 {risk} --out run {SMALL_AGENT_OPTIONS}")
    result = json.loads(ogive("eval run --json --episodes 50"))
    tail = result["measures"]["cvar:0.75"]
    assert tail["low"] < tail["value"] < tail["high"] and tail["value"] < result["mean"]
    assert result["quantiles"]["0.05"]["value"] == min(result["returns"])
    assert "Too few episodes" in result["notes"][0]
    assert "should be written" in ogive("eval run --risk cvar", 2)

    monkeypatch.setattr("ogive.evaluate", evaluate_spy := Mock(wraps=evaluate))
    assert "cvar:0.75" in ogive("eval run")
    assert "cvar:0.75" not in ogive("eval run --risk mean")
    assert [call.kwargs["risk"] for call in evaluate_spy.call_args_list] == [None, "mean"]


def test_checkpoint_never_triggers_module_import(ogive, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_task.py").write_text(
        "import gymnasium, toy_tasks\ngymnasium.register('Mine-v0', toy_tasks.Sides)\n"
        "import equinox\ndef encode(space, key): return equinox.nn.Linear(2, 8, key=key)\n"
    )
    env, encoder = "--env my_task:Mine-v0", "--encoder my_task:encode"
    out = ogive(f"train dqn my_task:Mine-v0 --steps 16 --out run {encoder} {SMALL_AGENT_OPTIONS}")
    assert out.endswith(f"eval run {env} {encoder}\n")
    for command in ("eval", "resume"):
        assert env in ogive(f"{command} run {encoder}", 2)
        assert "--encoder" in ogive(f"{command} run {env}", 2)
    assert "has no 'other'" in ogive(f"eval run {env} --encoder my_task:other", 2)
    assert "over 10 episodes" in ogive(f"eval run {env} {encoder}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train dpo CartPole-v1", "Did you mean 'dppo'"),
        ("train dppo Cartpole-v1", "Did you mean CartPole-v1"),
        ("train dppo Hopper-v3", "Hopper-v5"),
        ("train dppo CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train dppo CartPole-v1 --set gamma=2", "gamma cannot be 2"),
        ("train dppo CartPole-v1 --set n_steps=5", "rollout_steps"),
        ("train dppo CartPole-v1 --set out=elsewhere", "Unknown setting 'out'"),
        ("train dppo CartPole-v1 --seed 1 --set seed=2", "seed is given twice"),
        ("train dppo CartPole-v1 --steps many", "--steps takes a number"),
        ("train dppo CartPole-v1 --steps 0", "--steps must be"),
        ("train dppo CartPole-v1 --preset best", "preset cannot be"),
        ("train dppo CartPole-v1 --config none.yaml", "Cannot read"),
        ("train fqf Pendulum-v1", "These can: dppo"),
        ("eval nowhere", "no run directory or checkpoint"),
    ],
)
def test_invalid_command_prints_error_and_writes_nothing(ogive, line, message):
    assert message in ogive(line, 2)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("algo", ["dtrpo", "fqf", "d4pg"])
def test_config_output_round_trips(ogive, algo):
    Path("settings.yaml").write_text(ogive(f"config {algo} --preset paper --set gamma=0.5"))
    expected = resolve_settings(algo, {"preset": "paper", "gamma": 0.5})
    assert resolve_settings(algo, read_overrides(Path("settings.yaml"), None)) == expected


@skip_without("atari")
def test_config_depends_on_environment(ogive):
    assert "clip_rewards: false" in ogive("config fqf")
    assert "clip_rewards: true" in ogive("config fqf ALE/Pong-v5")


def test_list_names_every_algorithm(ogive):
    assert set(ALGORITHMS) < {line.split(" ")[0] for line in ogive("list").splitlines()}


def test_installed_command_runs_and_fails_without_traceback():
    program = Path(sys.executable).with_name("ogive")
    assert subprocess.check_output([program, "--version"], text=True).startswith("ogive 0.")
    failed = subprocess.run([program, "train", "dpo", "X"], capture_output=True, text=True)
    assert failed.returncode == 2
    assert failed.stderr.startswith("Error: Unknown algorithm")
