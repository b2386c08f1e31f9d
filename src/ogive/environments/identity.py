"""An environment's identity: its classes and arguments, as text that is equal on every machine.

Only the keys that two identities share are compared, since less is known of an instance than of
an id or a function. An empty identity is unknown, and differs from none.
"""

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from ogive.environments import introspection
from ogive.environments.envpool import get_pool_parameters, is_envpool
from ogive.environments.layers import STOCK_PACKAGES, iterate_layers

Identity = dict[str, str]

REVISION_KEYS = ("code", "literals", "data")
"""The keys that a bug fix or an update of the data changes."""
MAX_DEPTH, MAX_TEXT_LENGTH, MAX_HASHED_BYTES = 6, 60, 2**30
IGNORED_NAMES = re.compile(
    r"(^|[ .])_*((\w+_)?(seeds?|api_key|password|secret|logger)|(render|camera|ezpickle)\w*"
    r"|rank|verbose|debug|port|device|num_envs|metadata|token|(cached_)?spec"
    r"|(log|out|output)_(dir|file|path))$",
    re.IGNORECASE,
)
"""Parameters that differ between seeds or machines, or that must not be stored."""
PASSIVE_WRAPPERS = re.compile(r"OrderEnforcing|PassiveEnvChecker|Monitor$|Record[A-Z]|\w*Render")
OGIVE_WRAPPERS = (
    "ogive.environments.wrappers",
    "ogive.environments.augmentations",
    "ogive.environments.translation",
)


def identify_env(env: gym.Env | VectorEnv, factory: Any, kwargs: Mapping[str, Any]) -> Identity:
    """Return the identity of `env`.

    Args:
        env: The environment, with its wrappers.
        factory: The function or class that made it, or None.
        kwargs: The arguments that `factory` was called with.
    """
    active_layers = [layer for layer in iterate_layers(env) if not _is_passive(layer)]
    classes = list(dict.fromkeys(map(type, active_layers)))
    user_classes = [cls for cls in classes if not _is_stock(cls)]
    state_names = frozenset().union(*map(introspection.find_state_names, classes))
    values: dict[str, Any] = {}
    for layer in active_layers:
        for name, value in _get_parameters(layer).items():
            values.setdefault(f"{type(layer).__name__}.{name}", value)
    prefix = "single_" * isinstance(env, VectorEnv)
    for name in ("observation_space", "action_space"):
        values[name] = repr(getattr(active_layers[0], prefix + name))
    arguments = _bind_arguments(factory, kwargs)
    spec = getattr(active_layers[-1], "spec", None)
    if isinstance(spec, EnvSpec):
        values["id"] = spec.id
        arguments = _bind_arguments(type(active_layers[-1]), spec.kwargs) | arguments
    values |= {f"argument {name}": value for name, value in arguments.items()}
    functions = list(_find_functions(factory))
    methods = [each for cls in user_classes for each in introspection.get_methods(cls)]
    methods = [each for each in methods if not (_is_stock(each) or "render" in each.__name__)]
    for function in functions + methods:
        for name, value in _get_data_variables(function).items():
            if not (name in state_names and isinstance(value, Collection)):
                values.setdefault(f"variable {name}", value)
    identity = {"class": " > ".join(cls.__name__ for cls in classes)} | describe_values(values)
    for cls in user_classes:
        if cls.__module__ != "__main__":
            identity[f"{cls.__name__} module"] = cls.__module__.rpartition(".")[2]
    if all(sources := list(map(introspection.get_normalized_source, methods))):
        identity["code"] = compute_digest(repr(sorted(map(str, sources))).encode())
    if factory is not None and any(map(_hides_arguments, active_layers)):
        # A literal that is already recorded under a name would tell equal factories apart.
        literals = {
            describe_value(x) for each in functions for x in introspection.get_literals(each)
        }
        literals -= {*identity.values(), "'rgb_array'", "'human'"}
        identity["literals"] = compute_digest(repr(sorted(literals)).encode())
    return identity


def find_changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the keys whose values differ, with `REVISION_KEYS` last."""
    changed = (key for key in old if new.get(key, old[key]) != old[key])
    return sorted(changed, key=lambda key: (key in REVISION_KEYS, key != "class"))


def format_changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Return the first differences as text, which is empty if there are none."""
    keys = find_changed_keys(old, new)[:3]
    return "; ".join(f"{key} was {old[key]:.80} and is now {new[key]:.80}" for key in keys)


def describe_values(values: Mapping[str, Any], depth: int = 0) -> Identity:
    """Describe each value whose name is not among `IGNORED_NAMES`."""
    included_names = (name for name in sorted(values) if not IGNORED_NAMES.search(name))
    return {name: describe_value(values[name], depth) for name in included_names}


def describe_value(value: Any, depth: int = 0) -> str:
    """Return a short text without memory addresses. Large data and URLs give a digest."""
    try:
        text = _describe(value, depth + 1) if depth < MAX_DEPTH else type(value).__name__
    except Exception:  # a user's object may raise anything on inspection
        text = type(value).__name__
    if len(text) <= MAX_TEXT_LENGTH and "://" not in text:
        return text
    return f"digest {compute_digest(text.encode(errors='backslashreplace'))}"


