"""`TrainState` is one immutable pytree, and rewards have a last axis."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import Timed, make_small_agent

from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.replay.buffer import Replay
from ogive.replay.table import ReplayOptions


@pytest.mark.parametrize("algo", ["dppo", "qrdqn"])
def test_training_replaces_state_and_leaves_earlier_one_unchanged(algo):
    trainer = (agent := make_small_agent(algo).learn(512))._state.trainer
    before = trainer.state
    copied = jax.tree.map(np.array, before)
    agent.learn(512)
    jax.tree.map(np.testing.assert_array_equal, before, copied)
    assert (before.step, trainer.state.step) == (512, 1024)
    assert jax.random.wrap_key_data(trainer.state.key) != jax.random.wrap_key_data(before.key)


def test_replay_sums_every_reward_and_transforms_only_the_first():
    env_spec = EnvironmentSpec(spaces.Discrete(3), spaces.Discrete(2), reward_count=2)
    settings = resolve_settings("dqn", {"n_step": 2, "gamma": 0.5, "buffer_size": 100})
    replay, time = Replay(env_spec, settings.build_options(ReplayOptions), 1), np.c_[[0, 1]]
    obs, next_obs = {"observation": time}, {"observation": time + 1}
    rewards = np.array([[[1.0, 10]], [[4, 20]]])
    replay.add(Trajectory(obs, time, rewards, next_obs, time == 1, time == 0, time >= 0))
    batch, _ = replay.sample(0, np.random.default_rng(0), lambda reward, _: -reward)
    expected = np.array([[-3, 20], [-4, 20]])
    np.testing.assert_array_equal(batch.rewards, expected[batch.obs["observation"]])


class Transient(Timed):
    """Its first 1,024 observations, over 16 copies, are four times as wide as the others."""

    def step(self, action):
        self.time += 1
        observation = self.np_random.normal(size=2) * (4 if self.time <= 64 else 1)
        return observation.astype(np.float32), 0.0, False, False, {}


def test_observation_statistics_forget_early_states_by_default(monkeypatch):
    monkeypatch.setattr("ogive.training.trainer.MIN_NORMALIZATION_WINDOW", 256)

    def get_std(**settings):
        agent = make_small_agent("dppo", Transient, **settings).learn(10_000)
        return np.asarray(agent._state.predictor.model.inputs.statistics["observation"].deviation)

    assert get_std() == pytest.approx([1, 1], abs=0.2)
    assert get_std(normalization_window=1) == pytest.approx([1.6, 1.6], abs=0.1)
