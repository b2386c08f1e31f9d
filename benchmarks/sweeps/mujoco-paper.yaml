# The DGAE paper's own method.
algos: [dppo]
envs: [Hopper-v5, Walker2d-v5]
seeds: [0, 1, 2]
steps: 1e6
out: runs/mujoco
settings:
  eval_interval: 200_000
variants:
  paper: {preset: paper}
