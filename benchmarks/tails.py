"""Default agents on the tail problems. Each run adds its rows to results/tails/runs.csv.

python benchmarks/tails.py [CASE ...] [--seeds 0 1 2] [--save DIRECTORY]
python benchmarks/tails.py --table
"""

import argparse
import csv
import itertools
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from tail_answers import EPISODES, SEED

import ogive

RESULTS = Path(__file__).parent / "results" / "tails" / "runs.csv"
COLUMNS = "case seed steps measure score low high forecast cpu_minutes commit".split()  # noqa: SIM905
LONG_EPISODES, PERIODS = 50, 20_000
"""An endless shop is scored on these, so that its empty start counts for next to nothing."""


class Case(NamedTuple):
    task: str
    algo: str
    steps: int
    measures: tuple[str, ...]
    """It is trained for the first, and scored on each."""
    arguments: dict[str, Any] = {}  # noqa: RUF012


def cases() -> Iterator[tuple[str, Case]]:
    for algo, steps in (("dppo", 2_000_000), ("qrdqn", 300_000)):
        for measures in (("mean",), ("cvar:0.1", "cvar:0.05", "cvar:0.3", "mean"), ("cvar:0.05",)):
            yield f"sales-{algo}-{measures[0]}", Case("LostSales", algo, steps, measures)
    for penalty, lead in itertools.product((9, 39), (2, 4)):
        shop = {"periods": None, "penalty": penalty, "lead": lead}
        yield f"zipkin-dppo-{penalty}-{lead}", Case("LostSales", "dppo", 2_000_000, ("mean",), shop)
    for algo, cost in itertools.product(("dppo", "d4pg"), (0.02, 0.01, 0.005)):
        steps = 1_000_000 if algo == "dppo" else 300_000 if cost == 0.02 else 100_000
        yield (
            f"hedge-{algo}-{cost}",
            Case("GammaHedge", algo, steps, ("cvar:0.05",), {"cost": cost}),
        )
    yield "liquidation-dppo", Case("Liquidation", "dppo", 1_000_000, ("cvar:0.05",))
    yield "cliff-dppo", Case("SlipperyCliff", "dppo", 200_000, ("cvar:0.1",))
    yield "battery-dppo", Case("Battery", "dppo", 200_000, ("cvar:0.1",))
    yield "battery-d4pg", Case("Battery", "d4pg", 60_000, ("cvar:0.1",))


CASES = dict(cases())


def run(name: str, seed: int, directory: Path | None) -> Iterator[tuple[Any, ...]]:
    task, algo, steps, measures, arguments = CASES[name]
    env, endless, began = f"ogive/{task}-v0", "periods" in arguments, time.process_time()
    commit = subprocess.getoutput("git rev-parse --short HEAD")
    if measures[0] == "mean":
        settings: dict[str, Any] = {} if endless else {"gamma": 1}
    else:
        settings = {"risk": measures[0]}
    agent = ogive.Agent(algo, env, seed=seed, env_kwargs=arguments, **settings).learn(steps)
    minutes = f"{(time.process_time() - began) / 60:.1f}"
    if directory:
        agent.save(directory / f"{name}-{seed}.ogive")
    for measure in measures:
        if endless:
            longer = arguments | {"time_limit": PERIODS}
            result = ogive.evaluate(agent, env, LONG_EPISODES, SEED, env_kwargs=longer)
            forecast, unit = "", PERIODS
        else:
            result = ogive.evaluate(agent, env, EPISODES, SEED, risk=measure)
            other = None if measure == measures[0] else measure
            start, _ = agent.wrap(gym.make(env, **arguments), risk=other).reset(seed=SEED)
            forecast, unit = f"{agent.return_distribution(start).risk(measure):.5g}", 1
        score = result.risk(measure)
        figures = (f"{each / unit:.5g}" for each in (score, score.low, score.high))
        yield name, seed, steps, measure, *figures, forecast, minutes, commit


def table() -> None:
    """For each case and measure: the seeds' scores, and how far off each one's forecast was."""
    every = csv.DictReader(RESULTS.read_text().splitlines())
    latest = {(row["seed"], row["case"], row["measure"]): row for row in every}
    rows = [latest[key] for key in sorted(latest)]
    for name, case in CASES.items():
        for measure in case.measures:
            own = [row for row in rows if (row["case"], row["measure"]) == (name, measure)]
            ratios = [
                float(row["forecast"]) / float(row["score"]) for row in own if row["forecast"]
            ]
            scores = "; ".join(row["score"] for row in own)
            print(name, measure, scores, "; ".join(f"{r - 1:+.1%}" for r in ratios), sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--save", type=Path, help="a directory for the agents")
    parser.add_argument("--table", action="store_true", help="print the rows so far")
    given = parser.parse_args()
    RESULTS.parent.mkdir(exist_ok=True)
    for name, seed in itertools.product(() if given.table else given.cases, given.seeds):
        new = list(run(name, seed, given.save))
        with RESULTS.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS] * (not file.tell()) + new)
    table()
