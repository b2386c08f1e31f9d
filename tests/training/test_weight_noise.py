"""Noisy layers and parameter noise."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from toy_tasks import (
    STARTS,
    Sides,
    assert_solves_sides,
    have_same_weights,
    make_small_agent,
    train_and_log,
)

import ogive
import ogive.tasks
from ogive.actors.weight_noise import WeightNoise
from ogive.config.resolve import resolve_settings
from ogive.networks.layers import Dense
from ogive.networks.weight_noise import apply_weight_noise, get_noise_size


def test_noisy_layers_are_factorized_and_parameter_noise_is_not():
    rng = np.random.default_rng(0)
    layers = [Dense(4, 1, rng, 0, noise) for noise in (0.5, None, 0.0)]
    assert get_noise_size(layers) == 10
    noisy, noiseless, perturbed = apply_weight_noise(
        layers, jax.numpy.float32([-4, 1, 4, 9, 0, 5, 6, 7, 8, 9])
    )
    assert (noisy.weight.tolist(), noisy.bias.tolist()) == ([[-0.5, -1, -1.5, 0]], [-0.5])
    assert noiseless.weight.tolist() == [[0, 0, 0, 0]]
    assert (perturbed.weight.tolist(), perturbed.bias.tolist()) == ([[6, 7, 8, 9]], [5])


def test_noise_is_resampled_per_env_at_episode_start_or_step_limit():
    noise = WeightNoise(np.random.default_rng(0), num_envs=2, max_steps=3, scale=None)
    draws = np.array([noise.sample_noise(1, np.array([step == 1, False])) for step in range(5)])[
        ..., 0
    ]
    assert (np.diff(draws, axis=0) != 0).T.tolist() == [[1, 0, 0, 1], [0, 0, 1, 0]]
    assert draws[0, 0] != draws[0, 1]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("rainbow", {}),
        pytest.param(
            "iqn", {"exploration": "parameter", "priority": "learning"}, marks=pytest.mark.slow
        ),
        pytest.param("ddpg", {"exploration": "noisy"}, marks=pytest.mark.slow),
        pytest.param(
            "ddpg", {"exploration": "parameter", "priority": "dual"}, marks=pytest.mark.slow
        ),
    ],
)
def test_weight_noise_learns_resumes_exactly_and_is_off_in_predict(algo, settings, tmp_path):
    def make_env():
        return Sides(continuous=algo == "ddpg")

    agent = make_small_agent(algo, make_env, total_steps=2300, **settings)
    rows = train_and_log(agent, 2048)
    agent.save(tmp_path / "agent.ogive")
    resumed = ogive.load(tmp_path / "agent.ogive", make_env).learn()
    assert have_same_weights(agent.learn(), resumed)
    assert_solves_sides(agent, make_env)
    actions = np.array([agent.predict(STARTS, deterministic=True)[0] for _ in range(9)])
    assert (actions == actions[0]).all()
    if agent.config.exploration == "noisy":
        noise_stds = [row["train/noisy_spread"] for row in rows if "train/noisy_spread" in row]
        assert noise_stds[-1] != pytest.approx(noise_stds[0], rel=0.01)
    elif algo == "iqn":
        # In the second step all actions tie, so any noise changes more of them than ε would.
        assert rows[-1]["rollout/parameter_noise"] < rows[5]["rollout/parameter_noise"] / 2
    else:
        distance = np.mean([row["rollout/action_distance"] for row in rows[-8:]])
        assert distance == pytest.approx(0.2, rel=0.4)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_rainbow_is_c51_with_five_extensions(preset):
    rainbow = resolve_settings("rainbow", {"preset": preset})
    actual = (rainbow.head, rainbow.double_q, rainbow.dueling, rainbow.n_step)
    assert actual == ("categorical", True, True, 3)
    assert (rainbow.exploration, rainbow.priority) == ("noisy", "sampling")


@pytest.mark.parametrize("exploration", ["action", "noisy", "parameter"])
@pytest.mark.slow
def test_only_weight_noise_solves_long_chain(exploration):
    def make_env():
        return TransformReward(gym.make("ogive/Chain-v0"), lambda r: rewards.add(r) or r)

    rewards = set()
    make_small_agent("dqn", make_env, exploration=exploration).learn(
        8000, lambda *_: 1 not in rewards
    )
    assert (1 in rewards) == (exploration != "action")
