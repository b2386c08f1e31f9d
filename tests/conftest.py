"""Makes every test strict: named axes are checked, and silent rank promotion is an error."""

import gc
import os
import shlex
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Self

import pytest
from beartype import BeartypeConf, FrozenDict, beartype
from hypothesis import settings
from jaxtyping import install_import_hook

assert "jax" not in sys.modules, "JAX reads its environment once, on import."
os.environ["MPLBACKEND"] = "agg"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # the second stands in for a GPU
# Tests mostly wait for compilation, so it is done quickly, and shared between processes and runs.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".jax_cache")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "false"
# Every core has a test to run, so a pool's threads would only spin.
os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"
# Or each child process compiles Ogive's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(20_000)

# The hook imports its checker by name and gives it one function at a time, where beartype cannot
# resolve `Self`. An int passes for a float, as it does for mypy.
decorate = beartype(
    conf=BeartypeConf(is_pep484_tower=True, hint_overrides=FrozenDict({Self: object}))
)
decoration_lock = threading.RLock()


def add_type_checks(function):
    """beartype decorates inside `catch_warnings`. Two threads there can lose all later warnings."""
    with decoration_lock:
        return decorate(function)


checker = sys.modules["axis_checker"] = ModuleType("axis_checker")
checker.check = add_type_checks
# `inference` runs at every step and not only under tracing. What it calls is checked.
networks = Path(find_spec("ogive").origin).with_name("networks")
traced = [f"ogive.networks.{part.name}" for part in iter_modules([networks])]
traced.remove("ogive.networks.inference")
install_import_hook(
    ["ogive.distributions", "ogive.risk.frontier", "ogive.algorithms", *traced],
    "axis_checker.check",
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_runtest_teardown():
    """Ogive checks the mapping limit for each new agent, and many tests compile without one."""
    if "jax" in sys.modules:
        from ogive.training.executables import release_executables_near_limit

        release_executables_near_limit()


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Run `ogive LINE` in a new directory, and return its output, or its expected error."""
    from ogive.cli.app import main

    def run_command(line, status=0, *, quiet=False):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["ogive", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        assert stop.value.code == status, err
        assert not (quiet and (out if status else err))
        return err if status else out

    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.fixture
def small_agents(monkeypatch):
    """Give `make_small_settings` as defaults to every agent, such as those of an example."""
    from toy_tasks import make_small_settings

    from ogive import Agent

    def init_small_agent(agent, algo, *env, **settings):
        init_agent(agent, algo, *env, **make_small_settings(algo) | settings)

    init_agent = Agent.__init__
    monkeypatch.setattr(Agent, "__init__", init_small_agent)


@pytest.fixture
def skip_updates(monkeypatch):
    """Trace the updates of new agents, but do not compile or run them, which saves seconds.

    Tracing checks shapes and types. The weights never change, and the other outputs are constant.
    """
    import jax
    import numpy as np

    from ogive.algorithms.base import CriticUpdate
    from ogive.training import compiled_learner

    def trace_with_seed(*options):
        def return_state_unchanged(learner, state, *arguments):
            shapes = jax.eval_shape(compile_with_seed(*options), learner, state, *arguments)
            outputs = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            if "return_scale" in outputs[-1]:  # priorities are divided by it
                outputs[-1]["return_scale"] += 1
            if isinstance(outputs, CriticUpdate):
                return outputs._replace(critics={})
            return state, *outputs[1:]

        return return_state_unchanged

    compile_with_seed = compiled_learner.compile_with_seed
    monkeypatch.setattr(compiled_learner, "compile_with_seed", trace_with_seed)


@pytest.fixture
def short_fits(monkeypatch):
    """Limit each forecast to a few update calls for each ensemble member."""
    monkeypatch.setattr("ogive.forecasting.forecaster.MAX_UPDATES", 256)
    monkeypatch.setattr("ogive.forecasting.recorder.UPDATE_COUNT_RANGE", (256, 256))
