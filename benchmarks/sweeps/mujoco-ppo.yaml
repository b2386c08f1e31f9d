# Distributional GAE against ordinary GAE, with PPO.
algos: [dppo, ppo]
envs: [Hopper-v5, Walker2d-v5, Ant-v5]
seeds: [0, 1, 2, 3, 4]
steps: 5e5
out: runs/mujoco
settings:
  adaptive_lambda: true  # as measured; it has no effect on the scalar head
  eval_interval: 100_000
