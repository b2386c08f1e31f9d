# A fiftieth of the published experiment's frames, with the ids' own sticky actions.
algos: [fqf]
envs: [ALE/Seaquest-v5, ALE/Qbert-v5, ALE/Breakout-v5, ALE/Boxing-v5, ALE/Freeway-v5, ALE/Pong-v5]
seeds: [0]
steps: 1e6
out: runs/atari
settings:
  eval_interval: 500_000
