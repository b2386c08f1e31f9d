"""Copy the finished runs of sweeps into `benchmarks/results`.

    python benchmarks/record.py runs/mujoco

A run gets a row of scores, and its training return at each twentieth of its steps. Running it again
replaces those. Seeds from 100 up are for tuning, and their rows are kept apart.
"""

import argparse
import csv
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from ogive.config.algorithms import ALGORITHMS
from ogive.experiments.reports.log import TRAINING, read_log
from ogive.experiments.sweeps.job import RECORD, Result, read_record

RESULTS = Path(__file__).parent / "results"
CURVES = RESULTS / "curves"
KEY = ("algo", "env", "variant", "seed", "steps")
FIRST_TUNING_SEED = 100
POINTS = 20


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def put(path: Path, row: dict[str, Any], key: tuple[str, ...] = KEY) -> None:
    """Add a row, in place of any with the same key."""
    rows = {tuple(str(each[name]) for name in key): each for each in [*read_rows(path), row]}
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[each] for each in sorted(rows))


def record(directory: Path, result: Result, commit: str) -> None:
    name = f"{ALGORITHMS[result.algo].family.name.replace('-', '_')}.csv"
    run = {column: getattr(result, column) for column in KEY}
    best = "" if result.best_return is None else f"{result.best_return:.5g}"
    scores = {"return": f"{result.score:.5g}", "best_return": best}
    row = run | scores | {"minutes": f"{result.minutes:.2f}", "commit": commit}
    if result.seed >= FIRST_TUNING_SEED:
        return put(RESULTS / "tuning" / name, row, (*KEY, "commit"))
    put(RESULTS / name, row)
    steps, _, returns = read_log(directory).get_curve(TRAINING)
    curve = np.interp(np.linspace(0, result.steps, POINTS + 1)[1:], steps, returns)
    put(CURVES / name, run | {"curve": " ".join(f"{y:.1f}" for y in curve)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outs", nargs="+", type=Path, help="Directories that sweeps wrote.")
    parser.add_argument("--commit", help="The one that trained them. Unset, the present one.")
    given = parser.parse_args()
    git = ["git", "-C", str(RESULTS), "rev-parse", "--short", given.commit or "HEAD"]
    commit = subprocess.check_output(git, text=True).strip()
    for out in given.outs:
        for path in out.glob(f"*/*/*/seed-*/{RECORD}"):
            found = read_record(path.parent)
            for result in filter(None, [*found.earlier, found.result]):
                record(path.parent, result, commit)


if __name__ == "__main__":
    main()
