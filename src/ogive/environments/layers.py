"""Traversal of an environment's wrappers, and detection of user-defined code in them."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

STOCK_PACKAGES = ("gymnasium", "ale_py", "minatar", "ogive")


def iterate_layers(env: gym.Env | VectorEnv) -> Iterator[Any]:
    """Yield the layers of `env`, outermost first, including a `SyncVectorEnv`'s sub-envs."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from iterate_layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        for sub_env in env.envs:
            yield from iterate_layers(sub_env)


def get_unwrapped_envs(env: gym.Env | VectorEnv) -> list[gym.Env | VectorEnv]:
    return [layer for layer in iterate_layers(env) if layer is layer.unwrapped]


def is_stock_layer(layer: gym.Env | VectorEnv) -> bool:
    """Return whether `layer` runs no user code, in this process or in workers."""
    cls = type(layer)
    runs_user_code = "Transform" in cls.__name__ or isinstance(layer, gym.vector.AsyncVectorEnv)
    return cls.__module__.partition(".")[0] in STOCK_PACKAGES and not runs_user_code


def is_stock(env: gym.Env | VectorEnv) -> bool:
    """Return whether the seed is known to determine an episode, regardless of earlier ones."""
    return all(map(is_stock_layer, iterate_layers(env)))
