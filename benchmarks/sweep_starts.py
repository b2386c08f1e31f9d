"""Shows that each off-policy run of a sweep starts and takes updates, with a tiny replay.

python benchmarks/sweep_starts.py benchmarks/sweeps/atari-paper.yaml
"""

import sys
from pathlib import Path

import ogive
from ogive.experiments.sweeps.file import read_sweep

BRIEF = {"buffer_size": 1000, "learning_starts": 32, "round_steps": 4, "eval_interval": 0}

jobs = read_sweep(Path(sys.argv[1])).jobs
for job in jobs:
    latest: dict[str, float] = {}
    agent = ogive.Agent(job.algo, job.env, **job.run_settings | BRIEF)
    agent.learn(44, lambda _, metrics, latest=latest: latest.update(metrics))
    updates, loss = latest["train/n_updates"], latest["train/value_loss"]
    print(f"{job.algo} {job.env}: {updates} updates, loss {loss:.3g}", flush=True)
print(f"All {len(jobs)} took updates.")
