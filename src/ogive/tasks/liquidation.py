"""Optimal liquidation of a large position under market impact (Almgren and Chriss 2000)."""

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from ogive.core.errors import validate_integer
from ogive.tasks.base import Task, clip_to_fraction, require_above, require_at_least


class Liquidation(Task):
    """The action is the fraction of remaining shares to sell. The last trade sells the rest.

    The observation is the shares left, the price and the trades left. The reward is the change in
    cash plus stock at the current price, so the total is minus the cost of the sale.
    """

    def __init__(
        self,
        *,
        shares: float = 1_000_000,
        price: float = 50,
        trades: int = 5,
        volatility: float = 0.95,
        half_spread: float = 0.0625,
        temporary_impact: float = 2.5e-6,
        permanent_impact: float = 2.5e-7,
    ) -> None:
        self.shares, self.first_price = require_above(0, shares=shares, price=price)
        self.volatility, self.half_spread = require_at_least(
            0, volatility=volatility, half_spread=half_spread
        )
        self.temporary_impact, self.permanent_impact = require_at_least(
            0, temporary_impact=temporary_impact, permanent_impact=permanent_impact
        )
        self.trades = validate_integer("trades", trades, 1)
        low, high = np.array([[0, -np.inf, 0], [shares, np.inf, trades]], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(0, 1, (1,))

    def reset_state(self) -> None:
        self._remaining, self._price = self.shares, self.first_price

    def get_observation(self) -> Float[np.ndarray, "3"]:
        return np.array([self._remaining, self._price, self.trades - self.time], np.float32)

    def apply_action(self, action: Float[np.ndarray, "1"]) -> tuple[float, bool]:
        is_last = self.time + 1 == self.trades
        sold = self._remaining * (1 if is_last else clip_to_fraction(action))
        price_change = (
            self.volatility * self.np_random.standard_normal() - self.permanent_impact * sold
        )
        self._remaining -= sold
        self._price += price_change
        return self._remaining * price_change - sold * (
            self.half_spread + self.temporary_impact * sold
        ), is_last
