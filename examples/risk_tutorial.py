"""Hedge a book of options: a trader's rule, an agent, and an agent that minds the tail.

python examples/risk_tutorial.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np

import ogive

steps = int(sys.argv[1]) if sys.argv[1:] else 800_000
task = "ogive/GammaHedge-v0"


# 1. A rule.
def rule(observation: np.ndarray) -> list[float]:
    """Cancel 40% of the book's gamma every day."""
    return [0.4]


# 2. An agent for the mean.
neutral = ogive.Agent("dppo", task, gamma=1).learn(steps // 4)

# 3. An agent for the tail.
averse = ogive.Agent("dppo", task, risk="cvar:0.05").learn(steps)

# 4. Compare them.
policies = {"rule": rule, "neutral": neutral, "averse": averse}
table = ogive.compare(policies, task, episodes=4000, risk="cvar:0.05")
gain = table.difference("averse", "rule", "cvar:0.05")
print(table)
print(f"Its worst 5% beat the rule's by {gain:.2f}, from {gain.low:.2f} to {gain.high:.2f}.")
ax = table.plot()
ax.set(xlim=(-40, 2), ylim=(0, 0.6))
ax.figure.savefig("returns.png")

# 5. Read its forecast, and check it.
observation, _ = averse.wrap(gym.make(task)).reset(seed=0)
z = averse.return_distribution(observation)
print(f"It expects {z.mean():.2f}, and {z.cvar(0.05):.2f} in its worst 5%.")
check = ogive.calibrate(averse, task, episodes=1000)
print(check)
check.plot().savefig("calibration.png")

# 6. See the whole trade-off.
bolder = ogive.evaluate(averse, task, episodes=4000, risk="cvar:0.3")
print(f"At level 0.3 it gets a mean of {bolder.mean():.2f}, and {bolder.cvar(0.05):.2f}.")
averse.plot_frontier().figure.savefig("frontier.png")

# 7. Save it, for `ogive export`.
averse.save("hedger.ogive")
