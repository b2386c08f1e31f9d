"""Atari on the real emulator, and MinAtar."""

import numpy as np
import pytest
from extras import require_extra, skip_without
from odd_envs import open_envs, step_with_zero_actions

FIRE = np.array([1])


def collect_frames(env, count=60, **overrides):
    """Return the observation after each of `count` seeded random actions."""
    envs = open_envs(env, **overrides)
    envs.reset(0)
    actions = np.random.default_rng(0).integers(envs.env_spec.action_space.n, size=(count, 1))
    return np.stack([envs.step(action).obs["observation"] for action in actions])


def run_full_game(**overrides):
    envs = open_envs("ALE/SpaceInvaders-v5", **overrides)
    envs.reset(0)
    steps = [envs.step(FIRE)]
    while not steps[-1].ended[0]:
        steps.append(envs.step(FIRE))
    return steps


@pytest.fixture(scope="module")
def game():
    require_extra("atari")
    return run_full_game(life_loss_ends_return=True, clip_rewards=True)


@skip_without("atari")
def test_sticky_actions_setting_overrides_id_default():
    sticky, baseline = collect_frames("ALE/Pong-v5"), collect_frames("PongNoFrameskip-v4")
    assert not np.array_equal(sticky, baseline)
    assert np.array_equal(collect_frames("ALE/Pong-v5", sticky_actions=0), baseline)
    assert np.array_equal(collect_frames("PongNoFrameskip-v4", sticky_actions=0.25), sticky)


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v4"])
@skip_without("atari")
def test_frames_are_skipped_once(env):
    envs = open_envs(env, env_kwargs={"max_num_frames_per_episode": 100, "noop_max": 0})
    envs.reset(0)
    steps = [step_with_zero_actions(envs) for _ in range(25)]
    assert [step.ended[0] for step in steps] == 24 * [False] + [True]
    assert not steps[-1].terminated[0]


def test_rewards_are_unclipped(game):
    assert {step.reward[0] for step in game} >= {0, 5, 10}


def test_life_loss_terminates_return_without_reset(game):
    baseline = run_full_game()
    assert sum(step.terminated[0] for step in game) == 3
    assert [step.terminated[0] for step in baseline] == [False] * (len(game) - 1) + [True]
    assert [step.reward[0] for step in game] == [step.reward[0] for step in baseline]


def test_frame_stack_includes_final_frame(game):
    before = np.concatenate([step.obs["observation"] for step in game[:-1]])
    after = np.concatenate([step.next_obs["observation"] for step in game[1:]])
    assert np.array_equal(before[:, 1:], after[:, :-1])
    assert not np.array_equal(after[-1, -1], game[-1].obs["observation"][0, -1])


def test_frame_stack_is_zero_padded_after_reset(game):
    for obs in (open_envs("ALE/Pong-v5").reset(0), game[-1].obs):
        assert obs["observation"][0].any(axis=(1, 2)).tolist() == [False, False, False, True]
    assert game[0].obs["observation"][0].any(axis=(1, 2)).tolist() == [False, False, True, True]


@skip_without("atari")
def test_episode_end_does_not_affect_other_envs():
    envs = open_envs("ALE/Breakout-v5", 2, life_loss_ends_return=True)
    envs.reset(0)
    # Without FIRE the second game never serves, so it loses no life.
    while not (step := envs.step(np.array([1, 0]))).ended.any():
        assert not step.terminated[1]
    assert step.ended.tolist() == [True, False]
    assert step.next_obs["observation"].any(axis=(2, 3)).all()
    assert np.array_equal(step.next_obs["observation"][1], step.obs["observation"][1])
    assert not step_with_zero_actions(envs).terminated.any()


def test_minatar_applies_sticky_actions_setting():
    baseline = collect_frames("MinAtar/Breakout-v1", sticky_actions=0)
    assert (baseline.dtype, baseline.shape[2:]) == (bool, (10, 10, 4))
    assert not np.array_equal(collect_frames("MinAtar/Breakout-v1", sticky_actions=0.9), baseline)


def test_minatar_reset_clears_last_action():
    def collect_first_steps(envs):
        envs.reset(0)
        return [step_with_zero_actions(envs).obs["observation"] for _ in range(3)]

    envs = open_envs("MinAtar/Freeway-v1", sticky_actions=0.9)
    expected = collect_first_steps(envs)
    for _ in range(60):
        envs.step(np.array([1]))
    assert np.array_equal(collect_first_steps(envs), expected)
