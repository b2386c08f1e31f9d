"""Results of different problems are never mixed, and none is overwritten."""

import os
import shutil
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from reports.helpers import build_report_from, get_scores, has_note, write_fake_run
from toy_tasks import Doors, Sides, Timed, make_small_agent

import ogive
from ogive.environments.identity import find_changed_keys
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource
from ogive.tasks.lost_sales import LostSales


class Market(Timed):
    """Stores `rate` under another name, and `volume` in no form that can be read back."""

    def __init__(self, rate=1.0, volume=1, prices=None, seed=None):
        self.payment, self.prices, self.seed = float(rate), prices, seed
        self.noise = np.random.default_rng(seed).normal(size=volume)
        self.pid, self.step_count, self.trades = os.getpid(), 0, []

    def step(self, action):
        self.step_count += 1
        self.trades.append(action)
        return np.ones(2, np.float32), self.payment, True, False, {}


@dataclass
class MarketConfig:
    rate: float


def identify(env, **env_kwargs):
    source = EnvSource(env)
    source.infer_spec(EnvOptions(env_kwargs=env_kwargs))
    source.close()
    return source.identity


def make_local_class(payment):
    class Local(Doors):
        def step(self, action):
            return np.ones(2, np.float32), payment, True, False, {}

    return Local


def make_cartpole(gravity):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    return env


def make_from_namespace(args):
    return lambda: Market(volume=args.volume, seed=args.seed)


def make_prices(last):
    return np.append(np.zeros(100_000), last)


VARIATIONS = {
    "class": lambda x: (Sides, Doors)[x - 2],
    "partial": lambda x: partial(Market, 1.0, x),
    "closure": lambda x: lambda: Market(volume=x),
    "literal": lambda x: (lambda: Market(volume=2), lambda: Market(volume=3))[x - 2],
    "instance": Market,
    "validated": lambda x: LostSales(penalty=x),
    "clipped": lambda x: gym.wrappers.ClipReward(Market(), 0, x),
    "array": lambda x: Market(prices=make_prices(x)),
    "dataclass": lambda x: Market(prices=MarketConfig(x)),
    "namespace": lambda x: make_from_namespace(Namespace(volume=x, seed=0)),
    "local class": make_local_class,
    "assignment": make_cartpole,
    "time limit": lambda x: gym.wrappers.TimeLimit(Market(), x),
    "wrapper": lambda x: gym.wrappers.TransformReward(Market(), lambda reward: x * reward),
    "vector": lambda x: gym.vector.SyncVectorEnv([partial(Market, x)] * 2),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_identity_differs_exactly_when_an_argument_does(name):
    first, repeated, other = (identify(VARIATIONS[name](value)) for value in (2, 2, 3))
    assert first == repeated
    assert find_changed_keys(first, other)


def test_identity_ignores_seeds_state_and_the_form_of_the_environment():
    used = Market(2, seed=1)
    used.step(0)
    forms = [used, partial(Market, 2, seed=2), lambda: Market(2.0)]
    forms += [gym.wrappers.RecordEpisodeStatistics(Market(2))]
    expected = identify(Market, rate=2)
    assert [find_changed_keys(expected, identify(form)) for form in forms] == [[]] * 4
    by_function = identify(lambda: gym.make("CartPole-v1", render_mode="rgb_array"))
    assert not find_changed_keys(identify("CartPole-v1"), by_function)
    by_seed = [identify(make_from_namespace(Namespace(volume=2, seed=x, lr=x))) for x in (0, 1)]
    assert by_seed[0] == by_seed[1]


def test_identity_is_equal_in_another_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import gymnasium as gym, numpy as np\n"
        "from ogive.environments.identity import identify_env\n"
        "kwargs = {'tags': set('abcdef'), 'data': np.arange(1e5), 'f': lambda: 1, 'x': object()}\n"
        "print(identify_env(gym.make('CartPole-v1'), lambda **_: None, kwargs))\n"
    )
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, script], env=x) for x in environments)
    assert first == second and b"argument data" in first and len(first) < 2000


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_resume_needs_the_eval_env_of_the_run(tmp_path):
    make_small_agent("dppo", Sides, out=tmp_path, eval_env=partial(Market, 7)).learn(512)
    before = read_files(tmp_path)
    with pytest.raises(ogive.OgiveError, match=r"eval_env \(Market\).*--eval-env"):
        ogive.load(tmp_path, Sides, out=tmp_path).learn(512)
    with pytest.raises(ogive.OgiveError, match="payment was 7 and is now 8"):
        ogive.load(tmp_path, Sides, out=tmp_path, eval_env=partial(Market, 8))
    assert read_files(tmp_path) == before
    assert ogive.load(tmp_path, Sides, out=tmp_path, eval_env=Market(7)).learn(512).steps == 1024


