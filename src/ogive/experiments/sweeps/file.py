"""Parsing of the sweep file, and its expansion into jobs."""

import hashlib
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    WrapValidator,
)

from ogive.config.algorithms import get_algorithm
from ogive.config.files import read_settings
from ogive.config.values import NonNegativeInt, PositiveInt
from ogive.core.disk import check_writable
from ogive.core.errors import OgiveError, format_suggestion
from ogive.experiments.sweeps.job import Job

MAX_RUNS = 10_000
MAX_COMBINATIONS = 1_000
"""Of algorithm, environment and variant. Validating one builds its environment and networks."""
MAX_NAME_BYTES = 100

_SWEEP_KEY_BY_SETTING = {"algo": "algos", "env": "envs", "seed": "seeds", "total_steps": "steps"}


def _coerce_list(value: Any) -> list[Any]:
    """Accept `[a, b]`, `a, b` and `a`."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


def _check_distinct(values: list[Any]) -> list[Any]:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"it has {value!r:.80} twice; keep one")
    return values


def _validate_seeds(value: Any, validate: Callable[[Any], list[int]]) -> list[int]:
    seeds = validate(value)
    if not isinstance(value, list) and len(seeds) == 1 and seeds != [0]:
        raise ValueError(f"that could be a count or one seed. For the one seed, write {seeds}")
    return seeds


def _validate_variant_name(name: Any) -> str:
    if name in (None, "") or isinstance(name, bool) or not str(name).isprintable():
        raise ValueError("a name must be a line of text. Put quotes around on, off, yes or no")
    return str(name)


def _validate_setting_name(name: Any) -> str:
    if name in _SWEEP_KEY_BY_SETTING:
        raise ValueError(f"that comes from the key `{_SWEEP_KEY_BY_SETTING[name]}`")
    return str(name)


def _validate_out(text: Any) -> Path:
    if not (isinstance(text, str) and text.isprintable()):
        raise ValueError("it must be a directory path. Put it in quotes")
    if "\\" in text and os.name == "posix":
        raise ValueError("a backslash does not separate directories here. Write /")
    try:
        out = Path(text).expanduser()
        check_writable(out / "run")
    except (OgiveError, RuntimeError) as error:
        reason = getattr(error.__cause__, "strerror", "it is not a writable directory")
        raise ValueError(reason) from None
    return out


T = TypeVar("T")
Distinct = Annotated[list[T], BeforeValidator(_coerce_list), AfterValidator(_check_distinct)]
BySetting = dict[Annotated[str, BeforeValidator(_validate_setting_name)], T]
Name = Annotated[str, Field(min_length=1)]
Seeds = Annotated[
    Distinct[Annotated[NonNegativeInt, Field(lt=2**32)]], WrapValidator(_validate_seeds)
]
Variants = dict[Annotated[str, BeforeValidator(_validate_variant_name)], BySetting[Any] | None]
Values = Annotated[list[Any], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class SweepFile(BaseModel):
    """The schema of a sweep file. A validation error ends with the key's example."""

    algos: Distinct[Name] = Field(examples=["[dppo, ppo]"])
    envs: Distinct[Name] = Field(examples=["[CartPole-v1, Acrobot-v1]"])
    seeds: Seeds = Field(examples=["[0, 1, 2]"])
    steps: PositiveInt = Field(examples=["1e6"])
    out: Annotated[Path, BeforeValidator(_validate_out)] = Field(examples=["runs/first"])
    settings: BySetting[Any] = Field({}, examples=["{gamma: 0.9}"])
    variants: Variants = Field({"default": None}, examples=["{name: {setting: value}}"])
    grid: BySetting[Values] = Field({}, examples=["{gamma: [0.9, 0.99]}"])


class Sweep(NamedTuple):
    out: Path
    jobs: list[Job]
    """Ordered by seed first, so that an interrupted sweep has covered every combination."""


def read_sweep(path: Path, encoder: str | None = None) -> Sweep:
    content = read_settings(path)
    try:
        file = _validate_sweep(content)
        return Sweep(file.out, list(_generate_jobs(file, encoder)))
    except OgiveError as error:
        raise OgiveError(f"{path}: {error}") from None


