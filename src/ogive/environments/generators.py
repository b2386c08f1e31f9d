"""RNGs that a simulator creates itself, which `reset(seed=)` may not seed."""

import pickle
import random
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from ogive.environments.layers import iterate_layers

Generator: Any = np.random.Generator | np.random.RandomState | random.Random

MAX_DEPTH = 4
MAX_COLLECTION_SIZE = 200
"""A larger collection holds data, and is not searched."""


def find_generators(env: gym.Env) -> list[Generator]:
    """Return the RNGs found by a recursive search of the attributes of `env`."""
    level: list[Any] = list(iterate_layers(env))
    seen = {id(layer): layer for layer in level}
    for _ in range(MAX_DEPTH):
        parts = {id(part): part for value in level for part in _get_children(value)}
        level = [part for key, part in parts.items() if key not in seen]
        seen |= parts
    rngs = (value for value in seen.values() if isinstance(value, Generator))
    return [value for value in rngs if not isinstance(value, random.SystemRandom)]


def reseed_generators(generators: Iterable[Generator], seed: int) -> None:
    """Seed `generators` in place, since other objects may reference them."""
    for index, generator in enumerate(generators, 1):
        child_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(child_seed).state
        else:
            generator.seed(child_seed)


def find_duplicate_generators(envs: Iterable[gym.Env]) -> list[Generator]:
    """Return the RNGs whose state equals that of an earlier one."""
    by_state: dict[bytes, Generator] = {}
    rngs = (generator for env in envs for generator in find_generators(env))
    return [each for each in rngs if by_state.setdefault(pickle.dumps(each), each) is not each]


def _get_children(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(parts) <= MAX_COLLECTION_SIZE else []
    if isinstance(value, ModuleType | type) or not type(value).__dictoffset__:
        return []
    return list(vars(value).values())
