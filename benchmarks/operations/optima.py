"""Each problem's optimum, by value iteration, or a bound on it."""

import itertools
from typing import NamedTuple

import numpy as np
from problems import CrissCross, Problem, State
from rules import simulate_returns
from scipy import optimize, stats

from ogive.tasks import grid_battery

OVERFLOW_COST = 2000
"""Per unit above a grid. Otherwise a policy would fill a queue so that its arrivals vanish."""


class Grid(NamedTuple):
    """A finite model of a problem. States are clipped to between `low` and `high`."""

    low: tuple[int, ...]
    high: tuple[int, ...]
    actions: np.ndarray
    outcomes: np.ndarray
    probabilities: np.ndarray
    iteration_count: int = 100

    @property
    def shape(self) -> np.ndarray:
        return np.subtract(self.high, self.low) + 1

    def get_indices(self, state: State) -> np.ndarray:
        offsets = [np.asarray(x, int) - low for x, low in zip(state, self.low, strict=True)]
        return np.ravel_multi_index(np.broadcast_arrays(*offsets), self.shape, mode="clip")


def list_integers(*counts: int) -> np.ndarray:
    return np.array(list(itertools.product(*map(range, counts))))


def get_probabilities(cumulative: np.ndarray) -> np.ndarray:
    """Return the probability of each outcome, given `cumulative` for all but the last."""
    return np.diff([0, *cumulative, 1])


GEOMETRIC = get_probabilities(stats.geom.cdf(np.arange(1, 61), 1 / 6))
GAMMA = get_probabilities(stats.gamma.cdf(np.arange(25) + 0.5, 4))
EVENTS = CrissCross.rates / CrissCross.rates.sum()
GRIDS = {
    "lost-sales": Grid(
        (0, 0, 0), (65, 15, 15), list_integers(16), list_integers(61), GEOMETRIC, 40
    ),
    "criss-cross": Grid((0, 0, 0), (35, 35, 25), list_integers(2), np.eye(4), EVENTS, 2000),
    "perishables": Grid((0, 0), (10, 10), list_integers(11), list_integers(26), GAMMA),
    "dual-sourcing": Grid((-8, 0), (20, 6), list_integers(7, 7), list_integers(5), np.full(5, 0.2)),
}


def simulate_optimum(problem: Problem, grid: Grid, noise: np.ndarray) -> np.ndarray:
    """Return the returns on `noise` of the stationary policy with the best average reward."""
    states = (list_integers(*grid.shape) + grid.low).T[..., None, None]
    next_state, reward = problem.transition(
        tuple(states), grid.actions.T[..., None], grid.outcomes.T
    )
    shape = states.shape[1], len(grid.actions), len(grid.outcomes)
    successors = np.broadcast_to(grid.get_indices(next_state), shape)
    for feature, high in zip(next_state, grid.high, strict=True):
        reward = reward - OVERFLOW_COST * np.maximum(feature - high, 0)
    mean_reward, values = np.broadcast_to(reward, shape) @ grid.probabilities, np.zeros(shape[0])
    for _ in range(grid.iteration_count):
        expected = values[successors].reshape(-1, shape[2]) @ grid.probabilities
        action_values = mean_reward + expected.reshape(shape[:2])
        values = action_values.max(axis=1)
    policy = grid.actions[action_values.argmax(axis=1)]
    return simulate_returns(problem, lambda state: policy[grid.get_indices(state)].T, noise)


def compute_battery_bound(noise: np.ndarray) -> float:
    """Return the profit of one episode's `noise` with perfect foresight, by a linear program."""
    price, is_called, count = noise[:, 0], noise[:, 4], len(noise)
    efficiency, wear, start = grid_battery.EFFICIENCY, grid_battery.WEAR_COST, 2.0
    # The variables are the energy stored, the energy released and the reserve's shortfall.
    fines = grid_battery.FINE_MULTIPLE * price * is_called
    costs = np.concatenate([price / efficiency + wear, wear - price * efficiency, fines])
    sums = np.tri(count)
    change = np.hstack([sums, -sums, 0 * sums])
    constraints = [
        optimize.LinearConstraint(change, -start, grid_battery.CAPACITY - start),
        optimize.LinearConstraint(
            change + np.eye(count, 3 * count, 2 * count), grid_battery.RESERVE - start
        ),
    ]
    return -optimize.milp(costs, constraints=constraints, bounds=(0, grid_battery.MAX_ENERGY)).fun
