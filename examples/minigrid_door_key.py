"""Train on a third-party environment: MiniGrid's key and door. Needs `pip install minigrid`.

python examples/minigrid_door_key.py [STEPS]
"""

import sys

import gymnasium as gym
import minigrid  # noqa: F401 (importing it registers its ids)

import ogive


def door_key() -> gym.Env:
    """The mission is text, which Ogive cannot observe, and here it never changes."""
    env = gym.make("MiniGrid-DoorKey-5x5-v0")
    return gym.wrappers.FilterObservation(env, ["image", "direction"])


steps = int(sys.argv[1]) if sys.argv[1:] else 60_000
agent = ogive.Agent("dppo", door_key).learn(steps)
print(ogive.evaluate(agent, door_key, episodes=20, deterministic=False))
print("From the start:", agent.return_distribution(door_key().reset(seed=0)[0]))
