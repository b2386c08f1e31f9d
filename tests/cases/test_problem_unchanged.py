"""Training optimizes the user's problem: its rewards, its risk, its time limit and its settings."""

import itertools
import warnings
from pathlib import Path

import numpy as np
import pytest
import yaml
from extras import mark_slow
from toy_tasks import ONLY_STATE, Bandit, Doors, Timed, make_small_agent

import ogive
from ogive.cli.options import read_overrides
from ogive.config.resolve import resolve_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
CRISIS_START, CRISIS_STEPS = 700, 18


def make_crisis_env(crisis_steps=CRISIS_STEPS, loss=10_000):
    """Action 0 pays 0.5. Action 1 pays 1, except in `crisis_steps` consecutive tries."""
    tries = itertools.count(-CRISIS_START)

    def compute_reward(action, _):
        return 0.5 if action == 0 else -loss if 0 <= next(tries) < crisis_steps else 1

    return lambda: Bandit(compute_reward)


def record_alternating_actions(env):
    actions = itertools.cycle([0, 1])
    return ogive.record(lambda _: next(actions), env, 4000)


def get_action_means(agent):
    return [agent.return_distribution(ONLY_STATE, action).mean() for action in (0, 1)]


@pytest.fixture(scope="module")
def crisis_logs():
    return record_alternating_actions(make_crisis_env())


@pytest.mark.parametrize("algo", [*mark_slow("c51"), "qrdqn"])
def test_logged_crisis_counts_in_full(algo, crisis_logs):
    agent = make_small_agent(algo, crisis_logs, holdout_fraction=0, batch_size=256).learn(1000)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == 0
    assert get_action_means(agent)[1] == pytest.approx(-89, rel=0.2)


@pytest.mark.parametrize("algo", ["c51", "qrdqn", *mark_slow("dqn", "iqn", "fqf")])
def test_online_crisis_counts_in_full(algo):
    agent = make_small_agent(algo, make_crisis_env()).learn(3000)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == 0
    assert get_action_means(agent)[1] < -50


def test_lone_logged_outlier_decides_the_action_and_is_reported():
    logs = record_alternating_actions(make_crisis_env(crisis_steps=1, loss=1e6))
    with pytest.warns(UserWarning, match=r"magnitude 1e\+06.*limit_reward_outlier=False"):
        agent = make_small_agent("c51", logs, holdout_fraction=0, batch_size=256).learn(1000)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == 0


def test_lone_outlier_counts_in_full_without_the_limit():
    logs = record_alternating_actions(make_crisis_env(crisis_steps=1, loss=1e6))
    given = {"holdout_fraction": 0, "batch_size": 256, "limit_reward_outlier": False}
    agent = make_small_agent("c51", logs, **given).learn(1000)
    assert get_action_means(agent)[1] == pytest.approx(-499, rel=0.3)


