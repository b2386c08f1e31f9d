"""Forecasts and comparisons of rules, checked against exact answers and against fresh episodes.

python benchmarks/forecasts.py {sales,lander,pendulum,sb3,compare} [--seeds 0 1 2]
"""

import argparse
import time
import warnings
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

import ogive

RATE, PENALTY, PERIODS, START, MOST, CAP, LEVEL = 5, 39, 20, 10, 15, 30, 16
DEMANDS = np.arange(25)


class LostSales(gym.Env):
    """Zipkin's (2008) shop, with orders that arrive after one period."""

    observation_space = gym.spaces.Box(0, CAP, (2,))
    action_space = gym.spaces.Discrete(MOST + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.left = START, PERIODS
        return np.float32([self.stock, self.left]), {}

    def step(self, order: int) -> tuple[Any, float, bool, bool, dict]:
        self.stock, cost = period(self.stock, int(order), int(self.np_random.poisson(RATE)))
        self.left -= 1
        return np.float32([self.stock, self.left]), -cost, self.left == 0, False, {}


def period(stock: int, order: int, demand: int) -> tuple[int, int]:
    kept = max(stock - demand, 0)
    return min(kept + order, CAP), kept + PENALTY * max(demand - stock, 0)


def order_up_to(observation: Any, level: int = LEVEL) -> int:
    return min(max(level - int(observation[0]), 0), MOST)


@cache
def exact(stock: int, left: int, level: int = LEVEL) -> np.ndarray:
    """The chance of each whole cost to come, by dynamic programming."""
    chances = np.eye(1, 4000)[0] * (left == 0)
    for demand in DEMANDS if left else ():
        after, cost = period(stock, order_up_to([stock], level), demand)
        later = exact(after, left - 1, level)[: 4000 - cost]
        chances[cost:] += stats.poisson.pmf(demand, RATE) * later
    return chances


def sales(seed: int) -> None:
    found = ogive.forecast(order_up_to, LostSales, episodes=2000, seed=seed)
    cases = {"start": (found.start, START, PERIODS)} | {
        f"stock {stock}": (found.return_distribution([stock, 10], step=10), stock, 10)
        for stock in (8, 10, 11, 12, 14)
    }
    for name, (z, stock, left) in cases.items():
        true = ogive.Distribution(-np.arange(4000), exact(stock, left))
        errors = z.mean() / true.mean() - 1, z.cvar(0.1) / true.cvar(0.1) - 1
        print(f"seed {seed}, {name}: mean {errors[0]:+.1%}, CVaR(0.1) {errors[1]:+.1%}", flush=True)


def checked(rule: Any, env: str, seed: int) -> None:
    began = time.process_time()
    found = ogive.forecast(rule, env, seed=seed)
    seconds, check = time.process_time() - began, ogive.calibrate(found, env, 200, policy=rule)
    print(f"seed {seed}, {seconds:.0f} s, {np.mean(check.pit < 0.05):.1%} below the 5% quantile")
    print(check, f"Its mean total is {found.start.mean():.0f}", sep="\n", flush=True)


def lander(seed: int) -> None:
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = gym.make("LunarLander-v3")
    checked(lambda observation: heuristic(env, observation), "LunarLander-v3", seed)


def pendulum(seed: int) -> None:
    def swing_up(observation: Any) -> float:
        cos, sin, speed = observation
        if cos > 0.85:
            return np.clip(-10 * sin - 2 * speed, -2, 2)
        return np.clip(speed * (15 * (1 - cos) - speed**2 / 2), -2, 2)

    checked(swing_up, "Pendulum-v1", seed)


def sb3(seed: int) -> None:
    """With the settings that the RL Baselines3 Zoo gives for this task."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    tuned = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
    model = PPO("MlpPolicy", make_vec_env("LunarLander-v3", 16, seed), seed=seed, **tuned)
    checked(model.learn(500_000), "LunarLander-v3", seed)


def compare(seed: int, repeats: int = 200, episodes: int = 200) -> None:
    """Two order-up-to levels, whose exact difference is known."""
    rules = {name: partial(order_up_to, level=level) for name, level in (("a", 16), ("b", 17))}
    truths = [ogive.Distribution(-np.arange(4000), exact(START, PERIODS, x)) for x in (17, 16)]
    covered, widths = {"mean": 0, "cvar:0.1": 0}, {"mean": [], "cvar:0.1": []}
    for repeat in range(repeats):
        table = ogive.compare(rules, LostSales, episodes, seed * repeats + repeat)
        for measure in covered:
            gain = table.difference("b", "a", measure)
            true = truths[0].risk(measure) - truths[1].risk(measure)
            covered[measure] += gain.low <= true <= gain.high
            own = [each.risk(measure) for each in table.values()]
            unpaired = np.hypot(*(each.high - each.low for each in own))
            widths[measure].append((gain.high - gain.low) / unpaired)
    for measure, count in covered.items():
        width = f"{np.mean(widths[measure]):.2f} of an unpaired one's width"
        print(f"seed {seed}, {measure}: covers {count / repeats:.1%}, at {width}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("default", module="gymnasium|pygame|torch|stable_baselines3")
    tasks = {task.__name__: task for task in (sales, lander, pendulum, sb3, compare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    given = parser.parse_args()
    for name in given.tasks:
        for seed in given.seeds:
            tasks[name](seed)
