"""Which kinds of exploration cross `ogive/Chain-v0`. The arguments are seeds."""

import sys
import tempfile

import numpy as np

import ogive

ENV, STEPS = "ogive/Chain-v0", 20_000


def outcome(exploration: str, seed: int) -> tuple[bool, float]:
    """Whether training ever met the reward, and the final agent's return. The best is 11."""
    with tempfile.TemporaryDirectory() as out:
        given = {"seed": seed, "exploration": exploration, "eval_interval": 0}
        agent = ogive.Agent("qrdqn", ENV, out=out, **given).learn(STEPS)
        returns = np.loadtxt(f"{out}/monitor.csv", delimiter=",", skiprows=2, usecols=0)
    return returns.max() >= 1, ogive.evaluate(agent, ENV, 1).mean()


if __name__ == "__main__":
    seeds = [int(seed) for seed in sys.argv[1:]] or range(5)
    for exploration in ("action", "noisy", "parameter"):
        found, returns = zip(*(outcome(exploration, seed) for seed in seeds), strict=True)
        scores = "; ".join(f"{score:.2g}" for score in returns)
        print(f"| `{exploration}` | {sum(found)} of {len(found)} | {scores} |", flush=True)