class PriceSpikes(Bandit):
    """The second feature is a price from 0 to 1, or one time in ten from 1,000 to 10,000."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        low, high = (1e3, 1e4) if self.np_random.random() < 0.1 else (0, 1)
        return np.float32([1, self.np_random.uniform(low, high)]), {}


def test_observation_spikes_that_clipping_makes_alike_are_reported():
    with pytest.warns(UserWarning, match="Feature 1 of observation .* distinct outliers"):
        make_small_agent("dppo", lambda: PriceSpikes(lambda *_: 0)).learn(1024)


@pytest.mark.parametrize(
    ("algo", "given", "expected"),
    [
        ("qrdqn", {"risk": "cvar:0.1"}, "episode"),
        ("d4pg", {"risk": "mean-cvar:0.1:0.5"}, "episode"),
        ("tqc", {"risk": "cvar:0.1"}, "episode"),
        ("qrdqn", {"risk": "cvar:0.1", "risk_scope": "step"}, "step"),
        ("iqn", {"risk": "cvar:0.1", "preset": "paper"}, "step"),
        ("iqn", {"risk": "wang:-0.75"}, "step"),
    ],
)
def test_cvar_defaults_to_the_episode_scope(algo, given, expected):
    assert resolve_settings(algo, given).risk_scope == expected
    assert resolve_settings(algo, given, {"atari", "images"}).risk_scope == expected


@pytest.mark.parametrize("version", [1, 2])
def test_stored_agent_keeps_the_step_scope(version):
    agent = ogive.load(FIXTURES / f"format-{version}/fqf", risk="cvar:0.5")
    assert agent.config.risk_scope == "step"


def test_time_limit_ends_an_undiscounted_return():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gamma is 1")
        agent = make_small_agent(
            "qrdqn", Doors, gamma=1, n_step=1, target_update_interval=64
        ).learn(4000)
    assert agent.return_distribution(ONLY_STATE).mean() == pytest.approx(5, abs=1)


def test_time_limit_ends_the_return_when_loading_sets_gamma_to_one():
    assert ogive.load(FIXTURES / "format-2/fqf", gamma=1).config.time_limit == "termination"


class Censored(Timed):
    """Terminates after 3 steps, unless it is truncated at random before."""

    def step(self, action):
        self.time += 1
        terminated = self.time == 3
        return ONLY_STATE, 1.0, terminated, not terminated and self.np_random.random() < 0.3, {}


@pytest.mark.parametrize(("env", "expected"), [(Doors, "termination"), (Censored, "truncation")])
def test_only_a_time_limit_ends_a_logged_return(env, expected):
    logs = ogive.record(lambda _: 0, env, 20)
    assert make_small_agent("qrdqn", logs, gamma=1).config.time_limit == expected


class DelayedPayment(Timed):
    """A first action of 1 costs 0.2 and pays 1 ten steps later. Observations show only time."""

    def step(self, action):
        if self.time == 0:
            self.invested = action
        self.time += 1
        payment = {1: -0.2, 11: 1}.get(self.time, 0) * self.invested
        observation = np.float32([0, self.time / 11])
        return observation, payment + self.np_random.normal(0, 0.1), self.time == 11, False, {}


def test_default_lambda_credits_a_hidden_delayed_effect():
    agent = make_small_agent("dppo", DelayedPayment).learn(10_000)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == 1


def write_config(directory, version, run, without=(), **changes):
    values = yaml.safe_load((FIXTURES / f"format-{version}/{run}/config.yaml").read_bytes())
    file = directory / "renamed.yml"
    file.write_text(yaml.safe_dump({k: v for k, v in values.items() if k not in without} | changes))
    return file


def test_format_1_config_gains_no_later_default(tmp_path):
    file = write_config(tmp_path, 1, "nested", without=["algo"])
    with pytest.warns(UserWarning, match="format 1.*n-step windows") as caught:
        settings = resolve_settings("qrdqn", read_overrides(file, None))
    assert (settings.forecast_share, settings.head_norm, settings.weight_norm) == (0, False, False)
    assert "lacks" not in str(caught[0].message)


@pytest.mark.parametrize("version", [1, 2])
def test_old_config_keeps_its_scope_and_names_the_keys_that_it_lacks(version, tmp_path):
    without = ["risk_scope", "time_limit", "batch_size"]
    file = write_config(tmp_path, version, "fqf", without, risk="cvar:0.5", gamma=1)
    with pytest.warns(UserWarning, match=rf"format {version}.*lacks.*batch_size.*risk_scope"):
        settings = resolve_settings("fqf", read_overrides(file, None))
    assert (settings.risk_scope, settings.time_limit) == ("step", "truncation")


@pytest.mark.filterwarnings("error")
def test_written_config_has_a_version_and_a_handwritten_one_gets_current_defaults(command):
    Path("whole.yaml").write_text(written := command("config qrdqn --set gamma=0.9"))
    assert yaml.safe_load(written)["format_version"] == 3
    assert yaml.safe_load(command("config qrdqn --config whole.yaml")) == yaml.safe_load(written)
    Path("config.yaml").write_text("gamma: 0.9")
    assert command("config qrdqn --config config.yaml") == written
    Path("newer.yaml").write_text("format_version: 99")
    assert "Upgrade Ogive" in command("config qrdqn --config newer.yaml", 2)
