"""The reference pages that the docs build generates from the code."""

import runpy
from pathlib import Path

import pytest


def test_only_settings_with_choices_list_them():
    pytest.importorskip("mkdocs")
    hooks = runpy.run_path(str(Path(__file__).parents[1] / "docs/generate.py"))
    rows = {row.split("`")[1]: row for row in hooks["settings"]() if row.startswith("| `")}
    assert "One of `relu`, `tanh`." in rows["activation"] and "dppo:" in rows["num_envs"]
    assert rows["seed"].endswith("| `0` |") and "One of" not in rows["seed"]
