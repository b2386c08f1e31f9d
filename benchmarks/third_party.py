"""Default agents on other people's environments, before and after a short run.

Needs `pip install highway-env "shimmy[dm-control]"`. MiniGrid is in the examples.
"""

import os

import ogive

os.environ.setdefault("MUJOCO_GL", "disable")
RUNS = (
    ("d4pg", "shimmy:dm_control/cartpole-balance-v0", 20_000, {}),
    ("qrdqn", "highway_env:highway-fast-v0", 3000, {"env_workers": 2}),
)
for algo, env, steps, settings in RUNS:
    agent = ogive.Agent(algo, env, **settings)
    before = ogive.evaluate(agent, env).mean()
    after = ogive.evaluate(agent.learn(steps), env).mean()
    print(f"| {env} | `{algo}` | {steps:,} | {before:.1f} | {after:.1f} |", flush=True)
