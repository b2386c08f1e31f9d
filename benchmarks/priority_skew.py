"""How far each priority mode skews the learned distribution of a bet that pays 1 (90%) or -2."""

import gymnasium as gym
import numpy as np

import ogive
import ogive.tasks

STEPS, SEEDS = 10_000, range(5)
MODES = (("uniform", 1), ("sampling", 1), ("sampling", 0.4), ("learning", 1), ("dual", 1))


def always_betting() -> gym.Env:
    env = gym.make("ogive/Bet-v0")
    return gym.wrappers.TransformAction(env, lambda _: 1, gym.spaces.Discrete(1))


def learned(mode: str, beta: float, seed: int) -> list[float]:
    given = {"priority": mode, "priority_beta": beta, "total_steps": STEPS, "forecast_share": 0}
    agent = ogive.Agent("c51", always_betting, seed=seed, **given)
    halfway = agent.learn(STEPS // 2).return_distribution([0, 0])
    z = agent.learn().return_distribution([0, 0])
    return [halfway.cdf(-0.5), z.cdf(-0.5), z.mean()]


if __name__ == "__main__":
    print("| Mode | Chance of the loss, halfway | At the end | Mean |\n| Exact | 0.1 | 0.1 | 0.7 |")
    for mode, beta in MODES:
        runs = np.array([learned(mode, beta, seed) for seed in SEEDS]).T
        cells = [f"{each.mean():.3f} ± {each.std(ddof=1):.3f}" for each in runs]
        print(f"| `{mode}`, β = {beta} |", " | ".join(cells), "|", flush=True)
