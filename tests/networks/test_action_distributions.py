import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from ogive.networks.action_distributions import Categorical, Gaussian

seeds = st.integers(0, 2**32 - 1)


@jax.jit
def evaluate_distributions(p, q, noise):
    action = p.sample(noise)
    return action, p.log_prob(action), p.entropy(), p.kl_divergence(q)


@given(seeds)
def test_gaussian_matches_scipy(seed):
    mean, log_std, other_mean, other_log_std, noise = np.random.default_rng(seed).random((5, 3))
    action, *actual = evaluate_distributions(
        Gaussian(mean, log_std), Gaussian(other_mean, other_log_std), noise
    )
    p, q = stats.norm(mean, np.exp(log_std)), stats.norm(other_mean, np.exp(other_log_std))
    np.testing.assert_allclose(action, p.ppf(stats.norm.cdf(noise)), rtol=1e-5)
    nodes, weights = special.roots_hermitenorm(3)
    x = p.mean() + p.std() * nodes[:, None]
    kl = np.average(p.logpdf(x) - q.logpdf(x), 0, weights)
    np.testing.assert_allclose(actual, np.sum([p.logpdf(action), p.entropy(), kl], 1), atol=1e-4)


@given(seeds)
def test_masked_categorical_matches_scipy(seed):
    logits, other, noise = np.random.default_rng(seed).normal(size=(3, 2, 4))
    mask = np.array([[True, False, True, True], [True] * 4])
    from_logits = jax.jit(Categorical.from_masked_logits)
    action, *actual = evaluate_distributions(
        from_logits(logits, mask), from_logits(other, mask), noise
    )
    p, q = (special.softmax(np.where(mask, x, -np.inf), axis=1) for x in (logits, other))
    expected = np.log(p[[0, 1], action]), stats.entropy(p, axis=1), stats.entropy(p, q, axis=1)
    np.testing.assert_allclose(actual, np.sum(expected, 1), atol=1e-5)


def test_gumbel_sampling_matches_probabilities():
    noise = np.random.default_rng(0).gumbel(size=(5000, 3))
    sample = jax.jit(jax.vmap(Categorical.sample, (None, 0)))
    counts = np.bincount(sample(Categorical(np.log([0.1, 0.2, 0.7])), noise))
    assert counts / 5000 == pytest.approx([0.1, 0.2, 0.7], abs=0.02)


def test_masked_action_has_zero_gradient():
    def compute_entropy(logits, mask):
        return Categorical.from_masked_logits(logits, mask).entropy()

    gradient = jax.jit(jax.grad(compute_entropy))(
        np.float32([0, 50, 1]), np.array([True, False, True])
    )
    np.testing.assert_allclose(gradient, [0.19661, 0, -0.19661], atol=1e-5)
