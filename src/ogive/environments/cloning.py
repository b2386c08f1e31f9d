"""Clones a simulator for an evaluation, if its seed and actions alone determine an episode.

The simulator itself is never reset, stepped or constructed again. Its code must use no shared
mutable state, and a clone's state after a reset must not depend on the episode before.
"""

import copy
import dataclasses
import dis
import inspect
import io
import pickle
import random
import warnings
import zlib
from functools import lru_cache
from itertools import combinations
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from ogive.environments.arguments import MIN_MAPPED_BYTES, make_copier
from ogive.environments.generators import find_generators
from ogive.environments.global_rngs import seed_globals, use_seeded_globals
from ogive.environments.introspection import find_written_names
from ogive.environments.layers import iterate_layers

MAX_PROBE_STEPS, MAX_VIEWS = 1000, 100
MAX_CLONED_BYTES = 2**24
"""Of all clones together, apart from large arrays, which are copy-on-write."""
PURE_PACKAGES = {
    *("builtins", "abc", "typing", "types", "dataclasses", "enum", "collections", "functools"),
    *("itertools", "operator", "_operator", "copy", "copyreg", "heapq", "_heapq", "bisect"),
    *("math", "statistics", "random", "numpy", "scipy", "pandas", "gymnasium", "ogive"),
}
IMPURE_NAMES = {
    *("open", "print", "input", "eval", "exec", "globals", "vars", "__dict__", "__class__"),
    *("getattr", "hasattr", "setattr"),
}
COPY_HOOKS = {
    "__deepcopy__",
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
    "__del__",
}
UNCALLED_METHODS = {"__repr__", "__annotate__", "__annotate_func__", "render", "close"}
CONSTRUCTORS = {"__init__", "__post_init__"}
PYTHON_RNG, NUMPY_RNG = (vars(module)["shuffle"].__self__ for module in (random, np.random))


class _NotCloneableError(Exception):
    pass


