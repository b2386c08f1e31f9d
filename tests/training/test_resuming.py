"""A seed reproduces a run, including one that was interrupted and resumed."""

import csv
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import psutil
import pytest
from odd_envs import CONTINUOUS_DRIFT, DRIFT, Counter
from toy_tasks import have_same_weights, make_small_agent

import ogive

TASKS = [("dppo", DRIFT), ("qrdqn", DRIFT), ("d4pg", CONTINUOUS_DRIFT), ("sac", CONTINUOUS_DRIFT)]


def read_log(directory, name):
    """Read the CSV log `name` in `directory`, without its wall-clock columns."""
    lines = [
        line for line in (directory / name).read_text().splitlines() if not line.startswith("#")
    ]
    timing_columns = ("t", "time/time_elapsed", "time/fps", "time/actors_fps", "time/learner_fps")
    return [
        {k: v for k, v in row.items() if k not in timing_columns} for row in csv.DictReader(lines)
    ]


@pytest.mark.parametrize(("algo", "env"), TASKS)
def test_resumed_run_matches_uninterrupted_run(algo, env, tmp_path):
    def make_agent(seed):
        warmup = {"learning_starts": 256} if algo == "sac" else {}
        return make_small_agent(algo, env, seed=seed, total_steps=1024, **warmup)

    uninterrupted, half = make_agent(seed=3).learn(), make_agent(seed=3).learn(512)
    half.save(tmp_path / "half.ogive")
    # Passing through an agent without an environment loses nothing either.
    ogive.load(tmp_path / "half.ogive").save(tmp_path / "copy.ogive")
    resumed = ogive.load(tmp_path / "copy.ogive", env=env).learn()
    assert resumed.steps == uninterrupted.steps
    assert have_same_weights(resumed, uninterrupted)
    assert not have_same_weights(resumed, half)
    assert not have_same_weights(make_agent(seed=4).learn(512), half)


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_leaves_run_directory_that_resumes_exactly(number, stop, tmp_path, capsys):
    def interrupt(agent, _):
        if agent.steps > 450:
            os.kill(os.getpid(), number)

    complete_run, interrupted_run = tmp_path / "whole", tmp_path / "broken"
    handler = signal.getsignal(number)
    uninterrupted = make_small_agent("qrdqn", DRIFT, out=complete_run, eval_episodes=2).learn(1000)
    with pytest.raises(stop):
        make_small_agent("qrdqn", DRIFT, out=interrupted_run, eval_episodes=2).learn(
            1000, interrupt
        )
    assert f"ogive resume {interrupted_run}" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    resumed = ogive.load(interrupted_run, env=DRIFT, out=interrupted_run)
    assert 450 < resumed.steps < 600
    assert have_same_weights(resumed.learn(), uninterrupted)
    assert have_same_weights(
        *(ogive.load(directory / "best.ogive") for directory in (complete_run, interrupted_run))
    )
    for name in ("progress.csv", "monitor.csv", "evaluations.csv"):
        assert read_log(interrupted_run, name) == read_log(complete_run, name)
    last = [float(row["r"]) for row in read_log(complete_run, "evaluations.csv")[-2:]]
    assert sum(last) / 2 == float(read_log(complete_run, "progress.csv")[-1]["eval/mean_reward"])


def test_sigterm_to_process_group_resumes_exactly(tmp_path):
    def shut_down(agent, _):
        if agent.steps > 400:
            for process in (*set(psutil.Process().children()) - others, psutil.Process()):
                process.terminate()

    others, settings = set(psutil.Process().children()), {"seed": 3, "eval_interval": 0}
    with pytest.raises(SystemExit):
        make_small_agent("d4pg", CONTINUOUS_DRIFT, out=tmp_path, env_workers=1, **settings).learn(
            640, shut_down
        )
    resumed = ogive.load(tmp_path, CONTINUOUS_DRIFT, env_workers=0)
    assert resumed.steps < 560
    assert have_same_weights(
        resumed.learn(), make_small_agent("d4pg", CONTINUOUS_DRIFT, **settings).learn(640)
    )


