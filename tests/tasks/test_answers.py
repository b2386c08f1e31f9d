"""Checks the documented returns of the built-in tasks against rollouts."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import ogive
import ogive.tasks

UP, RIGHT, DOWN = 0, 1, 2


@pytest.mark.parametrize("name", [name for name in gym.registry if name.startswith("ogive/")])
def test_task_passes_gymnasium_env_checker(name):
    env = gym.make(name).unwrapped
    check_env(env, skip_render_check=True)
    assert env.observation_space.contains(env.reset()[0])


@pytest.mark.parametrize(
    ("name", "actions", "mean", "cvar", "tolerance"),
    [
        ("Bet", [1], 0.7, -2, 0.25),
        ("RareBet", [1], -0.505, -14.05, 6),
        ("RareBet", [0], 0.5, 0.5, 0),
        ("Coin", [0, 1], 5.5, -2, 0.2),
        ("Harvest", [0] * 5, 2.5, 1.382, 0.04),
        ("SlipperyCliff", [RIGHT] * 5, 11.77, -3.31, 0.3),
        ("SlipperyCliff", [UP, *[RIGHT] * 5, DOWN], 7, 7, 0),
        ("Battery", [[0], [1], [0]] * 2, 7.2, -14.4, 1),
        ("Battery", [[1], [1], [0]] * 2, 4, 4, 0),
        ("Chain", [1] * 49, 11, 11, 0),
    ],
)
def test_policy_return_matches_documented_value(name, actions, mean, cvar, tolerance):
    env, returns = gym.make(f"ogive/{name}-v0").unwrapped, np.zeros(5000 if tolerance else 20)
    env.reset(seed=0)
    for episode in range(len(returns)):
        env.reset()
        for action in actions:
            _, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            if terminated or truncated:
                break
        assert terminated or truncated
    distribution = ogive.Distribution(returns)
    assert [distribution.mean(), distribution.cvar(0.1)] == pytest.approx(
        [mean, cvar], abs=tolerance + 1e-9
    )
