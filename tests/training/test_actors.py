"""Actors in real worker processes."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import actor_scenarios
import jax
import numpy as np
import pytest
from actor_scenarios import SCENARIOS, PidReportingEnv, assert_processes_exit, read_actor_pids
from extras import mark_slow
from toy_tasks import Sides, make_small_agent, train_and_log

import ogive
from ogive.actors.exploration import TrainingProgress
from ogive.builders.registry import make_builder
from ogive.environments.source import EnvSource


@pytest.mark.parametrize("scenario", [SCENARIOS[0], *mark_slow(*SCENARIOS[1:])])
def test_actor_scenarios_pass_in_workers(scenario, tmp_path):
    scenario(tmp_path)


@pytest.mark.slow
def test_slow_learner_applies_backpressure_to_actors(tmp_path):
    class StepCountingEnv(Sides):
        def step(self, action):
            with (tmp_path / "steps").open("a") as counter_file:
                counter_file.write(".")
            return super().step(action)

    actor_settings = {"priority": "dual", "exploration": "parameter"}
    agent = make_small_agent(
        "ddpg", lambda: StepCountingEnv(True), num_actors=2, train_freq=2, **actor_settings
    )
    learn = agent._state.trainer._learn
    agent._state.trainer._learn = lambda *arguments: time.sleep(0.05) or learn(*arguments)
    last, iteration_steps = train_and_log(agent, 1000)[-1], agent.config.round_steps
    assert agent.steps <= (tmp_path / "steps").stat().st_size <= agent.steps + 2 * iteration_steps
    assert last["train/n_updates"] == pytest.approx((agent.steps - 256) / 2, abs=iteration_steps)
    assert last["train/effective_sample_size"] > 1 and last["rollout/action_distance"] > 0


def test_actors_have_distinct_reproducible_streams_and_noise_scales():
    predictor = make_small_agent("ddpg", num_actors=2, learning_starts=0)._state.predictor
    builder = make_builder(predictor.settings, predictor.env_spec)

    def collect_trajectory(index):
        actor = builder.build_actor(EnvSource(lambda: Sides(True)), index, 0, ())
        return actor.collect_rollout(predictor.model, 200, TrainingProgress(0, 1)).trajectory

    first, repeated, second = collect_trajectory(0), collect_trajectory(0), collect_trajectory(1)
    assert jax.tree.all(jax.tree.map(np.array_equal, first, repeated))
    assert not np.array_equal(first.obs["observation"][::2], second.obs["observation"][::2])
    assert abs(np.corrcoef(first.action.ravel(), second.action.ravel())[0, 1]) < 0.15
    assert second.action.std() / first.action.std() == pytest.approx(4, rel=0.15)


def test_actor_exit_error_names_actor_and_status(tmp_path):
    agent = make_small_agent(
        "dqn", lambda: PidReportingEnv(tmp_path, "exit"), num_actors=1, max_actor_restarts=0
    )
    with pytest.raises(ogive.OgiveError, match=r"(?s)Actor 0 failed.*exited with status 3"):
        agent.learn(10_000)


def test_unpicklable_env_is_rejected_before_writing(tmp_path):
    lock = threading.Lock()
    with pytest.raises(ogive.OgiveError, match="cannot be sent to another process"):
        make_small_agent("dqn", lambda: lock and Sides(), num_actors=1, out=tmp_path).learn(100)
    assert not list(tmp_path.iterdir())


def test_script_needs_no_main_guard_and_hung_actor_exits_with_parent(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os, sys, time
sys.path.append({str(Path(actor_scenarios.__file__).parent)!r})
import gymnasium, toy_tasks
print("started", flush=True)

class Stuck(toy_tasks.Sides):
    def step(self, action):
        assert os.environ["JAX_PLATFORMS"] == "cpu"
        open(f"{{os.getpid()}}.pid", "w").close()
        time.sleep(1000)

gymnasium.register("Stuck-v0", Stuck)
toy_tasks.make_small_agent("dqn", lambda: gymnasium.make("Stuck-v0"), num_actors=1).learn(1000)
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, **pipes) as learner:
        while not read_actor_pids(tmp_path):
            assert learner.poll() is None, learner.stdout.read()
            time.sleep(0.1)
        learner.kill()
        assert_processes_exit(read_actor_pids(tmp_path))
        assert learner.stdout.read().count("started") == 1