def test_resume_command_takes_an_eval_env(command, skip_updates):
    make_small_agent("dppo", "CartPole-v1", out="run", eval_env="CartPole-v0").learn(512)
    assert "CartPole-v0" in command("resume run --steps 1024", status=2)
    command("resume run --steps 1024 --eval-env CartPole-v0")
    assert ogive.load("run").steps == 1024


def test_resume_refuses_another_environment_class(tmp_path):
    make_small_agent("dppo", Sides, out=tmp_path / "run").learn(512)
    with pytest.raises(ogive.OgiveError, match="class was Sides and is now Doors"):
        ogive.load(tmp_path / "run", Doors, out=tmp_path / "run")
    assert ogive.load(tmp_path / "run", Doors, out=tmp_path / "new").learn(512).steps == 1024


def test_report_separates_environments_with_equal_spaces(tmp_path, monkeypatch):
    for seed, env in enumerate([Market, Market, partial(Market, 5), Doors]):
        make_small_agent("dppo", env, out=tmp_path / str(seed), seed=seed).learn(512)
    seeds = {
        task.name: [each.seed for group in task.groups for each in group.runs]
        for task in build_report_from(tmp_path).tasks
    }
    expected = {"Market Market.payment=1": [0, 1], "Market Market.payment=5": [2], "Doors": [3]}
    assert seeds == expected
    monkeypatch.setitem(
        gym.registry, "Market-v0", gym.envs.registration.EnvSpec("Market-v0", Market)
    )
    report = build_report_from(tmp_path / "3", episodes=1, envs=["Market-v0"])
    assert not report.calibrated and has_note(report, "class was Doors and is now Market")


def test_report_pools_a_run_without_an_identity_only_with_a_single_candidate(tmp_path):
    def write_run(seed, **identity):
        saved = {"problem": {"env": identity, "eval_env": None}}
        write_fake_run(tmp_path / str(seed), seed, seed=seed, saved=saved)

    write_run(0)
    write_run(1, code="a")
    assert [get_scores(task) for task in build_report_from(tmp_path).tasks] == [{"dqn": [0, 1]}]
    write_run(2, code="b")
    assert len(build_report_from(tmp_path).tasks) == 3


def test_report_names_groups_by_their_objectives(tmp_path):
    write_fake_run(tmp_path / "mean", 2, "qrdqn", total_steps=400)
    write_fake_run(tmp_path / "cvar", 1, "qrdqn", total_steps=512, risk="cvar:0.1")
    names = list(get_scores(build_report_from(tmp_path).tasks[0]))
    assert names == ["qrdqn risk=mean", "qrdqn risk=cvar:0.1"]


def test_study_refuses_other_arguments(tmp_path, monkeypatch):
    def tune(rate):
        ogive.tune("dppo", partial(Market, rate), steps=512, out=tmp_path, hidden_sizes=(16, 16))

    monkeypatch.setattr("ogive.experiments.tuning.search.Search.run_stages", lambda *_: sys.exit())
    for _ in range(2):
        with pytest.raises(SystemExit):
            tune(1)
    with pytest.raises(ogive.OgiveError, match="payment was 1 and is now 2"):
        tune(2)


def test_sweep_refuses_an_environment_whose_code_has_changed(command, monkeypatch):
    from sweeps.conftest import ENV_SOURCE, SMALL_SETTINGS

    def install(source):
        Path("pump.py").write_text(source.replace("Pay-v0", "Pump-v0"))
        shutil.rmtree("__pycache__", ignore_errors=True)
        sys.modules.pop("pump", None)
        gym.registry.pop("Pump-v0", None)

    monkeypatch.setattr(sys, "path", list(sys.path))
    keys = {"algos": ["dqn"], "envs": ["pump:Pump-v0"], "seeds": [0], "steps": 40, "out": "out"}
    Path("sweep.yaml").write_text(repr(keys | {"settings": SMALL_SETTINGS}))
    install(ENV_SOURCE)
    command("sweep sweep.yaml")
    install(ENV_SOURCE.replace("        self.steps += 1", "        self.steps += 1  # a comment"))
    command("sweep sweep.yaml --dry-run")
    install(ENV_SOURCE.replace("self.pay + (", "self.pay - ("))
    assert "environment has changed: code was" in command("sweep sweep.yaml", status=2)
