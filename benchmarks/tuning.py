"""What a search gains where the defaults are poor, and where they are good.

    python benchmarks/tuning.py poor good

Both the winner and the defaults are then trained again, on seeds that the study never saw.
"""

import sys
import tempfile

import numpy as np

import ogive

TASKS = {
    "poor": ("gymnax/Pendulum-v1", 25_000),  # too few steps for the usual rates and horizon
    "good": ("gymnax/Pendulum-v1", 60_000),
}
HELD = {"rollout_steps": 64, "n_epochs": 10, "forecast_share": 0}
"""So that all trials share one compilation."""


def fresh(env: str, steps: int, settings: dict) -> str:
    agents = (ogive.Agent("dppo", env, **settings | {"seed": seed}) for seed in range(50, 55))
    scores = [ogive.evaluate(x.learn(steps), env, 500, x.config.seed).mean() for x in agents]
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1) / len(scores) ** 0.5:.1f}"


if __name__ == "__main__":
    for env, steps in map(TASKS.get, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as out:
            study = ogive.tune("dppo", env, steps=steps, trials=30, seed=0, out=out, **HELD)
        print(env, study.best)
        print(f"Defaults: reported {study.default_score!r}, afresh {fresh(env, steps, HELD)}")
        print(f"Winner: reported {study.score!r}, afresh {fresh(env, steps, study.best)}")
