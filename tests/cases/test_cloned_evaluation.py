"""Evaluation clones a simulator only where that gives the episodes of a sequential loop."""

import itertools
import random
import threading
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from toy_tasks import make_small_agent

import ogive
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource

DAYS = itertools.count()
STATE = {"day": 0}
PRICES = np.arange(9.0)


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(2, 9)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = self.draw() + action * PRICES[self.time]
        return np.float32([self.time, reward]), reward, self.time == self.length, False, {"x": 1}

    def draw(self):
        return self.np_random.random()


class GlobalNumpy(Walk):
    def draw(self):
        return np.random.normal()


class GlobalPython(Walk):
    def draw(self):
        return random.random()


class RandomConstructor(Walk):
    def __init__(self):
        self.level = np.random.random()

    def draw(self):
        return self.level


class Locked(Walk):
    def __init__(self):
        self.lock = threading.Lock()


class Uncopyable(Walk):
    def __deepcopy__(self, memo):
        raise TypeError


class Curriculum(Walk):
    def __init__(self):
        self.episode_count = 0

    def reset(self, **kwargs):
        self.episode_count += 1
        return super().reset(**kwargs)


class RareCarryOver(Walk):
    def __init__(self):
        self.wear = 0

    def draw(self):
        if self.np_random.random() < 1e-6:
            self.wear += 1
        return self.wear


class RareGenerator(Walk):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def draw(self):
        return self.rng.random() if self.np_random.random() < 1e-6 else 0


class GlobalIterator(Walk):
    def draw(self):
        return next(DAYS)


class GlobalCounter(Walk):
    def reset(self, **kwargs):
        STATE["day"] += 1
        return super().reset(**kwargs)


class ClassCounter(Walk):
    day = 0

    def reset(self, **kwargs):
        type(self).day += 1
        return super().reset(**kwargs)


class ClassQueue(Walk):
    days: ClassVar = [*range(99)]

    def reset(self, **kwargs):
        self.day = self.days.pop()
        return super().reset(**kwargs)


class BoundMethod(Walk):
    def __init__(self):
        self.draw = super().draw


class ArrayView(Walk):
    def __init__(self):
        self.state = np.zeros(4)
        self.position = self.state[:2]


class Alternating(Walk):
    def __init__(self):
        self.sides = [1, -1]

    def reset(self, **kwargs):
        list.reverse(self.sides)
        return super().reset(**kwargs)


class LevelUp(Walk):
    def __init__(self):
        self.level = self.time = 0

    def reset(self, **kwargs):
        self.level = self.level + (self.time > 99)
        return super().reset(**kwargs)


@dataclass
class Tank:
    capacity: float = 2.0

    def refill(self):
        self.level = self.capacity


class Composite(Walk):
    def __init__(self, scale=2):
        self.tank, self.scale, self.data = Tank(), scale, np.ones((50_000, 2))[:, 0].copy()

    def reset(self, **kwargs):
        self.tank.refill()
        self.window, self.history = self.data[:9], []
        return super().reset(**kwargs)

    def draw(self):
        self.history.append(self.window[self.time] * self.tank.level)
        return sum(self.history) + self.np_random.random()


def test_wrapped_simulator_with_helper_objects_is_cloned():
    assert count_rows(lambda: gym.wrappers.TimeLimit(Composite(), 5)) == 20


def count_rows(env):
    with closing(EnvSource(env).open_for_evaluation(20, 0, EnvOptions())) as envs:
        return envs.num_envs


@pytest.fixture(scope="module")
def agent():
    return make_small_agent("ppo", Walk)


@pytest.mark.parametrize("cls", [Walk, GlobalNumpy])
def test_clones_give_the_episodes_of_a_single_copy(agent, cls):
    assert count_rows(cls) == 20
    cloned, single = (
        ogive.evaluate(agent, env, 301, deterministic=False, log_info=["x"])
        for env in (cls, type("Single", (Locked, cls), {}))
    )
    assert cloned.returns.tolist() == single.returns.tolist()
    assert cloned.info["x_sum"].tolist() == single.lengths.tolist()
    assert cloned.distinct_episodes == 301


def test_constructor_runs_once(agent):
    assert count_rows(RandomConstructor) == 20
    instances = []
    ogive.evaluate(agent, lambda: instances.append(RandomConstructor()) or instances[-1], 20)
    assert len(instances) == 1


@pytest.mark.parametrize(
    "cls",
    [
        *(Locked, Uncopyable, Curriculum, RareCarryOver, RareGenerator),
        *(GlobalIterator, GlobalCounter, ClassCounter, ClassQueue, BoundMethod),
        *(ArrayView, Alternating, LevelUp),
    ],
)
def test_stateful_simulator_is_not_cloned_and_shared_state_is_unchanged(cls):
    assert count_rows(cls) == 1
    assert (repr(DAYS), STATE["day"], ClassCounter.day) == ("count(0)", 0, 0)
    assert len(ClassQueue.days) == 99


@pytest.mark.parametrize("cls", [GlobalNumpy, GlobalPython])
def test_agent_and_function_are_paired_on_global_generators(agent, cls):
    def select_action(observation):
        random.random(), np.random.normal()
        return agent.predict(observation, deterministic=True)[0]

    assert count_rows(cls) == 20
    results = ogive.compare({"agent": agent, "function": select_action}, cls, 12)
    assert results["agent"].returns.tolist() == results["function"].returns.tolist()


def test_batched_check_names_the_first_bad_step_before_the_policy_fails():
    class NotFinite(gym.Wrapper):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation * (np.nan if observation[0] == 2 else 1), *rest

    with pytest.raises(ogive.OgiveError, match="At step 2, observation is not finite"):
        ogive.evaluate(lambda observation: int(observation[0]) % 2, NotFinite(Walk()))
