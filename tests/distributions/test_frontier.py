"""Selection of the initial budget from each budget's return distribution."""

import numpy as np
import pytest

from ogive.config.risk import Risk
from ogive.distributions.interpolation import compute_slice_means
from ogive.risk.frontier import Frontier


def test_slice_means_preserve_mean_of_each_slice():
    values, weights, below = np.array([[4.0, -8], [0.9, 0.1], [0.1, 0]])
    assert compute_slice_means(values, weights, below, 4) == pytest.approx([-0.8, 4, 4, 4])


def test_initial_states_are_pooled_and_each_measure_selects_its_own_budget():
    half = np.full((2, 1), 1.0)
    safe, risky = (np.array([[2.0], [2]]), half), (np.array([[-2.0], [8]]), half)
    frontier = Frontier.from_predictions(np.array([-5.0, 2, 8]), [safe, safe, risky])
    assert frontier.returns[2, [0, 99, 100, 199]] == pytest.approx([-2, -2, 8, 8])
    # Of two budgets with equal returns, the one at their quantile is selected.
    chosen = [
        frontier.select_best_index(Risk.parse(spec)) for spec in ("cvar:0.5", "mean", "mean-std:1")
    ]
    assert chosen == [1, 2, 0]


@pytest.mark.parametrize(("worst", "chosen"), [(-2.3, 0), (-30, 1)])
def test_quantile_only_breaks_ties_between_budgets(worst, chosen):
    # The first budget is its own 0.3 quantile. The second has the better tail.
    returns = np.array([[worst, 0, 0, 20, 20, 20, 40, 40], [-2, 0, 0, 20, 20, 20, 40, 40]])
    assert (
        Frontier(np.array([0.0, 0.5]), returns).select_best_index(Risk.parse("cvar:0.3")) == chosen
    )


def test_rare_large_return_does_not_cause_tie():
    returns = np.repeat([[0.0], [1.0]], 200, axis=1)
    returns[:, -2:] = 1000
    assert Frontier(np.array([0, 1.05]), returns).select_best_index(Risk.parse("cvar:0.1")) == 1
