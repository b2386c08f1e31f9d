"""Atari and MinAtar games, from the environment id to an update."""

import csv

import numpy as np
import pytest
from extras import skip_without
from toy_tasks import get_weights

import ogive

# Weights change only once a reward is sampled, and one long episode has more than many short.
FAST_SETTINGS = {"buffer_size": 2000, "learning_starts": 64, "batch_size": 16, "num_envs": 1}
FAST_SETTINGS |= {"train_freq": 16, "num_quantiles": 8, "eval_interval": 0, "forecast_share": 0}


def measure_changed_fraction(agent, steps):
    """Return the fraction of the first convolution's weights that change in `steps`."""
    first = "critic/image_encoder/observation/layer/0/weight"
    before = get_weights(agent)[first]
    return np.mean(get_weights(agent.learn(steps))[first] != before)


def test_image_q_learner_updates_convolution_and_keeps_unit_norm_hidden_weights():
    agent = ogive.Agent("qrdqn", "MinAtar/Breakout-v1", **FAST_SETTINGS)
    assert measure_changed_fraction(agent, 320) > 0.05
    rows = get_weights(agent)["critic/layer/0/weight"]
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, 1e-5)


@skip_without("atari")
def test_atari_trains_on_clipped_lives_and_reports_raw_episodes(tmp_path, skip_updates):
    settings = FAST_SETTINGS | {"learning_starts": 900, "hidden_sizes": 4}
    agent = ogive.Agent("dqn", "ALE/SpaceInvaders-v5", out=tmp_path, **settings).learn(1000)
    games = list(csv.DictReader((tmp_path / "monitor.csv").read_text().splitlines()[1:]))
    stored = agent._state.trainer._data._experience._storage.steps
    assert stored["rewards"].max() == 1
    assert stored["terminated"].sum() >= 3 * len(games) > 0
    assert all(float(game["r"]) % 5 == 0 and int(game["l"]) > 200 for game in games)


@pytest.mark.parametrize(
    ("algo", "env", "preset"),
    [
        pytest.param("fqf", "PongNoFrameskip-v4", "paper", marks=skip_without("atari")),
        ("iqn", "MinAtar/Breakout-v1", "default"),
    ],
)
@pytest.mark.slow
def test_game_updates_change_first_convolution(algo, env, preset):
    agent = ogive.Agent(algo, env, preset=preset, **FAST_SETTINGS)
    assert measure_changed_fraction(agent, 320) > 0.05
