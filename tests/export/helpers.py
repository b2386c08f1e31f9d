"""Test environments, agents with random weights, and ONNX sessions."""

from dataclasses import replace

import gymnasium as gym
import jax
import numpy as np
from extras import require_extra
from gymnasium import spaces

import ogive
from ogive.agent_state import AgentState
from ogive.evaluation.predictor import Predictor

VECTOR = spaces.Box(-np.inf, np.inf, (3,))


class RandomObservationEnv(gym.Env):
    """Observes random samples of its space, and optionally gives action masks."""

    def __init__(self, observation_space=VECTOR, action_space=None, masked=False):
        self.observation_space, self.masked = observation_space, masked
        self.action_space = action_space or spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.get_info()

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, self.get_info()

    def get_info(self):
        return {"action_mask": np.ones(self.action_space.n, bool)} if self.masked else {}


def make_time_limited_env(*arguments, **keywords):
    return gym.wrappers.TimeLimit(RandomObservationEnv(*arguments, **keywords), 20)


def make_untrained_agent(algo, env, **settings):
    sizes = {"hidden_sizes": (8,), "num_quantiles": 8, "num_atoms": 9, "num_envs": 1}
    if algo not in ("ppo", "dppo", "trpo"):
        sizes |= {"buffer_size": 200, "learning_starts": 100}
    return ogive.Agent(algo, env, **sizes | settings)


def randomize_weights(agent, center=0.0, unit=1.0, seed=0):
    """Randomize `agent`, as if trained on observations near `center`, with returns near `unit`."""
    rng, predictor = np.random.default_rng(seed), agent._state.predictor

    def randomize_leaf(path, array):
        name, noise = jax.tree_util.keystr(path), rng.standard_normal(array.shape)
        if ".statistics[" in name:
            new = center + 0.1 * noise if name.endswith(".mean") else 1 + noise**2
            new = 0 * new if name.endswith("remainder") else new
        elif name.endswith((".action_bounds", ".variance")):
            new = array
        elif name.endswith((".unit", ".ends")):
            new = unit * np.sign(array)
        else:
            new = np.asarray(array) + noise / np.sqrt(array.shape[-1] if array.ndim > 1 else 25)
        return jax.device_put(np.asarray(new, np.float32))

    model = jax.tree_util.tree_map_with_path(randomize_leaf, predictor.model)
    randomized = Predictor(model, predictor.env_spec, predictor.settings, predictor.augmentations)
    agent._state = AgentState(replace(agent._state._saved, predictor=randomized), None)
    return agent


def randomize_until_action_varies(agent, observation, **sizes):
    """Randomize `agent` until its action varies with `observation`. A constant one tests little."""
    original_state = agent._state
    for seed in range(20):
        agent._state = original_state
        actions, _ = randomize_weights(agent, seed=seed, **sizes).predict(
            observation, deterministic=True
        )
        if len(np.unique(actions, axis=0)) > 1:
            return agent
    raise AssertionError("No weights made the action vary.")


def open_session(file):
    onnxruntime = require_extra("onnx", "onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)
