"""The four priority modes on four tasks.

    python benchmarks/priority_ablation.py run FILE --seeds 0 1 2 3 4
    python benchmarks/priority_ablation.py show FILE

`run` appends a row for each run. A run's score is the mean of its ten evaluations, which rewards
learning early, and its cost is processor time outside evaluation, after compilation.
"""

import argparse
import csv
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from scores import append
from tables import half_width, number, table, with_hundredths

import ogive
from ogive.config.files import parse_assignments
from ogive.experiments.reports.statistics import Scores, estimate_improvement

MODES = ("uniform", "sampling", "learning", "dual")
TASKS = {
    "CartPole-v1": ("qrdqn", 30_000),
    "Pendulum-v1": ("d4pg", 8_000),
    "MinAtar/Breakout-v1": ("qrdqn", 80_000),
    "MinAtar/SpaceInvaders-v1": ("qrdqn", 80_000),
}


def run(env: str, mode: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    algo, steps = TASKS[env]
    settings = {"forecast_share": 0} | settings
    agent = ogive.Agent(algo, env, seed=seed, priority=mode, total_steps=steps, **settings)
    returns, seconds = [], []
    for tenth in range(1, 11):
        began = time.process_time()
        agent.learn(tenth * steps // 10 - agent.steps)
        seconds.append(time.process_time() - began)
        returns.append(ogive.evaluate(agent, env, 10, 1000 * seed + tenth).mean())
    return {
        "score": f"{np.mean(returns):.2f}",
        "return": f"{returns[-1]:.1f}",
        "seconds": f"{10 * np.median(seconds):.1f}",
    }


def show(rows: list[dict[str, str]]) -> None:
    """For each set of settings, each task's scores and the chance that `dual` beats a mode."""
    runs: dict[str, dict[str, dict[str, list[float]]]] = {}
    for row in rows:
        tasks = runs.setdefault(row["settings"], {}).setdefault(row["mode"], {})
        tasks.setdefault(row["env"], []).append(float(row["score"]))
    for settings, modes in runs.items():
        scores = {
            mode: [np.array(each) for each in tasks.values()] for mode, tasks in modes.items()
        }
        body = [
            [f"`{mode}`", *map(with_half_width, each), chance_of_dual(scores["dual"], each)]
            for mode, each in scores.items()
        ]
        print(settings, table(["Mode", *modes["dual"], "Chance that `dual` wins"], body), sep="\n")


def with_half_width(scores: Float[np.ndarray, "seeds"]) -> str:
    return f"{number(scores.mean())} ± {number(half_width(scores))}"


def chance_of_dual(dual: Scores, other: Scores) -> str:
    return "" if dual is other else with_hundredths(estimate_improvement(dual, other))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["run", "show"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--envs", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    if given.command == "show":
        return show(list(csv.DictReader(given.file.read_text().splitlines())))
    for env, seed, mode in itertools.product(given.envs, given.seeds, given.modes):
        row = {"env": env, "mode": mode, "settings": " ".join(given.set), "seed": seed}
        append(given.file, row | run(env, mode, seed, parse_assignments(given.set)))


if __name__ == "__main__":
    main()
