"""Default agents on the tasks whose answers are known. Prints a row for each group of seeds.

python benchmarks/risk.py {bet,rare,harvest,coin} [--seeds 0 1 2 3 4] [--algos ...]
"""

import argparse
import itertools
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

import ogive
from ogive.config.files import parse_assignments

HEADS = ("c51", "qrdqn", "iqn", "fqf")


def agents(algo: str, env: str, steps: int, **settings: Any) -> Iterable[ogive.Agent]:
    for seed in given.seeds:
        agent = ogive.Agent(algo, f"ogive/{env}-v0", seed=seed, **settings, **extra)
        yield agent.learn(given.steps or steps)


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def listed(numbers: Iterable[float], form: str = ".2f") -> str:
    return "; ".join(format(number, form) for number in numbers)


def takes_the_bet(agent: ogive.Agent) -> int:
    return int(agent.predict([0, 0], deterministic=True)[0])


def bet() -> None:
    row("Agent", "Scale", "Mean's error, % of range", "CVaR(0.1)'s error", "Take the bet")
    for algo, scale in itertools.product(given.algos or HEADS, (0.01, 1, 1000)):
        trained = list(agents(algo, "Bet", 30_000, env_kwargs={"scale": scale}))
        zs = [agent.return_distribution([0, 0], 1) for agent in trained]
        errors = np.array([[z.mean() / scale - 0.7, z.cvar(0.1) / scale + 2] for z in zs]) / 0.03
        row(
            algo,
            scale,
            *(listed(each, "+.1f") for each in errors.T),
            sum(map(takes_the_bet, trained)),
        )


def rare() -> None:
    row("Agent", "Delay", "Take the sure reward", "The bet's predicted mean")
    for algo, delay in itertools.product(given.algos or (*HEADS, "dppo"), (0, 3)):
        steps = 100_000 if algo == "dppo" else 30_000
        trained = list(agents(algo, "RareBet", steps, env_kwargs={"delay": delay}))
        means = [a.return_distribution([0, 0], 1).mean() for a in trained if algo != "dppo"]
        row(algo, delay, sum(1 - takes_the_bet(agent) for agent in trained), listed(means))


def harvest() -> None:
    row("Agent", "1-Wasserstein error, % of range", "90% interval covers")
    exact = stats.irwinhall(5).ppf((np.arange(2000) + 0.5) / 2000)
    for algo in given.algos or (*HEADS, "dppo"):
        errors, coverages = [], []
        for agent in agents(algo, "Harvest", 30_000, gamma=1):
            z = agent.return_distribution(0)
            errors.append(100 * stats.wasserstein_distance(z.values, exact, z.weights) / 5)
            coverages.append(100 * ogive.calibrate(agent, "ogive/Harvest-v0", 2000).coverage(0.9))
        row(algo, listed(errors, ".1f"), listed(coverages, ".0f"))


def gambles(agent: ogive.Agent) -> str:
    """After which of the coin's payments the agent gambles."""
    env, choices = agent.wrap(gym.make("ogive/Coin-v0")), {}
    for seed in range(20):
        env.reset(seed=seed)
        observation, paid, *_ = env.step(0)
        choices[paid] = int(agent.predict(observation, deterministic=True)[0])
    return ("never", "after 0", "after 10", "always")[choices[0] + 2 * choices[10]]


def coin() -> None:
    row("Agent", "Risk", "Scope", "Gambles")
    cases = [
        ("mean", "step"),
        ("cvar:0.75", "step"),
        ("cvar:0.75", "episode"),
        ("cvar:0.8", "episode"),
    ]
    for algo, (risk, scope) in itertools.product(given.algos or ("qrdqn", "dppo"), cases):
        if (algo, risk, scope) != ("dppo", "cvar:0.75", "step"):
            trained = agents(algo, "Coin", 40_000, gamma=1, risk=risk, risk_scope=scope)
            row(algo, risk, scope, "; ".join(map(gambles, trained)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--algos", nargs="+")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    extra = parse_assignments(given.set)
    for task in given.tasks:
        {each.__name__: each for each in (bet, rare, harvest, coin)}[task]()
