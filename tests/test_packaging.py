"""What pyproject.toml installs on each Python, and the errors for extras that are missing."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from ogive.core.errors import GYMNAX_INSTALL_COMMAND, PYTHON_3_14_EXTRAS, make_missing_extra_error

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_extras_with_a_python_marker_are_those_that_name_python_3_14(monkeypatch):
    marked = {name for name in EXTRAS if any(Requirement(line).marker for line in EXTRAS[name])}
    assert marked - {"dev"} == set(PYTHON_3_14_EXTRAS)
    assert "Python 3.14" not in str(make_missing_extra_error("mujoco", "Hopper-v5"))
    for version, names_python in (((3, 14, 0), False), ((3, 15, 0), True)):
        monkeypatch.setattr(sys, "version_info", version)
        assert (
            "needs Python 3.14" in str(make_missing_extra_error("ray", "--ray"))
        ) == names_python


def test_gymnax_error_gives_the_command_that_the_readme_and_ci_use():
    assert GYMNAX_INSTALL_COMMAND in str(make_missing_extra_error("gymnax", "gymnax/CartPole-v1"))
    assert GYMNAX_INSTALL_COMMAND in (ROOT / "README.md").read_text()
