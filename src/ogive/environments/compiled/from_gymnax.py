"""Adapts gymnax's interface to `Simulator`. Only `from_id` imports gymnax."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Int

from ogive.core.errors import OgiveError, format_suggestion
from ogive.core.imports import import_extra
from ogive.core.spec import MASK_KEYS
from ogive.environments.compiled.env import JaxEnv, Key, Simulator, Transition, is_gymnax

FINAL_OBSERVATION_KEY = "final_observation"


class GymnaxSimulator(Simulator):
    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        self.observation_space = _convert_space(env.observation_space(params))
        self.action_space = _convert_space(env.action_space(params))
        shape = self.observation_space.shape or ()
        if str(getattr(env, "name", "")).endswith("-MinAtar") and len(shape) == 3:
            bool_dtype: Any = np.bool_  # they come as floats, which would not be read as an image
            self.observation_space = spaces.Box(0, 1, shape, bool_dtype)
        limit = getattr(params, "max_steps_in_episode", None)
        self.time_limit = None if limit is None else int(limit)

    def reset(self, key: Key) -> tuple[Any, Any]:
        return self._env.reset(key, self._params)

    def step(self, key: Key, state: Any, action: Any, time: Int[Any, ""]) -> Transition:
        env, core = _disable_auto_reset(self._env)
        obs, state, reward, *end_flags, info = env.step(key, state, action, self._params)
        if info.keys() & MASK_KEYS:
            raise OgiveError(
                "An environment in JAX has no info at its reset, so an action mask cannot be "
                "there. Put it in a Dict observation, under the key 'action_mask'."
            )
        if len(end_flags) == 1 and "truncated" in info:
            end_flags = [info["terminated"], info["truncated"]]
        elif len(end_flags) == 1:  # before gymnax 1.0, `done` was also true at the time limit
            truncated = self.time_limit is not None and time >= self.time_limit
            end_flags = [end_flags[0] > truncated, truncated]
        if core.was_reset:  # by a wrapper, whose observation is then the next episode's
            obs = _select_final_observation(self._env, obs, end_flags, info)
        info = {name: value for name, value in info.items() if name != FINAL_OBSERVATION_KEY}
        return Transition(state, obs, reward, end_flags[0], end_flags[1], info)


class _WithoutAutoReset:
    """A gymnax environment whose `step` returns the final observation when an episode ends.

    Wrappers transform the observation that `step` returns, and seldom `info["final_observation"]`.
    With this as their innermost environment, they transform the final observation too.
    """

    def __init__(self, env: Any) -> None:
        self._env, self.was_reset = env, False

    def __getattr__(self, name: str) -> Any:
        self.was_reset |= name in ("reset", "reset_env")
        return getattr(self._env, name)

    def step(self, key: Key, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        obs, next_state, reward, *end_flags, info = self._env.step(key, state, action, params)
        if len(end_flags) == 1 and "truncated" not in info and hasattr(self._env, "step_env"):
            return self._env.step_env(key, state, action, params)  # as before gymnax 1.0
        obs = _select_final_observation(self._env, obs, end_flags, info)
        return obs, next_state, reward, *end_flags, info


def _disable_auto_reset(env: Any) -> tuple[Any, _WithoutAutoReset]:
    """Return a copy of `env` and its wrappers that never resets, and its innermost environment."""
    attributes = getattr(env, "__dict__", {})
    inner_names = [name for name, value in attributes.items() if is_gymnax(value)]
    if len(inner_names) != 1 or hasattr(type(env), "step_env"):
        return (core := _WithoutAutoReset(env)), core
    inner, core = _disable_auto_reset(attributes[inner_names[0]])
    wrapper = object.__new__(type(env))  # `copy.copy` recurses in gymnax's `__getattr__`
    vars(wrapper).update(attributes | {inner_names[0]: inner})
    return wrapper, core


def _select_final_observation(
    env: Any, obs: Any, end_flags: list[Any], info: dict[str, Any]
) -> Any:
    """Return `info["final_observation"]` where one of `end_flags` is true, or else `obs`."""
    import jax

    if FINAL_OBSERVATION_KEY not in info or (len(end_flags) == 1 and "truncated" not in info):
        raise OgiveError(
            f"{type(env).__name__}.step hides how an episode ended. As in gymnax, return "
            "(observation, state, reward, terminated, truncated, info), "
            f"with info[{FINAL_OBSERVATION_KEY!r}]."
        )
    done = jax.numpy.logical_or(end_flags[0], end_flags[-1]).any()

    def select(final: Any, returned: Any) -> Any:
        same_shape = np.shape(final) == np.shape(returned)  # the caller reports a wrong shape
        return jax.numpy.where(done, final, returned) if same_shape else final

    return jax.tree.map(select, info[FINAL_OBSERVATION_KEY], obs)


def from_gymnax(env: Any, **changes: Any) -> JaxEnv:
    """Convert an object with gymnax's interface to a Gymnasium environment.

    Args:
        env: The object, or a pair of it and its parameters.
        **changes: Parameters to replace.
    """
    if not is_gymnax(env):
        raise OgiveError(f"{env!r:.60} lacks gymnax's reset, step or methods that give spaces.")
    env, params = env if isinstance(env, tuple) else (env, None)
    params = getattr(env, "default_params", None) if params is None else params
    for name in changes.keys() - (field_names := _get_field_names(params)):
        raise OgiveError(
            f"The environment has no parameter {name!r}.{format_suggestion(name, field_names)}"
        )
    return JaxEnv(GymnaxSimulator(env, _replace_fields(params, changes) if changes else params))


def from_id(name: str, **kwargs: Any) -> JaxEnv:
    """Make gymnax's `name`. Each of `kwargs` sets a params field, or goes to the constructor."""
    gymnax = import_extra("gymnax", "gymnax", name)
    changes = {
        key: kwargs.pop(key) for key in _get_field_names(gymnax.make(name)[1]) & kwargs.keys()
    }
    return from_gymnax(gymnax.make(name, **kwargs), **changes)


def _get_field_names(params: Any) -> set[str]:
    if dataclasses.is_dataclass(params):
        return {field.name for field in dataclasses.fields(params)}
    return set(getattr(params, "_fields", ()))


def _replace_fields(params: Any, changes: dict[str, Any]) -> Any:
    if hasattr(params, "_replace"):
        return params._replace(**changes)
    return dataclasses.replace(params, **changes)


def _convert_space(space: Any) -> gym.Space:
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _convert_space(part) for key, part in parts.items()})
    if parts is not None:
        return spaces.Tuple(map(_convert_space, parts))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise OgiveError(f"{space!r:.60} is neither one of gymnax's spaces nor one of Gymnasium's.")
    dtype, shape = np.dtype(space.dtype), tuple(np.ravel(space.shape).astype(int).tolist())
    low, high = (np.full(shape, np.asarray(bound), dtype) for bound in (space.low, space.high))
    return spaces.Box(low, high, shape, dtype.type)
