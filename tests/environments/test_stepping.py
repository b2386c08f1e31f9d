from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from odd_envs import (
    ConstantObservationEnv,
    CorruptedStepEnv,
    Counter,
    InfoMask,
    InPlace,
    MethodMask,
    open_envs,
    step_with_zero_actions,
)

from ogive.core.errors import OgiveError
from ogive.core.observations import MASK
from ogive.environments import serial

parametrize_modes = pytest.mark.parametrize("mode", ["serial", *AutoresetMode])
parametrize_mask_envs = pytest.mark.parametrize("env_class", [InfoMask, MethodMask])


def make_batch(mode, *factories):
    if mode == "serial":
        remaining = iter(factories)
        return open_envs(lambda: next(remaining)(), len(factories))
    return open_envs(SyncVectorEnv(factories, autoreset_mode=mode))


def collect_transitions(envs, count, field="observation"):
    """Return each environment's valid transitions, read last so as to detect later mutation."""
    first = envs.reset(0)
    steps = [step_with_zero_actions(envs) for _ in range(count)]
    pairs = list(zip([first, *(step.obs for step in steps)], steps, strict=False))
    return [
        [
            (
                obs[field][row].tolist(),
                step.next_obs[field][row].tolist(),
                step.reward[row],
                step.terminated[row],
                step.ended[row],
            )
            for obs, step in pairs
            if step.valid[row]
        ]
        for row in range(envs.num_envs)
    ]


@parametrize_modes
@pytest.mark.parametrize("env_class", [Counter, InPlace])
def test_autoreset_steps_are_invalid_and_not_counted(mode, env_class):
    envs = make_batch(mode, env_class, partial(env_class, length=3, truncate=True))
    short, long = collect_transitions(envs, 8)
    start = ([0], [1], 1, False, False)
    assert short[:6] == 3 * [start, ([1], [2], 2, True, True)]
    assert long[:6] == 2 * [start, ([1], [2], 2, False, False), ([2], [3], 3, False, True)]
    assert envs.steps == len(short) + len(long)


