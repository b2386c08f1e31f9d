"""Static inspection of an environment: its spaces, and checks for unsupported features."""

import inspect
from dataclasses import replace

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import RESET_HINT
from ogive.environments.envpool import check_envpool, is_envpool
from ogive.environments.layers import is_stock_layer, iterate_layers
from ogive.environments.masks import add_observed_mask
from ogive.environments.options import EnvOptions
from ogive.environments.wrappers import Horizon

NORMALIZER_STATISTICS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}
"""Gymnasium's wrappers, single and vector, and the attribute that holds each one's statistics."""


def infer_env_spec(env: gym.Env | VectorEnv, options: EnvOptions) -> EnvironmentSpec:
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    names = (f"{prefix}observation_space", f"{prefix}action_space")
    for name in names:
        if not isinstance(getattr(env, name, None), gym.Space):
            raise OgiveError(f"The environment needs a Gymnasium space as its {name}.")
    spaces = getattr(env, names[0]), getattr(env, names[1])
    env_spec = EnvironmentSpec(*spaces, options.image_layout, raw_actions=options.as_given)
    _ = env_spec.observations, env_spec.actions  # each raises for an unsupported space
    _check_mask_shape(env_spec)
    _check_reset(env)
    if is_envpool(env):
        check_envpool(env)
    for layer in iterate_layers(env):
        _check_normalizer(layer)
        _check_clipping(layer)
    horizon = next(
        (layer.episode_length for layer in iterate_layers(env) if isinstance(layer, Horizon)), None
    )
    return replace(env_spec, masked=bool(env_spec.mask_leaves), horizon=horizon)


def _check_mask_shape(env_spec: EnvironmentSpec) -> None:
    obs = env_spec.observations.allocate_batch(1) if env_spec.mask_leaves else {}
    for array in obs.values():
        array.fill(1)
    try:
        add_observed_mask(obs, env_spec)
    except BadValueError:
        shapes = " and ".join(f"{leaf.name} has {leaf.shape}" for leaf in env_spec.mask_leaves)
        raise OgiveError(
            f"An action mask needs a value for each action of {env_spec.action_space}, and "
            f"{shapes}. Give it that shape or, if it is not a mask, another key."
        ) from None


def _check_reset(env: gym.Env | VectorEnv) -> None:
    """Check that the outermost user-defined layer accepts a seed. Stock wrappers forward it."""
    user_layer = next((layer for layer in iterate_layers(env) if not is_stock_layer(layer)), env)
    try:
        inspect.signature(user_layer.reset).bind(seed=0)
    except TypeError as error:
        raise OgiveError(
            f"{type(user_layer).__name__}.reset cannot be called with a seed: {error}. {RESET_HINT}"
        ) from None


def _check_normalizer(layer: gym.Env | VectorEnv) -> None:
    for name, attribute in NORMALIZER_STATISTICS.items():
        if isinstance(layer, AsyncVectorEnv):
            is_wrapped = all(layer.call("has_wrapper_attr", attribute))
            is_settable = is_wrapped and all(layer.call("has_wrapper_attr", "update_running_mean"))
            is_updating = is_settable and any(layer.get_attr("update_running_mean"))
        else:
            classes = getattr(wrappers, name), getattr(wrappers.vector, name)
            is_updating = isinstance(layer, classes) and layer.update_running_mean
        if is_updating:
            raise OgiveError(
                f"The environment is wrapped in {name}, whose statistics differ in each copy and "
                "are not saved, so evaluation would not score what was trained. Leave the wrapper "
                "out: Ogive normalizes observations and scales returns by itself."
            )


def _check_clipping(layer: gym.Env | VectorEnv) -> None:
    """Reject ALE's reward clipping, which only the vector environment's `spec` reveals."""
    if isinstance(layer, VectorEnv) and type(layer).__module__.startswith("ale_py."):
        if layer.spec and not layer.spec.kwargs.get("reward_clipping", True):
            return
        raise OgiveError(
            "ALE's vector environment has reward_clipping on by default, which hides the game's "
            "score. Give the game's id, or gymnasium.make_vec(id, n, reward_clipping=False). "
            "Ogive's clip_rewards clips for training alone."
        )
