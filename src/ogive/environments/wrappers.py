"""Wrappers that Ogive applies to single environments."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from ogive.core.errors import OgiveError
from ogive.core.observations import Leaf
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.environments.layers import is_stock_layer, iterate_layers


def is_flat(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.low.dtype.kind == "f"


def extend_space(space: Any, names: Sequence[str], low: float, high: float) -> spaces.Space:
    """Extend a 1-D float Box by one value per name. Nest any other `space` in a Dict."""
    if not is_flat(space):
        return spaces.Dict({"observation": space} | {n: spaces.Box(low, high, (1,)) for n in names})
    lows = np.append(space.low, [low] * len(names))
    highs = np.append(space.high, [high] * len(names))
    return spaces.Box(lows.astype(space.dtype), highs.astype(space.dtype), dtype=space.dtype)


def extend_observation(space: spaces.Space, observation: Any, **values: float) -> Any:
    """Append `values` to `observation`. `space` is the result of `extend_space`."""
    suffix = np.array(list(values.values()), np.float32)
    if isinstance(space, spaces.Box):
        # Do not downcast: the agent may use the full precision of a float64 observation.
        return np.append(observation, suffix.astype(space.dtype))
    return {"observation": observation} | dict(zip(values, suffix[:, None], strict=True))


def group_augmented_leaves(
    env_spec: EnvironmentSpec,
) -> dict[tuple[str | int, ...], tuple[Leaf, ...]]:
    """Map the path of each array in an augmented observation to the leaves that it contains."""
    leaves, added = env_spec.observations.leaves, [leaf for leaf in env_spec.leaves if leaf.added]
    if not added:
        return {leaf.path: (leaf,) for leaf in leaves}
    if is_flat(env_spec.observation_space):
        return {(): env_spec.leaves}
    return {
        (leaf.name,) if leaf.added else ("observation", *leaf.path): (leaf,)
        for leaf in (*added, *leaves)
    }


class Horizon(gym.Wrapper):
    """Terminates at the time limit, and appends the remaining fraction of time to observations.

    Elapsed time is read from `TimeLimit`, which counts several steps per repeated action.
    `limit` is for an environment without one.
    """

    def __init__(self, env: gym.Env, limit: int | None) -> None:
        super().__init__(env)
        time_limits = [layer for layer in iterate_layers(env) if isinstance(layer, TimeLimit)]
        self._time_limits: list[Any] = time_limits or [TimeLimit(env, int(limit or 0))]
        self.env = env if time_limits else self._time_limits[0]
        self._adds_time_limit = not time_limits
        self.observation_space = extend_space(env.observation_space, ["time_left"], 0, 1)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        time_left = self._compute_time_left()
        return extend_observation(self.observation_space, observation, time_left=time_left), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        time_left = self._compute_time_left()
        terminal = terminated or not time_left or (truncated and self._adds_time_limit)
        observation = extend_observation(self.observation_space, observation, time_left=time_left)
        return observation, reward, terminal, truncated and not terminal, info

    @property
    def episode_length(self) -> int | None:
        """The step count of a full episode, or None if a wrapper may repeat actions."""
        outer = itertools.takewhile(
            lambda layer: layer is not self._time_limits[-1], iterate_layers(self)
        )
        repeaters = ("RepeatAction", "MaxAndSkipObservation", "AtariPreprocessing")
        if all(is_stock_layer(layer) and layer.class_name() not in repeaters for layer in outer):
            return min(limit for _, limit in self._get_step_counts())
        return None

    def _compute_time_left(self) -> float:
        return max(1 - max(elapsed / limit for elapsed, limit in self._get_step_counts()), 0)

    def _get_step_counts(self) -> list[tuple[int, int]]:
        """Return (elapsed, limit) pairs from private attributes: `spec` needs a registered id."""
        return [(layer._elapsed_steps, layer._max_episode_steps) for layer in self._time_limits]


def get_time_limit(env: gym.Env) -> int | None:
    """Return `_max_episode_steps`, as set by `TimeLimit` and by some simulators, or None."""
    name = "_max_episode_steps"
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def wrap_with_horizon(env: gym.Env | VectorEnv, env_spec: EnvironmentSpec | None = None) -> gym.Env:
    """Wrap `env` in `Horizon`. If it declares no time limit, use `env_spec.horizon`."""
    if isinstance(env, VectorEnv):
        raise OgiveError("time_limit='horizon' needs single environments, not a VectorEnv.")
    if any(isinstance(layer, Horizon) for layer in iterate_layers(env)):
        return env
    limit = get_time_limit(env) or (env_spec and env_spec.horizon)
    if not limit:
        raise OgiveError(
            "time_limit='horizon' needs to know the limit. Wrap the environment in "
            "gymnasium.wrappers.TimeLimit, or register it with max_episode_steps."
        )
    return Horizon(env, limit)


def estimate_horizon(trajectory: Trajectory) -> int | None:
    """Estimate the horizon from the per-step decrease of time_left in `trajectory`."""
    name = "observation" if "observation" in trajectory.obs else "observation['time_left']"
    before, after = (
        obs[name][..., -1].astype(float) for obs in (trajectory.obs, trajectory.next_obs)
    )
    is_running = after > 0
    decrement = (before - after)[is_running].mean() if is_running.any() else before.max()
    return math.ceil(1 / decrement - 0.01) if decrement > 0 else None


class ResetStickyAction(gym.Wrapper):
    """Clears MinAtar's sticky action on reset, so that the seed determines the episode."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**kwargs)
