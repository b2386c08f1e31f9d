"""Resolves validated settings from a preset and the user's overrides."""

import math
import warnings
from collections.abc import Collection, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from pydantic import ValidationError

from ogive.config.algorithms import ALGORITHMS, get_algorithm
from ogive.config.schema import Settings
from ogive.config.values import MAX_ATOMS
from ogive.core.errors import OgiveError, format_suggestion

UNKNOWN_SETTING_HINTS = {
    "n_steps": "Use rollout_steps for a rollout's length, or n_step for n-step returns.",
    "tau": "Use polyak for the rate at which the target network moves.",
    "n_envs": "Use num_envs.",
    "net_arch": "Use hidden_sizes.",
    "policy_kwargs": "Use hidden_sizes, activation and num_quantiles.",
    "encoder": "It is code, so give it as encoder= in Python, or as --encoder module:function.",
    "format_version": "It marks a file for --config, so leave it out here.",
    "lr": "Use learning_rate.",
    **dict.fromkeys(
        ("priority_kl_coef", "priority_kl_direction", "priority_ent_coef"),
        "Leave it out: priority='dual' has no KL or entropy term.",
    ),
}


def resolve_settings(algo: str, given: Mapping[str, Any], traits: Collection[str] = ()) -> Settings:
    """Return the settings of `algo` for an environment with `traits`, such as `atari`."""
    entry = get_algorithm(algo)
    user = validate_settings(algo, {"head": entry.head, **given}, whole=False)
    if user.preset == "default" and user.measure.cvar_parameters and "risk_scope" not in given:
        return resolve_settings(algo, {**given, "risk_scope": "episode"}, traits)
    tags = {"all", algo, entry.family.name, entry.policy_step, f"{user.head}-head", *traits}
    if given.get("demonstrations") is not None:
        tags.add("demonstrations")
    if user.num_actors:
        tags.add("actors")
    if user.memory:
        tags.add("memory")
    if not user.measure.is_mean:
        tags.add("risk")
    if user.episode_risk:
        tags.add("budget")
    if user.gamma == 1 or (user.episode_risk and "gamma" not in given):
        tags.add("undiscounted")
    values: dict[str, Any] = {"head": entry.head, "eval_episodes": user.measure.min_episode_count}
    foreign = _list_foreign_settings(entry.family.settings)
    for section, settings in _load_preset(user.preset).items():
        if all(tags.intersection(choices.split("|")) for choices in section.split()):
            values |= {name: value for name, value in settings.items() if name not in foreign}
    if entry.policy_step and user.num_actors:  # the actors split one rollout
        values["num_envs"] = math.ceil(values.get("num_envs", 1) / int(user.num_actors))
    if given.keys() & {"num_atoms", "v_min", "v_max"}:
        values["head"] = entry.head
    if user.episode_risk:
        values["gamma"] = 1.0
    if (user.episode_risk or user.gamma == 1) and "censored" not in tags:
        observes_time = user.episode_risk and "timed" in tags
        values["time_limit"] = "horizon" if observes_time else "termination"
    if user.preset == "default" and (tail := user.measure.cvar_parameters):
        default_count = values.get("num_quantiles", Settings.model_fields["num_quantiles"].default)
        values["num_quantiles"] = min(max(default_count, math.ceil(1 / tail[0] - 1e-9)), MAX_ATOMS)
    return validate_settings(algo, values | get_implied_settings(algo, given) | dict(given))


def validate_settings(algo: str, values: Mapping[str, Any], *, whole: bool = True) -> Settings:
    """Validate the names and ranges of `values`, and, if `whole`, cross-field constraints."""
    entry = get_algorithm(algo)
    schema = entry.family.settings
    if values.get("algo", algo) != algo:
        raise OgiveError(
            f"These settings are for {values['algo']!r:.80}, not {algo}. Train that, or remove "
            "algo and head from them."
        )
    for name in values:
        if name not in schema.model_fields:
            raise OgiveError(_describe_unknown_setting(algo, str(name), schema))
    try:
        settings = schema(**{**values, "algo": algo})
    except ValidationError as error:
        errors = [detail for detail in error.errors() if whole or detail["loc"]]
        if not errors:
            return schema.model_construct(**{**values, "algo": algo})
        raise OgiveError(_describe_validation_error(errors[0], values)) from None
    if whole and entry.policy_step == "trust-region" and values.get("target_kl") is None:
        raise OgiveError(f"{algo} needs a target_kl: it is the size of the trust region.")
    return settings


def get_implied_settings(algo: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `given` implies, which override the preset's paired values."""
    implied: dict[str, Any] = {}
    if "polyak" in given and float(given["polyak"]) < 1:
        implied["target_update_interval"] = 1
    if "target_update_interval" in given and float(given["target_update_interval"]) > 1:
        implied["polyak"] = 1.0
    if "exploration_fraction" in given:
        implied["exploration_steps"] = None
    if get_algorithm(algo).policy_step and given.keys() & {
        "rollout_steps",
        "batch_size",
        "n_epochs",
    }:
        implied["grow_rollouts"] = False
    if "ent_coef" in given:
        implied["ent_decay"] = False
    if "gae_lambda" in given:
        implied |= {"adaptive_lambda": False, "min_gae_lambda": None}
    return implied


def warn_if_too_few_quantiles(settings: Settings) -> None:
    """Warn if the risk level is below 1 / num_quantiles, which the head cannot resolve."""
    tail, quantile_count = settings.measure.cvar_parameters, settings.num_quantiles
    if settings.head == "implicit":
        quantile_count = min(quantile_count, settings.num_acting_quantiles or quantile_count)
    if tail and settings.head != "categorical" and tail[0] < 1 / quantile_count:
        warnings.warn(
            f"A risk level of {tail[0]:g} is finer than the head's {quantile_count} quantiles "
            f"resolve. Train with num_quantiles of {math.ceil(1 / tail[0])} or more, or with "
            "head='categorical'.",
            stacklevel=2,
        )


@cache
def _list_foreign_settings(schema: type[Settings]) -> set[str]:
    """Return the settings of other families alone. A preset's misspelled name stays an error."""
    schemas = (entry.family.settings for entry in ALGORITHMS.values())
    return {name for other in schemas for name in other.model_fields} - schema.model_fields.keys()


@cache
def _load_preset(name: str) -> dict[str, dict[str, Any]]:
    return yaml.safe_load((files("ogive.config") / "presets" / f"{name}.yaml").read_bytes())


def _describe_unknown_setting(algo: str, name: str, schema: type[Settings]) -> str:
    if name in UNKNOWN_SETTING_HINTS:
        return f"Ogive has no setting {name!r}. {UNKNOWN_SETTING_HINTS[name]}"
    supporting = [
        key for key, entry in ALGORITHMS.items() if name in entry.family.settings.model_fields
    ]
    if supporting:
        return f"The setting {name!r} does not apply to {algo}. It is for {', '.join(supporting)}."
    return (
        f"Unknown setting {name!r}.{format_suggestion(name, schema.model_fields)} "
        f"`ogive config {algo}` lists them all."
    )


def _describe_validation_error(detail: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not detail["loc"]:
        return f"These settings do not fit together: {reason}."
    name = detail["loc"][0]
    return f"The setting {name} cannot be {values[name]!r:.80}: {reason}."
