import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

from ogive.distributions.atoms import Atoms, compute_wasserstein, sample_stratified

seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_wasserstein_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    u, v = (Atoms(rng.normal(0, 2, n).round(), rng.dirichlet(np.ones(n))) for n in (4, 7))
    expected = wasserstein_distance(u.values, v.values, u.weights, v.weights)
    assert jax.jit(compute_wasserstein)(u, v) == pytest.approx(expected, abs=1e-5)


def test_stratified_sample_has_exact_marginals_and_counts_within_one():
    z = Atoms(np.float32([2, 0, 3, 1]), np.float32([0.1, 0.6, 0, 0.3]))
    offsets = (np.arange(200) + 0.5) / 200
    samples = np.asarray(jax.jit(jax.vmap(sample_stratified, (None, 0)))(z, offsets))
    drawn = samples[..., None] == z.values
    np.testing.assert_allclose(drawn.mean(axis=0), np.tile(z.weights, (4, 1)), atol=1e-6)
    assert (abs(drawn.sum(axis=1) - 4 * z.weights) < 1).all()


@pytest.mark.parametrize(
    ("weights", "expected"), [([0.25] * 4, [0, 1, 2, 3]), ([0, 0.5, 0, 0.5], [1, 1, 3, 3])]
)
def test_boundary_level_selects_upper_atom(weights, expected):
    z = Atoms(np.arange(4.0), np.float32(weights))
    np.testing.assert_array_equal(jax.jit(sample_stratified)(z, 0.0), expected)
