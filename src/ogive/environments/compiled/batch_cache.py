"""Creates batches of a JAX environment, and caches their compiled functions."""

from typing import Any

import gymnasium as gym

from ogive.config.env_kwargs import OBJECT, serialize_kwargs
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import Envs
from ogive.environments.options import EnvOptions
from ogive.environments.registry import get_task_id

_BUILT_IN_DYNAMICS: dict[str, Any] = {}
"""Shared by all agents. Excludes user objects, which may be mutated after compilation."""


class JaxEnvFactory:
    def __init__(self, env_id: str | None) -> None:
        self._task, self._dynamics_cache = get_task_id(env_id or ""), dict[str, Any]()

    def open_envs(
        self, env: gym.Env, env_spec: EnvironmentSpec, count: int, lanes: int, options: EnvOptions
    ) -> Envs:
        from ogive.environments.compiled.batch import Dynamics, JaxEnvs

        source_key = repr((self._task, sorted(serialize_kwargs(options.env_kwargs).items())))
        is_shared = self._task.startswith(("gymnax/", "ogive/")) and OBJECT not in source_key
        cache_key = repr((source_key, options.log_info, env_spec))
        cache = _BUILT_IN_DYNAMICS if is_shared else self._dynamics_cache
        dynamics = cache.setdefault(cache_key, Dynamics(env, env_spec, options.log_info))
        return JaxEnvs(dynamics, count, lanes, source_key)
