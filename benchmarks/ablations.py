"""Turns off each of two Q-learning defaults, on a task of the kind that it is for.

python benchmarks/ablations.py [SETTING ...]
"""

import sys

import gymnasium as gym

import ogive
import ogive.tasks


def make_sparse_chain() -> gym.Env:
    """Return the chain without the small reward at its start."""
    return gym.wrappers.TransformReward(gym.make("ogive/Chain-v0", length=25), int)


def make_cliff() -> gym.Env:
    return gym.make("CliffWalking-v1", max_episode_steps=200)


ABLATIONS = {"ez_greedy": make_sparse_chain, "cut_traces": make_cliff}
STEPS, SEEDS = 10_000, range(3)


def train_and_score(setting: str, value: bool, seed: int) -> float:
    agent = ogive.Agent(
        "qrdqn", ABLATIONS[setting], seed=seed, forecast_share=0, **{setting: value}
    )
    return ogive.evaluate(agent.learn(STEPS), ABLATIONS[setting]).mean()


if __name__ == "__main__":
    for setting in sys.argv[1:] or ABLATIONS:
        for value in (True, False):
            scores = [train_and_score(setting, value, seed) for seed in SEEDS]
            print(f"{setting}={value}: {scores}", flush=True)
