"""A book of options whose gamma is hedged at a cost (after Cao et al. 2023)."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from scipy import special as scipy_special

from ogive.core.errors import validate_integer
from ogive.tasks.base import Task, clip_to_fraction, require_above, require_at_least


def compute_black_scholes(
    price: Any, strike: Any, total_volatility: Any, xp: Any = np, special: Any = scipy_special
) -> tuple[Any, Any, Any]:
    """Return a call's value, delta and gamma at zero interest, given σ√T as `total_volatility`."""
    d = xp.log(price / strike) / total_volatility + total_volatility / 2
    delta, density = special.ndtr(d), xp.exp(-0.5 * d * d) / math.sqrt(2 * math.pi)
    return (
        price * delta - strike * special.ndtr(d - total_volatility),
        delta,
        density / (price * total_volatility),
    )


class GammaHedge(Task):
    """Clients trade calls at the money. The action is the fraction of the book's gamma to hedge.

    Delta is hedged daily for free. The observation is the price, the book's gamma, the gamma of
    one hedging option on `units` units, and the days left.
    """

    def __init__(
        self,
        *,
        cost: float = 0.02,
        volatility: float = 0.3,
        price: float = 10,
        days: int = 30,
        arrivals: float = 1,
        client_days: int = 60,
        hedge_days: int = 30,
        units: float = 100,
        days_a_year: float = 252,
    ) -> None:
        self.cost, self.arrivals = require_at_least(0, cost=cost, arrivals=arrivals)
        require_above(0, volatility=volatility, price=price, units=units, days_a_year=days_a_year)
        self.days, self.first_price, self.units = validate_integer("days", days, 1), price, units
        maturities = (
            validate_integer("client_days", client_days, 1),
            validate_integer("hedge_days", hedge_days, 1),
        )
        self.daily = volatility / math.sqrt(days_a_year)
        # Each day has two positions in the book: the clients' net position, and the hedge.
        self.expiries = (np.arange(days + 1)[:, None] + maturities).ravel()
        self.hedge = compute_black_scholes(1.0, 1.0, self.daily * math.sqrt(hedge_days))
        low = np.array([0, -np.inf, 0, 0], np.float32)
        self.observation_space = spaces.Box(low, np.array([np.inf] * 3 + [days], np.float32))
        self.action_space = spaces.Box(0, 1, (1,))

    def reset_state(self) -> None:
        self._price, self._positions = float(self.first_price), np.zeros(len(self.expiries))
        self._strikes = np.ones_like(self._positions)
        self._positions[0] = -self.units
        self._revalue_book(0)
        self._gamma = self._positions @ self._gammas

    def get_observation(self) -> Float[np.ndarray, "4"]:
        hedge_gamma = self.units * self.hedge[2] / self._price
        return np.array([self._price, self._gamma, hedge_gamma, self.days - self.time], np.float32)

    def apply_action(self, action: Float[np.ndarray, "1"]) -> tuple[float, bool]:
        day, previous_price, rng = self.time, self._price, self.np_random
        traded = self._positions[2 * day + 1] = (
            -clip_to_fraction(action) * self._gamma * previous_price / self.hedge[2]
        )
        value, delta = self._positions @ self._values, self._positions @ self._deltas
        self._price *= math.exp(self.daily * (rng.standard_normal() - self.daily / 2))
        arrival_count = rng.poisson(self.arrivals)
        client_position = self.units * (2 * rng.binomial(arrival_count, 0.5) - arrival_count)
        self._positions[2 * day + 2] = client_position
        self._revalue_book(day + 1)
        gain = self._positions @ self._values - client_position * self._values[2 * day + 2] - value
        transaction_cost = self.cost * abs(traded) * previous_price * self.hedge[0]
        self._positions[self.expiries == day + 1] = 0
        self._gamma = self._positions @ self._gammas
        return gain - delta * (
            self._price - previous_price
        ) - transaction_cost, day + 1 == self.days

    def _revalue_book(self, day: int) -> None:
        """Set the strikes for `day`, and value the book. Expired options have intrinsic value."""
        self._strikes[2 * day : 2 * day + 2] = self._price
        total_volatility = self.daily * np.sqrt(np.maximum(self.expiries - day, 1e-12))
        self._values, self._deltas, self._gammas = compute_black_scholes(
            self._price, self._strikes, total_volatility
        )
