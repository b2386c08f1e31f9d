"""Environments in worker processes."""

import os
import subprocess
import sys
import time
from contextlib import closing

import gymnasium as gym
import numpy as np
import psutil
import pytest
from extras import skip_without
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from odd_envs import CorruptedStepEnv, Counter, make_env_options, open_envs, step_with_zero_actions

from ogive.core.errors import OgiveError
from ogive.environments.source import EnvSource


def test_workers_match_serial_envs_and_share_state_format():
    before = psutil.Process().children()
    actions = np.random.default_rng(0).integers(6, size=(250, 5), dtype=np.int32)
    with closing(open_envs(lambda: gym.make("Taxi-v4"), 5, env_workers=2)) as parallel:
        serial = open_envs("Taxi-v4", 5)
        np.testing.assert_equal(parallel.reset(7), serial.reset(7))
        for row in actions:
            last = parallel.step(row)
            np.testing.assert_equal(last, serial.step(row))
        np.testing.assert_equal(parallel.get_state(), serial.get_state())
        parallel.reset(8)
        np.testing.assert_equal(parallel.restore_state(serial.get_state()), last.obs)
        assert len(psutil.Process().children()) == len(before) + 2
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda _, *rest: (np.zeros(3), *rest), r"At steps 3 to 4.*observation has shape \(3,\)"),
        (lambda *_: 1 / 0, r"(?s)failed in its worker.*ZeroDivisionError"),
        (lambda *_: os._exit(3), "At steps 3 to 4.*was lost: it exited with status 3"),
    ],
)
def test_worker_error_is_reported_and_reset_restarts_workers(corrupt, message):
    with closing(open_envs(lambda: CorruptedStepEnv(corrupt, at=2), 2, env_workers=1)) as envs:
        envs.reset(0)
        step_with_zero_actions(envs)
        with pytest.raises(OgiveError, match=message):
            step_with_zero_actions(envs)
        assert envs.get_state() is None
        envs.reset(0)
        assert step_with_zero_actions(envs).reward.tolist() == [1, 1]


def test_forked_child_of_dead_worker_is_killed_without_waiting(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def fork_and_exit(*_):
        with pipe.open("wb", buffering=0) as writer:
            writer.write(b"started")
            if not os.fork():
                time.sleep(30)
                writer.write(b" and finished")
        os._exit(3)

    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with closing(open_envs(lambda: CorruptedStepEnv(fork_and_exit), 2, env_workers=1)) as envs:
            envs.reset(0)
            with pytest.raises(OgiveError, match="was lost"):
                step_with_zero_actions(envs)
        os.set_blocking(reader.fileno(), True)  # so the read lasts as long as the helper does
        assert reader.read() == b"started"


def test_dead_async_vector_worker_is_reported_and_close_returns():
    vector = AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, context="forkserver")
    envs = open_envs(vector)
    envs.reset(0)
    vector.processes[1].kill()
    vector.processes[1].join()
    with pytest.raises(OgiveError, match="worker process of the AsyncVectorEnv was lost"):
        step_with_zero_actions(envs)
    vector.close()


@pytest.mark.parametrize(
    "env",
    [
        Counter(),
        lambda: SyncVectorEnv([Counter]),
        pytest.param("ALE/Pong-v5", marks=skip_without("atari")),
    ],
)
def test_env_workers_rejects_unsupported_sources(env):
    with pytest.raises(OgiveError, match="env_workers needs an id or a function"):
        EnvSource(env).infer_spec(make_env_options(env_workers=2))


def test_workers_train_from_stdin_script_without_main_guard():
    cell = """
import os, gymnasium as gym, ogive
print("ran")

class Elsewhere(gym.Wrapper):
    home = os.getpid()

    def step(self, action):
        assert os.getpid() != self.home
        return super().step(action)

make = lambda: Elsewhere(gym.make("CartPole-v1"))
agent = ogive.Agent("dqn", make, env_workers=2, hidden_sizes=8).learn(128)
print(agent.steps, len(ogive.evaluate(agent, make, 3).returns))
"""
    result = subprocess.run([sys.executable, "-"], input=cell, capture_output=True, text=True)
    assert (result.stdout.split(), result.returncode) == (["ran", "128", "3"], 0), result.stderr
