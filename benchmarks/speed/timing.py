"""Each timed agent is a process of its own, which trains for one repeat whenever it is asked.

Both ends are here, and need only the standard library, since peers run in another environment.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MARK = "repeat:"
EPISODES = 20


def specification() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def report(**figures: Any) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(MARK, json.dumps(figures | {"megabytes": megabytes}), flush=True)


def serve(train: Callable[[int], int]) -> None:
    """`train` takes that many more steps, and says how many it has taken in all."""
    given = specification()
    done, rounds = train(given["warm_up"]), 1
    report()
    for line in sys.stdin:
        began, before = time.perf_counter(), done
        done = train(rounds * given["round"])
        rate = (done - before) / (time.perf_counter() - began)
        rounds = max(round(rate * float(line) / given["round"]), 1)
        report(rate=rate)


def predicting(agent: Any, observation: Any) -> Callable[[int], int]:
    """In place of `train`: a step is one call of `predict`."""
    calls = 0

    def predict(count: int) -> int:
        nonlocal calls
        for _ in range(count):
            agent.predict(observation, deterministic=True)
        calls += count
        return calls

    return predict


def finish_at(scores: list[float], steps: int) -> None:
    """Report, once the latest training episodes have reached the score on average."""
    if len(scores) >= EPISODES and sum(scores[-EPISODES:]) / EPISODES >= specification()["score"]:
        report(steps=steps)
        sys.exit()


class Runner:
    start_up: float
    trial: float

    def __init__(self, python: str, script: str, given: dict[str, Any], threads: int = 0) -> None:
        source = {"PYTHONPATH": given["source"]} if given.get("source") else {}
        limits = dict.fromkeys(["OMP_NUM_THREADS", "NPROC"] if threads else [], str(threads))
        self.threads, self.began = threads, time.perf_counter()
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name(script), json.dumps(given)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | limits | source | {"PYTHONWARNINGS": "ignore"},
        )

    def answer(self) -> dict[str, Any]:
        """The next report, with the seconds since the process was launched."""
        for line in self.process.stdout:
            if line.startswith(MARK):
                seconds = time.perf_counter() - self.began
                return json.loads(line.removeprefix(MARK)) | {"seconds": seconds}
        raise RuntimeError(f"{self.process.args} ended without an answer")

    def measure(self, seconds: float) -> dict[str, Any]:
        """The repeat after this one lasts about `seconds`. The first is one round."""
        print(seconds, file=self.process.stdin, flush=True)
        return self.answer()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