@pytest.mark.parametrize(("algo", "env"), TASKS[:2])
def test_env_exception_leaves_checkpoint(algo, env, tmp_path, capsys):
    class FailingEnv(gym.Wrapper):
        steps = 0

        def step(self, action):
            FailingEnv.steps += 1
            if FailingEnv.steps == 700:
                raise ConnectionError("the simulator went away")
            return super().step(action)

    def make_env():
        return FailingEnv(gym.make(env))

    with pytest.raises(ConnectionError):
        make_small_agent(algo, make_env, out=tmp_path, eval_interval=0).learn(1024)
    assert "ogive.load(" in capsys.readouterr().err
    assert 0 < ogive.load(tmp_path).steps < 700
    with pytest.warns(UserWarning, match="fresh ones begin"):
        assert ogive.load(tmp_path, env=make_env, out=tmp_path).learn().steps >= 1024


def test_env_instance_can_be_used_between_learn_calls():
    env = gym.make(DRIFT)
    disturbed = make_small_agent("qrdqn", env, total_steps=1024).learn(512)
    ogive.evaluate(disturbed, env, episodes=2)
    assert have_same_weights(
        disturbed.learn(), make_small_agent("qrdqn", gym.make(DRIFT)).learn(1024)
    )


def test_unreplayable_episodes_are_reset(tmp_path):
    class Unseeded(gym.Wrapper):
        def reset(self, **_):
            return super().reset()

    def make_env():
        return Unseeded(gym.make(DRIFT))

    make_small_agent("dppo", make_env).learn(500).save(tmp_path / "agent.ogive")
    with pytest.warns(UserWarning, match="fresh ones begin"):
        assert ogive.load(tmp_path / "agent.ogive", env=make_env).learn(500).steps == 1024


def test_episode_is_reset_when_replay_raises():
    class ChangingMaskEnv(Counter):
        """Has a different legal action in every episode, regardless of the seed."""

        legal_actions = itertools.cycle([0, 1, 2])

        def reset(self, **kwargs):
            self.legal = next(self.legal_actions)
            return super().reset(**kwargs)

        def action_masks(self):
            return [action == self.legal for action in range(3)]

        def step(self, action):
            assert action == self.legal
            return super().step(action)

    agent = make_small_agent("dqn", ChangingMaskEnv(length=1000)).learn(64)
    with pytest.warns(UserWarning, match="fresh ones begin"):
        assert agent.learn(64).steps == 128


def test_interrupted_iteration_stops_learner_and_keeps_replay_consistent(tmp_path, skip_updates):
    agent = make_small_agent("qrdqn", DRIFT, train_freq=1, gradient_steps=100, batch_size=8)
    learn = agent._state.trainer._learn

    def interrupt_twice(*arguments):
        agent._state.trainer._learn = learn
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
        return learn(*arguments)

    agent._state.trainer._learn = interrupt_twice
    with pytest.raises(KeyboardInterrupt):
        agent.learn(1000)
    assert agent._state.trainer.state.carry["update_count"] == 32
    agent._state.trainer._threads.shutdown()  # so any update that had gone on would show
    agent._state.trainer._threads = ThreadPoolExecutor(2)
    assert agent._state.trainer.state.carry["update_count"] == 32


def test_longer_second_learn_has_own_intervals_and_resume_hint(tmp_path, capsys, skip_updates):
    def interrupt(agent, metrics):
        evaluations.append("eval/mean_reward" in metrics)
        if agent.steps >= 1000:
            raise KeyboardInterrupt

    agent, evaluations = (
        make_small_agent("qrdqn", DRIFT, out=tmp_path, total_steps=64).learn(),
        [],
    )
    with pytest.raises(KeyboardInterrupt):
        agent.learn(4000, interrupt)
    assert sum(evaluations) == 2
    assert f".learn({4064 - agent.steps})" in capsys.readouterr().err


def test_load_can_change_seed_and_env_type(tmp_path):
    make_small_agent("dppo", DRIFT, out=tmp_path, eval_interval=0).learn(512)
    first, second = (ogive.load(tmp_path, DRIFT, seed=s).learn(512) for s in (0, 1))
    assert not have_same_weights(first, second)
    single_env_config = ogive.load(tmp_path, gym.make(DRIFT)).config
    assert single_env_config.rollout_steps == first.config.rollout_steps * first.config.num_envs
    first.save(tmp_path / "checkpoint.ogive")
    assert ogive.load(tmp_path, DRIFT, out=tmp_path).learn(1).steps == 1536


def test_load_requires_explicit_ray_address(tmp_path):
    path = tmp_path / "agent.ogive"
    make_small_agent("dqn", DRIFT, num_actors=1, ray_address="127.0.0.1:9").save(path)
    with pytest.raises(ogive.OgiveError, match="Set ray_address again"):
        ogive.load(path, DRIFT)
    assert ogive.load(path, DRIFT, ray_address=None).config.ray_address is None
