"""Training progress is never lost or overwritten."""

import os
import re
import shutil
import signal
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from toy_tasks import Sides, have_same_weights, make_small_agent, train_and_log

import ogive


def make_env_factory(scale):
    return lambda: Sides(scale=scale)


def test_stale_agent_cannot_overwrite_newer_run(tmp_path):
    old = make_small_agent("dppo", out=tmp_path).learn(512)
    newer = ogive.load(tmp_path, Sides, out=tmp_path).learn(1024)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    for overwrite in (lambda: old.learn(512), lambda: old.save(tmp_path / "checkpoint.ogive")):
        with pytest.raises(ogive.OgiveError, match="Load it again"):
            overwrite()
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert newer.learn(512).steps == 2048


def test_history_records_earlier_settings(tmp_path):
    make_small_agent("dppo", out=tmp_path).learn(512)
    ogive.load(tmp_path, Sides, out=tmp_path).learn(512)
    ogive.load(tmp_path, Sides, out=tmp_path, seed=5).learn(512)
    assert ogive.load(tmp_path)._state.history.earlier_settings == [[1024, {"seed": 0}]]


def test_best_agent_newer_than_checkpoint_is_kept(tmp_path):
    run, early = tmp_path / "run", tmp_path / "early.ogive"

    def copy_first_checkpoint(*_):
        if not early.exists():
            shutil.copy(run / "checkpoint.ogive", early)

    make_small_agent("dppo", out=run, eval_episodes=20).learn(4096, copy_first_checkpoint)
    best = (run / "best.ogive").read_bytes()
    shutil.copy(early, run / "checkpoint.ogive")  # the state after a SIGKILL
    with pytest.warns(UserWarning, match="scale was 1 and is now -1"):
        resumed = ogive.load(run, lambda: Sides(scale=-1), out=run, eval_env=Sides)
    assert train_and_log(resumed, 1024)[-1]["eval/mean_reward"] < 1
    assert (run / "best.ogive").read_bytes() == best


def test_best_agent_is_rescored_when_evaluation_changes(tmp_path):
    make_small_agent("dppo", Sides, out=tmp_path, env_kwargs={"scale": 2}).learn(2048)
    best = (tmp_path / "best.ogive").read_bytes()
    assert ogive.load(tmp_path / "best.ogive").steps == 2048
    # The old best agent gets the minimum score here, so any retrained agent beats it.
    ogive.load(tmp_path, Sides, out=tmp_path, env_kwargs={"scale": -1}).learn(8192)
    assert (tmp_path / "best-until-2048.ogive").read_bytes() == best
    assert ogive.evaluate(ogive.load(tmp_path / "best.ogive"), make_env_factory(-1)).mean() == 0


def test_risk_agent_evaluates_ten_tail_episodes(tmp_path, skip_updates):
    risk = {"risk": "cvar:0.05", "risk_scope": "step"}
    agent = make_small_agent("qrdqn", out=tmp_path, **risk, eval_interval=1000).learn(64)
    assert len((tmp_path / "evaluations.csv").read_text().splitlines()) == 1 + 200
    assert ogive.load(tmp_path, risk="cvar:0.04").config.eval_episodes == 250
    assert agent.config.eval_episodes == 200


def test_infinite_evaluation_episode_skips_only_that_evaluation(tmp_path):
    class InitiallyEndless(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, reward, terminated and agent.steps > 512, truncated, info

    overrides = {
        "eval_env": lambda: InitiallyEndless(Sides()),
        "eval_max_steps": 20,
        "eval_interval": 512,
    }
    agent = make_small_agent("dppo", out=tmp_path, **overrides)
    with pytest.warns(UserWarning, match="without this evaluation"):
        rows = train_and_log(agent, 1536)
    assert ["eval/mean_reward" in row for row in rows] == [False, True, True]
    assert ogive.load(tmp_path / "best.ogive").steps > 512


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
@pytest.mark.parametrize("has_directory", [True, False])
def test_stop_signal_saves_and_runs_finally_blocks(name, has_directory, tmp_path):
    def send_signal(*_):
        assert signal.getsignal(number) != signal.SIG_DFL, "the process would exit immediately"
        os.kill(os.getpid(), number)

    number, agent = (
        getattr(signal, name),
        make_small_agent("dppo", out=tmp_path if has_directory else None),
    )
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            agent.learn(4096, send_signal)
    finally:
        assert signal.signal(number, before) == signal.SIG_DFL
    assert agent.steps == 512
    assert not has_directory or have_same_weights(ogive.load(tmp_path), agent)


def test_learning_past_total_steps_extends_schedule(tmp_path, skip_updates):
    def get_rate_fractions(agent, steps):
        return [
            row["train/learning_rate"] / agent.config.learning_rate
            for row in train_and_log(agent, steps)
        ]

    make_small_agent("dppo").learn(512).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive", Sides)
    assert get_rate_fractions(agent, 3584) == pytest.approx(
        get_rate_fractions(make_small_agent("dppo"), 4096)[1:]
    )
    assert agent.config.total_steps == 4096
    assert get_rate_fractions(agent, 1024) == pytest.approx([0.525, 0.2875])
    assert get_rate_fractions(
        make_small_agent("dppo", total_steps=512).learn(), 512
    ) == pytest.approx([0.05])


def test_extended_schedule_explores_like_single_call():
    single_call, two_calls = (
        make_small_agent("dqn").learn(1024),
        make_small_agent("dqn").learn(64).learn(960),
    )
    assert have_same_weights(single_call, two_calls)


@pytest.mark.parametrize("taken", [False, True])
def test_run_with_renamed_directory_is_saved_to_reported_path(taken, tmp_path):
    def rename(agent, _):
        if agent.steps == 1024:
            (tmp_path / "run").rename(tmp_path / "renamed")
            if taken:
                (tmp_path / "run").mkdir()

    agent = make_small_agent("dppo", out=tmp_path / "run")
    with pytest.raises(ogive.OgiveError, match="was moved or deleted") as raised:
        agent.learn(4096, rename)
    recovered = ogive.load(re.search(r" in (\S+\.ogive)", str(raised.value))[1], Sides)
    assert recovered.steps == agent.steps > 1024
    assert have_same_weights(recovered, agent)
    assert not list(tmp_path.glob("run/*"))


def test_loading_replay_buffer_allocates_one_copy(tmp_path, monkeypatch):
    def make_wide_env():
        space = gym.spaces.Box(-2, 2, (1000,))
        return gym.wrappers.TransformObservation(Sides(), lambda x: x.repeat(500), space)

    monkeypatch.setattr("ogive.checkpoints.file.BLOCK_BYTES", 2**18, raising=False)
    monkeypatch.setattr("ogive.replay.placement.BLOCK_VALUES", 2**16, raising=False)
    overrides = {"buffer_size": 4096, "learning_starts": 10**6, "hidden_sizes": (2,)}
    agent, file = (
        make_small_agent("dqn", make_wide_env, **overrides).learn(3000),
        tmp_path / "agent.ogive",
    )
    agent.save(file)
    for num_envs in (8, 4):
        tracemalloc.start()
        loaded = ogive.load(file, make_wide_env, num_envs=num_envs)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 1.3 * file.stat().st_size
        original, restored = (
            each._state.trainer._data.get_state()["storage"]["obs"] for each in (agent, loaded)
        )
        assert np.abs(original["observation"]).sum() == np.abs(restored["observation"]).sum() > 0

    without_env = ogive.load(file)
    without_env.save(file)
    assert ogive.load(file, make_wide_env).learn(64).steps == agent.steps + 64
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(ogive.OgiveError, match="fails its checksum"):
        ogive.load(file)