def clone_env(env: gym.Env, count: int) -> tuple[list[gym.Env], bool]:
    """Return up to `count` clones of `env`, or none, and whether its code uses `random`."""
    try:
        _require(
            not any(type(x).__name__.startswith(("Record", "Human")) for x in iterate_layers(env))
        )
        inspector = _Inspector()
        stream, _ = inspector.fingerprint(env)
        _check_views([part for part in inspector.parts if isinstance(part, np.ndarray)])
        make_clone, shared = make_copier(env), inspector.fingerprint(inspector.shared)
        with use_seeded_globals((0,)), warnings.catch_warnings(action="ignore"):
            _probe(make_clone(), make_clone(), inspector)
        _require(shared == inspector.fingerprint(inspector.shared))
        count = min(count, MAX_CLONED_BYTES // len(stream))
        return [make_clone() for _ in range(count)], inspector.uses_random
    except Exception:  # from pickle or the simulator too, which may refuse a random action
        return [], False


def _require(condition: Any) -> None:
    if not condition:
        raise _NotCloneableError


def _check_views(arrays: list[np.ndarray]) -> None:
    """Refuse arrays that overlap in memory, since their clones would not."""
    bases = {id(array.base) for array in arrays if array.base is not None}
    aliased = [array for array in arrays if array.base is not None or id(array) in bases]
    _require(len(aliased) <= MAX_VIEWS)
    _require(not any(np.shares_memory(*pair, max_work=1000) for pair in combinations(aliased, 2)))


def _probe(fresh: gym.Env, used: gym.Env, inspector: "_Inspector") -> None:
    """Require one state from one seed, in a `fresh` clone and in one `used` for an episode."""

    def reset(env: gym.Env, seed: int) -> Any:
        # Without its mutable attributes, a reset that reads or keeps one fails, however rarely
        # an episode would change it.
        inspector.fingerprint(env)
        owners = [part for part in inspector.parts if not _is_pure(type(part))]
        deleted = [(x, name) for x in owners for name in inspector.state_names & vars(x).keys()]
        for owner, name in deleted:
            del vars(owner)[name]
        seed_globals(seed)
        result = env.reset(seed=seed)
        for layer in iterate_layers(env):  # the order of assignment is no part of the state
            layer.__dict__ = dict(sorted(vars(layer).items()))
        state = inspector.fingerprint((result, env))
        reachable = set(map(id, inspector.parts))
        _require(all(name in vars(x) for x, name in deleted if id(x) in reachable))
        return state, set(map(pickle.dumps, find_generators(env)))

    expected, space = reset(fresh, 0), copy.deepcopy(fresh.action_space)
    _require(reset(used, 1)[1].isdisjoint(expected[1]))  # the seed reaches every generator
    space.seed(0)
    for _ in range(MAX_PROBE_STEPS):
        if any(used.step(space.sample())[2:4]):
            break
    _require(reset(used, 0) == expected)


class _Inspector:
    """Pickles state, and refuses objects and code that may reach anything outside of it."""

    def __init__(self) -> None:
        self.shared: list[Any] = []
        """The containers and arrays in globals, closures and classes."""
        self.parts: list[Any] = []
        """The objects in the last fingerprint, apart from code and built-in containers."""
        self.state_names: set[str] = set()
        """The attributes that code other than a constructor writes."""
        self.uses_random = False
        self._seen: dict[int, Any] = {}
        self._written, self._shared_names = set[str](), set[str]()

    def fingerprint(self, value: Any) -> tuple[bytes, list[int]]:
        """Return the pickle of `value`, and checksums in place of its large arrays."""
        stream, checksums, check_code = io.BytesIO(), [], self._check_code
        self.parts = parts = list[Any]()

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= MIN_MAPPED_BYTES:
                checksums.append(zlib.crc32(buffer.raw()))
            return buffer.raw().nbytes < MIN_MAPPED_BYTES

        class Pickler(pickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                if part is int:
                    return NotImplemented
                is_code = inspect.isclass(part) or inspect.isroutine(part)
                check_code(part if is_code else type(part))
                parts.extend(() if is_code else (part,))
                return (int, (id(part),)) if is_code and not _is_pure(part) else NotImplemented

        Pickler(stream, 5, buffer_callback=is_small).dump(value)
        _require(self._written.isdisjoint(self._shared_names))
        return stream.getvalue(), checksums

    def _check_code(self, code: Any) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        owner = None if inspect.isclass(code) else getattr(code, "__self__", None)
        self.uses_random |= code is random or owner is PYTHON_RNG
        if not (owner is None or inspect.ismodule(owner)):  # clones would share a bound method
            _require(owner in (PYTHON_RNG, NUMPY_RNG))
        elif inspect.isclass(code) and issubclass(code, gym.utils.EzPickle):
            raise _NotCloneableError  # unpickling would call the constructor
        elif _is_pure(code):
            _require(code not in (print, input))
        elif inspect.isclass(code):
            _require(COPY_HOOKS.isdisjoint(vars(code)))
            is_constructed = issubclass(code, gym.Env) or dataclasses.is_dataclass(code)
            skipped = UNCALLED_METHODS | ({*CONSTRUCTORS, "__eq__"} if is_constructed else set())
            for name, member in vars(code).items():
                is_special = name.startswith(("__", "_abc_")) and not inspect.isfunction(member)
                if not (is_special or name in skipped):
                    self._check_shared(member, name)
            for base in code.__bases__:
                self._check_code(base)
        else:
            self._check_function(code)

    def _check_function(self, function: FunctionType) -> None:
        _require(inspect.isfunction(function))
        code, namespace = function.__code__, function.__globals__
        global_names, written, is_pure = _read_code(code)
        _require(is_pure)
        self._written |= written
        if code.co_name not in CONSTRUCTORS:
            _require("__init__" not in code.co_names)
            self.state_names |= written
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: namespace.get(name) for name in global_names}
        for name, value in (variables | {name: x.cell_contents for name, x in cells}).items():
            self._check_shared(value, name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._check_shared(default, "")

    def _check_shared(self, value: Any, name: str) -> None:
        """Accept code and plain data, provided that no code writes to `name`."""
        self._shared_names.add(name)
        if isinstance(value, staticmethod | classmethod | property):
            self._check_code(value.fget if isinstance(value, property) else value.__func__)
        elif inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            self._check_code(value)
        elif isinstance(value, dict | list | tuple | set | frozenset):
            self.shared.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._check_shared(item, name)
        elif isinstance(value, np.ndarray | gym.Space | np.ufunc):
            self.shared.append(value)
        else:
            _require(value is None or np.isscalar(value))


def _is_pure(code: Any) -> bool:
    module = code.__name__ if inspect.ismodule(code) else getattr(code, "__module__", None)
    return str(module).partition(".")[0] in PURE_PACKAGES


@lru_cache(1024)
def _read_code(code: Any) -> tuple[set[str], set[str], bool]:
    """Return the globals that `code` names, all that it writes, and whether it avoids I/O."""
    instructions = list(dis.get_instructions(code))
    names = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    is_pure = IMPURE_NAMES.isdisjoint(code.co_names)
    is_pure &= all(each.opname != "IMPORT_NAME" for each in instructions)
    for inner_names, _, is_inner_pure in map(_read_code, filter(inspect.iscode, code.co_consts)):
        names, is_pure = names | inner_names, is_pure and is_inner_pure
    return names, find_written_names(code), is_pure
