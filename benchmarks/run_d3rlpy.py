"""Train one of d3rlpy's learners on `logs.npz`, and print its score and its CPU seconds."""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np

name, env, seed, updates, episodes = json.loads(sys.argv[1])
d3rlpy.seed(seed)
began = time.process_time()
dataset = d3rlpy.dataset.MDPDataset(**np.load("logs.npz"))
# Each has the scaling of its paper.
scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
if name == "IQL":
    scalers["reward_scaler"] = d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000)
algo = getattr(d3rlpy.algos, f"{name}Config")(**scalers).create()
algo.fit(dataset, updates, updates, show_progress=False)
seconds = time.process_time() - began
played = gym.make(env)
played.reset(seed=1000)
print(
    json.dumps(
        [d3rlpy.metrics.evaluate_qlearning_with_environment(algo, played, episodes), seconds]
    )
)
