"""Default agents' forecasts and critics, checked on fresh episodes.

python benchmarks/calibration.py [--cases "dppo Hopper-v5" ...] [--seeds 0 1 2] [--pictures DIR]

Adds a row for each run to results/calibration, and prints the table of docs/calibration.md.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np

import ogive
from ogive.evaluation.episodes import get_predictor

CASES = {
    "qrdqn LunarLander-v3": 300_000,
    "fqf LunarLander-v3": 300_000,
    "dppo LunarLander-v3": 500_000,
    "d4pg Pendulum-v1": 30_000,
    "dppo Hopper-v5": 1_000_000,
    "dppo Acrobot-v1": 100_000,
    "c51 MinAtar/Breakout-v1": 500_000,
    "qrdqn FrozenLake-v1": 60_000,
}
EPISODES, SEED = 200, 1000
RESULTS = Path(__file__).parent / "results" / "calibration" / "runs.csv"


def score(agent: ogive.Agent) -> float:
    return ogive.evaluate(agent, agent.config.env, 100, SEED).mean()


def measure(agent: ogive.Agent, picture: Path | None = None) -> dict[str, Any]:
    env, critic = agent.config.env, get_predictor(agent).without_forecast()
    check = ogive.calibrate(agent, env, EPISODES, SEED)
    if picture:
        check.plot().savefig(picture, dpi=80)
    row = {"case": f"{agent.config.algo} {env}", "seed": agent.config.seed, "score": score(agent)}
    row |= {"coverage": check.coverage(0.9), "below": np.mean(check.pit < 0.05)}
    row["crps"] = check.crps()
    row["critic_crps"] = ogive.calibrate(critic, env, EPISODES, SEED, deterministic=True).crps()
    starts = check.realised[check._predictions.time == 0]
    resampled = ogive.Distribution(np.random.default_rng(0).choice(starts, (4000, EPISODES)))
    for name, spec in (("mean", "mean"), ("cvar", "cvar:0.1")):
        low, high = np.quantile(resampled.risk(spec), [0.005, 0.995])
        row |= {name: check.risk(spec).predicted, f"{name}_low": low, f"{name}_high": high}
    return row


def record(row: dict[str, Any], file: Path = RESULTS) -> None:
    with file.open("a", newline="") as lines:
        writer = csv.DictWriter(lines, row, lineterminator="\n")
        if not lines.tell():
            writer.writeheader()
        writer.writerow({k: v if isinstance(v, str) else f"{v:.6g}" for k, v in row.items()})


def table_row(case: str, rows: list[dict[str, str]]) -> str:
    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in rows], float)

    def spanned(values: np.ndarray, form: str) -> str:
        return f"{values.min():{form}} to {values.max():{form}}"

    (algo, env), inside = case.split(), []
    for name in ("mean", "cvar"):
        held = (column(f"{name}_low") <= column(name)) & (column(name) <= column(f"{name}_high"))
        inside.append(f"{held.sum()} of {len(held)}")
    cells = [f"`{algo}`, {env}, {CASES[case] // 1000:,}k"]
    cells += [f"{spanned(100 * column(name), '.1f')}%" for name in ("coverage", "below")]
    cells += [spanned(column("crps") / column("critic_crps"), ".2f"), *inside]
    scores = (column(name).mean() for name in ("score", "score_without"))
    cells.append(", ".join(f"{x:,.0f}" if abs(x) > 10 else f"{x:.2f}" for x in scores))
    return f"| {' | '.join(cells)} |".replace(" -", " −")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=CASES, choices=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--pictures", type=Path)
    given = parser.parse_args()
    for case in given.cases:
        for seed in given.seeds:
            agent, without = (
                ogive.Agent(*case.split(), seed=seed, **share).learn(CASES[case])
                for share in ({}, {"forecast_share": 0})
            )
            picture = given.pictures and given.pictures / f"{case.replace('/', ' ')} {seed}.png"
            record(measure(agent, picture) | {"score_without": score(without)})
    with RESULTS.open(newline="") as lines:
        latest = {(row["case"], row["seed"]): row for row in csv.DictReader(lines)}
    for case in CASES:
        if rows := [row for row in latest.values() if row["case"] == case]:
            print(table_row(case, rows))
