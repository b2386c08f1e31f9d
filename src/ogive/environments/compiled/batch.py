"""A batch of JAX simulators, stepped together by one compiled call."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from operator import getitem
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.wrappers import TimeLimit
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from ogive.core.actions import ActionPart
from ogive.core.compilation_scope import OGIVE_CODE
from ogive.core.observations import MASK, BadValueError, Leaf, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import build_nested_value
from ogive.environments.base import Envs, Step
from ogive.environments.compiled.env import JaxEnv, Key
from ogive.environments.info import SUCCESS, InfoValues, extract_info_values
from ogive.environments.layers import iterate_layers
from ogive.environments.wrappers import get_time_limit, is_flat

ROW_STRIDES = np.array([0x9E3779B1, 0x85EBCA6B], np.uint32)


class EnvState(NamedTuple):
    """The state of one environment in the batch."""

    state: Any
    obs: Any
    time: Int[Any, "*envs"]
    episode: UInt32[Any, "*envs"]
    seed: UInt32[Any, "*envs 2"]
    lanes: UInt32[Any, "*envs"]
    """The number of rows whose episodes this environment runs in turn."""

    def derive_key(self) -> Key:
        """Return the PRNG key of this episode and step, for common random numbers."""
        count, lane = jnp.divmod(self.episode, self.lanes)
        return self.seed + lane * ROW_STRIDES + jnp.stack([count, self.time.astype(jnp.uint32)])


class StepOutcome(NamedTuple):
    reward: Float[Any, "*steps"]
    next_obs: dict[str, Shaped[Any, "..."]]
    terminated: Bool[Any, "*steps"]
    ended: Bool[Any, "*steps"]
    info: dict[str, Shaped[Any, "..."]]


class Dynamics:
    """Pure functions of a batch, for an environment that `is_jittable`."""

    def __init__(self, env: gym.Env, env_spec: EnvironmentSpec, log_info: Sequence[str]) -> None:
        assert isinstance(env.unwrapped, JaxEnv)
        self.env_spec, self._simulator, self._log_info = env_spec, env.unwrapped.simulator, log_info
        time_limits = (layer for layer in iterate_layers(env) if isinstance(layer, TimeLimit))
        self._limit = min(filter(None, map(get_time_limit, time_limits)), default=None)
        self.begin = jax.jit(
            lambda env_state: self._attach_observations(jax.vmap(self._reset_single)(env_state))
        )
        self.step_and_observe = jax.jit(lambda *args: self._attach_observations(*self.step(*args)))

    def step(
        self, env_state: EnvState, actions: Shaped[Array, "envs ..."]
    ) -> tuple[EnvState, StepOutcome]:
        """Step each environment, and reset those whose episodes end."""
        env_state, outcome = jax.vmap(self._step_single)(env_state, actions)

        def reset_if_ended(env_state: EnvState, ended: Bool[Array, ""]) -> EnvState:
            new = self._reset_single(env_state._replace(episode=env_state.episode + 1))
            return jax.tree.map(lambda new, old: jnp.where(ended, new, old), new, env_state)

        ended = outcome.ended
        env_state = jax.lax.cond(
            ended.any(), jax.vmap(reset_if_ended), lambda env_state, _: env_state, env_state, ended
        )
        return env_state, outcome

    def get_observations(self, env_state: EnvState) -> dict[str, Shaped[Array, "envs ..."]]:
        return jax.vmap(self._flatten_observation)(env_state.obs)

    def _attach_observations(self, env_state: EnvState, *others: Any) -> tuple[Any, ...]:
        return env_state, self.get_observations(env_state), *others

    def _reset_single(self, env_state: EnvState) -> EnvState:
        env_state = env_state._replace(time=jnp.zeros_like(env_state.time))
        obs, state = self._simulator.reset(env_state.derive_key())
        # Remove weak types, which would change at the first step and cause recompilation.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
        return env_state._replace(state=state, obs=self._format_observation(obs, env_state.time))

    def _step_single(
        self, env_state: EnvState, action: Shaped[Array, "..."]
    ) -> tuple[EnvState, StepOutcome]:
        env_state, actions = env_state._replace(time=env_state.time + 1), self.env_spec.actions
        parts = {part.path: _decode_action(part, action) for part in actions.parts}
        action = build_nested_value(actions.space, (), parts.get)
        new = self._simulator.step(env_state.derive_key(), env_state.state, action, env_state.time)
        reward, terminated, truncated = map(
            _to_scalar, ("reward", "terminated", "truncated"), new[2:5]
        )
        terminated = terminated.astype(bool) | _has_reached(env_state.time, self.env_spec.horizon)
        ended = terminated | truncated.astype(bool) | _has_reached(env_state.time, self._limit)
        _check_state(env_state.state, new.state)
        env_state = env_state._replace(
            state=new.state, obs=self._format_observation(new.obs, env_state.time)
        )
        info = {key: new.info[key] for key in (*self._log_info, SUCCESS) if key in new.info}
        return env_state, StepOutcome(
            reward.astype(float), self._flatten_observation(env_state.obs), terminated, ended, info
        )

    def _format_observation(self, obs: Any, time: Int[Array, ""]) -> Any:
        """Return `obs` in the wrapped environment's format, with time_left if it has one."""
        if horizon := self.env_spec.horizon:
            time_left = (horizon - time[None]) / horizon
            flat = is_flat(self._simulator.observation_space)
            obs = (
                jnp.append(obs, time_left) if flat else {"observation": obs, "time_left": time_left}
            )
        arrays = {leaf.path: _extract_leaf(leaf, obs) for leaf in self.env_spec.observations.leaves}
        return build_nested_value(self.env_spec.observation_space, (), arrays.get)

    def _flatten_observation(self, observation: Any) -> dict[str, Shaped[Array, "..."]]:
        spec = self.env_spec
        obs = {leaf.name: _extract_leaf(leaf, observation) for leaf in spec.observations.leaves}
        if not (spec.mask_leaves and (discrete := spec.actions.discrete_actions)):
            return obs
        allowed = jnp.concatenate([obs[leaf.name].ravel() != 0 for leaf in spec.mask_leaves])
        if allowed.size == discrete.valid_action_mask.size:
            return obs | {MASK: allowed.reshape(discrete.output_shape) & discrete.valid_action_mask}
        return obs | {
            MASK: jnp.zeros(discrete.output_shape, bool).at[discrete.valid_action_mask].set(allowed)
        }


