import numpy as np
import pytest
from replay.helpers import draw, episode, make_replay

from ogive.replay.sum_tree import SumTree


def make_prioritized_replay(steps, **settings):
    """A replay whose slot i holds observation i."""
    defaults = {"priority": "sampling", "priority_alpha": 1, "priority_epsilon": 1e-9}
    replay = make_replay(batch_size=1000, **defaults | settings)
    replay.add(episode([0] * steps))
    return replay


def report(replay, errors, unit=1.0, slots=None):
    replay.update_priorities(
        np.array([slots or range(len(errors))]), np.array([errors], float), unit
    )


def assert_drawn_as(replay, priorities):
    batch, _ = draw(replay, updates=10)
    counts = np.bincount(batch.obs["observation"].astype(int).ravel(), minlength=len(priorities))
    assert counts / counts.sum() == pytest.approx(np.divide(priorities, sum(priorities)), abs=2e-3)


def test_importance_weights_undo_the_priorities():
    replay = make_prioritized_replay(2)
    report(replay, [1, 4])
    assert_drawn_as(replay, [0.2, 0.8])
    batch, slots = draw(replay)
    assert batch.weight == pytest.approx(np.array([1, 0.25])[slots])
    losses = np.array([2.0, 8.0])[slots]
    assert (batch.weight * losses).mean() == pytest.approx(2)
    assert draw(replay, beta=0.5)[0].weight == pytest.approx(np.array([1, 0.5])[slots])
    replay.update_priorities(slots, losses, 1.0)
    assert_drawn_as(replay, [2, 8])


def test_importance_weights_are_normalized_per_update():
    replay = make_replay(priority="sampling", batch_size=2)
    replay.add(episode([0] * 20))
    report(replay, range(20))
    weight = draw(replay, updates=50)[0].weight
    assert (weight.max(axis=1) == 1).all()
    assert weight.min() < 0.7


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e9])
def test_priorities_are_powers_of_errors_in_return_units(unit):
    replay = make_prioritized_replay(3, priority_alpha=0.5, priority_epsilon=1)
    report(replay, [0, 3 * unit, 8 * unit], unit)
    assert_drawn_as(replay, [1, 2, 3])


def test_priorities_are_recomputed_when_return_scale_doubles():
    replay = make_prioritized_replay(2, priority_epsilon=1)
    report(replay, [0, 8])
    report(replay, [0], unit=1.9)
    assert_drawn_as(replay, [1, 9])
    report(replay, [0], unit=2)
    assert_drawn_as(replay, [1, 5])
    report(replay, [0], unit=1)
    assert_drawn_as(replay, [1, 9])


def measured(error, start):
    return episode([0], start=start, first=False)._replace(
        extras={"actor_error": np.array([[error]])}
    )


def test_equal_priorities_are_sampled_equally():
    replay = make_prioritized_replay(1)
    report(replay, [7])
    replay.add(measured(7, start=1))
    assert_drawn_as(replay, [1, 1])


def test_initial_priority_is_actor_error():
    replay = make_prioritized_replay(1)
    replay.add(measured(6, start=1))
    replay.add(episode([0], start=2, first=False))
    assert_drawn_as(replay, [1, 1, 1])
    report(replay, [1], unit=2)
    assert_drawn_as(replay, [1, 6, 2])
    report(replay, [1, 3], unit=2)
    assert_drawn_as(replay, [1, 3, 2])


@pytest.mark.parametrize("errors", [[1, 3, 1], [3, 1, 1]])
def test_duplicate_slot_keeps_larger_error(errors):
    replay = make_prioritized_replay(2)
    report(replay, [9, 9])
    report(replay, errors, slots=[0, 0, 1])
    assert_drawn_as(replay, [3, 1])


@pytest.mark.parametrize(
    ("errors", "alpha"), [([0, 0], 0.6), ([0, 0], 50), ([1e18, 1e18], 50), ([np.nan, 1], 0.6)]
)
def test_extreme_errors_keep_sampling_valid(errors, alpha):
    replay = make_prioritized_replay(2, priority_alpha=alpha)
    report(replay, errors, unit=1e-12)
    assert_drawn_as(replay, [1, 1])
    assert (draw(replay)[0].weight == 1).all()


@pytest.mark.parametrize("priority", ["uniform", "learning"])
def test_uniform_sampling_ignores_errors(priority):
    replay = make_prioritized_replay(2, priority=priority)
    before = draw(replay)[1]
    report(replay, [0, 100])
    assert (draw(replay)[1] == before).all()


def test_partial_tree_does_not_drift_or_sample_empty_leaf():
    tree, rng = SumTree(100_000), np.random.default_rng(0)
    tree.reset_leaves(np.full(50_001, 1e-3))
    for weight in [1e8, 1e-3] * 500:
        tree.set_leaves(np.array([77]), np.array([weight]))
    assert tree.total == pytest.approx(50.001, rel=1e-13)
    found = tree.find_leaves(np.concatenate([[0, np.nextafter(1, 0), 1], rng.random(1000)]))
    assert found[:3].tolist() == [0, 50_000, 50_000]
    assert found.max() == 50_000


@pytest.mark.parametrize("size", [1, 4096, 4097, 70_000])
def test_tree_matches_cumulative_sum(size):
    tree, rng = SumTree(size), np.random.default_rng(0)
    index = np.unique([size - 1, *rng.integers(size, size=size // 3)])
    weights = np.zeros(size)
    weights[index] = rng.integers(1, 100, len(index))
    tree.set_leaves(index, weights[index])
    shares = np.append(rng.random(2000), 0)
    expected = weights.cumsum().searchsorted(shares * weights.sum(), side="right")
    assert (tree.find_leaves(shares) == expected).all()


def test_rounding_at_the_edge_of_a_node_never_reaches_an_empty_leaf():
    # Added in order these make exactly 1, and their parent, which adds them in pairs, is larger.
    tree = SumTree(70_000)
    tree.reset_leaves(np.array([1] + [2.0**-53] * 15))
    assert tree.leaves[tree.find_leaves(np.ones(1))] > 0
