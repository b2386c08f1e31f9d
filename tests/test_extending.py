"""A learner, a state augmentation and a recurrent policy, each added from outside the package."""

import re
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from toy_tasks import Sides, have_same_weights, make_small_agent

import ogive
from ogive.algorithms.dqn import Dqn
from ogive.builders.q_learning import QLearningBuilder
from ogive.builders.registry import BUILDERS, add_algorithm
from ogive.config.algorithms import ALGORITHMS
from ogive.environments.augmentations import StateAugmentation
from ogive.networks.models import QNetwork
from ogive.networks.policy import PolicyStep

GUIDE = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def restore_registry():
    known = set(ALGORITHMS)
    yield
    for name in ALGORITHMS.keys() - known:
        del ALGORITHMS[name], BUILDERS[name]


def run_guide_example(heading):
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", GUIDE, re.S)[1]
    exec(code, {"__name__": __name__})


class FixedLengthEnv(gym.Env):
    """The reward is `reward_fn(time, action, coin)`. The coin is never observed."""

    observation_space, action_space = Sides.observation_space, gym.spaces.Discrete(2)

    def __init__(self, length, reward_fn):
        self.length, self.reward_fn = length, reward_fn

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.coin = 0, self.np_random.integers(2)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        reward, self.time = float(self.reward_fn(self.time, action, self.coin)), self.time + 1
        return np.float32([self.time, 0]), reward, self.time == self.length, False, {}


def test_guide_learner_learns_exploration_policy_return():
    run_guide_example("Adding a learner")
    env = lambda: FixedLengthEnv(2, lambda time, action, _: time * action)  # noqa: E731
    agent = make_small_agent("sarsa", env, n_step=1, gamma=1, exploration_final_eps=0.5).learn(4000)
    z = agent.return_distribution([0, 0])
    assert z.mean() == pytest.approx(0.75, abs=0.07)  # the greedy policy's is 1
    assert [z.quantile(0.1), z.quantile(0.6)] == pytest.approx([0, 1], abs=0.15)


def test_augmentation_may_share_name_with_replay_column(tmp_path):
    class Reward(StateAugmentation):
        name = "reward"

        def compute_next_value(self, value, reward):
            return reward + 5

    class RewardBuilder(QLearningBuilder):
        def build_augmentations(self):
            return (Reward(),)

    add_algorithm("rewarded", RewardBuilder, like="dqn", summary="")
    env = lambda: FixedLengthEnv(3, lambda *_: 1)  # noqa: E731
    make_small_agent("rewarded", env).learn(64).save(tmp_path / "agent.ogive")
    stored = ogive.load(tmp_path / "agent.ogive", env)._state.trainer.get_state()["replay"][
        "storage"
    ]
    assert set(stored["obs"]["reward"].flat) == {0, 6}
    assert set(stored["steps"]["rewards"].flat) == {0, 1}


def test_guide_augmentation_applies_in_training_evaluation_and_loading(tmp_path):
    run_guide_example("Adding a state augmentation")
    env = lambda: FixedLengthEnv(2, lambda time, action, coin: action == coin if time else coin)  # noqa: E731
    make_small_agent("recalling-ppo", env).learn(4000).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive")
    assert set(ogive.evaluate(agent, env, episodes=16).returns) == {1, 2}  # it never misses
    wrapped = agent.wrap(env())
    for seed in range(4):
        wrapped.reset(seed=seed)
        observation, coin, *_ = wrapped.step(0)
        assert observation[-1] == agent.predict(observation, deterministic=True)[0] == coin
    with pytest.raises(ogive.OgiveError, match=r"has no last_reward.*agent\.wrap"):
        agent.predict([1, 0])


class Alternating(QNetwork):
    """Counts an episode's steps, and passes the count to the learner."""

    def init_carry(self):
        return np.ones(1, np.float32)

    def step(self, carry, obs, noise):
        return PolicyStep(carry[0].astype(int) % 2, carry + 1, {"count": carry[0]})


class CountCheckingDqn(Dqn):
    def prepare_samples(self, state, batch, schedule, key):
        state, samples, metrics = super().prepare_samples(state, batch, schedule, key)
        time = batch.obs["observation"][..., 0]
        counts = [batch.extras["count"], batch.obs["carry"][..., 0]]
        counts += [batch.next_obs["carry"][..., 0] - 1]
        return (
            state,
            samples,
            metrics | {"miscount": jnp.ptp(jnp.stack([time + 1, *counts]), 0).max()},
        )


class AlternatingBuilder(QLearningBuilder):
    model_class = Alternating

    learner_class = CountCheckingDqn


def test_carry_resets_each_episode_in_every_rollout(tmp_path):
    add_algorithm("alternating", AlternatingBuilder, like="dqn", summary="")
    env = lambda: FixedLengthEnv(3, lambda time, action, _: action != time % 2)  # noqa: E731
    agent, logs = make_small_agent("alternating", env, n_step=1, total_steps=768), []
    agent.learn(512, lambda _, metrics: logs.append(metrics)).save(tmp_path / "agent.ogive")
    assert (logs[-1]["rollout/ep_rew_mean"], logs[-1]["train/miscount"]) == (3, 0)
    assert have_same_weights(agent.learn(), ogive.load(tmp_path / "agent.ogive", env).learn())
    assert ogive.evaluate(agent, env, episodes=20).returns.tolist() == [3] * 20

    observations = np.zeros((2, 2))
    action, state = agent.predict(observations)
    assert action.tolist() == [1, 1]
    action, state = agent.predict(observations, state, episode_start=[False, True])
    assert (action.tolist(), state.tolist()) == ([0, 1], [[3], [2]])


def test_changing_scalar_hyperparameters_does_not_recompile():
    traces = []

    class TraceCountingDqn(Dqn):
        def update(self, *arguments):
            traces.append(None)
            return super().update(*arguments)

    class CountedBuilder(QLearningBuilder):
        learner_class = TraceCountingDqn

    add_algorithm("counted", CountedBuilder, like="dqn", summary="")
    changes = [{}, {"learning_rate": 0.1}, {"gamma": 0.5}, {"adam_epsilon": 0.1, "demo_coef": 2}]
    first, *others = (make_small_agent("counted", **change).learn(384) for change in changes)
    assert len(traces) == 1
    assert not any(have_same_weights(first, other) for other in others)
