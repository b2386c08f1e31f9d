import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from replay.helpers import Naive, draw, episode, make_replay

from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory


@pytest.mark.parametrize(
    ("rewards", "terminated", "target"),
    [([1, 2], False, 6), ([1, 2], True, 2), ([1, 2, 4], False, 5), ([1, 2, 4, 8], True, 5)],
)
def test_three_step_target(rewards, terminated, target):
    replay = make_replay(n_step=3, gamma=0.5)
    replay.add(episode(rewards, terminated=terminated))
    replay.add(episode([100, 100], start=50))
    batch, _ = draw(replay)
    assert set((batch.reward + 16 * batch.discount)[batch.obs["observation"] == 0]) == {target}


def test_windows_hold_consecutive_steps_after_the_ring_wraps():
    replay = make_replay(buffer_size=8, n_step=3, gamma=1)
    for step in range(11):
        replay.add(episode([step], start=step, first=step == 0))
    batch, _ = draw(replay)
    fields = (batch.obs["observation"][0], batch.next_obs["observation"][0], batch.reward[0])
    windows = [range(start, min(start + 3, 11)) for start in range(4, 11)]
    assert set(zip(*fields, strict=True)) == {(w.start, w.stop, sum(w)) for w in windows}


def test_windows_stay_in_one_environment():
    replay = make_replay(streams=2, n_step=3, gamma=1)
    replay.add(episode([[1, 100]] * 10))
    batch, _ = draw(replay)
    full = batch.next_obs["observation"] == batch.obs["observation"] + 3
    assert set(batch.reward[full]) == {3, 300}


def test_stacks_are_rebuilt_with_zeros_before_an_episode_and_its_final_frame():
    naive = Naive(streams=1, rows=16, frames=3)
    replay = naive.replay()
    replay.add(naive.play([["step"], ["step"], ["truncate"]] * 2))
    assert {stack: outcome[-1] for stack, outcome in naive.drawn(replay).items()} == {
        (0, 0, 1): (0, 1, 2),
        (0, 1, 2): (1, 2, 3),
        (1, 2, 3): (2, 3, 4),
        (0, 0, 5): (0, 5, 6),
        (0, 5, 6): (5, 6, 7),
        (5, 6, 7): (6, 7, 8),
    }


@settings(max_examples=120)
@given(
    frames=st.sampled_from([0, 1, 2, 4]),
    spare=st.integers(0, 9),
    n_step=st.integers(1, 5),
    priority=st.sampled_from(["uniform", "sampling"]),
    rounds=st.lists(st.tuples(st.integers(0, 1), st.integers(1, 12)), min_size=1, max_size=8),
    seed=st.integers(0, 2**16),
)
def test_replay_equals_a_naive_buffer(frames, spare, n_step, priority, rounds, seed):
    naive = Naive(streams=4, rows=max(frames, 1) + 1 + spare, frames=frames)
    replay = naive.replay(n_step=n_step, gamma=0.5, priority=priority)
    rng = np.random.default_rng(seed)
    for actor, time in rounds:
        replay.add(naive.play(rng.choice(Naive.EVENTS, (time, 2)), 2 * actor), 2 * actor)
        expected = naive.expected(n_step, 0.5)
        assert len(replay) == len(expected)
        assert naive.drawn(replay) == expected


@pytest.mark.parametrize("priority", ["uniform", "sampling"])
def test_sampling_is_uniform_over_streams_of_unequal_length(priority):
    replay = make_replay(streams=3, priority=priority)
    replay.add(episode([0] * 9))
    replay.add(episode([0], start=9), first_stream=2)
    batch, _ = draw(replay, updates=300)
    shares = np.bincount(batch.obs["observation"].astype(int).ravel()) / batch.weight.size
    assert shares == pytest.approx([0.1] * 10, abs=0.01)
    assert (batch.weight == 1).all()


def test_dict_observations_and_continuous_actions_keep_their_values_and_types():
    space = spaces.Dict(cell=spaces.Discrete(9), speed=spaces.Box(-9, 9, (2,), np.float64))
    replay = make_replay(EnvironmentSpec(space, spaces.Box(-1, 1, (2,))), batch_size=5)
    obs, next_obs = (
        {"observation['cell']": np.full((1, 1), n), "observation['speed']": np.full((1, 1, 2), -n)}
        for n in (3, 4)
    )
    yes = np.ones((1, 1), bool)
    replay.add(
        Trajectory(obs, np.array([[[0.5, -1]]]), yes[..., None] * 2.0, next_obs, ~yes, yes, yes)
    )
    batch, _ = draw(replay, updates=3)
    for got, shape, value, dtype in [
        (batch.obs["observation['cell']"], (3, 5), 3, np.int32),
        (batch.next_obs["observation['speed']"], (3, 5, 2), -4, np.float32),
        (batch.action, (3, 5, 2), [0.5, -1], np.float32),
        (batch.reward, (3, 5), 2, np.float32),
        (batch.discount, (3, 5), 0.99, np.float32),
        (batch.weight, (3, 5), 1, np.float32),
    ]:
        np.testing.assert_array_equal(got, np.full(shape, value, dtype), strict=True)


def test_sampling_empty_buffer_raises():
    with pytest.raises(OgiveError, match="learning_starts"):
        draw(make_replay())


def test_buffer_smaller_than_frame_stack_raises():
    with pytest.raises(OgiveError, match=r"buffer_size \(32\).*8 environments needs 5 slots"):
        Naive(streams=8, rows=4, frames=4).replay()
