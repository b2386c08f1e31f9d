"""Performance optimizations change no result, or stay within their stated tolerance."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from toy_tasks import Sides, have_same_weights, make_small_agent, train_and_log

import ogive
from ogive.networks.compilation import jit
from ogive.networks.layers import Dense
from ogive.networks.precision import use_matmul_precision
from ogive.training.cache import configure_cache


def test_overlapped_critic_update_gives_same_weights():
    sequential, overlapping = (
        make_small_agent("dppo", total_steps=2048),
        make_small_agent("dppo", total_steps=2048),
    )
    for _ in range(4):
        sequential.learn(512)
    fit, pending = overlapping._state.trainer._learner.update_critic, []
    overlapping._state.trainer._learner.update_critic = lambda *arguments: (
        time.sleep(0.05) or fit(*arguments)
    )
    overlapping.learn(
        2048, lambda agent, _: pending.append(agent._state.trainer._critic_future is not None)
    )
    assert pending == [False, True, True, False]
    assert have_same_weights(sequential, overlapping)


def test_critic_divergence_in_last_iteration_is_reported_and_discarded():
    agent = make_small_agent("dppo")
    assert "train/value_loss" in train_and_log(agent, 512)[0]
    fit = agent._state.trainer._learner.update_critic
    agent._state.trainer._learner.update_critic = lambda *arguments: jax.tree.map(
        lambda x: x * np.nan, fit(*arguments)
    )
    with pytest.raises(ogive.OgiveError, match="stopped being finite"):
        agent.learn(512)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(agent._state.predictor.model))


@pytest.mark.parametrize(
    ("precision", "inputs", "rounded"),
    [("float32", 64, False), ("bfloat16", 64, True), ("bfloat16", 8, False)],
)
def test_bfloat16_rounds_only_large_layers_within_tolerance(precision, inputs, rounded):
    rng = np.random.default_rng(0)
    layer, x = Dense(inputs, 64, rng), rng.standard_normal((32, inputs), np.float32)
    with use_matmul_precision(precision):
        y, gradient = jax.jit(lambda f, x: (f(x), jax.grad(lambda f: (f(x) ** 2).sum())(f)))(
            layer, x
        )
    exact = x.astype(float) @ np.asarray(layer.weight).T
    for actual, expected in ((y, exact), (gradient.weight, 2 * exact.T @ x)):
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert 1e-4 < error < 1e-2 if rounded else error < 1e-6


@pytest.mark.slow
def test_agent_learns_in_bfloat16():
    wide = {"hidden_sizes": (32, 32)}  # narrower layers are never rounded
    rows = train_and_log(agent := make_small_agent("dppo", precision="bfloat16", **wide), 2048)
    assert rows[-1]["rollout/ep_rew_mean"] > rows[0]["rollout/ep_rew_mean"]
    assert not have_same_weights(agent, make_small_agent("dppo", **wide).learn(2048))


@pytest.mark.skipif(sys.platform != "linux", reason="The limit on memory mappings is Linux's.")
def test_new_agent_releases_executables_near_mapping_limit(tmp_path):
    script = """
import jax, numpy, ogive
from ogive.training import executables

first = ogive.Agent("qrdqn", "CartPole-v1", hidden_sizes=(4, 4))
for size in range(2, 50):
    jax.numpy.sin(numpy.zeros(size))
