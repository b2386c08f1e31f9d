"""Replay and rollouts in sequences."""

import numpy as np
import pytest
from gymnasium import spaces

from ogive.core.observations import PREVIOUS, SEQUENCE_INDEX
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import ACTOR_ERROR, Trajectory
from ogive.replay.sequences import SequenceReplay, SequenceRollout
from ogive.replay.table import ReplayOptions

SPEC = EnvironmentSpec(spaces.Box(0, 1e4, (1,)), spaces.Discrete(1000))
LENGTH = 4


def numbered(time, ends=()):
    """Two environments. A step's observation, action and reward are all its number."""
    number = np.arange(time)[:, None] + [0, 500]
    ended = np.isin(number, ends)
    first = np.roll(ended, 1, axis=0) | (number % 500 == 0)
    obs, after = (
        {"observation": np.float32(x)[..., None]} for x in (number, number + 1 - ended / 2)
    )
    errors = {ACTOR_ERROR: np.float32(1 + 9 * (number % 7 == 0))}
    return Trajectory(
        obs, number, 1.0 * number[..., None], after, ended, first, ended | True, errors
    )


def sample_batch(*, prioritized):
    options = ReplayOptions(40, 256, 1, 2, 1.0, prioritized, 1.0, 1.0, 0.01, None, 0.0, LENGTH)
    replay = SequenceReplay(SPEC, options, 2)
    replay.add(numbered(30, ends=[18, 19, 20, 26, 515]))  # which overwrites the oldest
    _, slots = replay.sample_batches(1, 1.0, rng := np.random.default_rng(0))
    replay.update_priorities(slots[:, :0], np.zeros((1, 0)), 1.0)
    return replay.sample_batches(200, 1.0, rng)[0], len(replay)


def test_history_contains_sample_and_resets_at_episode_boundaries():
    batch, _ = sample_batch(prioritized=False)
    seen, (follows, before) = batch.history["observation"][..., 0], batch.history[PREVIOUS].T
    for obs in (batch.obs, batch.next_obs):
        found = np.take_along_axis(seen, obs[SEQUENCE_INDEX].reshape(*seen.shape[:2], LENGTH), -1)
        np.testing.assert_array_equal(found.reshape(200, -1), obs["observation"][..., 0])
    follows, before, earlier = follows.T[..., 1:] > 0, before.T[..., 1:], seen[..., :-1]
    next_step = np.isin(seen[..., 1:] - earlier, [0.5, 1]) & (earlier % 1 == 0)
    np.testing.assert_array_equal(follows, next_step)
    np.testing.assert_array_equal(before[follows], earlier[follows])


@pytest.mark.parametrize("prioritized", [False, True])
def test_transition_weight_is_independent_of_episode_length(prioritized):
    batch, held = sample_batch(prioritized=prioritized)
    totals = np.bincount(batch.action.ravel(), batch.weight.ravel())
    totals = totals[totals > 0]
    np.testing.assert_allclose(totals / totals.mean(), np.ones(held), atol=0.12)


def test_rollout_sequences_never_span_environments():
    buffer = SequenceRollout(8, 3, 20, LENGTH)
    buffer.add(numbered(10, ends=[3]))
    (rollout, rows), _ = buffer.sample(0, np.random.default_rng(0))
    follows, before = rollout.obs[PREVIOUS][:, 0].T
    assert rollout.action[follows == 0, 0].tolist() == [0, 4, 500]
    assert (before + 1 == rollout.action[:, 0])[follows > 0].all()
    assert rows.shape == (6, 8) and (np.diff(rows.reshape(-1, LENGTH)) == 1).all()
