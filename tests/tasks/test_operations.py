"""The operations benchmarks agree with published figures, and with their batched simulation."""

import importlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ogive
import ogive.tasks

NAMES = [
    "battery",
    "lost-sales",
    "joint-replenishment",
    "criss-cross",
    "perishables",
    "dual-sourcing",
    "serial-chain",
    "call-hedging",
]


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/operations")
    return importlib.import_module("rules")


def run_episode(env, policy):
    (observation, _), total, ended = env.reset(seed=0), 0, False
    while not ended:
        action = policy(observation)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("name", NAMES)
def test_environment_matches_batched_simulation(rules, name):
    rule = rules.Rule.load(name)
    (expected,) = rule.simulate_returns(
        rules.sample_episodes(rule.problem, rule.problem.horizon, 0)
    )
    assert run_episode(rule.problem, rule) == pytest.approx(expected, rel=1e-4)
    if name == "battery":
        assert run_episode(gym.make("ogive/GridBattery-v0"), rule) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "cost"),
    [("perishables", 1474 / 97.45), ("dual-sourcing", 219.7), ("serial-chain", 47.65)],
)
def test_rule_has_published_cost_per_period(rules, name, cost):
    rule = rules.Rule.load(name)
    returns = rule.simulate_returns(rules.sample_episodes(rule.problem, 200_000, 0))
    assert -rules.compute_score(rule.problem, returns) == pytest.approx(cost, rel=0.005)


def test_grid_battery_takes_start_day_and_reports_costs():
    env = gym.make("ogive/GridBattery-v0", price_scale=2)
    first, second = (env.reset(seed=seed, options={"start_day": 9})[0] for seed in (0, 1))
    np.testing.assert_array_equal(first, second)
    _, reward, *_, info = env.step(np.float32([-1]))
    assert (reward, info) == (
        pytest.approx(0.94 * first[1] - 2),
        {"cycles": 1 / 8, "reserve_short": 0},
    )
    assert env.step(np.float32([-1]))[-1]["reserve_short"] == 1
    with pytest.raises(ogive.OgiveError, match="start_day must be at most 723"):
        env.reset(options={"start_day": 724})
