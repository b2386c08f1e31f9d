"""JAX versions of the three tail-risk tasks, with the NumPy tasks' arguments and spaces."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import pdtr

from ogive.environments.compiled.env import JaxEnv, Key, Simulator, Transition
from ogive.tasks import gamma_hedge, liquidation, lost_sales
from ogive.tasks.base import Task


class JaxTask(Simulator):
    def __init__(self, task: Task) -> None:
        self.task: Any = task
        self.observation_space, self.action_space = task.observation_space, task.action_space


class LostSales(JaxTask):
    """The state is the on-hand inventory, followed by the outstanding orders."""

    def reset(self, key: Key) -> tuple[Any, Any]:
        inventory = jnp.zeros(self.task.lead, jnp.int32).at[0].set(self.task.start)
        return self._get_observation(inventory, 0), inventory

    def step(self, key: Key, state: Any, action: Any, time: Int[Any, ""]) -> Transition:
        task = self.task
        surplus = state[0] - _sample_poisson(task.rate, jax.random.uniform(key))
        leftover, lost = surplus.clip(0), (-surplus).clip(0)
        orders = jnp.append(state[1:], action).astype(jnp.int32)
        inventory = orders.at[0].set(jnp.minimum(leftover + orders[0], task.cap))
        reward = -task.holding * leftover - task.penalty * lost
        terminated, truncated = (
            (time >= task.periods, False) if task.periods else (False, time >= task.time_limit)
        )
        obs = self._get_observation(inventory, time)
        return Transition(inventory, obs, reward, terminated, truncated, {"lost": lost})

    def _get_observation(self, inventory: Int[Array, "lead"], time: Any) -> Int[Array, "n"]:
        return jnp.append(inventory, self.task.periods - time) if self.task.periods else inventory


class Liquidation(JaxTask):
    """The state is the observation."""

    def reset(self, key: Key) -> tuple[Any, Any]:
        start = jnp.array([self.task.shares, self.task.first_price, self.task.trades], float)
        return start, start

    def step(self, key: Key, state: Any, action: Any, time: Int[Any, ""]) -> Transition:
        task, (remaining, price, trades) = self.task, state
        sold = remaining * jnp.where(time == task.trades, 1, action[0].clip(0, 1))
        price_change = task.volatility * jax.random.normal(key) - task.permanent_impact * sold
        cost = sold * (task.half_spread + task.temporary_impact * sold)
        reward = (remaining - sold) * price_change - cost
        state = jnp.stack([remaining - sold, price + price_change, trades - 1])
        return Transition(state, state, reward, time == task.trades)


class Book(NamedTuple):
    price: Float[Array, ""]
    held: Float[Array, "positions"]
    strikes: Float[Array, "positions"]


class GammaHedge(JaxTask):
    def reset(self, key: Key) -> tuple[Any, Any]:
        price, position_count = jnp.asarray(self.task.first_price, float), len(self.task.expiries)
        book = Book(
            price,
            jnp.zeros(position_count).at[0].set(-self.task.units),
            jnp.full(position_count, price),
        )
        return self._get_observation(book, 0), book

    def step(self, key: Key, state: Any, action: Any, time: Int[Any, ""]) -> Transition:
        task, (previous_price, positions, strikes), day = self.task, state, time - 1
        values, deltas, gammas = self._compute_greeks(state, day)
        traded = -action[0].clip(0, 1) * (positions @ gammas) * previous_price / task.hedge[2]
        positions = positions.at[2 * day + 1].set(traded)
        uniforms = jax.random.uniform(key, (3,), minval=2**-24)
        price = previous_price * jnp.exp(
            task.daily * (jax.scipy.special.ndtri(uniforms[0]) - task.daily / 2)
        )
        book = Book(
            price, positions, jnp.where(jnp.arange(len(positions)) >= 2 * time, price, strikes)
        )
        option_gain = positions @ (self._compute_greeks(book, time)[0] - values)
        gain = option_gain - (positions @ deltas) * (price - previous_price)
        transaction_cost = task.cost * jnp.abs(traded) * previous_price * task.hedge[0]
        bought, sold = (_sample_poisson(task.arrivals / 2, uniform) for uniform in uniforms[1:])
        positions = positions.at[2 * time].set(task.units * (bought - sold).astype(float))
        book = book._replace(held=jnp.where(task.expiries == time, 0, positions))
        return Transition(
            book, self._get_observation(book, time), gain - transaction_cost, time == task.days
        )

    def _compute_greeks(self, book: Book, day: Any) -> tuple[Any, Any, Any]:
        total_volatility = self.task.daily * jnp.sqrt(jnp.maximum(self.task.expiries - day, 1e-12))
        return gamma_hedge.compute_black_scholes(
            book.price, book.strikes, total_volatility, jnp, jax.scipy.special
        )

    def _get_observation(self, book: Book, day: Any) -> Float[Array, "4"]:
        task, gamma = self.task, book.held @ self._compute_greeks(book, day)[2]
        return jnp.array(
            [book.price, gamma, task.units * task.hedge[2] / book.price, task.days - day]
        )


def make_lost_sales(**kwargs: Any) -> JaxEnv:
    return JaxEnv(LostSales(lost_sales.LostSales(**kwargs)))


def make_liquidation(**kwargs: Any) -> JaxEnv:
    return JaxEnv(Liquidation(liquidation.Liquidation(**kwargs)))


def make_gamma_hedge(**kwargs: Any) -> JaxEnv:
    return JaxEnv(GammaHedge(gamma_hedge.GammaHedge(**kwargs)))


def _sample_poisson(rate: float, uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Sample by inverting the CDF at `uniform`, which is much faster than JAX's sampler."""
    radius = 6 * math.sqrt(rate) + 10
    counts = np.arange(max(int(rate - radius), 0), int(rate + radius))
    return (counts[0] + jnp.sum(uniform >= pdtr(counts, rate))).astype(jnp.int32)
