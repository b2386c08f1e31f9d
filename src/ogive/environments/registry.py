"""Lookup of environments by id, with errors that name any missing dependency."""

import dataclasses
import difflib
import importlib.util
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ogive.core.errors import OgiveError, make_missing_extra_error
from ogive.core.imports import import_extra, import_user_module

_EXTRAS = {"mujoco": "mujoco", "box2d": "Box2D"}
"""Gymnasium's families that need an extra of the same name, and the module that each installs."""
GYMNAX = "ogive.environments.compiled.from_gymnax"


def find_spec(env_id: str) -> EnvSpec:
    """Return the spec of `env_id` with its entry point loaded, so that workers can use it."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_user_module(module, env_id)
    if name not in gym.registry:
        _register_family(name)
    if name not in gym.registry:
        raise OgiveError(_format_unknown_id(name))
    spec = gym.registry[name]
    if getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error":
        raise OgiveError(f"Gymnasium no longer ships {name}. Use {spec.name}-v5.")
    family = get_env_family(spec)
    if family in _EXTRAS and importlib.util.find_spec(_EXTRAS[family]) is None:
        raise make_missing_extra_error(family, name)
    if isinstance(spec.entry_point, str):
        try:
            creator: Any = load_env_creator(spec.entry_point)
        except (ImportError, AttributeError, gym.error.Error) as error:
            raise OgiveError(f"Cannot load {name}: {error}") from error
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def get_task_id(env_id: str) -> str:
    """Return `env_id` without its module prefix or Jax suffix. Such ids share arguments."""
    return re.sub(r"^(ogive/\w+)Jax-", r"\1-", env_id.rpartition(":")[2])


def get_env_family(spec: EnvSpec) -> str:
    """Return "atari", "minatar", "mujoco" or "box2d", or "" for any other environment."""
    match = re.match(
        r"(ale_py|minatar)\b|gymnasium\.envs\.(mujoco|box2d)\b", _get_entry_point_name(spec)
    )
    return (match[1] or match[2]).replace("ale_py", "atari") if match else ""


def get_env_traits(spec: EnvSpec) -> set[str]:
    """Return the family of `spec`, and its name if that is the upstream package's own."""
    entry, family_name = _get_entry_point_name(spec), get_env_family(spec)
    is_original_name = entry.startswith("gymnasium.envs.") and entry.endswith(f":{spec.name}Env")
    is_original_name |= bool(family_name) and spec.namespace in ("ALE", "MinAtar")
    if entry.startswith(GYMNAX) and spec.name.endswith("-MinAtar"):
        return {"minatar"}
    return {family_name, spec.name if is_original_name else ""} - {""}


def _get_entry_point_name(spec: EnvSpec) -> str:
    entry = spec.entry_point
    if isinstance(entry, str):
        return entry
    return ":".join(getattr(entry, part, "") for part in ("__module__", "__name__"))


def serialize_with_registry(*objects: Any) -> bytes:
    """Pickle `objects` with the Gymnasium registry, so that a worker can call `gymnasium.make`."""
    ids = {}
    for name, spec in gym.registry.items():
        with suppress(Exception):  # an unused id that cannot be pickled must not fail the run
            ids[name] = cloudpickle.dumps(spec)
    try:
        return cloudpickle.dumps((ids, objects))
    except Exception as error:
        raise OgiveError(
            f"The environment cannot be sent to another process: {error}. "
            "Make whatever cannot be pickled inside the function that makes the environment."
        ) from error


def deserialize_with_registry(path: list[str], payload: bytes) -> tuple[Any, ...]:
    """Unpickle `payload` and register its ids, with the sender's `path` first in `sys.path`."""
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    ids, objects = cloudpickle.loads(payload)
    for name in ids.keys() - gym.registry.keys():
        with suppress(Exception):
            gym.registry[name] = cloudpickle.loads(ids[name])
    return objects


def _register_family(name: str) -> None:
    if name.startswith("ogive/"):
        import_module("ogive.tasks")
    elif name.startswith("gymnax/"):
        for gymnax_id in import_extra("gymnax", "gymnax", name).registered_envs:
            if f"gymnax/{gymnax_id}" not in gym.registry:
                gym.register(f"gymnax/{gymnax_id}", f"{GYMNAX}:from_id", kwargs={"name": gymnax_id})
    elif name.startswith("MinAtar/"):
        games = import_extra("minatar.gym", "minatar", name)
        if "MinAtar/Breakout-v1" not in gym.registry:
            games.register_envs()
    elif name.startswith("ALE/") or "NoFrameskip-" in name:
        import_extra("ale_py", "atari", name)
    elif importlib.util.find_spec("ale_py"):
        import_module("ale_py")  # ids such as Pong-v4 have no family prefix


def _format_unknown_id(name: str) -> str:
    stem = re.sub(r"-v\d+$", "", name).lower()
    specs = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
    # One entry for each name: the newest version.
    newest = {re.sub(r"-v\d+$", "", spec.id).lower(): spec.id for spec in specs}
    matches = difflib.get_close_matches(stem, newest, n=1)
    hint = f" Did you mean {newest[matches[0]]}?" if matches else ""
    message = (
        f"Unknown environment {name!r}.{hint} "
        "Give one of your own as module:Id, where importing the module registers it."
    )
    # Only ale-py knows its ids without a prefix, which all end in -v0 or -v4.
    if re.fullmatch(r"[\w-]+-v[04]", name) and importlib.util.find_spec("ale_py") is None:
        message += f" {make_missing_extra_error('atari', 'An Atari game')}"
    return message
