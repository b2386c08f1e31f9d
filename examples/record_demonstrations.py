"""Record a trained agent's episodes as a Minari dataset, for another agent to learn from.

ogive train qrdqn MountainCar-v0 --steps 300000 --out runs/expert
python examples/record_demonstrations.py runs/expert MountainCar-v0 mountaincar/expert-v0
ogive train qrdqn MountainCar-v0 --steps 20000 --set demonstrations=mountaincar/expert-v0
"""

import sys
from copy import deepcopy
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from gymnasium import spaces

import ogive


def action_mask(env: gym.Env, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
    """A value for each discrete action, wherever the environment keeps its mask."""
    space = env.action_space
    if isinstance(space, spaces.Box):
        return None
    mask = info.get("action_mask", info.get("action_masks"))
    if mask is None and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    while mask is None and isinstance(observation, dict):  # `agent.wrap` nests an observation
        mask, observation = observation.get("action_mask"), observation.get("observation")
    if mask is None:
        mask = np.ones(spaces.flatdim(space) * (1 + isinstance(space, spaces.MultiBinary)))
    return np.hstack(mask).astype(bool)


class KeepMasks(minari.StepDataCallback):
    """Minari needs the same infos at every step, and does not copy what it is given."""

    def __call__(self, env: gym.Env, obs: Any, info: dict[str, Any], **rest: Any) -> Any:
        mask = action_mask(env, obs, info)
        kept = {} if mask is None else {"action_mask": mask}
        return super().__call__(env, deepcopy(obs), kept, **rest)


def record(agent: ogive.Agent, env: gym.Env, name: str, episodes: int = 20) -> minari.MinariDataset:
    collector = minari.DataCollector(env, KeepMasks, record_infos=True, jpeg_encoding=False)
    played = agent.wrap(collector)  # so that a risk budget reaches the agent, and not the dataset
    for seed in range(episodes):
        observation, info = played.reset(seed=seed)
        over = False
        while not over:
            mask = action_mask(env, observation, info)
            action, _ = agent.predict(observation, deterministic=True, action_mask=mask)
            observation, _, terminated, truncated, info = played.step(action)
            over = terminated or truncated
    return collector.create_dataset(name, algorithm_name=agent.config.algo)


if __name__ == "__main__":
    run, env_id, name = sys.argv[1:]
    dataset = record(ogive.load(run), gym.make(env_id), name)
    print(f"Recorded {dataset.total_steps:,} steps as {name}")
