import json

import numpy as np
import pytest
from replay.helpers import Naive, draw, episode, make_replay

from ogive.core.errors import OgiveError


def leaves(tree):
    if isinstance(tree, dict | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    elif tree is not None:
        yield tree


def train(replays, naive, rounds, rng):
    """Give every replay the same rounds, and check that they draw the same batches."""
    for _ in range(rounds):
        rollout = naive.play(rng.choice(Naive.EVENTS, (5, naive.streams)))
        errors, unit, seed = rng.exponential(size=(1, 64)), rng.uniform(1, 2.2), rng.integers(999)
        samples = []
        for replay in replays:
            replay.add(rollout)
            samples.append(replay.sample_batches(1, 0.5, np.random.default_rng(seed)))
            replay.update_priorities(samples[-1][1], errors, unit)
        for first, *others in zip(*map(leaves, samples), strict=True):
            assert all((first == other).all() for other in others)


@pytest.mark.parametrize("priority", ["uniform", "sampling"])
@pytest.mark.parametrize(("rows", "rounds"), [(40, 0), (40, 3), (40, 20), (2000, 20)])
def test_restored_buffer_continues_bit_for_bit(priority, rows, rounds):
    naive, rng = Naive(streams=8, rows=rows, frames=3), np.random.default_rng(0)
    saved, restored = (naive.replay(priority=priority, n_step=3) for _ in range(2))
    train([restored], Naive(streams=8, rows=rows, frames=3), 9, rng)
    train([saved], naive, rounds, rng)
    restored.restore_state(saved.get_state())
    assert len(restored) == len(saved)
    train([saved, restored], naive, 10, rng)


def test_state_holds_only_views_and_json():
    replay = make_replay(streams=4, buffer_size=1_000_000, priority="sampling")
    replay.add(episode([[1, 2, 3, 4]] * 5))
    replay.update_priorities(draw(replay)[1], np.ones((1, 64)), np.float32(2))
    arrays = 0
    for leaf, again in zip(leaves(replay.get_state()), leaves(replay.get_state()), strict=True):
        if isinstance(leaf, np.ndarray):
            assert leaf.flags.c_contiguous
            assert np.shares_memory(leaf, again)
            arrays += leaf.nbytes
        else:
            assert json.loads(json.dumps(leaf)) == leaf
    assert 0 < arrays < 1000


@pytest.mark.parametrize(
    ("before", "after"),
    [("uniform", "sampling"), ("sampling", "uniform"), ("sampling", "sampling")],
)
@pytest.mark.parametrize(("streams", "rows"), [(3, 12), (3, 30), (5, 12), (2, 24), (1, 36)])
def test_transitions_survive_a_change_of_settings(streams, rows, before, after):
    naive, rng = Naive(streams=3, rows=12, frames=3), np.random.default_rng(0)
    saved = naive.replay(priority=before, priority_alpha=0.1)
    train([saved], naive, 7, rng)
    changed = {"n_step": 4, "gamma": 0.5, "priority": after, "priority_alpha": 0.1}
    restored = naive.replay(streams=streams, buffer_size=streams * rows, **changed)
    restored.restore_state(saved.get_state())
    assert naive.drawn(restored) == naive.expected(4, 0.5)


def test_episodes_continue_in_larger_buffer():
    naive = Naive(streams=2, rows=7, frames=3)
    saved = naive.replay()
    saved.add(naive.play([["step", "step"]] * 10))
    naive.rows = 11
    restored = naive.replay(n_step=3, gamma=0.5)
    restored.restore_state(saved.get_state())
    for time in (4, 5):
        restored.add(naive.play([["step", "step"]] * time))
        assert naive.drawn(restored) == naive.expected(3, 0.5)


def test_priorities_move_with_their_transitions():
    settings = {"priority": "sampling", "priority_alpha": 1, "priority_epsilon": 1e-9}
    saved = make_replay(streams=2, buffer_size=8, **settings)
    saved.add(episode(np.arange(1, 11).reshape(5, 2)))
    batch, slots = draw(saved)
    saved.update_priorities(slots, batch.reward, 1.0)
    restored = make_replay(**settings)
    restored.restore_state(saved.get_state())
    batch, _ = draw(restored)
    assert batch.weight == pytest.approx(5 / batch.reward)


def test_smaller_buffer_raises_only_if_transitions_do_not_fit():
    saved = make_replay(streams=2)
    saved.add(episode([[1, 2]] * 9))
    state = saved.get_state()
    with pytest.raises(OgiveError, match="Raise buffer_size to 20 or more"):
        make_replay(streams=2, buffer_size=19).restore_state(state)
    restored = make_replay(streams=2, buffer_size=20)
    restored.restore_state(state)
    assert len(restored) == 18


def test_state_with_other_observations_raises():
    with pytest.raises(OgiveError, match="other observations"):
        make_replay().restore_state(Naive(streams=1, rows=8, frames=0).replay().get_state())