def compute_digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _describe(value: Any, depth: int) -> str:
    describe = partial(describe_value, depth=depth)
    match value:
        case Enum():
            return f"{type(value).__name__}.{value.name}"
        case np.number() | np.bool_():
            return describe(value.item())
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        case None | Number() | date() | time() | timedelta() | range() | slice():
            return str(value)
        case str() | PurePath():
            return repr(str(value))
        case bytes() | bytearray():
            return compute_digest(value)
        case type():
            return value.__name__
        case gym.Env() | VectorEnv() | gym.Space() | np.random.Generator():
            return type(value).__name__
        case Mapping():
            items = {key if isinstance(key, str) else describe(key): value[key] for key in value}
            return _format_call("dict", items, depth)
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(describe, value)))}}}"
        case list() | tuple():
            if len(value) > 1000 and {*map(type, value)} <= {int, float, str}:
                return repr(list(value))
            return f"[{', '.join(map(describe, value))}]"
        case partial():
            return describe([value.func, value.args, value.keywords])
        case FunctionType():
            source = introspection.get_normalized_source(value)
            body = source or introspection.summarize_body(value)
            parts = {"body": body, "defaults": value.__defaults__}
            return _format_call(value.__name__, parts | _get_data_variables(value), depth)
    if inspect.ismethod(value):
        return describe([value.__func__, value.__self__])
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):
        return describe([(str(name), value[name]) for name in value.columns])
    if hasattr(value, "__array__"):
        has_time_zone = getattr(getattr(value, "dtype", None), "tz", None)
        array = np.atleast_1d(np.asarray(value, "datetime64[ns]" if has_time_zone else None))
        if array.dtype.hasobject:
            return describe(array.tolist())
        sample = np.ascontiguousarray(array[:: array.nbytes // MAX_HASHED_BYTES + 1])
        return f"array{array.shape} {compute_digest(sample.reshape(-1).view(np.uint8))}"
    name = getattr(value, "__name__", type(value).__name__)
    return _format_call(name, _get_parameters(value), depth)


def _format_call(name: str, arguments: Mapping[str, Any], depth: int) -> str:
    described = describe_values(arguments, depth)
    return f"{name}({', '.join(map('='.join, described.items()))})"


def _get_parameters(instance: Any) -> dict[str, Any]:
    """Return the attributes of `instance` that configure it, and that stepping leaves unchanged."""
    cls: type = type(instance)
    attributes = getattr(instance, "__dict__", {})
    if isinstance(instance, AsyncVectorEnv | SyncVectorEnv):
        return {"env_fn": instance.env_fns[0]} if isinstance(instance, AsyncVectorEnv) else {}
    if isinstance(instance, VectorEnv) and instance is instance.unwrapped and is_envpool(instance):
        return get_pool_parameters(instance)
    names = set(introspection.find_parameter_names(cls))
    if dataclasses.is_dataclass(instance):
        names |= {field.name for field in dataclasses.fields(instance) if field.init}
    elif cls.__name__.endswith("Namespace") or hasattr(cls, "model_fields"):
        names |= attributes.keys()
    for base in cls.__mro__:
        if not _is_stock(base):
            constants = (x for x in vars(base) if isinstance(vars(base)[x], int | float | str))
            names |= {name for name in constants if not name.startswith("_")}
    names -= {"env", "closed", *introspection.find_state_names(cls)}
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def _hides_arguments(layer: Any) -> bool:
    """Return whether the constructor has a parameter with no attribute of the same name."""
    stored = {"env", *(name.lstrip("_") for name in _get_parameters(layer))}
    constructor = type(layer).__init__
    if not inspect.isfunction(constructor):
        return False
    names = list(inspect.signature(constructor).parameters)[1:]
    return any(name not in stored and not IGNORED_NAMES.search(name) for name in names)


def _bind_arguments(factory: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `factory(**kwargs)` by name, with a partial's and the defaults."""
    args: tuple[Any, ...] = ()
    while isinstance(factory, partial):
        factory, args, kwargs = factory.func, factory.args + args, {**factory.keywords, **kwargs}
    with suppress(TypeError, ValueError):
        bound = inspect.signature(factory).bind_partial(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)
        owner = getattr(factory, "__self__", None if inspect.isroutine(factory) else factory)
        return arguments | ({} if isinstance(owner, type | None) else {"self": owner})
    return dict(kwargs)


def _find_functions(factory: Callable[..., Any] | None, depth: int = 0) -> Iterator[FunctionType]:
    """Yield `factory`, and the functions of its own module that it calls."""
    while isinstance(factory, partial):
        factory = factory.func
    if inspect.isfunction(factory) and not _is_stock(factory) and depth < MAX_DEPTH // 2:
        yield factory
        for value in introspection.get_outer_variables(factory).values():
            if isinstance(value, partial) or (
                inspect.isfunction(value) and value.__module__ == factory.__module__
            ):
                yield from _find_functions(value, depth + 1)


def _get_data_variables(function: FunctionType) -> dict[str, Any]:
    """Return the outer variables that hold data. Of a config, only the entries that it reads."""
    variables = {}
    used = {*function.__code__.co_names, *introspection.get_literals(function)}
    for name, value in introspection.get_outer_variables(function).items():
        is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
        if is_code or (isinstance(value, list | dict | set) and not value):
            continue
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        variables[name] = {key: entries[key] for key in used & entries.keys()} or value
    return variables


def _is_passive(layer: Any) -> bool:
    """Return whether `layer` is a wrapper that leaves the problem unchanged."""
    cls = type(layer)
    is_passive = cls.__module__ in OGIVE_WRAPPERS or PASSIVE_WRAPPERS.match(cls.__name__)
    return bool(is_passive) and layer is not layer.unwrapped


def _is_stock(code: Any) -> bool:
    package = (code.__module__ or "").partition(".")[0]
    return package in (*STOCK_PACKAGES, "envpool", "typing", "abc", "builtins")
