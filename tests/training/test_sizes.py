"""Sizes that are each within their limit, but together need too much memory."""

import subprocess
import sys

import pytest
from toy_tasks import make_small_agent

import ogive

PROGRAM = """
import resource
import gymnasium as gym, numpy as np, ogive

class Wide(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(0, 1, (size,))

    def reset(self, **_):
        return np.zeros(self.observation_space.shape, np.float32), {}

resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for algo, size, settings in [
    ("dqn", 10**6, {"hidden_sizes": 8192}),
    ("ppo", 10**6, {"hidden_sizes": 2, "num_envs": 1, "rollout_steps": 10**6}),
    ("iqn", 4, {"hidden_sizes": 8192, "num_quantiles": 1024, "batch_size": 10**6}),
]:
    try:
        ogive.Agent(algo, Wide, env_kwargs={"size": size}, **settings)
    except ogive.OgiveError as error:
        print(error)
"""


def test_oversized_settings_are_rejected_under_memory_and_cpu_limits():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    weights, rollout, batch = result.stdout.splitlines()
    assert "limit of 134,217,728 weights" in weights
    assert "Lower rollout_steps or num_envs" in rollout
    assert "Lower batch_size" in batch


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("qrdqn", {"batch_size": 4096, "priority": "sampling"}),
        ("qrdqn", {"batch_size": 4096, "risk": "cvar:0.1"}),
        ("qrdqn", {"batch_size": 2**16}),
        ("dppo", {"rollout_steps": 256}),
    ],
)
def test_memory_estimate_includes_quantile_count(algo, settings, monkeypatch):
    monkeypatch.setattr("ogive.builders.sizes.get_available_bytes", lambda: 8 * 10**9)
    make_small_agent(algo, **settings)
    with pytest.raises(ogive.OgiveError, match="or num_quantiles"):
        make_small_agent(algo, num_quantiles=1024, **settings)
