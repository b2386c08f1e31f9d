"""Confidence intervals hold the exact value as often as they claim."""

import math

import numpy as np
import pytest
from scipy import stats

from ogive.distributions.distribution import Distribution
from ogive.evaluation import estimates
from ogive.evaluation.estimates import estimate_with_interval


@pytest.mark.parametrize(
    ("measure", "episode_count", "expected"),
    [("mean", 10, -1), ("cvar:0.1", 17, -1 - math.log(10)), ("cvar:0.1", 87, -1 - math.log(10))],
)
def test_interval_covers_exact_value_of_exponential_losses(
    measure, episode_count, expected, monkeypatch
):
    monkeypatch.setattr(estimates, "RESAMPLES", 200)
    samples = -np.random.default_rng(0).exponential(size=(150, episode_count))
    results = [estimate_with_interval(lambda z: z.risk(measure), row) for row in samples]
    assert np.mean([each.low <= expected <= each.high for each in results]) >= 0.92


def test_interval_of_proportion_is_clopper_pearson():
    result = estimate_with_interval(Distribution.mean, np.repeat([0.0, 1.0], [17, 3]))
    expected = stats.binomtest(3, 20).proportion_ci()
    assert (result.low, result.high) == pytest.approx(expected, abs=0.02)


def test_single_sample_has_unbounded_interval():
    result = estimate_with_interval(Distribution.mean, np.array([5.0]))
    assert (result.low, result, result.high) == (-math.inf, 5, math.inf)
    assert repr(result) == "5 (no interval)"
