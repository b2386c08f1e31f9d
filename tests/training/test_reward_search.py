"""εz-greedy exploration: random actions are repeated until the first reward."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import have_same_weights, make_small_agent

import ogive
from ogive.actors.ez_greedy import EzGreedy
from ogive.core.trajectory import Trajectory
from ogive.networks.models import sample_epsilon_greedy_noise


class Road(gym.Env):
    """The goal is 30 steps forward, with reward 1. The other actions move back or stay."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, width=30, each_step=0.0):
        self.width, self.each_step, self.actions = width, each_step, []

    def reset(self, *, seed=None, options=None):
        self.position = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(int(action))
        self.position, self.steps = max(self.position + (0, 1, -1)[action], 0), self.steps + 1
        at_goal = self.position == self.width
        obs = np.float32([self.position / self.width])
        return obs, self.each_step + at_goal, at_goal, self.steps == 50, {}


def test_durations_follow_zeta_distribution_and_preserve_epsilon():
    rng = np.random.default_rng(0)
    search = EzGreedy(rng, (500, 1))
    held = np.concatenate(
        [search.repeat_noise(rng.random((20, 500, 1), np.float32)) for _ in range(20)]
    )
    first_lengths = 1 + np.argmax(held[1:, :, 0] != held[0, :, 0], axis=0)
    fractions = [np.mean(first_lengths == n) for n in (1, 2, 3)]
    assert fractions == pytest.approx([0.608, 0.152, 0.068], abs=0.05)  # 6 / (π n)²
    assert first_lengths.max() > 20
    assert (held[256:] != held[:-256]).all()
    scores = EzGreedy(rng, (500, 3)).repeat_noise(
        sample_epsilon_greedy_noise(0.2, rng, (400, 500, 3))
    )
    assert scores.any(axis=-1).mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("rewards", "terminated", "valid", "ends"),
    [
        ([0, 0], False, True, False),
        ([-1, -1], False, True, False),
        ([0, 0], True, True, False),
        ([-1, 0], True, False, False),
        ([0, 1], False, True, True),
        ([1, 1], True, True, True),
    ],
)
def test_search_ends_once_returns_can_differ(rewards, terminated, valid, ends):
    def make_step(reward, terminated=False, valid=True):
        flags = (np.array([[flag]]) for flag in (terminated, False, valid))
        return Trajectory({}, np.zeros((1, 1)), np.float32([[[reward]]]), {}, *flags)

    search = EzGreedy(np.random.default_rng(0), (1, 2))
    assert not search.observe_rewards(make_step(rewards[0]))
    assert search.observe_rewards(make_step(rewards[1], terminated, valid)) == ends


@pytest.mark.parametrize(("algo", "each_step"), [("qrdqn", 0.0), ("dqn", -1.0)])
@pytest.mark.slow
def test_agent_reaches_distant_goal_with_repeated_actions(algo, each_step):
    def make_env():
        return Road(each_step=each_step)

    agent = make_small_agent(algo, make_env, exploration_fraction=0.5).learn(12_000)
    assert ogive.evaluate(agent, make_env, 1).mean() > 40 * each_step


@pytest.mark.parametrize(
    ("preset", "width", "holds"),
    [("default", 99, True), ("default", 2, False), ("paper", 99, False)],
)
def test_actions_repeat_only_in_default_preset_without_warmup_reward(
    preset, width, holds, skip_updates
):
    road = Road(width)
    always_random = {"exploration_final_eps": 1, "num_envs": 1, "eval_interval": 0}
    make_small_agent("dqn", road, preset=preset, **always_random).learn(1500)
    repeats = np.diff(road.actions) == 0
    assert repeats[:256].mean() == pytest.approx(1 / 3, abs=0.1)
    assert (repeats[256:].mean() > 0.5) == holds


def test_run_resumes_exactly_during_search(tmp_path):
    def make_env():
        return Road(width=99)

    agent = make_small_agent("dqn", make_env, total_steps=1024, exploration_final_eps=0.5).learn(
        512
    )
    agent.save(tmp_path / "agent.ogive")
    resumed = ogive.load(tmp_path / "agent.ogive", make_env).learn()
    assert have_same_weights(agent.learn(), resumed)
