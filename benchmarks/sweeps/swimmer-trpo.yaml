# As mujoco-trpo.yaml, with the long horizon that Swimmer needs.
algos: [dtrpo, trpo]
envs: [Swimmer-v5]
seeds: [0, 1, 2]
steps: 1e6
out: runs/mujoco
settings:
  gamma: 0.99995
  eval_interval: 200_000
