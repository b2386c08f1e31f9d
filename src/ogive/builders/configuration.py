"""Resolves settings against an environment, for a new agent or a saved one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ogive.builders.registry import make_builder
from ogive.config.algorithms import check_actions, get_algorithm
from ogive.config.env_kwargs import merge_env_kwargs
from ogive.config.resolve import (
    get_implied_settings,
    resolve_settings,
    validate_settings,
    warn_if_too_few_quantiles,
)
from ogive.config.schema import Settings
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.source import LogSource
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource

IMMUTABLE_SETTINGS = (
    *("preset", "head", "hidden_sizes", "activation", "layer_norm", "dueling", "smooth_actions"),
    *("image_encoder", "image_layout", "normalize_observations", "time_limit"),
    *("num_quantiles", "num_cosines", "tail_means", "scale_returns", "fraction_optimizer"),
    *("num_atoms", "v_min", "v_max", "exploration", "noisy_std", "memory", "memory_size"),
    *("batch_norm", "num_critics", "actor_sizes", "min_visits", "optimizer", "head_norm"),
    "scale_sparse_observations",
)
"""Settings that determine the meaning of the saved weights, and so cannot change."""
MANY_ACTIONS = range(8, 257)


def configure_agent(
    algo: str, source: EnvSource, given: Mapping[str, Any], *, has_baseline: bool = False
) -> tuple[Settings, EnvironmentSpec]:
    initial_options = resolve_settings(algo, given, source.traits).build_options(EnvOptions)
    env_spec = source.infer_spec(initial_options)
    given = {**given, **_get_source_settings(source, given)}
    check_actions(algo, env_spec.actions.kind)
    traits = {*source.traits, *_get_space_traits(env_spec)}
    if source.states_time_limit and given.get("demonstrations") is None:  # demos lack the time
        traits.add("timed")
    if has_baseline:
        traits.add("baseline")
    if _is_censored(source):
        traits.add("censored")
    other_settings = {name: given[name] for name in given.keys() - {"num_envs", "rollout_steps"}}
    default_settings = resolve_settings(algo, other_settings, traits)
    settings = resolve_settings(
        algo,
        _preserve_rollout_size(default_settings, source)
        | get_implied_settings(algo, given)
        | given,
        traits,
    )
    if settings.time_limit != initial_options.time_limit:
        env_spec = source.infer_spec(settings.build_options(EnvOptions))
    warn_if_too_few_quantiles(settings)
    names = tuple(
        augmentation.name for augmentation in make_builder(settings, env_spec).build_augmentations()
    )
    return settings, dataclasses.replace(env_spec, augmentations=names)


def reconfigure_agent(
    saved: Mapping[str, Any], source: EnvSource | None, changes: Mapping[str, Any]
) -> Settings:
    algo = saved["algo"]
    old_settings = validate_settings(algo, saved)
    new_settings = validate_settings(algo, {**saved, **changes}, whole=False)
    measure = new_settings.measure
    becomes_undiscounted = new_settings.gamma == 1 != old_settings.gamma
    if "env_kwargs" in changes:
        changes = {
            **changes,
            "env_kwargs": merge_env_kwargs(old_settings.env_kwargs, changes["env_kwargs"]),
        }
    values = {**saved, **get_implied_settings(algo, changes), **changes}
    if measure != old_settings.measure and "eval_episodes" not in changes:
        values["eval_episodes"] = max(old_settings.eval_episodes, measure.min_episode_count)
    if (
        becomes_undiscounted
        and old_settings.time_limit == "truncation"
        and not _is_censored(source)
    ):
        values["time_limit"] = changes.get("time_limit", "termination")
    if old_settings.device == "gpu" and "device" not in changes:
        values["device"] = "auto"  # the checkpoint may have moved to a machine without one
    if source:
        if saved.get("ray_address") and "ray_address" not in changes:
            raise OgiveError(
                f"This run's actors were on Ray at {saved['ray_address']!r}, and a checkpoint "
                "never decides which cluster is joined. Set ray_address again, or to None."
            )
        values |= {
            "env_kwargs": source.select_env_kwargs(old_settings.build_options(EnvOptions)),
            **_preserve_rollout_size(old_settings, source),
        }
        values |= {"env_workers": 0} if source.is_instance else {}
        values |= {**get_implied_settings(algo, changes), **changes}
        values |= _get_source_settings(source, changes)
    settings = validate_settings(algo, values)
    for name in IMMUTABLE_SETTINGS + ("gamma", "clip_rewards") * old_settings.episode_risk:
        old_value = getattr(old_settings, name, None)
        if name in changes and getattr(settings, name) != old_value:
            raise OgiveError(
                f"{name} cannot change once an agent exists; this one has {old_value!r}. "
                "Train a new agent to change it."
            )
    if (settings.risk, settings.episode_risk) != (old_settings.risk, old_settings.episode_risk):
        if old_settings.episode_risk or settings.episode_risk:
            raise OgiveError(
                "Under risk_scope='episode' an agent observes a budget that belongs to its "
                "measure, so neither can change once it exists. To act on another measure, give "
                "risk= to evaluate or to agent.wrap."
            )
        if source is None and not get_algorithm(algo).family.compares_actions:
            raise OgiveError(
                f"{algo}'s actor learned its actions for risk {old_settings.risk}, and cannot "
                "compare others. For another measure, resume training with that risk and env=."
            )
        warn_if_too_few_quantiles(settings)
    return settings


def _get_space_traits(env_spec: EnvironmentSpec) -> set[str]:
    """Return the traits of the spaces in `env_spec`, by which presets select defaults."""
    kinds, actions = {leaf.kind for leaf in env_spec.observations.leaves}, env_spec.actions
    has_many_actions = (
        actions.discrete_actions and np.isin(actions.discrete_actions.counts, MANY_ACTIONS).all()
    )
    has_trait = {
        actions.kind: True,
        "images": "image" in kinds,
        "tabular": kinds == {"categories"},
        "one-category": env_spec.observations.is_one_category,
        "many-actions": has_many_actions
        and not ("image" in kinds or env_spec.masked or actions.continuous_actions),
    }
    return {trait for trait in has_trait if has_trait[trait]}


def _is_censored(source: EnvSource | None) -> bool:
    """Return whether logged episodes can terminate, and some were truncated before a time limit.

    The return of such an episode is unfinished, so training must bootstrap it even at γ = 1.
    """
    if not isinstance(source, LogSource):
        return False
    lengths, truncated = source.logs.lengths, source.logs.truncated
    return not truncated.all() and bool((lengths[truncated] < lengths.max()).any())


def _preserve_rollout_size(settings: Settings, source: EnvSource) -> dict[str, Any]:
    return settings.get_env_count_overrides(source.fixed_count) if source.fixed_count else {}


def _get_source_settings(source: EnvSource, given: Mapping[str, Any]) -> dict[str, Any]:
    env_count = source.fixed_count
    if env_count is None:
        return {"env": source.id}
    if given.get("num_envs", env_count) != env_count:
        raise OgiveError(
            f"num_envs is {given['num_envs']}, but the instance has {env_count}. Leave num_envs "
            "out, or give an id or a function that makes a single environment."
        )
    if source.is_instance and given.get("env_kwargs"):
        raise OgiveError("env_kwargs cannot be applied to an environment instance.")
    return {"env": None, "num_envs": env_count}
