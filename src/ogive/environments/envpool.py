"""Adapter for EnvPool's Gymnasium vector environments."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import VectorEnv

from ogive.core.errors import OgiveError
from ogive.environments.layers import iterate_layers
from ogive.environments.vector import VectorEnvs

UNSUPPORTED_OPTIONS = {
    "reward_clip": "hides the game's score. Ogive's clip_rewards clips for training alone",
    "episodic_life": "would score each life as a whole game",
}
EXECUTION_OPTIONS = ("batch_size", "num_threads", "thread_affinity_offset", "base_path")

_ORIGINAL_CONFIGS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For each pool that Ogive seeded, the config of the user's pool."""


class EnvPoolEnvs(VectorEnvs):
    def _reset_all(self) -> tuple[Any, ...]:
        """A pool's seed is fixed at construction, so another pool with its config replaces it."""
        *wrappers, pool = iterate_layers(self._env)
        config = _ORIGINAL_CONFIGS.get(pool, pool.spec.config)
        entropy = [self._seed, *(seed % 2**32 for seed in (config.seed, *config.env_seed))]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 2)
        seeded = type(pool)(type(pool.spec)(config._replace(seed=seed, env_seed=[])))
        _ORIGINAL_CONFIGS[seeded] = config
        if wrappers:
            wrappers[-1].env = seeded
        else:
            self._env = seeded
        return self._env.reset()


def is_envpool(env: Any) -> bool:
    classes = type(env.unwrapped).__mro__
    return isinstance(env, VectorEnv) and any(x.__module__.startswith("envpool.") for x in classes)


def get_pool_traits(env: Any) -> set[str]:
    """Return {"mujoco"} for a pool of Gymnasium's MuJoCo tasks, so that their presets apply."""
    classes = type(env.unwrapped).__mro__
    return {"mujoco" for cls in classes if cls.__module__.startswith("envpool.mujoco.mujoco_gym")}


def get_pool_parameters(pool: Any) -> dict[str, Any]:
    """Return the entries of the pool's config that define its task."""
    return {name: value for name, value in pool.config.items() if name not in EXECUTION_OPTIONS}


def check_envpool(env: Any) -> None:
    pool = env.unwrapped
    if pool.is_async or pool.config["max_num_players"] > 1:
        raise OgiveError(
            "Ogive steps all of a pool's environments together, each with one player. Leave "
            "batch_size and max_num_players out of envpool.make."
        )
    for name in filter(pool.config.get, UNSUPPORTED_OPTIONS):
        raise OgiveError(f"EnvPool's {name} {UNSUPPORTED_OPTIONS[name]}. Disable it.")
