"""Action masks are read in every format that a simulator can provide."""

import runpy
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from extras import require_extra
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from odd_envs import (
    ConstantObservationEnv,
    Counter,
    InfoMask,
    MethodMask,
    open_envs,
    step_with_zero_actions,
)
from toy_tasks import make_small_agent

import ogive
from ogive.core.observations import MASK
from ogive.environments.options import ReturnOptions
from ogive.replay.demonstrations import Demonstrations

parametrize_batch_modes = pytest.mark.parametrize("mode", ["serial", *AutoresetMode])
MULTI_DISCRETE = spaces.MultiDiscrete([2, 3])


def make_batch(mode, make):
    return open_envs(
        make if mode == "serial" else SyncVectorEnv([make] * 2, autoreset_mode=mode), 2
    )


def get_mask(obs, row=0):
    return obs[MASK][row].tolist() if MASK in obs else [1, 1, 1]


def make_observation_mask_env(space, mask, action_space=None):
    observation_space = spaces.Dict(observation=spaces.Discrete(2), action_mask=space)
    return ConstantObservationEnv(
        observation_space,
        action_space or spaces.Discrete(3),
        {"observation": 0, "action_mask": mask},
    )


def make_masked_env(action_space, mask, kind=MethodMask):
    env = kind([mask] * 3)
    env.action_space = action_space
    return env


@parametrize_batch_modes
@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (3,)), spaces.MultiBinary(3), spaces.MultiDiscrete([2] * 3)]
)
def test_mask_is_read_from_observation(mode, space):
    envs = make_batch(
        mode, partial(make_observation_mask_env, space, np.array([0, 1, 0], space.dtype))
    )
    assert get_mask(envs.reset(0)) == get_mask(step_with_zero_actions(envs).obs) == [0, 1, 0]
    assert envs.env_spec.masked and envs.env_spec.mask_leaves


def test_observation_mask_applies_with_horizon_and_in_evaluation():
    env = gym.wrappers.TimeLimit(
        make_observation_mask_env(spaces.MultiBinary(3), np.int8([0, 0, 1])), 5
    )
    ogive.evaluate(make_small_agent("ppo", env, time_limit="horizon"), env, deterministic=False)
    assert env.unwrapped.actions == [2] * 50


def test_observation_mask_may_be_tuple_per_dimension():
    space = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    env = make_observation_mask_env(space, (np.int8([0, 1]), np.int8([1, 0, 1])), MULTI_DISCRETE)
    assert get_mask(open_envs(env).reset(0)) == [[0, 1, 0], [1, 0, 1]]


def test_observation_mask_with_wrong_size_is_rejected():
    with pytest.raises(ogive.OgiveError, match=r"\['action_mask'\] has \(2,\)"):
        open_envs(make_observation_mask_env(spaces.MultiBinary(2), np.int8([0, 1])))


@parametrize_batch_modes
@pytest.mark.parametrize("kind", [InfoMask, MethodMask])
@pytest.mark.parametrize(
    ("space", "mask", "read"),
    [
        (MULTI_DISCRETE, [0, 1, 1, 0, 1], [[0, 1, 0], [1, 0, 1]]),
        (MULTI_DISCRETE, (np.int8([0, 1]), np.int8([1, 0, 1])), [[0, 1, 0], [1, 0, 1]]),
        (MULTI_DISCRETE, np.ones((2, 3)), [[1, 1, 0], [1, 1, 1]]),
        (spaces.MultiBinary(2), [True, False, True, True], [[1, 0], [1, 1]]),
    ],
)
def test_multidimensional_action_masks_are_read(mode, kind, space, mask, read):
    envs = make_batch(mode, partial(make_masked_env, space, mask, kind))
    assert get_mask(envs.reset(0)) == get_mask(step_with_zero_actions(envs).obs, 1) == read


def test_each_action_dimension_needs_valid_action():
    with pytest.raises(ogive.OgiveError, match="allows no action for one of the choices"):
        open_envs(make_masked_env(MULTI_DISCRETE, [0, 0, 1, 1, 1])).reset(0)


@parametrize_batch_modes
@pytest.mark.parametrize("kind", [InfoMask, MethodMask])
def test_mask_may_be_absent_on_some_steps(mode, kind):
    envs = make_batch(mode, partial(kind, [None, [0, 1, 0], None, [1, 0, 0], None], length=4))
    masks = [envs.reset(0), *(step_with_zero_actions(envs).next_obs for _ in range(4))]
    assert [*map(get_mask, masks)] == [[1, 1, 1], [0, 1, 0], [1, 1, 1], [1, 0, 0], [1, 1, 1]]


def test_mask_may_be_present_in_only_one_worker():
    class IntermittentMask(Counter):
        def info(self):
            return {"action_mask": [0, 1, 0]} if self.np_random.random() < 0.5 else {}

    with closing(open_envs(IntermittentMask, 2, env_workers=2)) as shared:
        masks = []
        for envs in (shared, open_envs(IntermittentMask, 2)):
            envs.reset(0)
            steps = [step_with_zero_actions(envs).obs for _ in range(12)]
            masks.append([[get_mask(obs, row) for row in range(2)] for obs in steps])
    assert masks[0] == masks[1]
    assert [[0, 1, 0], [1, 1, 1]] in masks[0]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("kind", [InfoMask, MethodMask])
def test_recorded_demonstrations_keep_masks(kind, tmp_path, monkeypatch):
    require_extra("demos", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/record_demonstrations.py"))
    expert = SimpleNamespace(
        predict=lambda _, action_mask=(1,), **__: (np.argmax(action_mask), None),
        wrap=lambda env: env,
        config=SimpleNamespace(algo="rule"),
    )
    env = kind([None, [0, 0, 1], [0, 1, 1], [0, 0, 0]], length=3)
    example["record"](expert, env, "toy/masked-v0", 1)
    (rollout,) = Demonstrations(
        ogive.read_logs("toy/masked-v0"), open_envs(env).env_spec, ReturnOptions(0.99, False)
    )
    assert rollout.action.ravel().tolist() == [0, 2, 1]
    assert rollout.obs[MASK][:, 0].tolist() == [[1, 1, 1], [0, 0, 1], [0, 1, 1]]
