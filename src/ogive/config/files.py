"""Parsing and formatting of settings: YAML files and `KEY=VALUE` assignments."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from ogive.config.env_kwargs import serialize_kwargs
from ogive.config.schema import Settings
from ogive.config.versions import SETTINGS_VERSION, VERSION_KEY
from ogive.core.errors import OgiveError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000

_ERROR_HINTS = {
    r"character '\t'": " Use spaces, not tabs.",
    "mapping values are not allowed": (
        " Check the line's indent, and put no space after a colon within a value, as in cvar:0.1."
    ),
}


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes strings that `_Loader`, or another YAML parser, would read as another type."""


# YAML 1.1 parses `3e-4` and `None` as strings, `010` as 8, `9:30` as 570, and `2024-01-31` as a
# date, which cannot be saved. Parse numbers as Python does, and the rest as strings.
_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_PATTERNS = {
    "int": rf"[-+]?{_DIGITS}$",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})(e[-+]?[0-9]+)?|\.inf|\.nan)$",
    "null": "(?-i:None)$",
}
_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in pairs if not pair[0].endswith((":int", ":float", ":timestamp"))]
    for first, pairs in _Loader.yaml_implicit_resolvers.items()
}
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))
for _type, _pattern in _PATTERNS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _type, re.compile(_pattern, re.I), "+-.0123456789N")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OgiveError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    settings = _parse_yaml(content, str(path))
    if settings is not None and not isinstance(settings, dict):
        raise OgiveError(f"{path} must hold lines of the form `name: value`.")
    return {str(name): value for name, value in (settings or {}).items()}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            raise OgiveError(f"--set takes KEY=VALUE, such as gamma=0.9, not {assignment!r}.")
        if name in settings:
            raise OgiveError(f"--set gives {name!r} twice; keep one.")
        settings[name] = _parse_yaml(text.encode(errors="replace"), f"--set {name}")
    return settings


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as JSON-compatible values, keeping infinities in `env_kwargs`."""
    plain = to_jsonable_python(dict(settings) | {"env_kwargs": {}})
    return plain | {"env_kwargs": serialize_kwargs(settings.env_kwargs)}


def format_settings_yaml(settings: Settings) -> str:
    return format_yaml({VERSION_KEY: SETTINGS_VERSION} | serialize_settings(settings))


def format_yaml(values: dict[str, Any]) -> str:
    """Format `values` as ASCII-only YAML, which can be printed and written in any locale."""
    is_flat = not any(isinstance(value, list | dict) for value in values.values())
    return yaml.dump(
        values, Dumper=_Dumper, sort_keys=False, default_flow_style=False if is_flat else None
    )


def format_commented_yaml(settings: Settings) -> str:
    """Format `settings` as YAML, with each setting's description in a comment above it."""
    lines = ["# The format of this file.", f"{VERSION_KEY}: {SETTINGS_VERSION}"]
    for name, value in serialize_settings(settings).items():
        line = yaml.dump({name: value}, Dumper=_Dumper, default_flow_style=True, width=math.inf)
        lines += [f"# {type(settings).model_fields[name].description}", line.strip()[1:-1]]
    return "\n".join(lines) + "\n"


def _parse_yaml(content: bytes, source: str) -> Any:
    if len(content) > MAX_BYTES:
        raise OgiveError(f"{source} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    try:
        _check_size(content, source)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        if mark := error.problem_mark:
            text = (mark.get_snippet(indent=0) or "").partition("\n")[0]
            source += f", line {mark.line + 1} ({text!r})"
        reason = ", ".join(filter(None, (error.context, error.problem)))
        hint = "".join(hint for phrase, hint in _ERROR_HINTS.items() if phrase in reason)
        raise OgiveError(f"{source}: {reason}.{hint}") from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise OgiveError(f"{source} is not YAML saved as UTF-8: {reason}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # such as `!!bool 2`
        raise OgiveError(f"{source} has a value that does not fit its type: {error}.") from None


def _check_size(content: bytes, source: str) -> None:
    """Check depth and value count before construction, counting aliases at their expanded size."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor is recursive
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH or values > MAX_VALUES:
            raise OgiveError(
                f"{source} is past the limit of {MAX_DEPTH} levels and {MAX_VALUES} values."
            )
