"""An agent supports threads, copying, pickling and process pools."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from extras import skip_without
from toy_tasks import STARTS, Sides, have_same_weights, make_small_agent

import ogive


@pytest.mark.parametrize("algo", ["dppo", "qrdqn"])
def test_other_threads_can_predict_and_save_during_learning(algo, tmp_path):
    def call_repeatedly(function):
        calls = 0
        while not done.wait(0.002):
            function()
            calls += 1
        return calls

    expected = make_small_agent(algo).learn(1536)
    agent, done = make_small_agent(algo, total_steps=1536), threading.Event()
    agent.return_distribution(STARTS), agent.predict(STARTS)
    functions = [lambda: agent.predict(STARTS), lambda: agent.return_distribution(STARTS)]
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(call_repeatedly, function) for function in functions]
        try:
            agent.learn(512)
            learning = threads.submit(agent.learn)
            while agent.steps == 512:
                done.wait(0.001)
            agent.save(tmp_path / "midway.ogive")
            learning.result()
        finally:
            done.set()
    assert all(future.result() for future in futures)
    assert have_same_weights(agent, expected)
    assert have_same_weights(ogive.load(tmp_path / "midway.ogive", Sides).learn(), expected)


def test_reentrant_learn_is_rejected():
    with pytest.raises(ogive.OgiveError, match="is learning"):
        make_small_agent("dppo").learn(512, lambda agent, _: agent.learn(512))


@pytest.mark.parametrize(
    "copy_agent", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))]
)
def test_copy_predicts_identically_and_trains_independently(copy_agent, tmp_path):
    agent = make_small_agent("qrdqn", out=tmp_path, total_steps=1024).learn(512)
    clone = copy_agent(agent)
    np.testing.assert_array_equal(*(a.return_distribution(STARTS).values for a in (agent, clone)))
    clone.learn()
    assert ogive.load(tmp_path).steps == agent.steps == 512
    assert have_same_weights(agent.learn(), clone)


POOL_SCRIPT = """
import multiprocessing, joblib, ogive
from toy_tasks import STARTS, make_small_agent

def value(agent):
    return agent.return_distribution(STARTS).mean().tolist()

agent = make_small_agent("qrdqn").learn(64)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(value, [agent]).get(200) == value(agent)
    try:
        pool.apply_async(agent.learn, [512]).get(200)
        raise AssertionError
    except ogive.OgiveError as error:
        assert "spawn" in str(error)
assert joblib.Parallel(2)([joblib.delayed(value)(agent)]) == [value(agent)]
"""


def run_python(program):
    command, tests = [sys.executable, "-c", program], Path(__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tests)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_agent_works_in_process_pools():
    run_python(POOL_SCRIPT)


def test_varying_batch_sizes_need_few_compilations():
    def record_event(event, *_, **__):
        traced.append(event == "/jax/core/compile/backend_compile_duration")

    agent, traced = make_small_agent("dppo").learn(512), []
    rows = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
    actions, _ = agent.predict(rows, deterministic=True)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for size in range(1, 600, 23):
            assert (agent.predict(rows[:size], deterministic=True)[0] == actions[:size]).all()
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert sum(traced) <= 4


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("algo", ["dppo", "qrdqn", "d4pg"])
def test_x64_mode_does_not_change_results(algo, request, tmp_path):
    expected = make_small_agent(algo).learn(1024)
    request.getfixturevalue("x64")
    make_small_agent(algo, total_steps=1024).learn(512).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive", lambda: Sides(algo == "d4pg")).learn()
    assert have_same_weights(agent, expected)
    assert (
        agent.predict(STARTS, deterministic=True)[0]
        == expected.predict(STARTS, None, None, True)[0]
    ).all()


@skip_without("onnx")
def test_agent_exports_in_x64_mode(x64, command):
    make_small_agent("dppo").learn(512).save("agent.ogive")
    assert "float32 [batch, 2]" in command("export agent.ogive --onnx agent.onnx")
