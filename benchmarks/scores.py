"""Train agents, and append a row for each run to a CSV file.

    python benchmarks/scores.py dppo Hopper-v5 1e6 --results benchmarks/results/policy_gradient.csv

A score is the final agent's mean over fresh episodes, and minutes are the CPU's.
Tune on seeds from 100 up, and report seeds from 0 up.
"""

import argparse
import csv
import subprocess
import time
from pathlib import Path
from typing import Any

import ogive
from ogive.config.files import parse_assignments


def run(
    algo: str, env: str, steps: int, seed: int, episodes: int, settings: dict[str, Any]
) -> dict[str, Any]:
    evaluations = []

    def report(agent: ogive.Agent, metrics: dict[str, float]) -> None:
        if "eval/mean_reward" in metrics:
            evaluations.append(metrics["eval/mean_reward"])
            minutes = (time.process_time() - began) / 60
            print(f"{agent.steps:>9,} steps {minutes:5.1f} min {evaluations[-1]:9.1f}", flush=True)

    began = time.process_time()
    agent = ogive.Agent(algo, env, seed=seed, **{"eval_interval": steps // 10, **settings})
    agent.learn(steps, report)
    minutes = (time.process_time() - began) / 60
    deterministic = agent.config.eval_deterministic
    score = ogive.evaluate(agent, env, episodes, 1000 + seed, deterministic=deterministic).mean()
    best = f"{max(evaluations):.1f}" if evaluations else ""
    return {"return": f"{score:.1f}", "best_return": best, "minutes": f"{minutes:.2f}"}


def append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo")
    parser.add_argument("env")
    parser.add_argument("steps", type=lambda text: int(float(text)))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--variant", default="default", help="A name for the settings.")
    parser.add_argument("--results", type=Path)
    given = parser.parse_args()
    git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    commit = subprocess.check_output(git, text=True).strip()
    for seed in given.seeds:
        row = {"algo": given.algo, "env": given.env, "variant": given.variant, "seed": seed}
        scores = run(
            given.algo, given.env, given.steps, seed, given.episodes, parse_assignments(given.set)
        )
        row |= {"steps": given.steps, **scores, "commit": commit}
        print(*row.values(), sep=",", flush=True)
        if given.results:
            append(given.results, row)


if __name__ == "__main__":
    main()