def test_async_workers_return_final_observations_and_masks():
    make = partial(MethodMask, np.eye(3))
    vector = AsyncVectorEnv([make], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    envs = open_envs(lambda: vector)
    envs.reset(0)
    first, last = step_with_zero_actions(envs), step_with_zero_actions(envs)
    envs.close()
    assert first.obs[MASK].tolist() == [[0, 1, 0]]
    assert (last.next_obs["observation"].item(), last.obs["observation"].item()) == (2, 0)
    assert vector.closed


def test_user_vector_env_keeps_its_sub_envs():
    vector = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    collect_transitions(open_envs(vector), 2)
    assert type(vector.envs[0]) is Counter


def test_autoreset_mode_ignores_shared_metadata():
    vector = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    vector.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert len(collect_transitions(open_envs(vector), 4)[0]) == 4


@parametrize_modes
def test_seed_determines_episodes_and_rows_differ(mode):
    envs = make_batch(mode, *2 * [partial(gym.make, "CartPole-v1")])
    first, second = collect_transitions(envs, 30)
    assert first != second
    assert collect_transitions(envs, 30) == [first, second]
    assert envs.reset(1)["observation"][0].tolist() != first[0][0]


@parametrize_modes
@parametrize_mask_envs
@pytest.mark.parametrize("masks", [np.eye(3, dtype=np.int8), np.eye(3, dtype=bool).tolist()])
def test_masks_align_with_observations(mode, env_class, masks):
    envs = make_batch(
        mode, partial(env_class, masks, truncate=True), partial(env_class, masks, length=1)
    )
    long, short = ([row[:2] for row in rows] for rows in collect_transitions(envs, 6, MASK))
    assert long[:4] == 2 * [([1, 0, 0], [0, 1, 0]), ([0, 1, 0], [0, 0, 1])]
    assert short[:3] == 3 * [([1, 0, 0], [0, 1, 0])]


@parametrize_modes
@parametrize_mask_envs
@pytest.mark.parametrize("last", [[0, 0, 0], None])
def test_final_mask_may_be_empty_or_absent(mode, env_class, last):
    envs = make_batch(
        mode, partial(env_class, [[1, 0, 0], last], length=1), partial(env_class, [[1, 0, 0]] * 3)
    )
    assert [row[:2] for row in collect_transitions(envs, 4, MASK)[0][:2]] == 2 * [
        ([1, 0, 0], [1, 1, 1])
    ]


@parametrize_modes
@parametrize_mask_envs
def test_empty_mask_is_rejected(mode, env_class):
    with pytest.raises(OgiveError, match="reset, the action mask allows no action"):
        make_batch(mode, partial(env_class, [[0, 0, 0]])).reset(0)
    with pytest.raises(OgiveError, match="step 1, the action mask allows no action"):
        collect_transitions(make_batch(mode, partial(env_class, [[1, 0, 0], [0, 0, 0]])), 1)


@parametrize_modes
@pytest.mark.parametrize("mask", [[1, 0], "yes", [0, -np.inf, 0]])
def test_malformed_mask_is_rejected(mode, mask):
    with pytest.raises(OgiveError, match=r"step 1, the action mask must hold .* 3 actions"):
        collect_transitions(make_batch(mode, partial(InfoMask, [[1, 1, 1], mask])), 1)


def test_vector_env_action_masks_method_is_used():
    vector = SyncVectorEnv([Counter, Counter])
    vector.action_masks = lambda: np.eye(2, 3)
    assert open_envs(vector).reset(0)[MASK].tolist() == [[1, 0, 0], [0, 1, 0]]


@parametrize_modes
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda obs, reward, *rest: (obs, np.nan, *rest), "the reward is nan"),
        (lambda obs, *rest: (obs * np.inf, *rest), "observation is not finite"),
        (lambda obs, reward, done, _, info: (obs, reward, done, info), "step returned 4 values"),
    ],
)
def test_invalid_step_error_names_step_and_field(mode, corrupt, message):
    with pytest.raises(OgiveError, match=f"At step 500, {message}"):
        collect_transitions(make_batch(mode, partial(CorruptedStepEnv, corrupt, at=500)), 500)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda obs, *rest: (np.zeros(2), *rest), r"observation has shape \(2,\), not \(1,\)"),
        (lambda obs, *rest: (None, *rest), "observation is not numeric"),
        (lambda obs, reward, *rest: (obs, [1, 2], *rest), r"the reward is \[1, 2\], not one"),
        (lambda obs, reward, *rest: (obs, None, *rest), "the reward is None"),
        (lambda *result: result[:4], "step returned 4 values"),
    ],
)
def test_invalid_step_error_in_wrapped_batch_names_step_range(corrupt, message):
    envs = open_envs(lambda: TimeLimit(CorruptedStepEnv(corrupt, at=3), 10), 4)
    with pytest.raises(OgiveError, match=rf"At steps 9 to 12 \(step 3 .*\), {message}"):
        collect_transitions(envs, 3)


def test_environment_exception_propagates():
    with pytest.raises(ValueError, match="invalid literal"):
        collect_transitions(open_envs(CorruptedStepEnv(lambda *_: int("x"))), 1)


def test_legacy_reset_result_is_rejected():
    env = Counter()
    env.reset = lambda seed: np.zeros(1)
    with pytest.raises(OgiveError, match=r"reset returned ndarray.*\(observation, info\)"):
        open_envs(env).reset(0)


def test_horizon_terminates_and_appends_time_left():
    envs = open_envs(lambda: TimeLimit(Counter(length=9), 2), time_limit="horizon")
    episode = [([0, 1], [1, 0.5], 1, False, False), ([1, 0.5], [2, 0], 2, True, True)]
    assert collect_transitions(envs, 4) == [2 * episode]


def test_horizon_nests_non_flat_observation_in_dict():
    envs = open_envs(TimeLimit(ConstantObservationEnv(observation=1), 4), time_limit="horizon")
    envs.reset(0)
    obs = {name: array.item() for name, array in step_with_zero_actions(envs).obs.items()}
    assert obs == {"observation['observation']": 1, "observation['time_left']": 0.75}


