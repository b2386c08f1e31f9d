import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extras import require_extra
from hypothesis import given
from hypothesis import strategies as st

from ogive.distributions.advantages import (
    adapt_lambda,
    compute_dgae,
    compute_lambda_returns,
    compute_n_step_returns,
)
from ogive.distributions.atoms import Atoms, sample_stratified

rlax = require_extra("rlax", "rlax")

TIME, N = 12, 5
seeds = st.integers(0, 2**32 - 1)
fractions = st.floats(0, 1, width=32)
compute_advantages = jax.jit(compute_dgae, static_argnames="gae_lambda")


def make_rollout(seed):
    """Return random rewards and next returns, with terminations and truncations."""
    rng = np.random.default_rng(seed)
    ending = rng.choice(["none", "terminated", "truncated"], TIME, p=[0.7, 0.15, 0.15])
    continues = (ending == "none") & (np.arange(TIME) < TIME - 1)
    next_returns = Atoms(rng.normal(0, 3, (TIME, N)), rng.dirichlet(np.ones(N), TIME))
    return rng.normal(size=TIME), 0.9 * (ending != "terminated"), continues, next_returns


def compute_mean(z):
    return np.sum(z.values * z.weights, axis=-1)


def compute_td_lambda(rewards, discounts, continues, next_values, gae_lambda):
    return jax.jit(rlax.lambda_returns)(rewards, discounts, next_values, gae_lambda * continues)


@pytest.mark.parametrize("gae_lambda", [0, 0.8, 1])
@given(seeds)
def test_dgae_equals_gae_on_critic_mean(gae_lambda, seed):
    rewards, discounts, continues, next_returns = make_rollout(seed)
    current = make_rollout(seed + 1)[-1]
    deltas = rewards + discounts * compute_mean(next_returns) - compute_mean(current)
    expected = np.zeros(TIME)
    for start in range(TIME):
        for t in range(start, TIME):
            expected[start] += (0.9 * gae_lambda) ** (t - start) * deltas[t]
            if not continues[t]:
                break
    actual = compute_advantages(rewards, discounts, continues, current, next_returns, gae_lambda)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("discount", "advantage"), [(0.9, 8), (0, -1)])
def test_truncation_bootstraps_and_next_episode_does_not_leak(discount, advantage):
    current, next_returns = (Atoms(np.float32([[v], [0]]), np.ones((2, 1))) for v in (2, 10))
    rows = np.float32([1, 1000]), np.float32([discount, 0.9]), np.array([False, False])
    np.testing.assert_allclose(
        compute_advantages(*rows, current, next_returns, 0.95), [advantage, 1000]
    )


@jax.jit
def sample_targets(rewards, discounts, continues, next_returns, gae_lambda, key):
    offset_key, mask_key = jax.random.split(key)
    samples = jax.vmap(sample_stratified)(next_returns, jax.random.uniform(offset_key, (TIME,)))
    mask = jax.random.bernoulli(mask_key, gae_lambda, (TIME, N)).astype(float)
    return compute_lambda_returns(rewards, discounts, continues, samples, mask)


@given(seeds)
def test_lambda_zero_gives_one_step_target(seed):
    rewards, discounts, continues, next_returns = make_rollout(seed)
    even = Atoms(next_returns.values, np.full((TIME, N), 1 / N))
    actual = sample_targets(rewards, discounts, continues, even, 0.0, jax.random.key(seed))
    one_step = rewards[:, None] + discounts[:, None] * even.values
    np.testing.assert_allclose(np.sort(actual), np.sort(one_step), atol=1e-5)


@given(seeds, fractions)
def test_constant_mask_gives_td_lambda(seed, gae_lambda):
    *rows, next_returns = make_rollout(seed)
    values = compute_mean(next_returns)
    actual = jax.jit(compute_lambda_returns)(*rows, values[:, None], np.full((TIME, 1), gae_lambda))
    expected = compute_td_lambda(*rows, values, gae_lambda)
    np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-4)


