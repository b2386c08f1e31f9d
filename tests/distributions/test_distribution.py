import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ogive import Distribution, OgiveError, directional_metric

Z = Distribution([10, -2, 4], [2, 1, 1])


def test_values_are_sorted_and_weights_normalized():
    assert (Z.values.tolist(), Z.weights.tolist()) == ([-2, 4, 10], [0.25, 0.25, 0.5])
    assert (Z.mean(), Z.std()) == pytest.approx((5.5, 24.75**0.5))
    assert repr(Z) == "Distribution(mean=5.5, std=4.975, 5%=-2, median=4, 95%=10, atoms=3)"


def test_quantile_is_smallest_value_whose_cdf_reaches_level():
    assert Z.quantile([0, 0.25, 0.26, 0.5, 1]).tolist() == [-2, -2, 4, 4, 10]
    assert Z.cdf([-np.inf, -2, 3.9, 4, 99]).tolist() == [0, 0.25, 0.25, 0.5, 1]
    assert Distribution([1, 2, 3], [0.7, 0.1, 0.2]).quantile(0.8) == 2
    assert Distribution([1, 2, 3], [0, 1, 0]).quantile([0, 1]).tolist() == [2, 2]


def test_cvar_includes_fraction_of_boundary_atom():
    assert [Z.cvar(alpha) for alpha in (0.1, 0.375, 1)] == pytest.approx([-2, 0, 5.5])


@given(st.integers(0, 2**32 - 1))
def test_batch_statistics_match_individual_distributions(seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(size=(2, 3, 5)), rng.random(5)
    batch, member = Distribution(values, weights), Distribution(values[1, 2], weights)
    for statistic in (
        Distribution.mean,
        Distribution.std,
        lambda z: z.quantile(0.3),
        lambda z: z.cdf(0.1),
        lambda z: z.risk("wang:-1"),
        lambda z: z.risk("mean-std:1"),
    ):
        assert isinstance(statistic(member), float)
        assert statistic(batch)[1, 2] == pytest.approx(statistic(member))
    levels = rng.random(4)
    expected = np.quantile(values[1, 2], levels, weights=weights, method="inverted_cdf")
    np.testing.assert_array_equal(batch.quantile(levels)[1, 2], expected)
    assert repr(batch) == "Distribution(batch=(2, 3), atoms=5)"


def test_directional_metric_integrates_quantile_difference():
    other, levels = Distribution([0, 1, 2, 3, 4]), (np.arange(1000) + 0.5) / 1000
    difference = np.mean(Z.quantile(levels) - other.quantile(levels))
    assert directional_metric(Z, other) == pytest.approx(difference) == 3.5
    assert directional_metric([[0, 2], [9, 9]], Z).tolist() == [-4.5, 3.5]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Distribution([]), "one or more finite"),
        (lambda: Distribution(1), "one or more finite"),
        (lambda: Distribution([1, np.nan]), "one or more finite"),
        (lambda: Distribution([[1], [1, 2]]), "array of numbers"),
        (lambda: Distribution([1, 2], [1]), "one weight for each"),
        (lambda: Distribution([1, 2], [[1, 1], [1, 1]]), "one weight for each"),
        (lambda: Distribution([1, 2], [2, -1]), "not negative"),
        (lambda: Distribution([1, 2], [0, 0]), "not all zero"),
        (lambda: Z.quantile(95), "between 0 and 1"),
        (lambda: Z.quantile(np.nan), "between 0 and 1"),
        (lambda: Z.cdf(np.nan), "at a number"),
        (lambda: Z.cvar(0), "0 < α ≤ 1"),
        (lambda: directional_metric(np.ones((2, 1)), np.ones((3, 1))), "one shape"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(invalid_call, message):
    with pytest.raises(OgiveError, match=message):
        invalid_call()
