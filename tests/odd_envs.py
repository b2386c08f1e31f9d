"""Toy environments that reproduce quirks of real ones, and helpers that open them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ogive.config.schema import Settings
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource


def make_env_options(**overrides):
    """Return `EnvOptions` from the schema's defaults, so that no preset affects these tests."""
    return Settings(algo="ppo", head="scalar", **overrides).build_options(EnvOptions)


def open_envs(env, count=1, **overrides):
    return EnvSource(env).open(count, make_env_options(**overrides))


def step_with_zero_actions(envs):
    """Step every environment with action 0."""
    return envs.step(np.zeros((envs.num_envs, *envs.env_spec.actions.shape), np.int32))


class Counter(gym.Env):
    """Observes 0, 1, ..., `length`. The reward equals the observation."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, length=2, truncate=False):
        self.length, self.truncate, self.closed = length, truncate, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), self.info()

    def step(self, action):
        self.count += 1
        over = self.count >= self.length
        ends = over and not self.truncate, over and self.truncate
        return self.observe(), float(self.count), *ends, self.info()

    def observe(self):
        return np.array([self.count], np.float32)

    def info(self):
        return {}

    def close(self):
        self.closed = True


class InPlace(Counter):
    """Reuses one observation array, which a reset zeroes."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.count
        return self.array


class InfoMask(Counter):
    """Returns `masks[count]` in its info, unless that is None."""

    def __init__(self, masks, **kwargs):
        super().__init__(**kwargs)
        self.masks = masks

    def info(self):
        return {} if self.masks[self.count] is None else {"action_mask": self.masks[self.count]}


class MethodMask(Counter):
    def __init__(self, masks, **kwargs):
        super().__init__(**kwargs)
        self.masks = masks

    def action_masks(self):
        return self.masks[self.count]


class CorruptedStepEnv(Counter):
    """At step `at`, returns `corrupt` applied to the step's five values."""

    def __init__(self, corrupt, at=1):
        super().__init__(length=10**6)
        self.corrupt, self.at = corrupt, at

    def step(self, action):
        result = super().step(action)
        return self.corrupt(*result) if self.count == self.at else result


class ConstantObservationEnv(gym.Env):
    """Returns a constant observation, and records the actions that it receives."""

    def __init__(self, observation_space=None, action_space=None, observation=None):
        self.observation_space = observation_space or spaces.Discrete(2)
        self.action_space = action_space or spaces.Discrete(2)
        self.observation = self.observation_space.sample() if observation is None else observation
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        self.actions.append(action)
        return self.observation, 0.0, False, False, {}


class OneStepEnv(gym.Env):
    """A one-step episode with observation `start()` and reward `start() + pay()`."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.start()
        return np.float32([self.shown]), {}

    def step(self, action):
        return np.float32([0]), self.shown + self.pay(), True, False, {}

    def start(self):
        return 0.0

    def pay(self):
        return 0.0


class Drift(gym.Env):
    """A random walk that actions steer, with long episodes and the spaces of the toy tasks."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.1, 0.1)
        return np.float32([self.position, 0]), {}

    def step(self, action):
        direction = float(action[0]) if self.continuous else 2 * int(action) - 1
        velocity = self.np_random.normal(direction / 5, 0.1)
        self.position += velocity
        return np.float32([self.position, velocity]), 1.0, abs(self.position) > 1, False, {}


DRIFT, CONTINUOUS_DRIFT = "Drift-v0", "ContinuousDrift-v0"
gym.register(DRIFT, "odd_envs:Drift", max_episode_steps=50)
gym.register(CONTINUOUS_DRIFT, "odd_envs:Drift", max_episode_steps=50, kwargs={"continuous": True})
