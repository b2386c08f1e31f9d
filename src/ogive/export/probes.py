"""Synthetic test observations from an agent's training statistics, without its environment."""

import math
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from ogive.core.observations import CARRY, MASK, Leaf, Observations
from ogive.evaluation.predictor import Predictor
from ogive.forecasting.forecaster import Forecaster

PROBE_COUNT = 64
OUTLIER_COUNT, OUTLIER_STDS = 4, 12.0
"""The last rows are outliers, which exercise the clipping of observations and actions."""
MAX_INFORMATIVE_RANGE = 1e3
"""Bounds further apart than this are not used to estimate the observation range."""


def sample_probes(predictor: Predictor | Forecaster) -> Observations:
    rng, env_spec = np.random.default_rng(0), predictor.env_spec
    obs = {leaf.name: _sample_leaf(predictor, leaf, rng) for leaf in env_spec.leaves}
    actions, mask_leaves = env_spec.actions.discrete_actions, env_spec.mask_leaves
    if actions and (env_spec.masked or mask_leaves):
        always_allowed = rng.integers(actions.counts, size=(PROBE_COUNT, *actions.shape))
        allowed = rng.random((PROBE_COUNT, *actions.output_shape)) < 0.6
        obs[MASK] = actions.valid_action_mask & (
            allowed | (always_allowed[..., None] == np.arange(allowed.shape[-1]))
        )
        is_padded = [leaf.shape for leaf in mask_leaves] == [actions.output_shape]
        joined = (
            obs[MASK].reshape(PROBE_COUNT, -1)
            if is_padded
            else obs[MASK][:, actions.valid_action_mask]
        )
        for leaf in mask_leaves:
            leaf_mask, joined = np.hsplit(joined, [math.prod(leaf.shape)])
            obs[leaf.name] = leaf_mask.reshape(PROBE_COUNT, *leaf.shape).astype(leaf.dtype)
    if isinstance(predictor, Predictor) and predictor.model.init_carry() is not None:
        previous_obs = {name: rng.permutation(column) for name, column in obs.items()}
        carry = predictor.step(predictor.inference.attach_carry(previous_obs), rng).carry
        is_first = np.arange(PROBE_COUNT) % 8 == 0
        obs[CARRY] = predictor.inference.attach_carry(obs, carry, is_first)[CARRY]
    return obs


def _sample_leaf(
    predictor: Predictor | Forecaster, leaf: Leaf, rng: np.random.Generator
) -> Shaped[np.ndarray, "rows ..."]:
    shape = (PROBE_COUNT, *leaf.shape)
    if leaf.kind == "categories":
        indices = rng.integers(leaf.sizes, size=(PROBE_COUNT, len(leaf.sizes)))
        return (indices + leaf.starts).reshape(shape)
    low, high = _get_bounds(predictor, leaf)
    statistics = predictor.model.inputs.statistics.get(leaf.name)
    if statistics is not None and np.any(statistics.count):
        center, remainder, std, _ = (np.asarray(part).astype(float) for part in statistics)
        center += remainder
        # Perturb constant features too, or their path through the graph would go untested.
        std = np.where(std > 0, std, 0.1)
    else:
        is_narrow = high - low <= MAX_INFORMATIVE_RANGE
        center = np.where(is_narrow, (low + high) / 2, np.clip(0, low, high))
        std = np.where(is_narrow, (high - low) / 4, 1)
    noise = rng.standard_normal(shape)
    noise[-OUTLIER_COUNT:] *= OUTLIER_STDS
    samples = np.clip(center + std * noise, low, high)
    return samples if leaf.dtype == "float32" else np.rint(samples).astype(leaf.dtype)


def _get_bounds(predictor: Predictor | Forecaster, leaf: Leaf) -> tuple[Any, Any]:
    if added := predictor.added_leaves.get(leaf.name):
        return added["low"] - 1, added["high"] + 1
    space = reduce(getitem, leaf.path, predictor.env_spec.observation_space)  # type: ignore[arg-type]
    if not isinstance(space, spaces.Box):
        return 0, 1
    largest = float(np.finfo(np.float32).max)
    low, high = (bound.astype(float).clip(-largest, largest) for bound in (space.low, space.high))
    return low, high
