# Distributional GAE against ordinary GAE, with A2C.
algos: [da2c, a2c]
envs: [Hopper-v5, Walker2d-v5]
seeds: [0, 1, 2]
steps: 1e6
out: runs/mujoco
settings:
  adaptive_lambda: true  # as measured; it has no effect on the scalar head
  eval_interval: 200_000
