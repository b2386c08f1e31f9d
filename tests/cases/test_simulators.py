"""The user's simulator is used unmodified, and is closed afterwards."""

import gc
import runpy
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from extras import require_extra, skip_without
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from odd_envs import (
    ConstantObservationEnv,
    Counter,
    make_env_options,
    open_envs,
    step_with_zero_actions,
)
from toy_tasks import make_small_agent

import ogive
from ogive.core.spec import EnvironmentSpec
from ogive.environments.options import ReturnOptions
from ogive.environments.source import EnvSource
from ogive.replay.demonstrations import Demonstrations


def make_licensed_class(seats):
    """Return a class limited to `seats` open instances, and the list of its instances."""
    made = []

    class Licensed(Counter):
        def __init__(self):
            if sum(not env.closed for env in made) >= seats:
                raise RuntimeError("No seat is free.")
            super().__init__()
            made.append(self)

    return Licensed, made


def test_evaluation_uses_one_instance_and_closes_it():
    kind, made = make_licensed_class(1)
    agent = make_small_agent("ppo", kind, num_envs=1)
    assert ogive.evaluate(agent, kind, 20).returns.tolist() == [3] * 20
    assert all(env.closed for env in made)


def test_instances_are_closed_when_construction_fails():
    kind, made = make_licensed_class(3)
    with pytest.raises(RuntimeError, match="No seat"):
        open_envs(kind, 4)
    with pytest.raises(ogive.OgiveError, match="needs to know the limit"):
        open_envs(kind, time_limit="horizon")
    with pytest.raises(ogive.OgiveError, match="observation space"):
        ogive.evaluate(make_small_agent("ppo", "CartPole-v1"), kind)
    assert [env.closed for env in made] == [True] * 5


def test_close_failure_still_closes_other_envs():
    kind, made = make_licensed_class(3)
    envs = open_envs(kind, 3)
    made[1].close = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        envs.close()
    assert made[0].closed and made[2].closed


def test_two_envs_need_two_constructions():
    kind, made = make_licensed_class(9)
    make_small_agent("dqn", kind, num_envs=2).learn(1)
    assert len(made) == 2


def test_cached_env_is_closed():
    kind, made = make_licensed_class(9)
    source = EnvSource(kind)
    source.infer_spec(make_env_options())
    source.close()
    assert made[0].closed
    source.infer_spec(make_env_options())
    assert not made[1].closed
    del source
    gc.collect()
    assert made[1].closed


def test_cached_env_is_not_reused_with_other_kwargs():
    source = EnvSource(Counter)
    source.infer_spec(make_env_options(env_kwargs={"length": 5}))
    envs = source.open(1, make_env_options(env_kwargs={"length": 1}))
    envs.reset(0)
    assert step_with_zero_actions(envs).ended.all()


class Seedless(Counter):
    def reset(self):
        return super().reset()


class SmallSeeds(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=[1, 2, 3][seed])


@pytest.mark.parametrize(
    "wrap", [lambda env: env, gym.Wrapper, partial(TimeLimit, max_episode_steps=9)]
)
@pytest.mark.parametrize(("kind", "cause"), [(Seedless, "'seed'"), (SmallSeeds, "IndexError")])
def test_reset_that_rejects_seed_is_reported(wrap, kind, cause):
    hint = r"def reset\(self, \*, seed=None, options=None\)"
    for env in (lambda: wrap(kind()), gym.vector.SyncVectorEnv([lambda: wrap(kind())])):
        with pytest.raises(ogive.OgiveError, match=f"{cause}.*{hint}"):
            make_small_agent("ppo", env).learn(1)


class RepeatAction(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] or result[3] else self.env.step(action)


def record_time_left(env):
    """Return the time left after each step of an episode, and how it ended."""
    left, ends = [env.reset()[0][-1]], (False, False)
    while not any(ends):
        observation, _, *ends, _ = env.step(0)
        left.append(observation[-1])
    return left, ends


def test_horizon_equals_actual_episode_length(tmp_path):
    def make():
        return RepeatAction(TimeLimit(Counter(99), 8))

    envs = open_envs(make, time_limit="horizon")
    envs.reset(0)
    steps = [step_with_zero_actions(envs) for _ in range(4)]
    assert [step.terminated[0] for step in steps] == [False, False, False, True]
    make_small_agent("ppo", make, time_limit="horizon").save(tmp_path / "agent.ogive")
    wrapped = ogive.load(tmp_path / "agent.ogive").wrap(make())
    assert record_time_left(wrapped) == ([1, 0.75, 0.5, 0.25, 0], [True, False])


