"""Learning and forecasting from logs, checked in the simulator that made them.

    python benchmarks/from_logs.py run FILE sales --seeds 0 1 2 [--set risk=cvar:0.1]
    python benchmarks/from_logs.py read 10_000_000

`run` appends a row for each policy and seed. `sepsis` needs the `icu-sepsis` package.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import polars as pl
import psutil
from scores import append
from tail_answers import order_up_to

import ogive
from ogive.config.files import parse_assignments

SALES, SEPSIS = "ogive/LostSales-v0", "Sepsis/ICU-Sepsis-v2"
EPISODES = 4000
ENDED = slice(713, None)
"""ICU-Sepsis's states of death, of survival, and after either."""


def poor_rule(observation: Any) -> int:
    """Orders up to 12, where 17 is best, and at random one time in five."""
    return np.random.randint(16) if np.random.random() < 0.2 else order_up_to(12)(observation)


def clinicians() -> Callable[[Any], int]:
    import_module("icu_sepsis")
    chances = gym.make(SEPSIS).unwrapped.expert_policy
    return lambda state: np.random.choice(chances.shape[1], p=chances[state] / chances[state].sum())


def survival(policy: Any = None) -> float:
    """Exactly, from the simulator's own tables. Without a policy, the clinicians'."""
    env = gym.make(SEPSIS).unwrapped
    chances, tables = env.expert_policy, env.dynamics
    if policy:
        chosen, _ = policy.predict(np.arange(len(chances)), deterministic=True)
        chances = np.eye(chances.shape[1])[chosen]
    moves = np.einsum("sa,sat->st", chances, tables["tx_mat"])
    paid = np.einsum("sa,sat,sat->s", chances, tables["tx_mat"], tables["r_mat"])
    moves[ENDED], paid[ENDED] = 0, 0
    return float(tables["d_0"] @ np.linalg.solve(np.eye(len(moves)) - moves, paid))


def checked(policy: Any, env: str, logs: Any, seed: int, *, forecast: bool) -> dict[str, str]:
    played = ogive.evaluate(policy, env, EPISODES, 1000 + seed)
    row = {"mean": f"{played.mean():.4g}", "cvar": f"{played.cvar(0.1):.4g}"}
    if env == SEPSIS:
        row["mean"] = f"{survival(policy):.4f}"
    if not forecast:
        return row | {"forecast_mean": "", "forecast_cvar": ""}
    try:
        start = ogive.forecast(policy, logs, seed=seed).start
    except ogive.OgiveError as error:
        return row | {"forecast_mean": str(error).partition(" of its")[0], "forecast_cvar": ""}
    return row | {"forecast_mean": repr(start.mean()), "forecast_cvar": repr(start.cvar(0.1))}


def run(task: str, seed: int, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    env, rule, episodes = (
        (SALES, poor_rule, 2000) if task == "sales" else (SEPSIS, clinicians(), 10_000)
    )
    logs = ogive.record(rule, env, episodes, seed)
    policies = {"learned": ogive.Agent("qrdqn", logs, seed=seed, **settings).learn(steps)}
    if task == "sales" and not settings:
        policies |= {"logging rule": rule, "always the most": lambda _: 15}
    return {
        name: checked(each, env, logs, seed, forecast="risk" not in settings)
        for name, each in policies.items()
    }


def read(rows: int) -> None:
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        (path := Path(directory, "logs.csv")).open("wb") as file,
    ):
        for start in range(0, rows, 100_000):
            index = np.arange(start, start + 100_000)
            part = {
                "week": index // 20,
                "stock": rng.integers(30, size=len(index)),
                "day": index % 20,
            }
            part |= {
                "order": rng.integers(16, size=len(index)),
                "profit": rng.random(len(index)).round(2),
            }
            pl.DataFrame(part).write_csv(file, include_header=not start)
        file.flush()
        began, before = time.process_time(), psutil.Process().memory_info().rss
        names = {"action": "order", "reward": "profit", "episode": "week"}
        logs = ogive.read_logs(path, observation=["stock", "day"], **names)
        peak = import_module("resource").getrusage(0).ru_maxrss * 1024 - before
        print(f"{logs} in {time.process_time() - began:.0f} s, with {peak / rows:.0f} bytes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["run", "read"])
    parser.add_argument("file", help="For `read`, the number of rows.")
    parser.add_argument("task", nargs="?", choices=["sales", "sepsis"], default="sales")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    if given.command == "read":
        return read(int(given.file))
    for seed in given.seeds:
        for policy, row in run(given.task, seed, given.steps, parse_assignments(given.set)).items():
            which = {"task": given.task, "settings": " ".join(given.set), "seed": seed}
            append(Path(given.file), which | {"steps": given.steps, "policy": policy} | row)


if __name__ == "__main__":
    main()
