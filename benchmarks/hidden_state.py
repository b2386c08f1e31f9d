"""Agents with and without memory, on tasks whose observations hide part of the state.

    python benchmarks/hidden_state.py run FILE cartpole dppo --seeds 0 1 2 [--set memory=null]
    python benchmarks/hidden_state.py show FILE

`run` appends a row for each seed. The POPGym tasks need the `popgym` package.
"""

import argparse
import csv
import time
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from scores import append

import ogive
from ogive.config.files import parse_assignments
from ogive.tasks.base import Task
from ogive.tasks.lost_sales import LostSales


def showing(env_id: str, columns: list[int]) -> gym.Env:
    env = gym.make(env_id)
    space = spaces.Box(env.observation_space.low[columns], env.observation_space.high[columns])
    return TransformObservation(env, lambda observation: observation[columns], space)


def popgym(name: str) -> gym.Env:
    return getattr(import_module("popgym.envs"), name)()


class SwitchingDemand(LostSales):
    """Demand is Poisson with a mean of 2 or 10, which switches with a chance of 5% a period."""

    def __init__(self) -> None:
        super().__init__(periods=40, penalty=9, most=15, cap=30)

    def reset_state(self) -> None:
        super().reset_state()
        self.rate = self.np_random.choice([2, 10])

    def apply_action(self, action: int) -> tuple[float, bool]:
        self.rate = 12 - self.rate if self.np_random.random() < 0.05 else self.rate
        return super().apply_action(action)


class Cue(Task):
    """Shows a sign at the start, and pays 1 for naming it 30 steps later, or else -1."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset_state(self) -> None:
        self._cue = self.np_random.integers(2)

    def get_observation(self) -> np.ndarray:
        return np.float32([(2 * self._cue - 1) * (self.time == 0), self.time == 30])

    def apply_action(self, action: int) -> tuple[float, bool]:
        asked = self.time == 30
        return asked * (1 if action == self._cue else -1), asked


TASKS = {
    "cartpole": (partial(showing, "CartPole-v1", [0, 2]), {"dppo": 100_000, "qrdqn": 200_000}),
    "pendulum": (partial(showing, "Pendulum-v1", [0, 1]), {"dppo": 200_000, "d4pg": 50_000}),
    "cue": (Cue, {"dppo": 100_000, "qrdqn": 100_000}),
    "demand": (SwitchingDemand, {"dppo": 400_000, "qrdqn": 200_000}),
} | {
    name: (partial(popgym, name), {"dppo": 300_000})
    for name in ("RepeatPreviousEasy", "RepeatFirstEasy", "CountRecallEasy")
}


def run(task: str, algo: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    env, steps = TASKS[task]
    settings = {"memory": "gru", "total_steps": steps[algo]} | settings
    began, episodes = time.process_time(), 2000 if task == "demand" else 100
    agent = ogive.Agent(algo, env, seed=seed, **settings).learn()
    seconds, result = time.process_time() - began, ogive.evaluate(agent, env, episodes, seed=1)
    row = {
        "steps": settings["total_steps"],
        "mean": f"{result.mean():.3f}",
        "cvar": "",
        "covered": "",
    }
    if task == "demand":
        covered = ogive.calibrate(agent, env, episodes=500, seed=2).coverage(0.9)
        row |= {"cvar": f"{result.cvar(0.1):.1f}", "covered": f"{covered:.3f}"}
    return row | {"seconds": f"{seconds:.0f}"}


def show(rows: list[dict[str, str]]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["task"], row["algo"], row["settings"], row["steps"]].append(row)
    for key, runs in sorted(groups.items()):
        columns = (", ".join(row[name] for row in runs if row[name]) for name in list(runs[0])[5:])
        print("|", " | ".join([*key, *columns]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["run", "show"])
    parser.add_argument("file", type=Path)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("algo", nargs="?", default="dppo")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    if given.command == "show":
        return show(list(csv.DictReader(given.file.read_text().splitlines())))
    for seed in given.seeds:
        row = {
            "task": given.task,
            "algo": given.algo,
            "settings": " ".join(given.set),
            "seed": seed,
        }
        append(given.file, row | run(given.task, given.algo, seed, parse_assignments(given.set)))


if __name__ == "__main__":
    main()
