import jax
import numpy as np
import pytest
from extras import require_extra
from hypothesis import given
from hypothesis import strategies as st

from ogive.distributions.atoms import Atoms
from ogive.distributions.distribution import Distribution
from ogive.distributions.losses import apply_tail_means, compute_quantile_loss, compute_tail_excess

rlax = require_extra("rlax", "rlax")

seeds = st.integers(0, 2**32 - 1)
loss_and_gradient = jax.jit(jax.value_and_grad(compute_quantile_loss), static_argnums=3)
reference_loss = jax.jit(jax.value_and_grad(rlax.quantile_regression_loss), static_argnums=3)


@pytest.mark.parametrize(
    ("target", "kappa", "expected"), [(2, 1, 0.375), (-2, 1, 1.125), (2, 0, 0.5), (2, 4, 0.125)]
)
def test_quantile_loss_asymmetry_has_correct_sign(target, kappa, expected):
    target = Atoms(np.float32([target]), np.ones(1))
    assert loss_and_gradient(np.zeros(1), np.float32([0.25]), target, kappa)[0] == expected


@pytest.mark.parametrize("kappa", [0.0, 0.5])
@given(seeds)
def test_quantile_loss_and_gradient_match_rlax(kappa, seed):
    rng = np.random.default_rng(seed)
    predicted, levels, values = rng.normal(size=3), rng.random(3), rng.normal(size=5)
    actual = loss_and_gradient(predicted, levels, Atoms(values, np.full(5, 0.2)), kappa)
    # rlax sums over the predictions, and does not divide by κ.
    for value, expected in zip(
        actual, reference_loss(predicted, levels, values, kappa), strict=True
    ):
        np.testing.assert_allclose(np.asarray(value) * 3 * (kappa or 1), expected, atol=1e-5)


batched_loss = jax.jit(jax.vmap(lambda *args: compute_quantile_loss(*args, 1.0)))


@given(seeds)
def test_quantile_loss_matches_double_loop_for_any_target_order(seed):
    rng = np.random.default_rng(seed)
    predicted, levels = rng.normal(size=(2, 3)), rng.random((2, 3))
    values, weights = rng.normal(size=(2, 5)), rng.dirichlet(np.ones(5), 2)
    expected = np.zeros(2)
    for row, i, j in np.ndindex(2, 3, 5):
        u = values[row, j] - predicted[row, i]
        huber = u**2 / 2 if abs(u) < 1 else abs(u) - 0.5
        expected[row] += weights[row, j] * abs(levels[row, i] - (u < 0)) * huber / 3
    order = rng.permutation(5)
    actual = batched_loss(predicted, levels, Atoms(values[:, order], weights[:, order]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_tail_means_recover_event_rarer_than_any_quantile(sign):
    bet = Atoms(sign * np.float32([1, -300]), np.float32([0.995, 0.005]))
    fit = jax.jit(
        lambda q, bet: apply_tail_means(
            Atoms.from_samples(q), compute_tail_excess(q[np.array([1, -2])], bet)
        )
    )
    values, weights = jax.device_get(fit(np.full(32, sign, np.float32), bet))
    z = Distribution(sign * values, weights)
    np.testing.assert_allclose([z.mean(), z.quantile(0.5), z.cvar(0.1)], [-0.505, 1, -14.05], 1e-5)


def test_negative_excess_cannot_move_tail_inward():
    z = Atoms(np.float32([0, 1, 2, 3]), np.float32([0.1, 0.2, 0.2, 0.5]))
    moved = jax.jit(apply_tail_means)(z, np.float32([-1, 2]))
    np.testing.assert_array_equal(moved.values, [1, 1, 2, 6])
