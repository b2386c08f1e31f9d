"""Copies of an environment share no mutable argument, and follow the seed."""

import threading
import tracemalloc
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from extras import skip_without
from toy_tasks import ONLY_STATE, Timed, make_small_agent, train_and_log

import ogive
from ogive.environments.arguments import make_copier
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource


class Counting(Timed):
    """Pays the count in `totals[0]`, which each step raises: 1 + 2 + 3 + 4 in an episode."""

    def __init__(self, totals=None, data=None):
        self.totals, self.data = totals, data

    def reset(self, *, seed=None, options=None):
        self.totals[0] = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        self.totals[0] += 1
        return ONLY_STATE, float(self.totals[0]), self.time == 4, False, {}


@pytest.mark.parametrize("totals", [[7], np.full(100_000, 7.0), {0: 7, 1: threading.Lock()}])
@pytest.mark.parametrize("is_bound", [False, True])
def test_each_copy_has_its_own_mutable_argument(totals, is_bound):
    env = partial(Counting, totals) if is_bound else Counting
    agent = make_small_agent("dppo", env, env_kwargs={} if is_bound else {"totals": totals})
    assert train_and_log(agent, 512)[-1]["rollout/ep_rew_mean"] == 10
    assert totals[0] == 7


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, lambda x: SimpleNamespace(x=x[::2])])
@pytest.mark.parametrize("is_registered", [False, True])
def test_large_data_is_not_copied(wrap, is_registered, monkeypatch):
    array = np.ones((2**18, 4))
    kwargs = {"totals": [0], "data": wrap(array)}
    spec = gym.envs.registration.EnvSpec("Counting-v0", Counting, kwargs=kwargs)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    source = EnvSource(spec.id if is_registered else Counting)
    tracemalloc.start()
    with closing(source.open(16, EnvOptions(env_kwargs={} if is_registered else kwargs))) as envs:
        envs.reset(0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * array.nbytes


def test_writes_to_a_large_frame_stay_in_one_copy():
    frame = pd.DataFrame({"price": np.arange(1e5), "volume": np.arange(1e5), "label": "a"})
    make_copy = make_copier({"frame": frame})
    written, other = make_copy()["frame"], make_copy()["frame"]
    written.loc[5, "price"] = -1
    assert written.loc[5, "price"] == -1 and frame.loc[5, "price"] == 5
    assert other.equals(frame)


@skip_without("envpool")
@pytest.mark.parametrize("wrap", [lambda pool: pool, gym.wrappers.vector.RecordEpisodeStatistics])
def test_envpool_episodes_follow_the_seed(wrap):
    import envpool

    def make_pool():
        return wrap(envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0))

    def collect_returns(env, seed):
        return ogive.evaluate(lambda obs: int(obs[2] > 0), env, 4, seed).returns.tolist()

    instance = make_pool()
    assert (
        collect_returns(make_pool, 0)
        == collect_returns(make_pool, 0)
        != collect_returns(make_pool, 1)
    )
    assert (
        collect_returns(instance, 0) == collect_returns(instance, 0) != collect_returns(instance, 1)
    )
