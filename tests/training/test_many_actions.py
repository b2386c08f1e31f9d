"""Large discrete action spaces, ordered or not, and rollouts that grow with the run length."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from export.helpers import open_session
from extras import require_extra
from gymnasium import spaces
from toy_tasks import ONLY_STATE, Bandit, make_small_agent, train_and_log

import ogive
import ogive.tasks
from ogive.algorithms.optimizers import Optimizer
from ogive.core.trajectory import Trajectory
from ogive.networks.layers import Dense
from ogive.networks.modules import replace_fields
from ogive.replay.rollout_buffer import RolloutBuffer

SHUFFLED = np.random.default_rng(0).permutation(24)


@pytest.mark.parametrize(("algo", "steps"), [("qrdqn", 16_000), ("dppo", 12_000)])
@pytest.mark.slow
def test_unordered_actions_are_distinguished(algo, steps, command):
    def make_env():
        return Bandit(lambda action, rng: float(SHUFFLED[action] == 0), spaces.Discrete(24))

    agent = make_small_agent(algo, make_env, gamma=1, smooth_actions=True).learn(steps)
    assert ogive.evaluate(agent, make_env).mean() == 1
    agent.save("agent.ogive")
    require_extra("onnx")
    command("export agent.ogive --onnx agent.onnx")
    (action,) = open_session("agent.onnx").run(["action"], {"observation": np.array([ONLY_STATE])})
    assert SHUFFLED[action] == 0


@pytest.mark.slow
def test_ordered_actions_generalize_to_neighbors():
    def measure_error(smooth):
        def make_env():
            return Bandit(lambda action, rng: rng.normal(action / 199), spaces.Discrete(200))

        agent = make_small_agent(
            "dqn", make_env, smooth_actions=smooth, exploration_final_eps=1
        ).learn(1500)
        z = agent.return_distribution([ONLY_STATE] * 200, np.arange(200))
        return np.abs(z.mean() - np.arange(200) / 199).mean()

    assert measure_error(True) < 0.12 < measure_error(False)


def test_long_run_grows_rollouts_unless_user_sets_size(skip_updates):
    def get_first_rollout_size(env="ogive/Coin-v0", **settings):
        trainer = make_small_agent("dppo", env, risk="cvar:0.5", **settings)._state.trainer
        trainer.schedule_until(1)
        return trainer._rollout_length * trainer.settings.num_envs

    lengths = [get_first_rollout_size(total_steps=steps) for steps in (799_999, 800_000, 10**8)]
    assert lengths == [512, 2048, 4608]
    assert (
        make_small_agent("dppo", "ogive/Coin-v0", risk="cvar:0.5", total_steps=10**6).learn(1).steps
        == 2048
    )
    assert get_first_rollout_size(gym.make("ogive/Coin-v0"), total_steps=800_000) == 2048
    assert (
        get_first_rollout_size(gym.make("ogive/Coin-v0"), total_steps=800_000, rollout_steps=64)
        == 64
    )
    assert get_first_rollout_size(total_steps=800_000, batch_size=64) == 512
    assert get_first_rollout_size(total_steps=800_000, num_envs=128) == 4096


@pytest.mark.parametrize(("length", "shape"), [(8, (40, 4)), (32, (40, 8)), (72, (36, 12))])
def test_longer_rollout_gets_similar_update_count(length, shape):
    buffer, zeros = RolloutBuffer(4, 10, 16), np.zeros((length, 2))
    buffer.add(Trajectory({}, zeros, zeros[..., None], {}, zeros, zeros, zeros))
    assert buffer.sample(0, np.random.default_rng(0))[0].rows.shape == shape


@pytest.mark.slow
def test_entropy_bonus_decay_lets_policy_converge():
    def measure_entropy(decay):
        def make_env():
            return Bandit(lambda action, rng: float(action), spaces.Discrete(2))

        return train_and_log(make_small_agent("dppo", make_env, ent_coef=3, ent_decay=decay), 8000)[
            -1
        ]["train/entropy"]

    assert measure_entropy(True) < 0.3 < 0.6 < measure_entropy(False)


def test_weight_decay_skips_biases_and_noise_parameters():
    layer = Dense(3, 2, np.random.default_rng(0), noise=0.5)
    layer = replace_fields(layer, bias=layer.bias + 1)
    optimizer = Optimizer(0.1, 1e-8, None, 0.0, "adam", weight_decay=2.0)
    no_gradient = jax.tree.map(np.zeros_like, layer)
    updated, _ = optimizer.step(layer, optimizer.init(layer), no_gradient, jax.numpy.float32(0.5))
    np.testing.assert_allclose(updated.weight, 0.9 * layer.weight, rtol=1e-6)
    assert np.array_equal(updated.bias, layer.bias) and np.array_equal(
        updated.spread[0], layer.spread[0]
    )
