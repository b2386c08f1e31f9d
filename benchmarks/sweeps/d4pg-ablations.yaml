# D4PG without each of its parts in turn.
algos: [d4pg]
envs: [HalfCheetah-v5]
seeds: [0, 1, 2]
steps: 3e5
out: runs/d4pg-ablations
settings:
  eval_interval: 50_000
variants:
  default: {}
  no-distribution: {head: scalar}
  no-n-step: {n_step: 1}
  no-priorities: {priority: uniform}
