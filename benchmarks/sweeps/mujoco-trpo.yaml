# Distributional GAE against ordinary GAE, with TRPO.
algos: [dtrpo, trpo]
envs: [Hopper-v5, Walker2d-v5, Ant-v5]
seeds: [0, 1, 2]
steps: 1e6
out: runs/mujoco
settings:
  eval_interval: 200_000
