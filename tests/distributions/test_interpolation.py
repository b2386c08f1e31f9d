import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ogive.distributions.distribution import Distribution, LearnedDistribution


def make_learned_distribution(distribution, n):
    """Return quantiles at `n` midpoints, with each outermost one at its tail's mean."""
    values = distribution.ppf((np.arange(n) + 0.5) / n)
    values[0] = values[1] - n * distribution.expect(lambda x: values[1] - x, ub=values[1])
    values[-1] = values[-2] + n * distribution.expect(lambda x: x - values[-2], lb=values[-2])
    return LearnedDistribution(values)


def test_interpolating_sixteen_atoms_approximates_normal():
    z, levels = (
        make_learned_distribution(stats.norm, 16),
        np.array([0.01, 0.05, 0.1, 0.3, 0.5, 0.95]),
    )
    np.testing.assert_allclose(z.quantile(levels), stats.norm.ppf(levels), rtol=0.06, atol=0.01)
    np.testing.assert_allclose(z.cdf(stats.norm.ppf(levels)), levels, atol=0.006)
    for level, tolerance in ((0.02, 0.1), (0.05, 0.05), (0.1, 0.02)):
        exact = -stats.norm.pdf(stats.norm.ppf(level)) / level
        assert z.cvar(level) == pytest.approx(exact, rel=tolerance)
    assert (np.diff(z.quantile(np.linspace(0, 1, 500))) > 0).all()


def test_categorical_probabilities_are_interpolated_between_atoms():
    support = np.linspace(-5, 5, 21)
    z = LearnedDistribution(
        support, stats.norm.cdf(support + 0.25) - stats.norm.cdf(support - 0.25)
    )
    np.testing.assert_allclose(z.quantile([0.05, 0.2, 0.6]), [-1.645, -0.842, 0.253], atol=0.07)


@pytest.mark.parametrize("losses", [1, 3])
def test_interpolation_preserves_discontinuity(losses):
    z, probability = LearnedDistribution([-2] * losses + [1] * (32 - losses)), losses / 32
    assert z.quantile([0, probability - 1e-3, probability + 1e-3, 1]).tolist() == [-2, -2, 1, 1]
    assert z.cdf([-2.01, -2, 0.99, 1]) == pytest.approx([0, probability, probability, 1])
    assert z.cvar(0.01) == pytest.approx(-2)


@given(st.integers(1, 12), st.integers(0, 2**32))
def test_interpolation_preserves_mean_and_monotonicity(n, seed):
    rng, levels = np.random.default_rng(seed), np.linspace(0, 1, 101)
    z = LearnedDistribution(rng.normal(size=(3, n)).round(1), rng.random((3, n)) ** 4)
    np.testing.assert_allclose(z.refine_atoms().mean(), z.mean(), atol=1e-12)
    actual = z.quantile(levels)
    assert (np.diff(actual) >= -1e-12).all()
    for row, points in enumerate(actual):
        assert (z.cdf(points + 1e-9)[row] >= levels - 1e-9).all()
        assert (z.cdf(points - 1e-9)[row] <= levels + 1e-9).all()


@pytest.mark.parametrize("kind", [Distribution, LearnedDistribution])
@pytest.mark.parametrize("method", ["cdf", "quantile"])
def test_query_memory_is_proportional_to_result_size(kind, method):
    z, grid = kind(np.linspace(0, 1, 2000)), np.linspace(0, 1, 50_000)
    tracemalloc.start()
    actual = getattr(z, method)(grid)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(actual, grid, atol=2e-3)
    assert peak < 20 * grid.nbytes
