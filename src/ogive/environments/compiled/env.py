"""The interface of a JAX simulator, and its adapter to a Gymnasium environment."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from jaxtyping import Bool, Float, Int, UInt32

from ogive.environments.layers import iterate_layers
from ogive.environments.wrappers import Horizon

Key = UInt32[Any, "2"]


class Transition(NamedTuple):
    state: Any
    obs: Any
    """The next observation. At the end of an episode, this is the final observation."""
    reward: Float[Any, ""]
    terminated: Bool[Any, ""] | bool
    truncated: Bool[Any, ""] | bool = False
    info: dict[str, Any] = {}  # noqa: RUF012


class Simulator(ABC):
    """A single environment as pure functions, without autoreset."""

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None = None
    """The declared step count at which episodes truncate."""

    @abstractmethod
    def reset(self, key: Key) -> tuple[Any, Any]:
        """Return the initial observation and state."""

    @abstractmethod
    def step(self, key: Key, state: Any, action: Any, time: Int[Any, ""]) -> Transition:
        """Apply `action` to `state`. `time` is 1 for an episode's first step."""


class JaxEnv(gym.Env):
    """Makes one compiled call per step. Ogive steps it this way only under a user's wrapper."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self._max_episode_steps = simulator, simulator.time_limit
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, self._state = self._compiled["reset"](self._sample_key())
        self._time = 0
        return _cast_to_space(self.observation_space, obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        result = self._compiled["step"](self._sample_key(), self._state, action, self._time)
        self._state, obs = result.state, _cast_to_space(self.observation_space, result.obs)
        reward = float(np.asarray(result.reward).item())
        return obs, reward, bool(result.terminated), bool(result.truncated), dict(result.info)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> dict[str, Any]:
        import jax

        return {"reset": jax.jit(self.simulator.reset), "step": jax.jit(self.simulator.step)}

    def _sample_key(self) -> Key:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


def is_jittable(env: Any) -> bool:
    """Return whether `env` is a `JaxEnv` whose wrappers all have a compiled equivalent."""
    supported = JaxEnv, TimeLimit, Horizon, OrderEnforcing, PassiveEnvChecker
    return all(type(layer) in supported for layer in iterate_layers(env))


def is_gymnax(env: Any) -> bool:
    """Return whether `env` has gymnax's interface, or is a pair of such an object and params."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    methods = "reset", "step", "observation_space", "action_space"
    if isinstance(env, type) or hasattr(env, "possible_agents"):  # PettingZoo's have these too
        return False
    return all(callable(getattr(env, name, None)) for name in methods)


def _cast_to_space(space: gym.Space, obs: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _cast_to_space(part, obs[key]) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_cast_to_space(*pair) for pair in zip(space, obs, strict=True))
    return np.array(obs, space.dtype)[()]
