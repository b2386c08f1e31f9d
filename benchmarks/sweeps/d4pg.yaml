# The tasks of DI-engine's D4PG benchmark.
algos: [d4pg]
envs: [HalfCheetah-v5, Walker2d-v5, Hopper-v5]
seeds: [0, 1, 2]
steps: 1e6
out: runs/d4pg
settings:
  eval_interval: 50_000