class JaxEnvs(Envs):
    """A compiled rollout may also step these through `dynamics`, and then sets `running`."""

    running: EnvState

    def __init__(self, dynamics: Dynamics, num_envs: int, lanes: int, source_key: str) -> None:
        """`restore_state` accepts only a state that was saved with the same `source_key`."""
        super().__init__(dynamics.env_spec, num_envs)
        self._source_key = source_key
        self.dynamics, self._lanes = dynamics, lanes

    def _reset(self, seed: int) -> Observations:
        rows = np.arange(self.num_envs, dtype=np.uint32)
        seeds = np.random.SeedSequence(seed).generate_state(2) + rows[:, None] * ROW_STRIDES
        counts = np.zeros_like(rows, np.int32), 0 * rows, seeds, np.full_like(rows, self._lanes)
        start = jax.device_put(EnvState(None, None, *counts), _get_cpu_device())
        with OGIVE_CODE:
            self.running, obs = self.dynamics.begin(start)
        return copy_to_host(obs)

    def _step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step:
        with OGIVE_CODE:
            self.running, *results = self.dynamics.step_and_observe(self.running, actions)
        obs, (reward, next_obs, terminated, ended, info) = copy_to_host(results)
        valid, logged = np.ones_like(ended), self.extract_info_values(info)
        return Step(reward.astype(float), next_obs, terminated, ended, valid, obs, logged)

    def extract_info_values(
        self, info: dict[str, Shaped[np.ndarray, "envs ..."]]
    ) -> list[InfoValues]:
        rows = (dict(zip(info, row, strict=True)) for row in zip(*info.values(), strict=True))
        return [extract_info_values(row, self.log_info) for row in rows]

    def get_state(self) -> dict[str, Any] | None:
        leaves = enumerate(jax.tree.leaves(self.running))
        running = {str(index): np.asarray(_unwrap_key(leaf)) for index, leaf in leaves}
        return {"running": running, "made_from": self._source_key}

    def restore_state(self, state: dict[str, Any]) -> Observations | None:
        if state.get("made_from") != self._source_key:
            return None
        self.reset(0)
        templates, structure = jax.tree.flatten(self.running)
        saved = [state["running"][str(index)] for index in range(len(state["running"]))]
        expected = [(x.shape, x.dtype) for x in map(_unwrap_key, templates)]
        if [(x.shape, x.dtype) for x in saved] != expected:
            return None
        running = jax.tree.unflatten(structure, map(_rewrap_key, templates, saved))
        self.running = jax.device_put(running, _get_cpu_device())
        return copy_to_host(self.dynamics.get_observations(self.running))

    def get_raw_observations(self) -> list[Any]:
        obs = copy_to_host(self.running.obs)
        return [jax.tree.map(lambda x: x[row], obs) for row in range(self.num_envs)]  # noqa: B023

    def close(self) -> None:
        self.closed = True


