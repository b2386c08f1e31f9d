"""Format versions of the settings files that Ogive writes, so that old runs stay reproducible."""

import warnings
from collections.abc import Mapping
from typing import Any

from ogive.config.algorithms import ALGORITHMS
from ogive.config.schema import RUNTIME_SETTINGS, Settings
from ogive.core.errors import OgiveError

VERSION_KEY, SETTINGS_VERSION = "format_version", 3

_REMOVED_IN_2 = ("priority_kl_coef", "priority_kl_direction", "priority_ent_coef")
_ADDED_IN_2 = {
    *("weight_decay", "head_norm", "smooth_actions", "memory", "memory_size", "sequence_length"),
    *("sum_quantiles", "exponential_tail", "forecast_share", "log_info", "tracker", "stop_score"),
    *("stop_patience", "overlap", "grow_rollouts", "adaptive_lambda", "ent_decay", "optimizer"),
    *("weight_norm", "exploration_rank_power", "demo_loss", "min_visits", "num_actors"),
    *("observation", "action", "reward", "episode", "time", "truncated"),
}
_ADDED_IN_3 = {
    *("limit_reward_outlier", "holdout_fraction", "terminated", "action_probability", "labels"),
    *("time_format", "one_step_episodes", "window_length", "observation_space", "action_space"),
    *("cut_traces", "ez_greedy", "n_step_share", "scale_sparse_observations"),
    *("normalization_window", "min_gae_lambda", "cloning_steps"),
}
_IMPLIED_BY_PAPER = {"cut_traces": False, "ez_greedy": False, "n_step_share": 1.0}
"""Before format 3, the `paper` preset implied these values."""
_ADDED_AFTER = {1: _ADDED_IN_2 | _ADDED_IN_3, 2: _ADDED_IN_3, 3: set()}
"""By version, the settings that came later. A field's own default is the earlier behavior."""
_CHANGES_AFTER = {
    1: (
        "n-step windows end before an exploratory action",
        "Q-learning holds random actions until the first reward",
        "observation statistics exclude outliers",
        "rewards are measured from their offset, and a lone outlier is limited",
        "tail means are learned from each tail's own edge",
        "a Gaussian policy's deterministic action is the mean of its clipped samples",
        "the episode scope of risk relabels budgets in replay",
    ),
    2: (
        "a huge reward counts in full once it has occurred in two steps, not three rounds",
        "a seed gives other random numbers",
    ),
}
"""By version, the changes to training since then that no setting reverts."""
_GIVEN_AS_ARGUMENTS = ("algo", "env", "total_steps")


def strip_version(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `values` without the format version and the settings that no longer exist."""
    version = values.get(VERSION_KEY, SETTINGS_VERSION)
    if type(version) is not int or not 1 <= version <= SETTINGS_VERSION:
        raise OgiveError(
            f"{VERSION_KEY} is {version!r:.80}, and this Ogive reads 1 to {SETTINGS_VERSION}. "
            "Upgrade Ogive if a newer release wrote these settings."
        )
    return {name: values[name] for name in values if name not in (VERSION_KEY, *_REMOVED_IN_2)}


def get_preset_implied_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that stored `values` lack, because their preset used to imply them."""
    if values.get("preset") != "paper":
        return {}
    absent = (_get_family_fields(values).keys() - values.keys()) & _IMPLIED_BY_PAPER.keys()
    return {name: _IMPLIED_BY_PAPER[name] for name in sorted(absent)}


def upgrade_settings(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the settings that reproduce a file's run, and warn of what may differ.

    Args:
        values: The file's content. A handwritten file's is returned unchanged.
        source: The file's name, for the warning.
    """
    if VERSION_KEY not in values and not _has_most_of(values, set(Settings.model_fields)):
        return dict(values)
    settings = strip_version(values)
    fields = _get_family_fields(settings)
    version = values.get(VERSION_KEY) or 1 + _has_most_of(values, _ADDED_IN_2 & fields.keys())
    absent = [
        name for name in fields if name not in (*settings, *_GIVEN_AS_ARGUMENTS, *RUNTIME_SETTINGS)
    ]
    if version < SETTINGS_VERSION:
        # Format 2's settings came one at a time, so a file of that format may predate some.
        pinned = {*_ADDED_AFTER[1], "risk_scope"}.intersection(absent)
        settings |= {name: fields[name].default for name in pinned}
        settings |= get_preset_implied_values(values)
        if "time_limit" in absent and settings["risk_scope"] == "step":
            settings["time_limit"] = "truncation"
        if version == 1 and "forecast_share" in absent:
            settings["forecast_share"] = 0.0
    notes = []
    if changes := _CHANGES_AFTER.get(version):
        notes.append(f"Training has changed since then: {'; '.join(changes)}.")
    if missing := [name for name in absent if name not in _ADDED_AFTER[version]]:
        descriptions = (
            f"{name} (now {settings.get(name, 'the current default')})" for name in missing
        )
        notes.append(f"It lacks {', '.join(descriptions)}.")
    if notes:
        warnings.warn(
            f"{source} has settings of format {version}, and may not repeat its run exactly. "
            + " ".join(notes),
            stacklevel=2,
        )
    return settings


def _get_family_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the family that the keys of `values` identify: it may lack `algo`."""
    schemas = (entry.family.settings.model_fields for entry in ALGORITHMS.values())
    return min(schemas, key=lambda each: len(each.keys() ^ values.keys()))


def _has_most_of(values: Mapping[str, Any], names: set[str]) -> bool:
    """Return whether `values` has most of `names`, as a generated file of format 1 or 2 does."""
    return 2 * len(names & values.keys()) > len(names)
