"""Fixtures: a directory with a custom environment, and the `ogive sweep` command."""

import shlex
import sys
from pathlib import Path

import pytest
import yaml

from ogive.cli.app import main

ENV_SOURCE = '''
import os, subprocess, time
from pathlib import Path
import gymnasium as gym, numpy as np

class Pay(gym.Env):
    """One step with reward `pay` plus noise. Calls the method `fault` while that file exists."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=1, fault="none"):
        self.pay, self.fault, self.steps = pay, fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps > 20 and Path(self.fault).exists():
            getattr(self, self.fault)()
        reward = self.pay + (action + self.np_random.random()) / 100
        return np.ones(1, np.float32), reward, True, False, {}

    def raises(self):
        raise RuntimeError("the pump broke")

    def stalls(self):
        if self.steps == 21:
            Path("helper").write_text(f"{subprocess.Popen(['sleep', '600']).pid} {os.getpid()}")
            Path("helper").rename("pids")
        time.sleep(0.05)

gym.register("Pay-v0", Pay)
'''

# Training never starts, so only action selection is compiled.
SMALL_SETTINGS = {"hidden_sizes": [4], "num_envs": 1, "round_steps": 10, "buffer_size": 10**4}
SMALL_SETTINGS |= {"learning_starts": 10**6, "eval_interval": 20}


@pytest.fixture
def write_sweep(tmp_path, monkeypatch):
    def write_sweep(settings=None, **keys):
        defaults = {
            "algos": ["dqn"],
            "envs": ["plant:Pay-v0"],
            "seeds": [0],
            "steps": 40,
            "out": "out",
        }
        content = defaults | {"settings": SMALL_SETTINGS | (settings or {})} | keys
        Path("sweep.yaml").write_text(yaml.dump(content, sort_keys=False))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("plant.py").write_text(ENV_SOURCE)
    return write_sweep


@pytest.fixture
def run_sweep(write_sweep, monkeypatch, capsys):
    def run_command(options="", status=0):
        monkeypatch.setattr(sys, "argv", ["ogive", "sweep", "sweep.yaml", *shlex.split(options)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        return output

    return run_command
