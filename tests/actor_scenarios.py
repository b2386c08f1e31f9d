"""Scenarios that actors must pass on any backend. Each takes a directory and placement settings."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from toy_tasks import Sides, make_small_agent

import ogive


class PidReportingEnv(Sides):
    """Writes its process id to `directory`, and hangs or exits at step 50 if `fault` says so."""

    def __init__(self, directory, fault=None, continuous=False):
        super().__init__(continuous)
        self.directory, self.fault, self.steps = Path(directory), fault, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            print("a simulator that prints")
            (self.directory / f"{os.getpid()}.pid").touch()
        if self.steps == 50 and self.fault == "hang":
            time.sleep(1000)
        if self.steps == 50 and self.fault == "exit":
            os._exit(3)
        return super().step(action)

    def close(self):
        (self.directory / f"{os.getpid()}.closed").touch()


def read_actor_pids(directory):
    return {int(path.stem) for path in directory.glob("*.pid")} - {os.getpid()}


def assert_processes_exit(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline, "an actor outlived its run"
        time.sleep(0.1)


def check_training_survives_killed_actor(directory, **placement):
    killed, rows = [], []

    def kill_one(agent, metrics):
        rows.append(metrics)
        if not killed and len(read_actor_pids(directory)) == 2:
            killed.append(min(read_actor_pids(directory)))
            os.kill(killed[0], signal.SIGKILL)
        if killed and len(read_actor_pids(directory)) < 3:
            time.sleep(0.2)  # leaves the core to the actor that is starting
        return len(read_actor_pids(directory)) < 3 or agent.steps < 2500

    agent = make_small_agent(
        "dqn", lambda: PidReportingEnv(directory), num_actors=2, total_steps=2500, **placement
    )
    with pytest.warns(UserWarning, match=r"Restarting actor \d at step \d+: .*"):
        agent.learn(10**6, kill_one)
    assert rows[-1]["actors/restarts"] == 1
    assert rows[-1]["rollout/ep_rew_mean"] > 0.8, "every actor got new weights"
    assert 0 < rows[-1]["actors/weights_age"] < 1000
    assert min(rows[-1]["time/actors_fps"], rows[-1]["time/learner_fps"]) > 0
    assert ogive.evaluate(agent, Sides).mean() == 1
    assert_processes_exit(read_actor_pids(directory))
    assert all(
        (directory / f"{pid}.closed").exists() for pid in read_actor_pids(directory) - {*killed}
    )


def check_hung_actor_is_restarted_then_reported(directory, **placement):
    limits = {"num_actors": 1, "actor_timeout": 5, "max_actor_restarts": 1, "eval_interval": 0}
    agent = make_small_agent(
        "dqn",
        lambda: PidReportingEnv(directory, "hang"),
        out=directory / "run",
        **limits,
        **placement,
    )
    expected_message = (
        r"(?s)Actor 0 failed after 1 restarts.*Traceback.*time\.sleep\(1000\).*actor_timeout"
    )
    with (
        pytest.warns(UserWarning, match="Restarting"),
        pytest.raises(ogive.OgiveError, match=expected_message),
    ):
        agent.learn(10_000)
    assert ogive.load(directory / "run").steps == agent.steps > 0
    assert len(read_actor_pids(directory)) == 2
    assert_processes_exit(read_actor_pids(directory))


def check_lockstep_rollout_survives_killed_actor(directory, **placement):
    def kill_one(agent, metrics):
        rows.append(metrics)
        if len(rows) == 2:
            os.kill(min(read_actor_pids(directory)), signal.SIGKILL)

    agent, rows = (
        make_small_agent("dppo", lambda: PidReportingEnv(directory), num_actors=2, **placement),
        [],
    )
    with pytest.warns(UserWarning, match="Restarting actor"):
        agent.learn(3072, kill_one)
    assert [row["time/total_timesteps"] for row in rows] == list(range(512, 3073, 512))
    assert (rows[-1]["actors/restarts"], ogive.evaluate(agent, Sides).mean()) == (1, 1)
    assert_processes_exit(read_actor_pids(directory))


SCENARIOS = [
    check_lockstep_rollout_survives_killed_actor,
    check_training_survives_killed_actor,
    check_hung_actor_is_restarted_then_reported,
]
