"""Evaluation runs the simulator's own episodes, each exactly once."""

import itertools
import random
import sys
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from extras import require_extra
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from odd_envs import Counter, OneStepEnv, open_envs, step_with_zero_actions
from toy_tasks import have_same_weights, make_small_agent

import ogive


class PrivateRngStart(OneStepEnv):
    def __init__(self):
        self.rng = np.random.default_rng(42)

    def start(self):
        return self.rng.random()


class PrivateRngReward(OneStepEnv):
    """Its RNG is deeply nested, and affects only the steps after the reset."""

    def __init__(self):
        self.parts = {"market": SimpleNamespace(rng=np.random.RandomState(42))}

    def pay(self):
        return self.parts["market"].rng.random()


class Days(OneStepEnv):
    def __init__(self, days=None):
        self.days = days or itertools.count()

    def start(self):
        return next(self.days)


class NoisyDays(Days):
    def pay(self):
        return self.np_random.random() / 2


class Global(OneStepEnv):
    def __init__(self):
        self.level = np.random.random() + random.random()

    def start(self):
        return np.random.random()

    def pay(self):
        return self.level + np.random.normal() + random.random()


@pytest.fixture(scope="module")
def agent():
    return make_small_agent("ppo", Counter)


def collect_rewards(envs, steps, seed=0):
    with closing(envs):
        envs.reset(seed)
        taken = [step_with_zero_actions(envs) for _ in range(steps)]
    return [reward for step in taken for reward in step.reward[step.valid].tolist()]


def get_global_rng_state():
    return repr(np.random.get_state()[1].tolist()), np.random.get_state()[2:], random.getstate()


@pytest.mark.parametrize("kind", [PrivateRngStart, PrivateRngReward, Days])
def test_episodes_match_plain_loop(agent, kind):
    env = kind()
    expected = [env.reset() and env.step(0)[1] for _ in range(100)]
    assert ogive.evaluate(agent, kind, 100).returns.tolist() == expected


def test_episode_order_is_kept_with_seeded_noise(agent):
    assert ogive.evaluate(agent, NoisyDays, 30).returns.astype(int).tolist() == [*range(30)]


@pytest.mark.parametrize("instance", [True, False])
def test_evaluation_makes_no_extra_reset(instance):
    days = iter(range(40))
    env = Days(days) if instance else lambda: Days(days)
    agent = make_small_agent("ppo", env)
    returns = [ogive.evaluate(agent, env, 20).returns.tolist() for _ in range(2)]
    assert returns == [[*range(20)], [*range(20, 40)]]


@pytest.mark.parametrize("kind", [PrivateRngStart, PrivateRngReward, Days, Global])
def test_vector_env_of_copies_runs_distinct_episodes(agent, kind):
    assert len(set(ogive.evaluate(agent, SyncVectorEnv([kind] * 3), 30).returns)) == 30


def test_sequential_and_batched_episodes_match():
    agent = make_small_agent("ppo", "CartPole-v1")

    class Own(gym.Wrapper):
        pass

    batched, sequential = (
        ogive.evaluate(agent, env, 25, deterministic=False).returns.tolist()
        for env in ("CartPole-v1", lambda: Own(gym.make("CartPole-v1")))
    )
    assert batched == sequential


@pytest.mark.parametrize("kind", [PrivateRngStart, PrivateRngReward])
def test_training_copies_have_independent_rngs(kind):
    assert len(set(collect_rewards(open_envs(kind, 4), 25))) == 100


@pytest.mark.parametrize("count", [2, 10])
def test_training_copies_partition_and_resume_episode_order(count):
    envs = open_envs(Days, count)
    assert collect_rewards(envs, 3) == [*range(3 * count)]
    obs = open_envs(Days, count).restore_state(envs.get_state())
    assert obs["observation"].ravel().tolist() == [*range(3 * count, 4 * count)]


@pytest.mark.parametrize("kind", [Days, Global])
def test_workers_match_single_process(kind):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a worker cannot import this file
    assert collect_rewards(open_envs(kind, 3, env_workers=2), 4) == collect_rewards(
        open_envs(kind, 3), 4
    )


