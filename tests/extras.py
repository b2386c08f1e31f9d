"""Marks for tests that are slow, or whose libraries cannot be installed."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from ogive.core.errors import GYMNAX_INSTALL_COMMAND, PYTHON_3_14_EXTRAS


def get_skip_reason(extra):
    """Return None where `extra` must be installed, so that a missing library fails its tests."""
    if extra in (*PYTHON_3_14_EXTRAS, "envpool", "rlax") and sys.version_info >= (3, 15):
        return f"{extra} has no build for Python 3.15 or later, and needs 3.14."
    if extra == "gymnax" and not (find_spec("gymnax") or os.environ.get("CI")):
        return f"gymnax is installed separately: {GYMNAX_INSTALL_COMMAND}"
    return None


def require_extra(extra, module=None):
    """Skip the test or module if `extra` cannot be installed. Otherwise return any `module`."""
    if reason := get_skip_reason(extra):
        pytest.skip(reason, allow_module_level=True)
    return module and import_module(module)


def skip_without(extra):
    """Return a mark, for a test or one of its parameters."""
    reason = get_skip_reason(extra)
    return pytest.mark.skipif(bool(reason), reason=reason or "")


def mark_slow(*values):
    """Return `values` as test parameters that run only with `pytest -m slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
