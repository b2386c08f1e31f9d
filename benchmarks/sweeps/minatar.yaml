# The five heads under one Q-learner.
algos: [fqf, iqn, qrdqn, c51, dqn]
envs:
  - MinAtar/Asterix-v1
  - MinAtar/Breakout-v1
  - MinAtar/Freeway-v1
  - MinAtar/Seaquest-v1
  - MinAtar/SpaceInvaders-v1
seeds: [0, 1, 2]
steps: 5e5
out: runs/minatar
settings:
  eval_interval: 500_000
  eval_episodes: 50