def copy_to_host(arrays: Any) -> Any:
    """Copy `arrays` to NumPy, so that validation can modify them in place."""
    return jax.tree.map(np.array, arrays)


def _get_cpu_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _has_reached(time: Int[Array, ""], limit: int | None) -> Bool[Array, ""] | bool:
    return limit is not None and time >= limit


def _check_state(before: Any, after: Any) -> None:
    """Check that a step preserves the state's shapes and dtypes, as a scan carry must."""
    before_types, after_types = (
        [
            (jax.tree_util.keystr(path), jnp.shape(leaf), str(jnp.result_type(leaf)))
            for path, leaf in jax.tree.leaves_with_path(state)
        ]
        for state in (before, after)
    )
    for old, new in zip_longest(before_types, after_types):
        if old != new:
            raise BadValueError(
                f"the state's shapes and types must be constant, and {old} became {new}"
            )


def _to_scalar(name: str, value: Any) -> Shaped[Array, ""]:
    if jnp.size(value) != 1:
        raise BadValueError(f"the {name} has shape {jnp.shape(value)}, and must be one number")
    return jnp.reshape(value, ())


def _extract_leaf(leaf: Leaf, obs: Any) -> Shaped[Array, "..."]:
    try:
        array = jnp.asarray(reduce(getitem, leaf.path, obs))
    except (LookupError, TypeError):
        raise BadValueError(f"{leaf.name} is missing, or is not one array") from None
    if array.shape != leaf.shape and not array.size == 1 == math.prod(leaf.shape):
        raise BadValueError(f"{leaf.name} has shape {array.shape}, not {leaf.shape}")
    return array.reshape(leaf.shape).astype(leaf.dtype)


def _decode_action(part: ActionPart, action: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Decode `part` of one `action`, as `to_env` does, but traceably."""
    layout, space = part.layout, part.layout.space
    value = action.ravel()[part.columns].reshape(space.shape)
    if layout.discrete_actions:
        value += np.asarray(getattr(space, "start", 0))
    elif layout.continuous_actions and not layout.raw:
        center = layout.continuous_actions.center.reshape(space.shape)
        value = center + layout.continuous_actions.half_width.reshape(space.shape) * value
        value = jnp.clip(
            value if space.dtype.kind == "f" else jnp.rint(value), space.low, space.high
        )
    return value.astype(jax.dtypes.canonicalize_dtype(space.dtype))


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _rewrap_key(leaf: Any, saved: Any) -> Any:
    if _is_key(leaf):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf))
    return saved
