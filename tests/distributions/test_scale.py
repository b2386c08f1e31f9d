import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import TINY, Moments, ReturnScale


@jax.jit
def merge_batches(samples, weights):
    moments = Moments.make_empty(samples.shape[2:])
    for batch in zip(samples, weights, strict=True):
        moments = moments.merge_with(Moments.from_samples(*batch))
    return moments


@given(st.integers(0, 2**32 - 1))
def test_merged_moments_match_moments_of_all_samples(seed):
    rng = np.random.default_rng(seed)
    samples, weights = rng.normal(1000, 2, (3, 6, 2)), rng.random((3, 6))
    weights[rng.integers(3)] = 0
    flat = samples.reshape(-1, 2)
    mean = np.average(flat, 0, weights.ravel())
    actual = merge_batches(samples, weights)
    np.testing.assert_allclose(actual.mean, mean, rtol=1e-6)
    np.testing.assert_allclose(
        actual.variance, np.average((flat - mean) ** 2, 0, weights.ravel()), rtol=1e-3
    )
    assert actual.count == pytest.approx(weights.sum())


def test_constant_has_zero_variance_regardless_of_zero_weight_rows():
    samples, weights = np.full((3, 8), 0.1, np.float32), np.ones((3, 8))
    samples[:, 0], weights[:, 0] = 1234.5, 0
    actual = merge_batches(samples, weights)
    assert (actual.mean, actual.variance) == (np.float32(0.1), 0)


def test_merge_caps_count_of_old_samples():
    old, new = Moments(*np.float32([0, 1, 1000])), Moments(*np.float32([4, 5, 1]))
    merged = jax.jit(lambda old, new: old.merge_with(new, memory=3))(old, new)
    np.testing.assert_allclose(merged, [1, 5, 4])


@jax.jit
def compute_statistics(values, weights):
    scale = ReturnScale.make_empty().update_statistics(Atoms.from_samples(values), weights, 100)
    return scale.floored_std, scale.moments.mean, scale.low, scale.high


@pytest.mark.parametrize("size", [0.01, 1, 1000])
def test_return_scale_is_in_reward_units_and_spans_means_with_nonzero_weight(size):
    values = size * np.float32([[-7, 1], [-1, 7], [500, 500]])
    actual = compute_statistics(values, np.float32([1, 1, 0]))
    np.testing.assert_allclose(np.divide(actual, size), [5, 0, -3, 3], atol=1e-3)


@pytest.mark.parametrize(("value", "expected"), [(0, TINY), (50, 5)])
def test_return_scale_has_positive_floor(value, expected):
    actual = compute_statistics(np.full((3, 2), value, np.float32), np.ones(3))[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
