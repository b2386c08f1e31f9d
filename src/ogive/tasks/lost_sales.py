"""Inventory control with lost sales (Zipkin 2008)."""

from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from ogive.core.errors import validate_integer
from ogive.tasks.base import Task, require_at_least


class LostSales(Task):
    """Each period: order, meet Poisson demand from stock, pay, and receive the oldest order.

    The observation is the stock, the `lead - 1` outstanding orders, oldest first, and the periods
    left. With `periods=None` it omits the last, never terminates and truncates at `time_limit`.
    """

    def __init__(
        self,
        *,
        penalty: float = 39,
        holding: float = 1,
        rate: float = 5,
        lead: int = 1,
        periods: int | None = 20,
        start: int = 10,
        most: int = 15,
        cap: int = 30,
        time_limit: int = 500,
    ) -> None:
        self.penalty, self.holding, self.rate = require_at_least(
            0, penalty=penalty, holding=holding, rate=rate
        )
        self.lead, self.most = validate_integer("lead", lead, 1), validate_integer("most", most, 1)
        self.start, self.cap = validate_integer("start", start, 0), validate_integer("cap", cap, 1)
        self.periods = None if periods is None else validate_integer("periods", periods, 1)
        self.time_limit = validate_integer("time_limit", time_limit, 1)
        highs = [max(cap, start), *[most] * (lead - 1), *([periods] if periods else [])]
        self.observation_space = spaces.Box(0, np.array(highs, np.float32))
        self.action_space = spaces.Discrete(most + 1)

    def reset_state(self) -> None:
        self._stock, self._orders = self.start, [0] * (self.lead - 1)

    def get_observation(self) -> Float[np.ndarray, "n"]:
        periods_left = [self.periods - self.time] if self.periods else []
        return np.array([self._stock, *self._orders, *periods_left], np.float32)

    def apply_action(self, action: int) -> tuple[float, bool]:
        demand = self.np_random.poisson(self.rate)
        leftover, self._lost = max(self._stock - demand, 0), max(demand - self._stock, 0)
        self._orders.append(int(action))
        self._stock = min(leftover + self._orders.pop(0), self.cap)
        return -self.holding * leftover - self.penalty * self._lost, self.time + 1 == self.periods

    def get_info(self) -> dict[str, Any]:
        return {"lost": self._lost}

    def is_truncated(self) -> bool:
        return self.periods is None and self.time >= self.time_limit