action, before = first.predict([0.0] * 4, deterministic=True)[0], executables.count_mappings()
executables.get_mapping_limit = lambda: before + 100
ogive.Agent("qrdqn", "CartPole-v1", hidden_sizes=(4, 4))
assert executables.count_mappings() < before - 100
assert first.predict([0.0] * 4, deterministic=True)[0] == action
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Ogive's cache directory, for a user who has not configured one for JAX."""
    monkeypatch.setattr("ogive.training.cache.user_cache_path", lambda *_, **__: tmp_path / "a/b")
    monkeypatch.setattr("ogive.training.cache.MIN_COMPILE_SECONDS", 0, raising=False)
    before = {name: value for name, value in jax.config.values.items() if "cache" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "a/b"
    switch_cache(on=False)
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def switch_cache(*, on):
    configure_cache(on=on)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_as_ogive(scale):
    """Compile a new function as Ogive's own code."""

    def ogive_function(x):
        return x * scale

    assert jit(ogive_function)(1.0) == scale


def compile_as_user(scale):
    def user_function(x):
        return x * scale

    assert jax.jit(user_function)(1.0) == scale


def test_compilation_cache_setting_controls_caching(cache):
    make_small_agent("dppo", compilation_cache=False)
    compile_as_ogive(1.25)
    assert not cache.parent.exists()
    make_small_agent("dppo")
    compile_as_ogive(2.25)
    assert (kept := set(cache.glob("*ogive_function*")))
    assert cache.stat().st_mode & 0o077 == 0
    make_small_agent("dppo", compilation_cache=False)
    compile_as_ogive(3.25)
    assert set(cache.glob("*ogive_function*")) == kept


def test_op_by_op_compilations_are_cached(cache):
    make_small_agent("dppo", hidden_sizes=(3, 3))
    assert list(cache.glob("*broadcast*-cache"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", ["none", "cut", "overwritten", "killed"])
def test_corrupt_cache_entry_is_replaced_and_others_are_kept(cache, damage):
    switch_cache(on=True)
    compile_as_ogive(1.5)
    (entry,) = cache.glob("*ogive_function*-cache")
    compile_as_ogive(2.5)
    (other,) = set(cache.glob("*ogive_function*-cache")) - {entry}
    original_bytes, modified_time = entry.read_bytes(), other.stat().st_mtime_ns
    if damage == "overwritten":
        entry.write_bytes(bytes(len(original_bytes)))
        os.utime(entry, (time.time() + 5,) * 2)
    elif damage != "none":
        entry.write_bytes(original_bytes[:100])
        os.utime(entry, (0, 0))
    if damage == "killed":
        entry.with_name(entry.name.replace("-cache", "-atime")).unlink()
    switch_cache(on=False)
    switch_cache(on=True)
    assert entry.exists() == (damage == "none")
    compile_as_ogive(1.5), compile_as_ogive(2.5), compile_as_ogive(3.5)
    assert len(list(cache.glob("*ogive_function*-cache"))) == 3
    assert entry.stat().st_size > 100 and other.stat().st_mtime_ns == modified_time


def test_user_code_is_not_cached(cache):
    class InJax(Sides):
        def reset(self, **kwargs):
            if not compiled:
                compiled.append(compile_as_user(4.5))
            return super().reset(**kwargs)

    compiled = []
    agent = make_small_agent("dppo", InJax)
    switch_cache(on=True)
    compiled.clear()
    agent.learn(512, lambda *_: compile_as_user(5.5))
    compile_as_user(6.5)
    compile_as_ogive(6.5)
    assert (
        compiled
        and list(cache.glob("*ogive_function*"))
        and not list(cache.glob("*user_function*"))
    )
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 0


def test_user_code_is_not_cached_during_concurrent_compilation(cache):
    def compile_in_other_thread(event, *_, fun_name="", **__):
        if "backend_compile" in event and "ogive_function" in fun_name:
            with ThreadPoolExecutor(1) as other:
                done.append(other.submit(compile_as_user, 7.5).result())

    done = []
    switch_cache(on=True)
    jax.monitoring.register_scalar_listener(compile_in_other_thread)
    try:
        compile_as_ogive(7.5)
    finally:
        jax.monitoring.unregister_scalar_listener(compile_in_other_thread)
    assert done and list(cache.glob("*ogive_function*")) and not list(cache.glob("*user_function*"))


def test_user_cache_directory_set_later_is_used(cache, tmp_path):
    switch_cache(on=True)
    compile_as_ogive(8.5)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    compile_as_user(8.5)
    assert list(tmp_path.glob("mine/*user_function*")) and not list(cache.glob("*user_function*"))
    assert jax.config.jax_compilation_cache_max_size == -1


def test_uncreatable_cache_directory_disables_cache(cache):
    cache.parent.touch()
    make_small_agent("dppo")
    assert jax.config.jax_compilation_cache_dir is None


def test_user_cache_directory_is_not_overridden(cache, tmp_path):
    make_small_agent("dppo", compilation_cache=False)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    configure_cache(on=True)
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "mine")
    assert not cache.exists()