@pytest.mark.parametrize("time_limit", ["truncation", "horizon"])
def test_registered_time_limit_terminates_only_as_horizon(time_limit):
    envs = open_envs("Pendulum-v1", time_limit=time_limit, env_kwargs={"max_episode_steps": 3})
    assert collect_transitions(envs, 3)[0][-1][-2:] == (time_limit == "horizon", True)


def test_horizon_requires_time_limit_and_single_envs():
    with pytest.raises(OgiveError, match="TimeLimit"):
        open_envs(Counter, time_limit="horizon")
    with pytest.raises(OgiveError, match="not a VectorEnv"):
        open_envs(SyncVectorEnv([Counter]), time_limit="horizon")


def run_random_actions(envs, count, seed):
    """Step with random actions in one reused array. Return the last observations and all steps."""
    rng, layout, steps = np.random.default_rng(seed), envs.env_spec.actions, []
    continuous = layout.kind == "continuous"
    actions = np.zeros((envs.num_envs, *layout.shape), np.float32 if continuous else np.int32)
    for _ in range(count):
        actions[:] = rng.uniform(*((-1, 1) if continuous else (0, layout.counts)), actions.shape)
        step = envs.step(actions)
        steps.append(step._asdict())
    return step.obs, steps


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v5", "MinAtar/Breakout-v1"])
def test_resumed_episodes_continue_exactly(env):
    uninterrupted, resumed = open_envs(env, 2), open_envs(env, 2)
    uninterrupted.reset(3)
    obs, _ = run_random_actions(uninterrupted, 70, seed=0)
    state = uninterrupted.get_state()
    assert max(state["episodes"]) > 0
    np.testing.assert_equal(resumed.restore_state(state), obs)
    np.testing.assert_equal(resumed.get_state(), state)
    np.testing.assert_equal(
        run_random_actions(resumed, 40, seed=1), run_random_actions(uninterrupted, 40, seed=1)
    )


def test_state_after_exception_is_last_complete_step():
    envs = make_batch(
        "serial", partial(Counter, 9), partial(CorruptedStepEnv, lambda *_: 1 / 0, at=3)
    )
    with pytest.raises(ZeroDivisionError):
        collect_transitions(envs, 3)
    assert open_envs(partial(Counter, 9), 2).restore_state(envs.get_state())[
        "observation"
    ].tolist() == [[2], [2]]


def test_resume_returns_none_on_mismatch():
    envs = open_envs(Counter(9))
    collect_transitions(envs, 3)
    assert open_envs(Counter(9)).restore_state(envs.get_state()) is not None
    assert open_envs(partial(Counter, 9), 2).restore_state(envs.get_state()) is None
    assert open_envs(Counter(2)).restore_state(envs.get_state()) is None
    broken = CorruptedStepEnv(lambda obs, *rest: (obs * np.nan, *rest), at=3)
    assert open_envs(broken).restore_state(envs.get_state()) is None


def test_state_is_none_past_replay_length_limit(monkeypatch):
    monkeypatch.setattr(serial, "MAX_REPLAY_STEPS", 3)
    envs = open_envs(Counter(5))
    collect_transitions(envs, 4)
    assert envs.get_state() is None
    step_with_zero_actions(envs)
    assert envs.get_state()["episodes"] == [1]


@parametrize_modes
def test_discrete_spaces_support_nonzero_start(mode):
    env = ConstantObservationEnv(
        spaces.Discrete(19, start=2), spaces.Discrete(3, start=-1), observation=20
    )
    envs = make_batch(mode, lambda: env)
    assert envs.reset(0)["observation"].tolist() == [20]
    for index in range(3):
        envs.step(np.array([index]))
    assert env.actions == [-1, 0, 1]
    env.observation = 21
    with pytest.raises(OgiveError, match="step 4, observation lies outside its space"):
        step_with_zero_actions(envs)
