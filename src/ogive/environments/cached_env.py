"""Caches the environment that was constructed for inspection, to avoid a second construction."""

import weakref
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

_CACHED_ENVS: "weakref.WeakSet[CachedEnv]" = weakref.WeakSet()


class CachedEnv:
    """Closes its environment on garbage collection, unless ownership was transferred."""

    def __init__(self, env: gym.Env | VectorEnv, cache_key: tuple[Any, ...]) -> None:
        self._env, self._cache_key = env, cache_key
        self.close = weakref.finalize(self, env.close)
        _CACHED_ENVS.add(self)

    def take_env(self, cache_key: tuple[Any, ...]) -> gym.Env | VectorEnv | None:
        """Return the environment if it is open and `cache_key` matches, or else close it."""
        with suppress(ValueError):  # two arrays among the arguments cannot be compared
            if cache_key == self._cache_key and self.close.detach():
                return self._env
        self.close()
        return None


def close_cached_envs() -> None:
    """Close all cached environments, since a simulator may allow only one instance."""
    for cached in list(_CACHED_ENVS):
        cached.close()
