"""Serialization of `env_kwargs`, which may hold arbitrary objects, as JSON-compatible values."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from ogive.core.errors import OgiveError

TUPLE, PATH, OBJECT = "ogive.tuple", "ogive.path", "ogive.object"


@dataclass(frozen=True)
class UnsavedArgument:
    """A placeholder for an argument that could not be serialized."""

    description: str


def serialize_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in kwargs.items():
        try:
            stored[name] = _serialize_value(value)
        except (TypeError, RecursionError):
            stored[name] = {OBJECT: _describe_value(value)}
    return stored


def deserialize_kwargs(value: Any) -> Any:
    """Deserialize `value`. Objects that `serialize_kwargs` did not write keep their identity."""
    if type(value) is dict and len(value) == 1:
        match value:
            case {"ogive.tuple": list(items)}:
                return tuple(map(deserialize_kwargs, items))
            case {"ogive.path": str(path)}:
                return Path(path)
            case {"ogive.object": str(description)}:
                return UnsavedArgument(description)
    if type(value) in (dict, list):
        parts = value.items() if type(value) is dict else enumerate(value)
        changed = {key: new for key, old in parts if (new := deserialize_kwargs(old)) is not old}
        if changed and type(value) is dict:
            return value | changed
        if changed:
            return [changed.get(index, old) for index, old in enumerate(value)]
    return value


def merge_env_kwargs(saved: Mapping[str, Any], given: Any) -> Any:
    """Merge `given` into `saved` if it supplies an unsaved argument. Otherwise return `given`."""
    unsaved_names = {name for name, value in saved.items() if isinstance(value, UnsavedArgument)}
    return {**saved, **given} if isinstance(given, dict) and unsaved_names & given.keys() else given


def check_kwargs_saved(kwargs: Mapping[str, Any]) -> None:
    if unsaved := {
        name: each for name, each in kwargs.items() if isinstance(each, UnsavedArgument)
    }:
        descriptions = ", ".join(f"{name} was {each.description}" for name, each in unsaved.items())
        example = ", ".join(f"{name!r}: ..." for name in unsaved)
        raise OgiveError(
            f"A checkpoint holds no objects, so part of env_kwargs was not saved: {descriptions}. "
            f"Give it again in Python, as env_kwargs={{{example}}}."
        )


def _serialize_value(value: Any) -> Any:
    """Serialize by exact type, since an enum or a named tuple would not round-trip."""
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if value_type in (list, tuple):
        items = list(map(_serialize_value, value))
        return items if value_type is list else {TUPLE: items}
    if value_type is dict and all(type(key) is str for key in value):
        return {key: _serialize_value(part) for key, part in value.items()}
    if isinstance(value, Path):
        return {PATH: str(value)}
    raise TypeError


def _describe_value(value: Any) -> str:
    """Describe `value`. Equal values get equal descriptions, so that reports can group runs."""
    if isinstance(value, UnsavedArgument):
        return value.description
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return f"{type(value).__name__}{serialize_kwargs(parts)!r:.200}"
    return f"of type {type(value).__name__}"
