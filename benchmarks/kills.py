"""SIGKILL a run 50 times at random moments, and compare its end with an unbroken run's.

Checkpoints are written almost without a pause, so that many kills land inside a save. A fifth of
the kills are timed from the process's start, and may land while it loads. Needs `fork`.
"""

import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ogive.agent import Agent, load
from ogive.checkpoints.file import read_checkpoint

KILLS, ENV = 50, "CartPole-v1"
RUNS = {
    "dppo": {"total_steps": 120_000},
    "qrdqn": {"total_steps": 40_000, "priority": "dual", "buffer_size": 10_000},
}
fork = multiprocessing.get_context("fork")  # the imports are shared, and no backend has started


def train(algo: str, out: Path, pause: float, learning: Any) -> None:
    if (out / "checkpoint.ogive").exists():
        agent = load(out, ENV, out=out)
    else:
        small = {"log_interval": 256, "eval_episodes": 1, "checkpoint_seconds": pause}
        agent = Agent(algo, ENV, out=out, **small, **RUNS[algo])
    agent.learn(None, lambda *_: learning.close_pipes())


def life(algo: str, out: Path, pause: float, kill: str | None) -> int | None:
    learning = fork.Semaphore(0)
    process = fork.Process(target=train, args=(algo, out, pause, learning))
    process.start()
    if kill:
        while kill == "learning" and process.is_alive() and not learning.acquire(timeout=0.1):
            pass
        time.sleep(random.uniform(0, 0.2 if kill == "learning" else 1))
        process.kill()
    process.join()
    return process.exitcode


def outcome(out: Path) -> tuple[Any, ...]:
    saved = read_checkpoint(out / "checkpoint.ogive")
    episodes = np.loadtxt(out / "monitor.csv", delimiter=",", skiprows=2, usecols=(0, 1))
    logged = np.loadtxt(out / "progress.csv", delimiter=",", skiprows=1, usecols=0)
    return saved["model"], saved["training"], episodes, logged


if __name__ == "__main__":
    random.seed(0)
    for algo in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            whole, broken, in_saves = Path(scratch, "whole"), Path(scratch, "broken"), 0
            assert life(algo, whole, 600, None) == 0
            for number in range(KILLS):
                status = life(algo, broken, 0.01, "starting" if number % 5 == 4 else "learning")
                assert status == -signal.SIGKILL, f"life {number} ended by itself, with {status}"
                in_saves += number % 5 != 4 and any(broken.glob(".*.partial-*"))
            assert life(algo, broken, 0.01, None) == 0
            np.testing.assert_equal(outcome(broken), outcome(whole))
            print(
                f"{algo}: {KILLS} kills, {in_saves} inside a save; the ends are equal", flush=True
            )
