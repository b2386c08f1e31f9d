"""Imports by name: optional dependencies, and modules that the user specifies."""

import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ogive.core.errors import OgiveError, make_missing_extra_error


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import the optional dependency `module`, or raise an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise make_missing_extra_error(extra, needed_by) from error


def import_user_module(module: str, needed_by: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(module)
    except (ImportError, TypeError) as error:
        hint = "It must be installed, or be in the current directory."
        hint += " Name the module without .py." * module.endswith(".py")
        raise OgiveError(f"Cannot import {module!r} for {needed_by}: {error}. {hint}") from error


def import_object(name: str, needed_by: str) -> Any:
    module, _, function = name.partition(":")
    if not (module and function):
        raise OgiveError(f"Give {needed_by} as module:function, not {name!r}.")
    try:
        return attrgetter(function)(import_user_module(module, needed_by))
    except AttributeError:
        raise OgiveError(f"The module {module!r} has no {function!r} for {needed_by}.") from None


def import_encoder(name: str | None) -> Any:
    return None if name is None else import_object(name, "--encoder")
