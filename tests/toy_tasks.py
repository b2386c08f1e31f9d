"""Tasks whose best policy and returns are known, and small agents for them.

Each new space, head or size of batch costs seconds of compilation. So these tasks have the same
spaces, and a test changes only the settings that it is about.
"""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ogive
from ogive.config.algorithms import ALGORITHMS


class Sides(gym.Env):
    """Shows a side, and gives a reward of up to 1 for choosing it, delayed by one step.

    So the best policy's first return is γ, and it cannot be learned without bootstrapping.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False, scale=1.0, offset=0.0):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.continuous, self.scale, self.offset = continuous, scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.earned = self.np_random.choice([-1, 1]), None
        return np.float32([self.side, -1]) + self.offset, {}

    def step(self, action):
        terminated = self.earned is not None
        if not terminated and self.continuous:
            self.earned = 1 - abs(float(action[0]) - self.side / 2) / 1.5
        elif not terminated:
            self.earned = float(2 * action - 1 == self.side)
        observation = np.float32([0, self.earned]) + self.offset
        return observation, self.scale * self.earned * terminated, terminated, False, {}


STARTS = np.float32([[-1, -1], [1, -1]])


class Bandit(gym.Env):
    """A one-step episode, with the reward `pay(action, rng)`."""

    observation_space = Sides.observation_space

    def __init__(self, pay, action_space=None):
        self.pay, self.action_space = pay, action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ONLY_STATE, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return ONLY_STATE, float(self.pay(action, self.np_random)), True, False, {}


ONLY_STATE = np.ones(2, np.float32)


class Timed(gym.Env):
    """Starts in the only state, at `time` 0."""

    observation_space, action_space = Sides.observation_space, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return ONLY_STATE, {}


class Doors(Timed):
    """Ends only by truncation. Action 1 gives a reward of 0 or 2, and action 0 gives 0."""

    def step(self, action):
        self.time += 1
        return ONLY_STATE, 2.0 * action * self.np_random.integers(2), False, self.time == 5, {}


class InfoMetricsEnv(Doors):
    """Reports metrics in `info`. An episode is a success if its last action is 1."""

    def step(self, action):
        *outcome, _ = super().step(action)
        extra = {2: {"late": 7}, 5: {"is_success": action == 1}}.get(self.time, {})
        return *outcome, {"sold": np.int64(self.time), "text": "open"} | extra


WAIT = 3


class Recall(gym.Env):
    """Shows a side only at reset. The last reward is up to 1 for it, plus 1 on the right."""

    observation_space = Sides.observation_space

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.side, 0]), {}

    def step(self, action):
        if self.continuous:
            reward = 1 - abs(float(action[0]) - self.side / 2) / 1.5
        else:
            reward = float(2 * action - 1 == self.side)
        self.time += 1
        terminated = self.time > WAIT
        return (
            np.float32([0, self.time == WAIT]),
            terminated * (reward + (self.side > 0)),
            terminated,
            False,
            {},
        )


class ImageRecall(gym.ObservationWrapper):
    """`Recall` as an image, beside a mask that leaves one action until the last step."""

    def __init__(self):
        super().__init__(Recall())
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (1, 3, 3), np.uint8), action_mask=spaces.MultiBinary(2)
        )

    def observation(self, observation):
        image = np.zeros((1, 3, 3), np.uint8)
        image[0, 1, 1 + int(observation[0])] = 255
        return {"image": image, "action_mask": np.int8([1, observation[1]])}

    def step(self, action):
        assert action == 0 or self.env.time == WAIT
        return super().step(action)


def make_small_settings(algo):
    """Return settings for small networks that learn a toy task quickly."""
    sizes = {"hidden_sizes": (16, 16), "num_quantiles": 16, "num_cosines": 16, "num_atoms": 21}
    replay = {"buffer_size": 10_000, "learning_starts": 256, "batch_size": 32}
    sizes["forecast_share"] = 0  # each fit costs seconds, so only the tests of it have one
    return (
        sizes
        | {
            "policy-gradient": {"learning_rate": 3e-3, "critic_learning_rate": 5e-3},
            "q-learning": replay | {"learning_rate": 3e-3},
            # A faster actor saturates at the action bounds before its critic is accurate.
            "actor-critic": replay | {"learning_rate": 1e-3, "critic_learning_rate": 5e-3},
            "soft-actor-critic": replay | {"critic_learning_rate": 1e-2, "learning_starts": 800},
        }[ALGORITHMS[algo].family.name]
    )


def make_small_agent(algo, env=None, **settings):
    env = env or (lambda: Sides(continuous="discrete" not in ALGORITHMS[algo].family.actions))
    return ogive.Agent(algo, env, **make_small_settings(algo) | settings)


def assert_solves_sides(agent, env=Sides, scale=1.0):
    """Check the score and the value estimates, since an untrained policy may be right by chance."""
    assert ogive.evaluate(agent, env, episodes=20).mean() / scale > 0.9
    instance = env()
    starts = [instance.reset(seed=seed)[0] for seed in range(4)]
    values = [agent.return_distribution(start).mean() / scale for start in starts]
    assert values == pytest.approx([0.95] * 4, abs=0.15), values


def get_weights(agent):
    from ogive.checkpoints.arrays import flatten_pytree  # so that env workers do not import JAX

    return flatten_pytree(agent._state.predictor.model)


def have_same_weights(one, other):
    first, second = get_weights(one), get_weights(other)
    return all(np.array_equal(first[name], second[name]) for name in first)


def train_and_log(agent, steps):
    """Train `agent` for `steps`, and return the metrics of each log row."""
    rows = []
    agent.learn(steps, lambda _, metrics: rows.append(metrics))
    return rows
