"""Trade a grid battery: an operator's rule, an agent that starts from it, and their comparison.

python examples/baseline_tutorial.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import ogive

steps = int(sys.argv[1]) if sys.argv[1:] else 300_000
task = "ogive/GridBattery-v0"


def rule(observation: np.ndarray) -> list[float]:
    """Charge when power is 15% below its daily mean, and discharge when it is 15% above."""
    _, price, mean_price, _, _ = observation
    return [float(price < 0.85 * mean_price) - float(price > 1.15 * mean_price)]


agent = ogive.Agent("dppo", task, baseline=rule).learn(steps)

comparison = agent.baseline_comparison
print(comparison)
gain = comparison.difference("agent", "baseline", "mean")
print(f"A week earns {gain:.0f} more, from {gain.low:.0f} to {gain.high:.0f}.")
comparison.plot().figure.savefig("battery.png")

observation, _ = gym.make(task).reset(seed=0)
action, _ = agent.predict(observation, deterministic=True)
z = agent.return_distribution(observation)
print(f"It sets the power to {action[0]:.2f}, and expects {z.mean():.0f}.")
agent.save("battery.ogive")