def _validate_sweep(content: dict[str, Any]) -> SweepFile:
    keys = SweepFile.model_fields
    for key in content:
        if key not in keys:
            raise OgiveError(
                f"Unknown key {key!r:.80}.{format_suggestion(key, keys)} "
                f"The keys are {', '.join(keys)}. An agent's settings go under `settings`."
            )
    nonempty = {key: value for key, value in content.items() if value not in (None, "", [], {})}
    try:
        return SweepFile(**nonempty)
    except ValidationError as error:
        if missing := [str(item["loc"][0]) for item in error.errors() if item["type"] == "missing"]:
            raise OgiveError(f"A sweep needs more keys. Add {', '.join(missing)}.") from None
        raise OgiveError(_format_validation_error(error.errors()[0])) from None


def _format_validation_error(item: Mapping[str, Any]) -> str:
    key, *inner = item["loc"]
    reason = item["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    example = "".join(SweepFile.model_fields[key].examples or ())
    value = f"{'hold' if inner else 'be'} {item['input']!r:.80}"
    return f"{key} cannot {value}: {reason}. An example is `{key}: {example}`."


def _generate_jobs(file: SweepFile, encoder: str | None) -> Iterator[Job]:
    count = math.prod(map(len, (file.algos, file.envs, file.variants, *file.grid.values())))
    if count > MAX_COMBINATIONS or count * len(file.seeds) > MAX_RUNS:
        raise OgiveError(
            f"There are {f'{count:,}' if count < 10**12 else 'over a trillion'} combinations of "
            f"algorithm, environment and variant, on {len(file.seeds):,} seeds. The limits are "
            f"{MAX_COMBINATIONS:,} combinations and {MAX_RUNS:,} runs. Split the file, or make it "
            "smaller."
        )
    for algo in file.algos:
        get_algorithm(algo)
    variants = list(_expand_variants(file))
    env_paths = _make_directory_names("environments", file.envs)
    variant_paths = _make_directory_names("variants", [name for name, _ in variants])
    for seed, env, algo in itertools.product(file.seeds, file.envs, file.algos):
        for name, settings in variants:
            directory = file.out / env_paths[env] / algo / variant_paths[name] / f"seed-{seed}"
            yield Job(algo, env, name, seed, file.steps, settings, encoder, directory)


def _expand_variants(file: SweepFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each variant at each grid point, with a name such as `paper,gamma=0.9`."""
    grid = dict(sorted(file.grid.items()))  # so that key order does not affect run names
    for key, values in grid.items():
        if not values:
            raise OgiveError(f"grid has no values for {key}. List some, or remove it.")
    for name, overrides in file.variants.items():
        for conflict in grid.keys() & (overrides or {}):
            raise OgiveError(f"The variant {name} and the grid both set {conflict}; keep one.")
        for grid_values in itertools.product(*grid.values()):
            point = dict(zip(grid, grid_values, strict=True))
            parts = [] if name == "default" else [name]
            parts += [f"{key}={_format_value(point[key])}" for key in grid]
            yield ",".join(parts) or name, _merge_settings(file.settings, overrides or {}, point)


def _format_value(value: Any) -> str:
    with suppress(TypeError):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
    raise OgiveError(f"grid takes numbers, text, lists and mappings, not {value!r:.80}.")


def _merge_settings(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge `layers`, with later ones taking precedence. `env_kwargs` is merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        base, override = merged.get("env_kwargs"), layer.get("env_kwargs")
        merged |= layer
        if isinstance(base, dict) and isinstance(override, dict):
            merged["env_kwargs"] = base | override
    return merged


def _make_directory_names(kind: str, names: list[str]) -> dict[str, str]:
    """Map each of `names` to a directory name that is unique on a case-insensitive file system."""
    directories: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name in names:
        if name in directories:
            raise OgiveError(f"The list of {kind} has {name!r:.80} twice; keep one.")
        directory = re.sub(r"[^\w.,=+-]+", "-", name).strip(".-") or "unnamed"
        if len(directory.encode()) > MAX_NAME_BYTES:
            prefix = directory.encode()[: MAX_NAME_BYTES - 9].decode(errors="ignore")
            directory = f"{prefix}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        if directory.casefold() in owners:
            raise OgiveError(
                f"The {kind} {owners[directory.casefold()]!r:.80} and {name!r:.80} would share the "
                f"directory {directory}. Rename one."
            )
        directories[name], owners[directory.casefold()] = directory, name
    return directories