def test_global_rngs_are_seeded_and_restored(agent):
    def collect_returns(users_seed, seed):
        np.random.seed(users_seed)
        random.seed(users_seed)
        np.random.normal()  # leaves the second of a pair waiting
        before = get_global_rng_state()
        returns = collect_rewards(open_envs(Global, 2, seed=seed), 150, seed)
        returns += ogive.evaluate(agent, Global, 20, seed).returns.tolist()
        assert get_global_rng_state() == before
        return returns

    first = collect_returns(1, seed=0)
    assert first == collect_returns(2, seed=0)
    assert len({*first, *collect_returns(1, seed=1)}) == 2 * 320


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_rare_global_rng_use_is_seeded(draw):
    class Rare(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, draw() if self.count > 150 else 0.0, *rest

    first, again = (collect_rewards(open_envs(partial(Rare, 999), 2), 160) for _ in range(2))
    assert first == again
    assert len(set(first)) == 21


def test_episodes_using_global_rngs_resume():
    uninterrupted, resumed = open_envs(Global, 2), open_envs(Global, 2)
    collect_rewards(uninterrupted, 150)
    resumed.restore_state(uninterrupted.get_state())
    assert (
        step_with_zero_actions(resumed).reward.tolist()
        == step_with_zero_actions(uninterrupted).reward.tolist()
    )


def test_evaluation_does_not_change_a_run_on_the_global_generators():
    plain, evaluated = (
        make_small_agent("ppo", Global, eval_interval=n).learn(1024) for n in (0, 512)
    )
    assert have_same_weights(plain, evaluated)


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_running_normalizers_are_rejected_by_name(agent, name):
    def single():
        return getattr(wrappers, name)(Counter())

    def outside():
        return getattr(wrappers.vector, name)(SyncVectorEnv([Counter]))

    for env in (single, single(), outside, SyncVectorEnv([single])):
        with pytest.raises(ogive.OgiveError, match=f"{name}.*Ogive normalizes"):
            make_small_agent("ppo", env)
    with pytest.raises(ogive.OgiveError, match=name):
        ogive.evaluate(agent, single)
    frozen = single()
    frozen.update_running_mean = False
    assert ogive.evaluate(agent, frozen).mean() == pytest.approx(3)


def test_normalizer_in_worker_is_rejected():
    def make():
        return wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    with pytest.raises(ogive.OgiveError, match="NormalizeObservation"):
        make_small_agent("ppo", lambda: AsyncVectorEnv([make], context="forkserver"))


@pytest.mark.parametrize("disguise", [lambda env: env, gym.Wrapper, lambda env: lambda: env])
def test_training_instance_cannot_be_evaluated_during_training(agent, disguise):
    env = Counter(50)
    with closing(open_envs(env)) as training:
        training.reset(0)
        step_with_zero_actions(training)
        with pytest.raises(ogive.OgiveError, match="Training is stepping this environment"):
            ogive.evaluate(agent, disguise(env))
        assert (env.count, env.closed) == (1, False)
    assert ogive.evaluate(agent, env, 1).lengths.tolist() == [50]


def test_ales_vector_environment_may_not_clip_the_score():
    gym.register_envs(require_extra("atari", "ale_py"))
    with pytest.raises(ogive.OgiveError, match="reward_clipping"):
        open_envs(gym.make_vec("ALE/SpaceInvaders-v5"))
    envs = open_envs(gym.make_vec("ALE/SpaceInvaders-v5", reward_clipping=False))
    envs.reset(0)
    assert max(envs.step(np.array([1])).reward[0] for _ in range(100)) >= 5


def test_evaluate_acts_as_periodic_evaluation_does():
    agent = make_small_agent("ppo", "CartPole-v1", eval_deterministic=False)
    unset, noisy, plain = (
        ogive.evaluate(agent, "CartPole-v1", **given).returns.tolist()
        for given in ({}, {"deterministic": False}, {"deterministic": True})
    )
    assert unset == noisy != plain


def test_callback_cannot_evaluate_on_training_instance():
    env = Counter(50)
    agent = make_small_agent("dqn", env)
    with pytest.raises(ogive.OgiveError, match="Training is stepping this environment"):
        agent.learn(64, lambda agent, _: ogive.evaluate(agent, env))
    assert ogive.evaluate(agent, env, 1).lengths.tolist() == [50]
