"""A grid battery that trades a week of spiky prices, and must keep a reserve."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from scipy.signal import lfilter

from ogive.core.errors import OgiveError, validate_integer
from ogive.tasks.base import Task, require_above

DAILY_PRICES = (34, 30, 32, 50, 60, 52, 44, 46, 62, 76, 58, 42)
"""The typical price per MWh in each two-hour period of a day."""
PERIODS, HISTORY_DAYS, EPISODE_DAYS = len(DAILY_PRICES), 730, 7
CAPACITY, MAX_ENERGY = 4.0, 1.0
"""In MWh: the battery's capacity, and the most that it stores or releases in a period."""
EFFICIENCY, WEAR_COST = 0.94, 2.0
RESERVE, CALL_PROBABILITY, FINE_MULTIPLE = CAPACITY / 4, 0.015, 5.0


@cache
def generate_prices() -> Float[np.ndarray, "periods 2"]:
    """Return the history's prices and their 24-hour means, which are the same on every call."""
    rng, count = np.random.default_rng(0), (HISTORY_DAYS + 1) * PERIODS + 1
    log_level = lfilter([1], [1, -0.85], 0.13 * rng.standard_normal(count))
    spikes = np.where(rng.random(count) < 0.01, rng.uniform(3, 8, count), 1)
    prices = np.resize(DAILY_PRICES, count) * np.exp(log_level) * spikes
    means = np.convolve(prices, np.ones(PERIODS) / PERIODS)[:count]
    return np.stack([prices, means], axis=1)[PERIODS:]


def trade_energy(charge: Any, action: Any, price: Any, is_called: Any, xp: Any = np) -> Any:
    """Return the next `charge` and the profit of `action`, for arrays of the namespace `xp`."""
    next_charge = xp.minimum(xp.maximum(charge + MAX_ENERGY * action, 0), CAPACITY)
    stored, released = xp.maximum(next_charge - charge, 0), xp.maximum(charge - next_charge, 0)
    fine = is_called * FINE_MULTIPLE * xp.maximum(RESERVE - next_charge, 0)
    revenue = price * (EFFICIENCY * released - stored / EFFICIENCY - fine)
    return next_charge, revenue - WEAR_COST * (stored + released)


class GridBattery(Task):
    """The action is from -1, full discharge, to 1. `options={"start_day": n}` selects the week.

    The observation is the hour, the price, its 24-hour mean, the charge and the hours left.
    """

    def __init__(self, *, price_scale: float = 1) -> None:
        (scale,) = require_above(0, price_scale=price_scale)
        self._prices, self._start_day = scale * generate_prices(), None
        high = np.array([24, np.inf, np.inf, CAPACITY, 24 * EPISODE_DAYS], np.float32)
        self.observation_space = spaces.Box(0, high)
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._start_day, last_day = (options or {}).get("start_day"), HISTORY_DAYS - EPISODE_DAYS
        day = self._start_day
        if day is not None and validate_integer("start_day", day, 0) > last_day:
            raise OgiveError(f"start_day must be at most {last_day}, not {day}.")
        return super().reset(seed=seed)

    def reset_state(self) -> None:
        day = self.np_random.integers(HISTORY_DAYS - EPISODE_DAYS + 1)
        length = EPISODE_DAYS * PERIODS
        start = PERIODS * (day if self._start_day is None else self._start_day)
        self.week = self._prices[start : start + length + 1].tolist()
        self.calls = (self.np_random.random(length) < CALL_PROBABILITY).tolist()
        self._charge = CAPACITY / 2

    def get_observation(self) -> Float[np.ndarray, "5"]:
        hour, hours_left = 2 * (self.time % PERIODS), 2 * (len(self.calls) - self.time)
        return np.array([hour, *self.week[self.time], self._charge, hours_left], np.float32)

    def apply_action(self, action: Float[np.ndarray, "1"]) -> tuple[float, bool]:
        power, price = min(max(np.asarray(action).item(), -1), 1), self.week[self.time][0]
        charge, profit = trade_energy(self._charge, power, price, self.calls[self.time])
        self._cycles, self._charge = abs(charge - self._charge) / (2 * CAPACITY), charge
        return profit, self.time + 1 == len(self.calls)

    def get_info(self) -> dict[str, Any]:
        return {"cycles": self._cycles, "reserve_short": float(self._charge < RESERVE)}
