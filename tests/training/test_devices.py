"""Device placement. Tests run with a second CPU device as the GPU, and on a real GPU if any."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from extras import mark_slow
from toy_tasks import Sides, have_same_weights, make_small_agent, train_and_log

import ogive
from ogive.networks.inference import Inference
from ogive.training import devices


@pytest.fixture(params=["second-cpu", "gpu"])
def gpu(request, monkeypatch):
    if request.param == "second-cpu":
        monkeypatch.setattr(devices, "list_gpu_devices", lambda: jax.devices("cpu")[1:])
    if not devices.list_gpu_devices():
        pytest.skip("JAX finds no GPU")
    # Like a real GPU, it is the default device.
    with jax.default_device(devices.list_gpu_devices()[0]):
        yield devices.list_gpu_devices()[0]


def get_devices(tree):
    return set().union(*(leaf.devices() for leaf in jax.tree.leaves(tree)))


@pytest.mark.parametrize("algo", ["dppo", "qrdqn", *mark_slow("d4pg")])
def test_learner_runs_on_gpu_and_acting_on_cpu(algo, gpu, monkeypatch, tmp_path):
    acting_devices, act = set(), Inference.step
    monkeypatch.setattr(
        Inference,
        "step",
        lambda self, *rest: acting_devices.update(get_devices(self.model)) or act(self, *rest),
    )
    env = lambda: Sides(algo == "d4pg")  # noqa: E731
    agent = make_small_agent(algo, env, device="gpu")
    rows = train_and_log(agent, 1536)
    assert rows[-1]["rollout/ep_rew_mean"] > rows[0]["rollout/ep_rew_mean"]
    assert get_devices(agent._state.trainer.state.learner) == {gpu}
    score = ogive.evaluate(agent, env, episodes=3).returns
    assert acting_devices == {devices.get_cpu_device()}

    agent.save(tmp_path / "gpu.ogive")
    with monkeypatch.context() as patch:
        patch.setattr(devices, "list_gpu_devices", list)
        moved = ogive.load(tmp_path / "gpu.ogive", env)
    assert get_devices(moved._state.trainer.state.learner) == {devices.get_cpu_device()}
    np.testing.assert_array_equal(ogive.evaluate(moved, env, episodes=3).returns, score)

    moved.save(tmp_path / "cpu.ogive")
    reloaded = ogive.load(tmp_path / "cpu.ogive", env)
    assert have_same_weights(reloaded, agent)
    assert get_devices(reloaded.learn(512)._state.trainer.state.learner) == {gpu}


def test_cpu_device_setting_does_not_use_gpu(gpu):
    assert get_devices(make_small_agent("dppo", device="cpu")._state.trainer.state.learner) == {
        devices.get_cpu_device()
    }


def test_images_are_prefetched_as_uint8(gpu, monkeypatch):
    def env():
        space = gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)
        return gym.wrappers.TransformObservation(Sides(False), lambda _: space.sample(), space)

    trainer, events = (
        make_small_agent("dqn", env, round_steps=256, learning_starts=0)._state.trainer,
        [],
    )
    draw = trainer._sample_batch

    def learn(state, batches, *_):
        assert get_devices(batches) == {gpu}
        events.append(batches.obs["observation"].dtype.name)
        return state, None, {}

    monkeypatch.setattr(trainer, "_learn", learn)
    monkeypatch.setattr(trainer, "_sample_batch", lambda: events.append("draw") or draw())
    monkeypatch.setattr(trainer, "_commit_update", lambda *_: events.append("wait") or {})
    trainer.start_collecting()
    trainer.run_iteration(), trainer.run_iteration()
    assert events == ["draw", "uint8", "draw", "wait", "uint8", "wait"]


def test_missing_gpu_raises_before_writing(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "list_gpu_devices", list)
    with pytest.raises(ogive.OgiveError, match=r"finds none.*\[cuda\]"):
        make_small_agent("dppo", device="gpu", out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("user_value", "expected"), [(None, "false"), ("true", "true")])
def test_gpu_memory_is_not_preallocated_by_default(user_value, expected, monkeypatch):
    environ = {} if user_value is None else {"XLA_PYTHON_CLIENT_PREALLOCATE": user_value}
    monkeypatch.setattr(devices.os, "environ", environ)
    monkeypatch.setattr(jax, "local_devices", lambda backend: list(environ.values()))
    assert devices.list_gpu_devices() == [expected]
