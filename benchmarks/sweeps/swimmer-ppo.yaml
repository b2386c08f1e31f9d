# As mujoco-ppo.yaml, with the long horizon that Swimmer needs.
algos: [dppo, ppo]
envs: [Swimmer-v5]
seeds: [0, 1, 2, 3, 4]
steps: 5e5
out: runs/mujoco
settings:
  gamma: 0.99995
  adaptive_lambda: true  # as measured; it has no effect on the scalar head
  eval_interval: 100_000
