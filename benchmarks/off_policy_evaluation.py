"""Off-policy evaluation against true values, and its cost on large logs.

    python benchmarks/off_policy_evaluation.py accuracy FILE [--seeds 0 56] [--fqe PYTHON]
    python benchmarks/off_policy_evaluation.py speed 200000 2000000

`accuracy` appends a row for each problem that FILE lacks, then prints a summary. It skips the fit
of the state-conditional ensemble, which does not affect `forecast.start`. With `--fqe`, it runs
d3rlpy's FQE instead, in that interpreter. Tune on seeds from 100 up, and report seeds from 0 up.
"""

import argparse
import csv
import dataclasses
import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from off_policy_problems import ALPHA, Inventory, Problem, make_problem
from scores import append

import ogive
from ogive.forecasting.off_policy import OffPolicyEvaluation

STATISTICS = ("mean", "cvar")


def evaluate_problem(problem: Problem) -> dict[str, Any]:
    logs, began = problem.make_logs(), time.process_time()
    row = {f"{name}{end}": "" for name in STATISTICS for end in ("", "_low", "_high")}
    try:
        start = OffPolicyEvaluation(problem.make_policy(), logs, seed=problem.seed).start
        for name, value in zip(STATISTICS, (start.mean(), start.cvar(ALPHA)), strict=True):
            row |= {name: value, f"{name}_low": value.low, f"{name}_high": value.high}
    except ogive.OgiveError as error:
        print(f"Problem {problem.seed}: {error}")
    return row | {"cpu_seconds": round(time.process_time() - began, 1)}


def evaluate_with_fqe(problem: Problem, python: str) -> dict[str, Any]:
    """FQE gets standardized observations with the step number, and the target's actions."""
    logs, rng = problem.make_logs(), np.random.default_rng(problem.seed)
    observation = logs.obs["observation"]
    target_actions = problem.act(observation, rng, explores=problem.target != "other")
    if observation.ndim == 1:
        observation = np.eye(problem.state_count)[observation]
    # With an irrelevant step number, FQE diverges at a discount of 1.
    reaches_horizon = (1 - problem.termination_probability) ** problem.horizon > 1e-3
    features = np.column_stack([observation, logs.step_indices * reaches_horizon])
    is_censored = logs.truncated & (logs.lengths < problem.horizon)
    with tempfile.TemporaryDirectory() as directory:
        np.savez(
            Path(directory, "logs.npz"),
            observations=(features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6),
            actions=logs.action,
            target_actions=target_actions,
            rewards=logs.reward,
            terminals=logs.is_last_step & ~is_censored[logs.episode_indices],
            timeouts=logs.is_last_step & is_censored[logs.episode_indices],
        )
        command = [python, Path(__file__).with_name("run_d3rlpy_fqe.py").absolute()]
        output = subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_accuracy(path: Path, seeds: range, fqe_python: str | None) -> None:
    finished = {int(row["seed"]) for row in read_rows(path)}
    for problem in map(make_problem, (seed for seed in seeds if seed not in finished)):
        if fqe_python and problem.episodes < 5000:
            continue
        row = {"family": type(problem).__name__, "is_exact": problem.is_exact}
        row |= dataclasses.asdict(problem)
        row |= dict(zip(("true_mean", "true_cvar", "true_std"), problem.solve(), strict=True))
        row |= evaluate_with_fqe(problem, fqe_python) if fqe_python else evaluate_problem(problem)
        append(path, {k: f"{x:.6g}" if isinstance(x, float) else x for k, x in row.items()})
    print_summary(read_rows(path))


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def print_summary(rows: list[dict[str, str]]) -> None:
    """Errors and half-widths are medians, in standard deviations of the true return."""
    large = [row for row in rows if row["episodes"] == "5000"]
    subsets = {
        "All": rows,
        "Exactly solved": [row for row in rows if row["is_exact"] == "True"],
        "100 or 500 episodes": [row for row in rows if row not in large],
        "5,000, logging policy": [row for row in large if row["target"] != "other"],
        "5,000, another policy": [row for row in large if row["target"] == "other"],
    }
    for label, subset in subsets.items():
        if not (answered := [row for row in subset if row["mean"]]):
            continue
        cells = [label, f"{len(answered)} of {len(subset)} answered"]
        for name in (name for name in STATISTICS if name in answered[0]):
            columns = (name, f"true_{name}", "true_std", f"{name}_low", f"{name}_high")
            table = [[row.get(column, "nan") for column in columns] for row in answered]
            value, truth, std, low, high = np.array(table, float).T
            cells.append(f"{name}: error {np.median(np.abs(value - truth) / std):.1%}")
            if np.isfinite(low).all():
                cells[-1] += f", half-width {np.median((high - low) / 2 / std):.1%}"
                cells[-1] += f", covered {np.sum((low <= truth) & (truth <= high))}"
        print(" | ".join(cells))


def measure_speed(row_count: int) -> None:
    """A whole `ogive.forecast` on 30 columns, of a policy that is called once for each row."""
    problem = Inventory(0, row_count // 20, 20, 0, 0, True, 0.01, 0.5, 28, "other")
    problem.initialize(np.random.default_rng(0))
    logs, policy = problem.make_logs(), problem.make_policy()
    wall, cpu = time.perf_counter(), time.process_time()
    start = ogive.forecast(policy, logs).start
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{logs.steps:,} rows: {wall:.0f} s, {cpu:.0f} CPU s, mean {start.mean()!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    accuracy = commands.add_parser("accuracy")
    accuracy.add_argument("file", type=Path)
    accuracy.add_argument("--seeds", type=int, nargs=2, default=(0, 56), metavar=("START", "STOP"))
    accuracy.add_argument("--fqe", metavar="PYTHON", help="An interpreter that has d3rlpy.")
    commands.add_parser("speed").add_argument("rows", type=int, nargs="+")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Too few episodes")
    if arguments.command == "accuracy":
        return measure_accuracy(arguments.file, range(*arguments.seeds), arguments.fqe)
    for row_count in arguments.rows:
        measure_speed(row_count)


if __name__ == "__main__":
    main()