def test_saved_horizon_applies_to_env_without_time_limit():
    from ogive.environments.wrappers import wrap_with_horizon

    source = EnvSource(lambda: TimeLimit(RepeatAction(Counter(99)), 4))
    saved = EnvironmentSpec.from_json(
        source.infer_spec(make_env_options(time_limit="horizon")).to_json()
    )
    assert record_time_left(wrap_with_horizon(Counter(99), saved)) == (
        [1, 0.75, 0.5, 0.25, 0],
        [True, False],
    )


@pytest.mark.parametrize("inner", [Counter(99), ConstantObservationEnv()])
@pytest.mark.parametrize(("limit", "length"), [(2, 1), (7, 4), (20, 10)])
def test_horizon_is_estimated_from_rollout(inner, limit, length):
    from ogive.core.trajectory import Trajectory
    from ogive.environments.wrappers import estimate_horizon

    with closing(open_envs(RepeatAction(TimeLimit(inner, limit)), time_limit="horizon")) as envs:
        assert envs.env_spec.horizon is None
        rollout = Trajectory(
            envs.reset(0), None, None, step_with_zero_actions(envs).next_obs, None, None, None
        )
    assert estimate_horizon(rollout) == length


@pytest.mark.parametrize("name", ["Hopper-v5", "Swimmer-v5"])
def test_factory_gets_defaults_of_its_env_id(name):
    by_id = ogive.Agent("ppo", name).config.model_dump(exclude={"env"})
    for make in (lambda: gym.make(name), lambda: gym.Wrapper(gym.make(name))):
        assert ogive.Agent("ppo", make).config.model_dump(exclude={"env"}) == by_id


@pytest.mark.parametrize("name", ["Swimmer-v0", "own/atari-v0", "mujoco-v0", "risk-v0"])
@pytest.mark.parametrize("entry", [Counter, "gymnasium.envs.classic_control:CartPoleEnv"])
def test_matching_name_alone_applies_no_defaults(name, entry, monkeypatch):
    monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, entry))
    plain = make_small_agent("ppo", Counter).config.model_dump(exclude={"env"})
    assert make_small_agent("ppo", name).config.model_dump(exclude={"env"}) == plain


@pytest.mark.parametrize(
    ("name", "given", "steps"),
    [("PongNoFrameskip-v4", {}, 25), ("Pong-v4", {}, 25), ("ALE/Pong-v5", {"frameskip": 2}, 50)],
)
@skip_without("atari")
def test_ram_observations_use_frame_skip_and_load_rom_once(name, given, steps, monkeypatch):
    envs = open_envs(
        name, env_kwargs={"obs_type": "ram", "max_num_frames_per_episode": 100, **given}
    )
    envs.reset(0)
    loads = []
    monkeypatch.setattr("ale_py.env.AtariEnv.load_game", loads.append)
    assert [step_with_zero_actions(envs).ended[0] for _ in range(2 * steps)] == 2 * (
        [False] * (steps - 1) + [True]
    )
    assert not loads


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_recorded_images_are_exact_and_lossy_ones_are_reported(tmp_path, monkeypatch, recwarn):
    minari = require_extra("demos", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/record_demonstrations.py"))
    env = TimeLimit(ConstantObservationEnv(spaces.Box(0, 255, (32, 32, 3), np.uint8)), 2)
    env_spec = EnvironmentSpec(env.observation_space, env.action_space)

    class Expert:
        config, wrap = SimpleNamespace(algo="rule"), staticmethod(lambda env: env)

        def predict(self, observation, **_):
            return 0, None

    example["record"](Expert(), env, "toy/exact-v0", 1)
    (rollout,) = Demonstrations(
        ogive.read_logs("toy/exact-v0"), env_spec, ReturnOptions(0.99, False)
    )
    assert (rollout.obs["observation"] == env.unwrapped.observation).all()
    assert not any("JPEG" in str(warning.message) for warning in recwarn)

    collector = minari.DataCollector(env)
    collector.reset()
    collector.step(0)
    collector.create_dataset("toy/lossy-v0")
    with pytest.warns(UserWarning, match="JPEG.*jpeg_encoding=False"):
        ogive.read_logs("toy/lossy-v0")
