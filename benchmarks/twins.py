"""`dppo` on lost sales with `cvar:0.1`, in JAX and in NumPy by turns. Run it on a quiet machine.

python benchmarks/twins.py [SEED ...]
"""

import sys
import time

import ogive

STEPS, EPISODES = 2_000_000, 5000

for seed in map(int, sys.argv[1:] or ["0"]):
    for env in ("ogive/LostSalesJax-v0", "ogive/LostSales-v0"):
        began = time.perf_counter()
        agent = ogive.Agent("dppo", env, seed=seed, risk="cvar:0.1").learn(STEPS)
        seconds = time.perf_counter() - began
        score = ogive.evaluate(agent, "ogive/LostSales-v0", EPISODES, 1000).cvar(0.1)
        print(f"{env}, seed {seed}: CVaR {score:.1f} after {seconds:.0f} s", flush=True)
