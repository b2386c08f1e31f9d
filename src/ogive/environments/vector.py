"""A Gymnasium vector environment, in any of its three autoreset modes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from jaxtyping import Bool, Int, Shaped

from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import Envs, Step, call_reset, call_step, merge_rows
from ogive.environments.generators import find_duplicate_generators, reseed_generators
from ogive.environments.global_rngs import GlobalRngs, seed_globals
from ogive.environments.info import split_info_values
from ogive.environments.layers import is_stock, iterate_layers
from ogive.environments.masks import get_action_mask, get_info_masks, write_mask


class _CopyFinalObservation(gym.Wrapper):
    """Copies an episode's final observation and mask, before a reset can mutate them."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, mask = deepcopy((observation, get_action_mask(self.env, info)))
            info = info if mask is None else {**info, "action_mask": mask}
        return observation, reward, terminated, truncated, info


class VectorEnvs(Envs):
    """Adapts a `VectorEnv`. A step that only performs an autoreset is marked as not valid."""

    def __init__(self, env: VectorEnv, env_spec: EnvironmentSpec, *, owned: bool) -> None:
        super().__init__(env_spec, env.num_envs)
        self._env = env
        self._owned = owned
        # The attribute comes first, because some classes share one `metadata` among instances.
        declared_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared_mode))
        self._resetting = np.zeros(env.num_envs, bool)
        self._seed = 0
        self._get_masks: Callable[[], Any] | None = None
        if not is_stock(env):
            self._global_rngs = GlobalRngs()
            self.may_repeat = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def _reset(self, seed: int) -> Observations:
        self._resetting = np.zeros(self.num_envs, bool)
        self._seed = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2)
        with self._detect_worker_loss():
            if self._global_rngs:
                self._seed_sub_envs()
            observation, info = self._reset_all()
            self._get_masks = self._find_mask_method()
        return self._read_observation(observation, info)

    def _reset_all(self) -> tuple[Any, ...]:
        return call_reset(self._env.reset, self._seed)

    def _skip_episodes(self, counts: Int[np.ndarray, "envs"]) -> Observations:
        obs: Observations = {}
        for skip_index in range(counts.max()):
            rows = counts > skip_index
            result = call_reset(self._env.reset, self._seed, options={"reset_mask": rows.copy()})
            reset_obs = self._read_observation(*result)
            obs = merge_rows(rows, reset_obs, obs) if obs else reset_obs
        return obs

    def _step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step:
        with self._detect_worker_loss():
            result = call_step(self._step_vector_env, self.env_spec.actions.to_env(actions))
        observation, reward, terminated, truncated, info = result
        if np.shape(reward) != (self.num_envs,):
            raise BadValueError(f"the reward has shape {np.shape(reward)}, not ({self.num_envs},)")
        terminated, valid = np.array(terminated, bool), ~self._resetting
        ended = terminated | np.asarray(truncated, bool)
        next_obs = obs = self._read_observation(observation, info)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode == AutoresetMode.SAME_STEP and ended.any():
            next_obs = self._insert_final_observations(obs, info, ended)
        elif ended.any():
            result = self._env.reset(options={"reset_mask": ended.copy()})
            obs = merge_rows(ended, self._read_observation(*result), next_obs)
        logged_info = split_info_values(info, self.log_info, self.num_envs) if info else ()
        return Step(np.array(reward, float), next_obs, terminated, ended, valid, obs, logged_info)

    def get_raw_observations(self) -> list[Any]:
        return list(iterate(self._env.observation_space, self._raw_observation))

    def close(self) -> None:
        was_open, self.closed = not self.closed, True
        if self._owned and was_open:
            self._env.close()

    def _seed_sub_envs(self) -> None:
        """Seed the RNGs that `reset(seed=)` misses. Forked workers start with identical RNGs."""
        inner = self._env.unwrapped
        seed_globals(self._seed)
        if isinstance(inner, SyncVectorEnv):
            reseed_generators(find_duplicate_generators(inner.envs), self._seed)
        elif isinstance(inner, AsyncVectorEnv):
            seeds = range(self._seed, self._seed + self.num_envs)
            inner.set_attr("seed_globals", [partial(seed_globals, seed) for seed in seeds])
            inner.call("seed_globals")

    def _find_mask_method(self) -> Callable[[], Any] | None:
        if not self.env_spec.actions.discrete_actions:
            return None
        for layer in iterate_layers(self._env):
            if isinstance(layer, VectorEnv) and hasattr(layer, "action_masks"):
                return layer.action_masks
        inner = self._env.unwrapped
        if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
            return partial(inner.call, "action_masks")
        return None

    @contextmanager
    def _detect_worker_loss(self) -> Iterator[None]:
        """Report a dead worker. `AsyncVectorEnv` raises only `EOFError`, and `close` can hang."""
        try:
            yield
        except (EOFError, ConnectionError, OgiveError) as error:
            inner, cause = self._env.unwrapped, error.__cause__ or error
            if not isinstance(cause, EOFError | ConnectionError):
                raise
            # An exception in a worker sets its pipe to None. Propagate it unchanged.
            if not isinstance(inner, AsyncVectorEnv) or None in inner.parent_pipes:
                raise
            # Even `close(terminate=True)` first waits for the step, which raises again.
            for process in inner.processes:
                process.kill()
            inner.closed = True
            raise BadValueError("a worker process of the AsyncVectorEnv was lost") from None

    def _step_vector_env(self, actions: Shaped[np.ndarray, "envs ..."]) -> Any:
        inner = self._env.unwrapped
        if self._mode != AutoresetMode.SAME_STEP or not isinstance(inner, SyncVectorEnv):
            return self._env.step(actions)
        # Gymnasium has no hook between a sub-env's last step and its reset, so the sub-envs are
        # wrapped. For this call only, because the vector environment may be the user's.
        sub_envs, inner.envs = inner.envs, [_CopyFinalObservation(env) for env in inner.envs]
        try:
            return self._env.step(actions)
        finally:
            inner.envs = sub_envs

    def _read_observation(self, observation: Any, info: dict[str, Any]) -> Observations:
        self._raw_observation = observation
        # Gymnasium batches a Tuple space part by part, so a tuple is never several observations.
        layout = self.env_spec.observations
        read = layout.read_leaves if isinstance(observation, tuple) else layout.read_batch
        obs, is_single = read(observation)
        if is_single or any(len(array) != self.num_envs for array in obs.values()):
            raise BadValueError(f"the observation is not a batch of {self.num_envs}")
        masks = get_info_masks(info, self.num_envs)
        if self._get_masks and any(mask is None for mask in masks):
            pairs = zip(masks, self._get_masks(), strict=True)
            masks = [fallback if mask is None else mask for mask, fallback in pairs]
        for row, mask in enumerate(masks):
            if mask is not None:
                write_mask(obs, row, mask, self.env_spec)
        return obs

    def _insert_final_observations(
        self, obs: Observations, info: dict[str, Any], ended: Bool[np.ndarray, "envs"]
    ) -> Observations:
        final_obs = {name: array.copy() for name, array in obs.items()}
        masks = get_info_masks(info.get("final_info", {}), self.num_envs)
        for row in np.flatnonzero(ended).tolist():
            self.env_spec.observations.write_observation(final_obs, row, info["final_obs"][row])
            write_mask(final_obs, row, masks[row], self.env_spec)
        return final_obs
