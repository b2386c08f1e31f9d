"""Seconds from launching Python to a score, with each side's own recommended settings.

    python benchmarks/speed/to_score.py [TASK ...]

Each task begins with an empty compilation cache, and with `--cold` each seed does. A peer's run
is stopped at `--cutoff` times Ogive's median, or at the median of a faster peer.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from peers import DEFAULT_PEERS_DIRECTORY, peers_python
from timing import Runner


class Task(NamedTuple):
    score: float
    algo: str
    steps: int
    peers: list[str]


TASKS = {
    "CartPole-v1": Task(475, "dppo", 100_000, ["stable_baselines3.PPO"]),
    "Pendulum-v1": Task(-200, "d4pg", 20_000, ["sbx.SAC", "stable_baselines3.SAC"]),
    "LunarLander-v3": Task(
        200, "qrdqn", 300_000, ["stable_baselines3.PPO", "stable_baselines3.DQN"]
    ),
    "Hopper-v5": Task(2400, "dppo", 1_000_000, ["sb3_contrib.TRPO"]),
    "HalfCheetah-v5": Task(8000, "xqc", 250_000, ["sbx.SAC", "sbx.TQC", "sbx.CrossQ"]),
}


def timed(python: str, script: str, given: dict[str, Any], most: float) -> tuple[float, str]:
    runner = Runner(python, script, given, threads=int(script == "run_sb3.py"))
    timer = threading.Timer(min(most, threading.TIMEOUT_MAX), runner.process.kill)
    timer.start()
    try:
        answer = runner.answer()
        return answer["seconds"], f"{answer['seconds']:.0f} ({answer['steps'] / 1000:,.0f}k)"
    except RuntimeError:
        if runner.process.wait() > 0:
            raise
        return math.inf, f"over {most:.0f}" if runner.process.returncode else "not in budget"
    finally:
        timer.cancel()
        runner.close()


def median_time(
    python: str, script: str, given: dict[str, Any], seeds: list[int], most: float = math.inf
) -> float:
    """Once most of the seeds have not reached the score, the rest are left out."""
    times, cells = [], []
    for seed in seeds:
        if times.count(math.inf) <= len(seeds) / 2:
            seconds, cell = timed(python, script, given | {"settings": {"seed": seed}}, most)
            if given["cold"]:
                shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "ogive"), ignore_errors=True)
            times, cells = [*times, seconds], [*cells, cell]
    middle = f"{median(times):.0f}" if median(times) < math.inf else ""
    print(
        "|", given["env"], "|", given["algo"], "|", "; ".join(cells), "|", middle, "|", flush=True
    )
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--peers", type=Path, default=DEFAULT_PEERS_DIRECTORY, help="Their environment."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cutoff", type=float, default=3)
    parser.add_argument("--cold", action="store_true", help="Empty the cache for each seed.")
    options = parser.parse_args()
    python = peers_python(options.peers)
    print("| Task | Agent | Seconds of each seed (steps) | Median |\n|---|---|---|---|")
    for env in options.tasks or TASKS:
        task = TASKS[env]
        given = {"env": env, "score": task.score, "steps": task.steps, "algo": task.algo}
        given["cold"] = options.cold
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            ours = median_time(sys.executable, "run_ogive.py", given, options.seeds)
            most = options.cutoff * ours
            for peer in task.peers:
                theirs = median_time(
                    python, "run_sb3.py", given | {"algo": peer}, options.seeds, most
                )
                most = min(most, theirs)


if __name__ == "__main__":
    main()
