"""The expected values are the output of rliable 1.2.0 (Agarwal et al. 2021) for X and Y.

They come from `get_interval_estimates` and `create_performance_profile`, with 20,000 resamples for
the aggregates and 5,000 for the rest. Intervals vary slightly with the random seed.
"""

import numpy as np
import pytest
from scipy.stats import trim_mean

from ogive.experiments.reports import statistics

X = np.array(
    [
        [0.12, 0.31, 0.25, 0.05, 0.44, 0.18, 0.50],
        [0.95, 0.80, 1.10, 0.99, 0.50, 0.87, 1.02],
        [1.40, 2.10, 0.60, 1.75, 1.20, 3.00, 0.90],
    ]
)
Y = np.array(
    [[0.20, 0.12, 0.02, 0.35, 0.09], [0.50, 0.72, 0.95, 0.61, 0.66], [1.10, 0.40, 1.40, 0.75, 1.90]]
)


@pytest.mark.parametrize(
    ("statistic", "scores", "value", "low", "high"),
    [
        (statistics.iqm, X, 0.7881818182, 0.6618, 0.9255),
        (statistics.median, X, 0.89, 0.7457, 1.0086),
        (statistics.mean, X, 0.9061904762, 0.7243, 1.1076),
        (statistics.iqm, Y, 0.5711111111, 0.4533, 0.7333),
        (statistics.median, Y, 0.688, 0.566, 0.824),
        (statistics.mean, Y, 0.6513333333, 0.4947, 0.8113),
    ],
)
def test_aggregates_match_rliable(statistic, scores, value, low, high):
    actual = statistics.estimate_statistic(statistic, list(scores))
    assert actual == pytest.approx(value, abs=1e-9)
    assert (actual.low, actual.high) == pytest.approx((low, high), abs=0.012)


def test_performance_profile_matches_rliable():
    levels = np.array([0, 0.25, 0.5, 1, 2])
    actual = statistics.bootstrap_interval(
        lambda scores: statistics.compute_profile(scores, levels), list(X)
    )
    expected_counts = [[21, 17, 13, 7, 2], [21, 15, 11, 4, 0], [21, 20, 14, 10, 4]]
    np.testing.assert_allclose(21 * actual[0], expected_counts[0])
    np.testing.assert_allclose(21 * actual[1:], expected_counts[1:], atol=1.001)


def test_probability_of_improvement_matches_rliable():
    actual = statistics.estimate_improvement(list(X), list(Y))
    assert actual == pytest.approx(0.7238095238, abs=1e-9)
    assert (actual.low, actual.high) == pytest.approx((0.5429, 0.8810), abs=0.015)


@pytest.mark.parametrize("runs", range(1, 10))
def test_iqm_matches_scipy_trim_mean(runs):
    scores = np.random.default_rng(runs).normal(size=(3, runs))
    assert statistics.iqm(list(scores)) == pytest.approx(trim_mean(scores, 0.25, axis=None))


def test_environments_have_equal_weight_regardless_of_seed_count():
    scores = [np.zeros(2), np.ones(10)]
    assert statistics.iqm(scores) == pytest.approx(0.5)
    assert statistics.mean(scores) == statistics.compute_profile(scores, np.array([0.5])) == 0.5


def test_single_seed_has_no_interval():
    actual = statistics.estimate_statistic(statistics.iqm, [np.array([1.0]), np.array([3.0, 3.0])])
    assert actual == 2 and np.isnan([actual.low, actual.high]).all()
