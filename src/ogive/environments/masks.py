"""Reading and validation of action masks. An absent mask allows every action."""

from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Bool

from ogive.core.observations import MASK, BadValueError, Observations, get_batch_size
from ogive.core.spec import MASK_KEYS, EnvironmentSpec


def get_info_mask(info: dict[str, Any]) -> Any:
    for key in MASK_KEYS:
        if info.get(key) is not None:
            return info[key]
    return None


def get_action_mask(env: gym.Env, info: dict[str, Any]) -> Any:
    """Return the action mask from `info` or from the `action_masks` of `env`, or None."""
    mask = get_info_mask(info)
    if mask is None and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")
    return mask() if callable(mask) else mask


def get_info_masks(info: dict[str, Any], row_count: int) -> list[Any]:
    """Return each row's mask from a vector environment's `info`, or None where it is absent."""
    for key in MASK_KEYS:
        if key in info:
            is_present = info.get(f"_{key}", [True] * row_count)
            return [
                _select_row(info[key], row) if is_present[row] else None for row in range(row_count)
            ]
    return [None] * row_count


def _select_row(masks: Any, row: int) -> Any:
    """Select `row` of `masks`. Gymnasium batches dicts by key, with presence flags in "_key"."""
    if not isinstance(masks, dict):
        return masks[row]
    return {
        key: _select_row(part, row)
        for key, part in masks.items()
        if f"_{key}" in masks and masks[f"_{key}"][row]
    }


def write_mask(obs: Observations, row: int, mask: Any, env_spec: EnvironmentSpec) -> None:
    actions = env_spec.actions
    if not actions.discrete_actions or (mask is None and MASK not in obs):
        return
    if MASK not in obs:
        obs[MASK] = np.ones((get_batch_size(obs), *actions.discrete_actions.output_shape), bool)
    obs[MASK][row] = True if mask is None else actions.read_mask(mask, 1)[0]


def add_observed_mask(obs: Observations, env_spec: EnvironmentSpec) -> None:
    """Set `obs[MASK]` to the intersection of the observation's mask and any mask from info."""
    actions, parts = env_spec.actions, [obs[leaf.name] for leaf in env_spec.mask_leaves]
    if parts:
        joined = parts[0] if len(parts) == 1 else np.hstack([x.reshape(len(x), -1) for x in parts])
        obs[MASK] = actions.read_mask(joined, len(joined)) & obs.get(MASK, True)


def check_mask(
    obs: Observations, env_spec: EnvironmentSpec, acting: Bool[np.ndarray, "rows"]
) -> None:
    """Raise if an `acting` row has an empty mask. In other rows, replace it with all actions."""
    if MASK in obs and (actions := env_spec.actions.discrete_actions):
        is_empty = np.logical_not(obs[MASK].any(axis=-1, keepdims=True))
        if is_empty[acting].any():
            detail = " for one of the choices" * bool(actions.shape)
            raise BadValueError(
                f"the action mask allows no action{detail}, and the episode is not over"
            )
        obs[MASK] |= is_empty & actions.valid_action_mask