sample_target_batch = jax.jit(jax.vmap(sample_targets, (None,) * 5 + (0,)))


@pytest.mark.parametrize("gae_lambda", [0.0, 0.5, 0.9])
@pytest.mark.parametrize("even", [True, False])
def test_expected_target_mean_equals_td_lambda(even, gae_lambda):
    *rows, next_returns = make_rollout(0)
    if even:
        next_returns = Atoms(next_returns.values, np.full((TIME, N), 1 / N))
    actual = sample_target_batch(
        *rows, next_returns, gae_lambda, jax.random.split(jax.random.key(0), 5000)
    )
    expected = compute_td_lambda(*rows, compute_mean(next_returns), gae_lambda)
    np.testing.assert_allclose(np.asarray(actual).mean(axis=(0, 2)), expected, atol=0.05)


def test_binary_mask_selects_next_target_or_critic_sample():
    rows = np.float32([1, 2]), np.float32([0.5, 0.5]), np.array([True, False])
    samples, mask = np.float32([[10, 20], [100, 200]]), np.float32([[1, 0], [1, 1]])
    actual = jax.jit(compute_lambda_returns)(*rows, samples, mask)
    np.testing.assert_array_equal(actual, [[27, 11], [52, 102]])


def test_n_step_returns_truncate_at_episode_end_and_rollout_end():
    rewards, continues = jnp.float32([1, 2, 4, 8, 1, 2]), jnp.array([1, 1, 1, 0, 1, 0], bool)
    discounts, next_z = (
        jnp.float32([0.5, 0.5, 0.5, 0, 0.5, 0.5]),
        Atoms.from_samples(jnp.full((6, 1), 16.0)),
    )
    result = compute_n_step_returns(rewards, discounts, continues, next_z, 3)
    assert result.mean().tolist() == [5, 6, 8, 8, 6, 10]


def make_two_point_atoms(means, stds):
    return Atoms.from_samples(
        jnp.float32(means)[:, None] + jnp.outer(jnp.float32(stds), jnp.float32([-1, 1]))
    )


@pytest.mark.parametrize("scale", [1, 1e-4, 1e5])
def test_lambda_decreases_with_return_variance_at_any_scale(scale):
    # The means' variance is 6, so the error's is 1. A third of the return variance is within the
    # horizon: (1 - 0.8) / (1 - 0.8 * 0.5). Variances of 0, 9 and 900 give k = 1, 3 and 8.
    next_returns = make_two_point_atoms(scale * np.array([-3, 0, 3]), scale * np.array([0, 3, 30]))
    actual = adapt_lambda(0.5, jnp.full(3, 0.8), next_returns, jnp.ones(3))
    assert actual == pytest.approx([0.5, 0.5**3, 0.5**8], rel=1e-4)


def test_lambda_ignores_padding_and_terminal_state_values():
    # The mean discount is 0.6, so 0.4 / 0.7 of the return variance counts: 4 of 7.
    next_returns = make_two_point_atoms([-3, 0, 3, 99, -99], [0, 7**0.5, 0, 0, 0])
    discounts, valid = jnp.float32([0.8, 0.8, 0.8, 0, 0.8]), jnp.float32([1, 1, 1, 1, 0])
    assert adapt_lambda(0.5, discounts, next_returns, valid)[1] == pytest.approx(0.5**4, rel=1e-4)


@pytest.mark.parametrize(
    ("gae_lambda", "discount", "std"),
    [(0.9, 0.99, 0), (0.9, 1, 50), (1, 1, 50), (0, 0.9, 50)],
)
def test_lambda_is_unchanged_without_variance_or_discount_and_at_0_or_1(gae_lambda, discount, std):
    next_returns = make_two_point_atoms([2, 2], [std] * 2)
    actual = adapt_lambda(gae_lambda, jnp.full(2, float(discount)), next_returns, jnp.ones(2))
    assert actual == pytest.approx([gae_lambda] * 2)
