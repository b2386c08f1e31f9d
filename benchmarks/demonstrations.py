"""Steps until `qrdqn` scores -130 on MountainCar-v0, without and with 20 demonstrations.

The demonstrator is an agent of another seed, trained to the end. The arguments are seeds.
"""

import math
import os
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym

import ogive

ENV, STEPS, GOAL, INTERVAL = "MountainCar-v0", 200_000, -130, 2000
record = runpy.run_path(str(Path(__file__).parents[1] / "examples/record_demonstrations.py"))[
    "record"
]


def steps_needed(seed: int, **settings: Any) -> float:
    """Until two evaluations in a row reach the goal."""
    scores = [-math.inf]

    def going_on(_: ogive.Agent, metrics: dict[str, float]) -> bool:
        scores.extend([metrics["eval/mean_reward"]] if "eval/mean_reward" in metrics else [])
        return min(scores[-2:]) < GOAL

    agent = ogive.Agent("qrdqn", ENV, seed=seed, eval_interval=INTERVAL, **settings)
    agent.learn(STEPS, going_on)
    return agent.steps if min(scores[-2:]) >= GOAL else math.inf


if __name__ == "__main__":
    seeds = [int(seed) for seed in sys.argv[1:]] or range(3)
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        dataset = record(ogive.Agent("qrdqn", ENV, seed=100).learn(STEPS), gym.make(ENV), "car-v0")
        print(f"The demonstrations score {-dataset.total_steps / dataset.total_episodes:.0f}")
        for shown in (dataset, None):
            steps = [steps_needed(seed, demonstrations=shown) for seed in seeds]
            print("With" if shown else "Without", steps, statistics.median(steps), flush=True)
