import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ogive.distributions import fractions

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "fqf_fractions.py"))
compute_gradient = jax.jit(fractions.compute_fraction_gradient)
compute_levels = jax.jit(
    lambda w: (fractions.compute_inner_fractions(w), fractions.compute_midpoints(w))
)


def test_fraction_gradient_on_uniform_distribution():
    inner, middle = compute_levels(np.float32([0.25, 0.75]))
    assert compute_gradient(midpoint_values=middle, fraction_values=inner).tolist() == [-0.25]


@given(st.integers(0, 2**32 - 1))
def test_fraction_gradient_matches_finite_differences_of_wasserstein_error(seed):
    widths, error = np.random.default_rng(seed).dirichlet(np.full(5, 5)), BENCHMARK["error"]
    fraction_values, midpoint_values = (
        stats.lognorm.ppf(np.asarray(x), 1) for x in compute_levels(widths)
    )
    deltas = 1e-6 * (np.eye(5)[:-1] - np.eye(5)[1:])
    expected = [(error(widths + delta) - error(widths - delta)) / 2e-6 for delta in deltas]
    actual = compute_gradient(midpoint_values=midpoint_values, fraction_values=fraction_values)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_benchmark_error_matches_scipy_distance():
    dense = stats.lognorm.ppf((np.arange(100_000) + 0.5) / 100_000, 1)
    steps, widths = stats.lognorm.ppf([0.3, 0.75, 0.95], 1), np.array([0.6, 0.3, 0.1])
    expected = stats.wasserstein_distance(dense, steps, v_weights=widths)
    assert BENCHMARK["error"](widths) == pytest.approx(expected, rel=1e-3)


def test_learned_fractions_outperform_uniform_and_approach_optimum():
    errors = BENCHMARK["errors"](32)
    assert errors["learned"] < 0.8 * errors["even"]
    assert errors["learned"] == pytest.approx(errors["best"], rel=0.01)


def test_extreme_logits_give_ordered_fractions_and_finite_entropy():
    def compute_entropy(logits):
        widths = fractions.compute_widths(logits)
        return fractions.compute_width_entropy(widths), widths

    value_and_grad = jax.jit(jax.value_and_grad(compute_entropy, has_aux=True))
    (value, widths), gradient = jax.device_get(value_and_grad(np.float32([100, -100, 0])))
    assert (np.diff([0, *compute_levels(widths)[0].tolist(), 1]) > 0.005).all()
    assert (widths.sum(), value) == pytest.approx((1, stats.entropy(widths)), abs=1e-6)
    assert np.isfinite(gradient).all()
