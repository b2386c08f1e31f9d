"""The best that can be done on the tail problems: exact solvers, and tuned rules.

python benchmarks/tail_answers.py {sales,hedge,liquidation}
"""

import argparse
import itertools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import optimize, stats

import ogive
from ogive.tasks.liquidation import Liquidation
from ogive.tasks.lost_sales import LostSales

EPISODES, SEED = 20_000, 1000
MAX_COST = 1500
Rule = Callable[[Any], Any]


def least_excess(shop: LostSales) -> np.ndarray:
    """For each whole budget b, the least E[(cost - b)₊], by dynamic programming.

    The shop must have a lead of 1, and whole costs. At b = 0 that is the least mean.
    """
    demands, budgets = np.arange(math.ceil(5 * shop.rate + 10)), np.arange(MAX_COST)
    chances, orders = stats.poisson.pmf(demands, shop.rate), np.arange(shop.most + 1)
    excess = np.zeros((max(shop.cap, shop.start) + 1, MAX_COST))
    for _ in range(shop.periods):
        later, excess = excess, np.empty_like(excess)
        for stock in range(len(excess)):
            by_order = np.zeros((len(orders), MAX_COST))
            for demand, chance in zip(demands, chances, strict=True):
                kept = max(stock - demand, 0)
                left = budgets - int(shop.holding * kept + shop.penalty * max(demand - stock, 0))
                after = later[np.minimum(kept + orders, shop.cap)]
                # Once the budget is spent, every further unit of cost counts in full.
                by_order += chance * (after[:, left.clip(0)] - left.clip(max=0))
            excess[stock] = by_order.min(axis=0)
    return excess[shop.start]


def best_sales_cost(alpha: float, **arguments: Any) -> float:
    """The least CVaR(α) of the total cost. At α = 1 it is the least mean."""
    return float(np.min(np.arange(MAX_COST) + least_excess(LostSales(**arguments)) / alpha))


def order_up_to(level: int, most: int = 15) -> Rule:
    """For a shop with an end, whose observation closes with the periods left."""
    return lambda observation: min(max(level - int(observation[:-1].sum()), 0), most)


def constant_share(share: float) -> Rule:
    return lambda observation: [share]


def band(width: float, share: float) -> Rule:
    """Cancels a share of the gamma beyond `width` hedging options' worth, and none inside."""

    def rule(observation: Any) -> list[float]:
        _, gamma, own, _ = observation
        return [share * max(1 - width * own / max(abs(gamma), 1e-9), 0)]

    return rule


def schedule_cvar(sold: np.ndarray, alpha: float, sale: Liquidation) -> float:
    """Of the cost of selling these numbers of shares, which is normal."""
    left = sale.shares - np.cumsum(sold)
    mean = sold @ (sale.half_spread + sale.temporary_impact * sold + sale.permanent_impact * left)
    deviation = sale.volatility * np.sqrt(left @ left)
    return float(mean + deviation * stats.norm.pdf(stats.norm.ppf(alpha)) / alpha)


def best_schedule_cost(alpha: float, **arguments: Any) -> float:
    sale = Liquidation(**arguments)

    def cost(logits: np.ndarray) -> float:
        return math.log(
            schedule_cvar(sale.shares * np.exp(logits) / np.exp(logits).sum(), alpha, sale)
        )

    return math.exp(optimize.minimize(cost, np.zeros(sale.trades), tol=1e-10).fun)


def totals(name: str, rule: Rule, episodes: int, **arguments: Any) -> ogive.Distribution:
    """For tuning: quick, and on other episodes than those that are scored."""
    env, returns = gym.make(f"ogive/{name}-v0", **arguments).unwrapped, np.zeros(episodes)
    env.reset(seed=0)
    for episode in range(episodes):
        (observation, _), over = env.reset(), False
        while not over:
            observation, reward, over, *_ = env.step(rule(observation))
            returns[episode] += reward
    return ogive.Distribution(returns)


def sales() -> None:
    rules = {level: totals("LostSales", order_up_to(level), EPISODES) for level in range(16, 21)}
    for alpha in (1, 0.3, 0.1, 0.05):
        cost, level = min((-z.cvar(alpha), level) for level, z in rules.items())
        print(f"CVaR({alpha}): {best_sales_cost(alpha):.2f}; ordering up to {level}, {cost:.2f}")


def hedge() -> None:
    """Each rule's numbers are chosen from a grid, and it is then scored as agents are."""
    for cost, shares in (
        (0.02, (0.3, 0.4, 0.5)),
        (0.01, (0.5, 0.6, 0.7)),
        (0.005, (0.7, 0.8, 0.9)),
    ):
        grids = {constant_share: [(share,) for share in shares]}
        if cost == 0.02:
            grids[band] = list(itertools.product((0.2, 0.4, 0.6, 0.8), (0.6, 0.8, 1)))
        for rule, grid in grids.items():
            tails = [totals("GammaHedge", rule(*x), 3000, cost=cost).cvar(0.05) for x in grid]
            best, given = grid[np.argmax(tails)], {"env_kwargs": {"cost": cost}}
            result = ogive.evaluate(rule(*best), "ogive/GammaHedge-v0", EPISODES, SEED, **given)
            print(f"cost {cost}, {rule.__name__}{best}: {result.cvar(0.05)!r}", flush=True)


def liquidation() -> None:
    even = schedule_cvar(np.full(5, 200_000), 0.05, Liquidation())
    print(f"CVaR(0.05): even trades {even:,.0f}, the best schedule {best_schedule_cost(0.05):,.0f}")


if __name__ == "__main__":
    problems = {each.__name__: each for each in (sales, hedge, liquidation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=problems)
    for name in parser.parse_args().problems:
        problems[name]()
