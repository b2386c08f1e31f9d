"""Eight operations problems, each with an expert's rule, as their owners would write them.

A state is a tuple of features, which is also the observation. Each feature is a number, or an
array over a batch of episodes, so one `transition` serves the environment and the rules' tuning.
"""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.special import ndtr

from ogive.tasks import grid_battery

State = tuple[Any, ...]


class Problem(gym.Env):
    """An episode's noise does not depend on its actions, and has features on its second axis."""

    horizon: int
    terminates = False
    risk = "mean"
    """The measure of the return by which policies are scored."""
    initial_state: State
    initial_parameters: Any
    """Where the search for the rule's parameters starts, with `parameter_std`."""
    parameter_std: Any = 2.0
    poor_parameters: Any

    def __init__(self) -> None:
        size = len(self.initial_state)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._noise, self._time = self.sample_noise(self.np_random).tolist(), 0
        self._state = self.get_initial_state(self._noise[0])
        return np.array(self._state, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        action = np.ravel(action).tolist()
        self._state, reward = self.transition(self._state, action, self._noise[self._time])
        self._time += 1
        ended, observation = self._time == self.horizon, np.array(self._state, np.float32)
        return observation, float(reward), ended & self.terminates, ended > self.terminates, {}

    def get_initial_state(self, noise: Any) -> State:
        return self.initial_state

    @abstractmethod
    def sample_noise(self, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        """Return the next state and the reward. `action` is a sequence of components."""

    @abstractmethod
    def apply_rule(self, parameters: Any, state: State) -> Any:
        """Return the components of the rule's action."""


class Battery(Problem):
    """`ogive/GridBattery-v0`. The rule has a charging and a discharging price for each hour."""

    horizon, terminates, initial_state = 84, True, (0, 0, 0, 2.0, 168)
    action_space = spaces.Box(-1, 1, (1,))
    initial_parameters, parameter_std = [40] * 12 + [60] * 12, 15.0
    poor_parameters = [25] * 12 + [90] * 12

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        task = grid_battery.GridBattery()
        task.np_random = rng
        task.reset()
        return np.column_stack([task.week[:-1], task.week[1:], task.calls])

    def get_initial_state(self, noise: Any) -> State:
        return 0, noise[0], noise[1], *self.initial_state[3:]

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        hour, price, _, charge, hours_left = state
        charge, profit = grid_battery.trade_energy(charge, action[0], price, noise[4], xp)
        return ((hour + 2) % 24, noise[2], noise[3], charge, hours_left - 2), profit

    def apply_rule(self, parameters: Any, state: State) -> Any:
        period, price = int(np.ravel(state[0])[0]) // 2, state[1]
        return [np.where(price > parameters[12 + period], -1.0, price < parameters[period])]


class LostSales(Problem):
    """Geometric demand, a lead time of 3 and a penalty of 39 (Zipkin 2008). Capped base stock."""

    horizon, initial_state, action_space = 1000, (10, 5, 5), spaces.Discrete(21)
    initial_parameters, parameter_std, poor_parameters = [35, 9], 3.0, [20, 5]

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.geometric(1 / 6, (self.horizon, 1)) - 1

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        stock, arriving, ordered = state
        leftover = xp.maximum(stock - noise[0], 0)
        lost = noise[0] - stock + leftover
        return (leftover + arriving, ordered, action[0]), -leftover - 39 * lost

    def apply_rule(self, parameters: Any, state: State) -> Any:
        level, cap = np.round(parameters)
        return [np.clip(level - sum(state), 0, np.clip(cap, 0, 20))]


class JointReplenishment(Problem):
    """Eight products share a truck, which arrives overnight. The rule is a can-order policy."""

    demands = np.array([0.5, 1, 1.5, 2, 3, 4, 5, 7])
    holding_costs = np.array([1.2, 0.5, 0.9, 0.3, 0.6, 0.2, 0.4, 0.25])
    shortage_costs = np.array([40, 18, 30, 12, 20, 8, 14, 10])
    line_cost, truck_cost, truck_capacity = 2, 60, 110

    horizon, initial_state = 100, tuple(np.round(3 * demands))
    action_space = spaces.Box(0, np.float32(np.ceil(7 * demands)))
    initial_parameters = np.concatenate([demands, 4 * demands, 5.5 * demands])
    parameter_std = np.tile(np.sqrt(demands), 3)
    poor_parameters = np.concatenate([2 * demands, 2 * demands, 3 * demands])

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(self.demands, (self.horizon, 8))

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        stock, order, demand = (xp.asarray(features).T for features in (state, action, noise))
        order = xp.round(order)
        load = order.sum(axis=-1, keepdims=True)
        order = xp.floor(order * xp.minimum(self.truck_capacity / xp.maximum(load, 1), 1))
        leftover = xp.maximum(stock - demand, 0)
        cost = leftover @ self.holding_costs + (demand - stock + leftover) @ self.shortage_costs
        cost += self.line_cost * (order > 0).sum(axis=-1) + self.truck_cost * (load[..., 0] > 0)
        return tuple((leftover + order).T), -cost

    def apply_rule(self, parameters: Any, state: State) -> Any:
        stock, (must_order, can_order, level) = np.array(state), np.split(parameters, 3)
        has_truck = (stock <= must_order).any(axis=0)
        order = has_truck * (stock <= np.maximum(can_order, must_order)) * np.round(level - stock)
        return np.clip(order.T, 0, self.action_space.high).T


class CrissCross(Problem):
    """A step is one event of the uniformized chain. Action 0 serves queue 1, and 1 serves queue 3.

    The rule is MaxWeight with a tuned weight, and stops feeding a long queue 2 while 3 has jobs.
    """

    rates = np.array([0.9, 0.9, 2, 1])
    horizon, initial_state, action_space = 2000, (0, 0, 0), spaces.Discrete(2)
    initial_parameters, parameter_std, poor_parameters = [1, 8], [1, 4], [0, 100]

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.multinomial(1, self.rates / self.rates.sum(), self.horizon)

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        first, second, third = state
        moved = noise[2] * (action[0] == 0) * (first > 0)
        second = second + moved - noise[3] * (second > 0)
        third = third + noise[1] - noise[2] * (action[0] == 1) * (third > 0)
        return (first + noise[0] - moved, second, third), -sum(state)

    def apply_rule(self, parameters: Any, state: State) -> Any:
        (first, second, third), (weight, threshold) = state, parameters
        prefers_third = (weight * third > first) & (second > 1) | (second > threshold)
        return [(third > 0) & (prefers_third | (first == 0))]


class Perishables(Problem):
    """Goods last two periods and sell oldest first (De Moor et al. 2022). Base stock."""

    horizon, initial_state, action_space = 465, (4, 0), spaces.Discrete(11)
    initial_parameters, poor_parameters = [7], [12]

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.gamma(4, 1, (self.horizon, 1)).round()

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        (fresh, old), demand = state, noise[0]
        wasted, unmet = xp.maximum(old - demand, 0), xp.maximum(demand - old, 0)
        held, short = xp.maximum(fresh - unmet, 0), xp.maximum(unmet - fresh, 0)
        return (action[0], held), -(3 * action[0] + 5 * short + 7 * wasted + held)

    def apply_rule(self, parameters: Any, state: State) -> Any:
        return [np.clip(np.round(parameters[0]) - sum(state), 0, 10)]


class DualSourcing(Problem):
    """A regular and an express supplier (Gijsbrechts et al. 2022). The capped dual index."""

    horizon, initial_state, action_space = 200, (4, 2), spaces.MultiDiscrete([7, 7])
    initial_parameters, poor_parameters = [4, 9, 3], [6, 6, 1]

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(5, size=(self.horizon, 1))

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        (stock, arriving), (regular, express) = state, action
        stock = stock + express - noise[0]
        cost = 100 * regular + 110 * express + xp.maximum(5 * stock, -495 * stock)
        return (stock + arriving, regular), -cost

    def apply_rule(self, parameters: Any, state: State) -> Any:
        express_level, regular_level, cap = np.round(parameters)
        express = np.clip(express_level - state[0], 0, 6)
        return [np.clip(regular_level - sum(state) - express, 0, np.clip(cap, 0, 6)), express]


class SerialChain(Problem):
    """Three stages in series (Snyder and Shen, Example 6.1). Echelon base stock is optimal."""

    horizon, initial_state = 200, (1.5, 5.5, 5.5, 5)
    action_space = spaces.Box(0, 12, (3,))
    initial_parameters, parameter_std, poor_parameters = [6, 12, 22], 1.0, [9, 18, 32]

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(5, 1, (self.horizon, 1))

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        retailer, warehouse, factory, in_transit = state
        to_retailer, to_warehouse = xp.minimum(action[0], warehouse), xp.minimum(action[1], factory)
        retailer = retailer + to_retailer - noise[0]
        warehouse = warehouse + to_warehouse - to_retailer
        factory = factory + in_transit - to_warehouse
        cost = xp.maximum(7 * retailer, -37.12 * retailer) + 4 * warehouse + 2 * factory
        return (retailer, warehouse, factory, action[2]), -cost

    def apply_rule(self, parameters: Any, state: State) -> Any:
        positions = state[0], state[0] + state[1], sum(state)
        return [np.clip(level - x, 0, 12) for level, x in zip(parameters, positions, strict=True)]


class CallHedging(Problem):
    """A sold call is hedged daily at a cost (Buehler et al. 2019). A band around its delta."""

    horizon, terminates, initial_state, risk = 30, True, (100.0, 0.0, 30), "cvar:0.1"
    action_space = spaces.Box(0, 1, (1,))
    initial_parameters, parameter_std, poor_parameters = [0.2, 0.2], 0.1, [0, 0]
    daily_volatility, premium, cost = 0.2 / 365**0.5, 2.287, 0.02

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        std = self.daily_volatility
        return np.exp(rng.normal(-(std**2) / 2, std, (self.horizon, 1)))

    def transition(self, state: State, action: Any, noise: Any, xp: Any = np) -> tuple[State, Any]:
        price, position, days_left = state
        next_price = price * noise[0]
        gain = action[0] * (next_price - price) - self.cost * price * abs(action[0] - position)
        settlement = (days_left == 1) * (self.premium - xp.maximum(next_price - 100, 0))
        return (next_price, action[0], days_left - 1), gain + settlement

    def apply_rule(self, parameters: Any, state: State) -> Any:
        (price, position, days_left), (below, above) = state, np.abs(parameters)
        std = self.daily_volatility * np.sqrt(days_left)
        delta = ndtr(np.log(price / 100) / std + std / 2)
        return [np.clip(position, delta - below, delta + above)]


TUNING_PROBLEMS = {
    "battery": Battery,
    "lost-sales": LostSales,
    "joint-replenishment": JointReplenishment,
    "criss-cross": CrissCross,
}
CONFIRMATION_PROBLEMS = {
    "perishables": Perishables,
    "dual-sourcing": DualSourcing,
    "serial-chain": SerialChain,
    "call-hedging": CallHedging,
}
PROBLEMS: dict[str, type[Problem]] = TUNING_PROBLEMS | CONFIRMATION_PROBLEMS
