"""The search space: the settings that a search varies, and their allowed values."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from pydantic_core import PydanticSerializationError, to_jsonable_python

from ogive.config.algorithms import get_algorithm
from ogive.config.resolve import validate_settings
from ogive.core.errors import OgiveError

LR_RANGE, GAMMAS = (1e-4, 5e-3), [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
OFF_POLICY_SPACE = {"learning_rate": LR_RANGE, "gamma": GAMMAS, "batch_size": [32, 64, 128, 256]}
ACTOR_CRITIC_SPACE = OFF_POLICY_SPACE | {"critic_learning_rate": LR_RANGE, "polyak": (0.002, 0.1)}
DEFAULT_SPACES: dict[str, dict[str, Any]] = {
    "policy-gradient": {
        "learning_rate": LR_RANGE,
        "critic_learning_rate": LR_RANGE,
        "gamma": GAMMAS,
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "rollout_steps": [8, 16, 32, 64, 128, 256],
        "n_epochs": [4, 10, 20],
        "ent_coef": [0.0, 0.003, 0.01, 0.03, 0.1],
    },
    "q-learning": OFF_POLICY_SPACE
    | {
        "n_step": [1, 3, 5],
        "target_update_interval": [64, 256, 1000, 2000],
        "exploration_fraction": (0.05, 0.6),
        "exploration_final_eps": (0.005, 0.2),
    },
    "actor-critic": ACTOR_CRITIC_SPACE | {"n_step": [1, 3, 5], "noise_std": (0.05, 0.6)},
    "soft-actor-critic": ACTOR_CRITIC_SPACE | {"target_entropy": (-2.0, 0.3)},
}
UNTUNABLE_SETTINGS = ("algo", "env", "env_kwargs", "seed", "total_steps", "risk")
"""Settings that define the problem, or that the search itself sets."""


class SearchSpace:
    """Maps each setting to a list of choices or a range. Optuna samples a choice by its index."""

    def __init__(
        self, algo: str, space: Mapping[str, Any] | None, fixed: Mapping[str, Any]
    ) -> None:
        if space is None:
            default_space = DEFAULT_SPACES[get_algorithm(algo).family.name]
            space = {name: default_space[name] for name in default_space if name not in fixed}
        if not (isinstance(space, Mapping) and space):
            raise OgiveError("space needs at least one setting, as in {'n_step': [1, 3, 5]}.")
        self.plain = {name: _normalize_values(name, values) for name, values in space.items()}
        self.distributions: dict[str, BaseDistribution] = {}
        for name, values in self.plain.items():
            candidates = values if isinstance(values, list) else [values["low"], values["high"]]
            validated = [
                validate_settings(algo, {"head": "scalar", name: value}, whole=False)
                for value in candidates
            ]
            is_integer = all(isinstance(getattr(value, name), int) for value in validated)
            self.distributions[name] = _make_distribution(name, values, is_integer)

    def to_settings(self, point: Mapping[str, Any]) -> dict[str, Any]:
        choices = {name: values for name, values in self.plain.items() if isinstance(values, list)}
        return {k: choices[k][x] if k in choices else x for k, x in point.items()}

    def to_params(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the Optuna parameters for those of `settings` that are in the space."""
        point: dict[str, Any] = {}
        for name, values in self.plain.items():
            value = settings.get(name)
            if isinstance(values, list):
                point |= {name: values.index(value)} if value in values else {}
            elif value is not None and values["low"] <= value <= values["high"]:
                point[name] = value
        return point


def _normalize_values(name: str, values: Any) -> Any:
    """Return a list, or a dict of `low`, `high` and `log`. A wide positive range is logarithmic."""
    if name in UNTUNABLE_SETTINGS:
        raise OgiveError(f"{name} cannot be tuned. Leave it out of the space.")
    values = _to_builtin(values)
    if isinstance(values, CategoricalDistribution):
        values = _to_builtin(list(values.choices))
    elif isinstance(values, FloatDistribution | IntDistribution):
        values = _to_builtin({"low": values.low, "high": values.high, "log": values.log})
    elif isinstance(values, tuple) and len(values) == 2:
        values = {"low": values[0], "high": values[1]}
    if isinstance(values, list) and values:
        with suppress(PydanticSerializationError):
            return to_jsonable_python(values)
    keys = set(values) if isinstance(values, Mapping) else set()
    is_range = keys - {"log"} == {"low", "high"}
    if is_range and all(isinstance(x, int | float) for x in values.values()):
        return {"log": 0 < 10 * values["low"] <= values["high"], **values}
    raise OgiveError(
        f"The space has {values!r:.80} for {name}. Give a list of choices, such as [1, 3, 5], or a "
        "range, such as {low: 1e-4, high: 1e-2}."
    )


def _to_builtin(value: Any) -> Any:
    """Convert NumPy's scalars, any array and a `range` to Python's numbers and lists."""
    if hasattr(value, "__array__") or isinstance(value, range):
        return np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    return type(value)(map(_to_builtin, value)) if type(value) in (list, tuple) else value


def _make_distribution(name: str, values: Any, is_integer: bool) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(range(len(values)))
    try:
        return (IntDistribution if is_integer else FloatDistribution)(**values)
    except ValueError as error:
        raise OgiveError(f"The range of {name} cannot be used: {error}") from None
