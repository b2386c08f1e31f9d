"""Continuous control from the logs of a half-trained agent, beside d3rlpy.

    python benchmarks/logged_control.py FILE Hopper-v5 --seeds 0 [--d3rlpy PYTHON]

Appends a row for each learner. PYTHON is that of an environment with d3rlpy and MuJoCo.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from scores import append

import ogive
from ogive.config.files import parse_assignments

STEPS, EPISODES = 300_000, 20
HALF_TRAINED, WHOLE_RUN = 300_000, 600_000
"""Steps of `dppo`."""


def recorded(env: str, seed: int) -> tuple[ogive.Agent, object]:
    """It plays with its noise, as it would have done in training."""
    agent = ogive.Agent("dppo", env, seed=seed, total_steps=WHOLE_RUN).learn(HALF_TRAINED)
    length = ogive.evaluate(agent, env, EPISODES, deterministic=False).lengths.mean()
    return agent, ogive.record(agent, env, round(STEPS / length), seed, deterministic=False)


def by_d3rlpy(python: str, algo: str, env: str, logs: object, seed: int, updates: int) -> list:
    with tempfile.TemporaryDirectory() as directory:
        cut = logs.is_last_step & logs.truncated[logs.episode_indices]
        np.savez(
            Path(directory, "logs.npz"),
            observations=logs.obs["observation"],
            actions=logs.action,
            rewards=logs.reward,
            terminals=logs.is_last_step & ~cut,
            timeouts=cut,
        )
        given = json.dumps([algo, env, seed, updates, EPISODES])
        script = Path(__file__).resolve().with_name("run_d3rlpy.py")
        said = subprocess.check_output([python, script, given], cwd=directory)
    return json.loads(said.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("env")
    parser.add_argument("--algos", nargs="*", default=["d4pg"])
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    given = parser.parse_args()
    env, updates = given.env, given.updates
    for seed in given.seeds:

        def note(learner: str, score: float, seconds: float = 0, seed: int = seed) -> None:
            which = {"env": env, "seed": seed, "updates": updates, "learner": learner}
            append(given.file, which | {"return": round(score), "cpu_seconds": round(seconds)})

        teacher, logs = recorded(env, seed)
        note("logged", logs.returns.mean())
        note("logged, without noise", ogive.evaluate(teacher, env, EPISODES, 1000).mean())
        for algo in given.algos:
            began, settings = time.process_time(), parse_assignments(given.set)
            agent = ogive.Agent(algo, logs, seed=seed, **settings).learn(updates)
            seconds = time.process_time() - began
            note(algo, ogive.evaluate(agent, env, EPISODES, 1000).mean(), seconds)
        for algo in ("TD3PlusBC", "IQL") if given.d3rlpy else ():
            note(algo, *by_d3rlpy(given.d3rlpy, algo, env, logs, seed, updates))


if __name__ == "__main__":
    main()
