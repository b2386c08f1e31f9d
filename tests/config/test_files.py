import json
import math
from pathlib import Path

import numpy as np
import pytest

from ogive.config.algorithms import ALGORITHMS
from ogive.config.env_kwargs import check_kwargs_saved
from ogive.config.files import (
    MAX_BYTES,
    format_settings_yaml,
    parse_assignments,
    read_settings,
    serialize_settings,
)
from ogive.config.resolve import resolve_settings, validate_settings
from ogive.config.versions import strip_version, upgrade_settings
from ogive.core.errors import OgiveError

VALID_YAML = (
    "learning_rate: 0.0003\ntotal_steps: 1000000\nhidden_sizes: [64, 32]\ntarget_kl: null\n"
)


@pytest.fixture
def read_yaml(tmp_path):
    def read_yaml(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_settings(path)

    return read_yaml


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_yaml_settings_round_trip(algo, preset, read_yaml):
    settings = resolve_settings(algo, {"env": "ALE/Pong-v5", "preset": preset}, {"images", "atari"})
    saved = read_yaml(format_settings_yaml(settings))
    assert (saved["algo"], saved["env"], saved["preset"]) == (algo, "ALE/Pong-v5", preset)
    assert resolve_settings(algo, upgrade_settings(saved, "file")) == settings


def test_env_kwargs_round_trip(read_yaml):
    texts = ["1e3", "None", "-.5", "010", "9:30", "no", "2024-01-31", "café", ""]
    kwargs = {"texts": texts, "range": [0.7, math.inf], "deep": {"low": -math.inf, "rate": 1e-8}}
    settings = resolve_settings("ppo", {"env_kwargs": kwargs})
    assert (
        resolve_settings(
            "ppo", strip_version(read_yaml(format_settings_yaml(settings).encode("ascii")))
        )
        == settings
    )
    assert (
        validate_settings("ppo", json.loads(json.dumps(serialize_settings(settings)))) == settings
    )


def test_env_kwargs_tuples_and_paths_round_trip(read_yaml):
    settings = resolve_settings(
        "ppo", {"env_kwargs": {"size": {"grid": (3, [(4,)])}, "data": Path("a/b")}}
    )
    assert (
        resolve_settings(
            "ppo", strip_version(read_yaml(format_settings_yaml(settings).encode("ascii")))
        )
        == settings
    )


@pytest.mark.parametrize("value", [object(), [{1: "one"}], np.zeros(3)])
def test_unserializable_env_kwargs_error_names_argument(value):
    saved = validate_settings(
        "ppo", serialize_settings(resolve_settings("ppo", {"env_kwargs": {"value": value, "n": 1}}))
    )
    with pytest.raises(OgiveError, match=r"env_kwargs=\{'value': \.\.\.\}"):
        check_kwargs_saved(saved.env_kwargs)


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n"),
        "---\n# réglages\n" + VALID_YAML.replace("\n", "  # été\n\n"),
        VALID_YAML.replace("0.0003", "3e-4"),
        VALID_YAML.replace("0.0003", "'3E-4'"),
        VALID_YAML.replace("1000000", "1e6"),
        VALID_YAML.replace("1000000", "1_000_000"),
        VALID_YAML.replace("1000000", "01000000"),
        VALID_YAML.replace("[64, 32]", "64, 32"),
        VALID_YAML.replace("[64, 32]", "\n- 64\n- 32"),
        VALID_YAML.replace("null", "None"),
    ],
)
def test_yaml_variants_parse_identically(content, read_yaml):
    given = {"learning_rate": 3e-4, "total_steps": 10**6, "hidden_sizes": (64, 32)}
    assert resolve_settings("ppo", read_yaml(content)) == resolve_settings(
        "ppo", given | {"target_kl": None}
    )


def test_times_and_dates_parse_as_strings(read_yaml):
    assert read_yaml("a: [9:30, 2024-01-31, none, -.5]") == {
        "a": ["9:30", "2024-01-31", "none", -0.5]
    }


def test_comment_only_file_has_no_settings(read_yaml):
    assert read_yaml("# gamma: 0.9\n") == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gamma: 0.9\nseed: 1\ngamma: 0.8", "line 3 .*'gamma' is given twice"),
        ("env_kwargs: {g: 1, g: 2}", "'g' is given twice"),
        ("env_kwargs:\n\tg: 1", r"line 2 \('\\tg: 1'\).*not tabs"),
        ("risk: cvar: 0.2", "no space after a colon"),
        ("seed: 1\ngamma:\xa00.9\nhead: fqf", r"run.yaml, line \d"),
        ("seed: 1\n---\nseed: 2", "expected a single document"),
        ("gamma=0.9", "name: value"),
        ("# été".encode("cp1252"), "saved as UTF-8"),
        ("hidden_sizes: !!python/tuple [64]", "line 1 .*python/tuple"),
        ("layer_norm: !!bool 2", "does not fit its type"),
    ],
)
def test_invalid_file_error_names_cause(content, message, read_yaml):
    with pytest.raises(OgiveError, match=message):
        read_yaml(content)


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(OgiveError, match=r"Cannot read the settings file .*absent\.yaml"):
        read_settings(tmp_path / "absent.yaml")


def test_file_size_limit(read_yaml):
    assert read_yaml("seed: 1 #".ljust(MAX_BYTES)) == {"seed": 1}
    with pytest.raises(OgiveError, match="limit of 64 KiB"):
        read_yaml("seed: 1 #".ljust(MAX_BYTES + 1))


@pytest.mark.parametrize(
    "content",
    [
        "a: " + "[" * 16 + "]" * 16,
        "a: &a [*a]",
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        f"a: &a {'x' * 30_000}\nb: [{'*a, ' * 1000}]",
    ],
    ids=["deep", "circular", "doubling", "long text repeated"],
)
def test_depth_and_alias_expansion_limits(content, read_yaml):
    with pytest.raises(OgiveError, match="limit of 16 levels and 20000 values"):
        read_yaml(content)


def test_nesting_and_aliases_within_limits_parse(read_yaml):
    assert read_yaml("a: &a {x: [[1]]}\nb: {<<: *a, y: 2}")["b"] == {"x": [[1]], "y": 2}


def test_assignments_are_read_as_yaml():
    assignments = ["gamma = 9e-1", "target_kl=None", "env_kwargs={name: a=b}"]
    expected = {"gamma": 0.9, "target_kl": None, "env_kwargs": {"name": "a=b"}}
    assert parse_assignments(assignments) == expected


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["gamma"], "KEY=VALUE"),
        (["gamma="], "KEY=VALUE"),
        (["seed=1", "seed=2"], "'seed' twice"),
        (["hidden_sizes=[64"], "--set hidden_sizes"),
    ],
)
def test_invalid_assignment_error_names_cause(assignments, message):
    with pytest.raises(OgiveError, match=message):
        parse_assignments(assignments)
