"""The run directories under `fixtures`, which between them use every part of a checkpoint.

`python tests/stored_runs.py DIRECTORY` writes those that DIRECTORY lacks, with the installed Ogive.
"""

import json
import sys
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import numpy as np
from gymnasium import spaces

import ogive


class Drawn(gym.Env):
    """Episodes of five random observations, each of which pays a little more for action 1."""

    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(self.np_random), self.info()

    def step(self, action):
        self.time += 1
        reward = self.np_random.random() + float(action == 1)
        return self.draw(self.np_random), reward, self.time == 5, False, self.info()

    def info(self):
        return {}


class Image(Drawn):
    observation_space = spaces.Box(0, 255, (4, 4, 1), np.uint8)

    def draw(self, rng):
        return rng.integers(256, size=(4, 4, 1), dtype=np.uint8)


class Nested(Drawn):
    observation_space = spaces.Dict(
        {
            "arm.angle": spaces.Box(-np.inf, np.inf, (2,), np.float64),
            "parts": spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
        }
    )

    def draw(self, rng):
        parts = int(rng.integers(1, 4)), rng.integers(2, size=2, dtype=np.int8)
        return {"arm.angle": rng.normal(5, 2, 2), "parts": parts}

    def info(self):
        return {"action_mask": np.arange(3) != self.time % 3}


def encode(space, key):
    return eqx.nn.MLP(space.shape[0], 4, width_size=4, depth=1, key=key)


def lean(observation):
    return int(observation[2] > 0)


TINY = {"hidden_sizes": (8, 8), "num_envs": 2, "num_quantiles": 8, "num_atoms": 11}
TINY |= {"batch_size": 16, "eval_episodes": 1, "eval_interval": 256, "log_interval": 64}
REPLAY = {"buffer_size": 400, "learning_starts": 64}
STAGED = {"forecast_share": 0.5, "total_steps": 1024, "eval_interval": 0}
RUNS = {
    "dppo": ("dppo", "CartPole-v1", {}),
    "fqf": ("fqf", "CartPole-v1", REPLAY | {"num_cosines": 4}),
    "d4pg": ("d4pg", "Pendulum-v1", REPLAY),
    "budget": ("dppo", "ogive/Battery-v0", {"risk": "cvar:0.25", "initial_std": 1}),
    "image": ("c51", Image, REPLAY),
    "nested": ("qrdqn", Nested, REPLAY | {"priority": "dual"}),
    "noisy": ("rainbow", "CartPole-v1", REPLAY),
    "encoder": ("ppo", "CartPole-v1", {"encoder": encode}),
    "soft": ("xqc", "Pendulum-v1", REPLAY),
    "forecast": ("qrdqn", Nested, REPLAY | STAGED),
    "stage": ("qrdqn", Nested, REPLAY | STAGED),
    "baseline": (
        "dppo",
        "CartPole-v1",
        {"baseline": lean, "total_steps": 2048, "eval_interval": 0},
    ),
}
SINCE = {"soft": 2, "forecast": 2, "stage": 2, "baseline": 3}
"""The first format that has each of the later ones."""
STEPS = {"forecast": 1024, "stage": 768, "baseline": 1024}


def given_again(name):
    """What `load` needs beside the directory to train on."""
    _, env, settings = RUNS[name]
    return {"env": env, "encoder": settings.get("encoder")}


def compute_tails(z):
    """The figures of a distribution that `fixtures/tails.json` holds."""
    return [float(each) for each in (z.cvar(0.05), z.cvar(0.3), *z.quantile([0.05, 0.5, 0.95]))]


def write(name, directory):
    algo, env, settings = RUNS[name]
    agent = ogive.Agent(algo, env, out=directory, **TINY | settings).learn(STEPS.get(name, 256))
    played = agent.wrap(gym.make(env) if isinstance(env, str) else env())
    observation, info = played.reset(seed=0)
    mask = {key: info[key] for key in info.keys() & {"action_mask"}}
    z = agent.return_distribution(observation, **mask)
    expected = {"observation": observation, **mask, "moments": [z.mean(), z.std()]}
    expected["tails"] = compute_tails(z)
    expected["action"] = agent.predict(observation, deterministic=True, **mask)[0]
    (directory / "expected.json").write_text(
        json.dumps(expected, default=lambda x: x.tolist()) + "\n"
    )
    (directory / ".ogive.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    for name in RUNS:
        if not (directory := Path(sys.argv[1], name)).exists():
            write(name, directory)
