"""Gymnasium environments, stepped sequentially in one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Int, Shaped

from ogive.core.observations import MASK, BadValueError, Observations, concatenate_batches
from ogive.core.spec import EnvironmentSpec
from ogive.environments.base import (
    Envs,
    Step,
    call_reset,
    call_step,
    check_rewards,
    describe_reset_errors,
)
from ogive.environments.cloning import clone_env
from ogive.environments.generators import find_generators, reseed_generators
from ogive.environments.global_rngs import GlobalRngs, PolicyRngs, seed_globals
from ogive.environments.info import SUCCESS, InfoValues, extract_info_values
from ogive.environments.layers import is_stock
from ogive.environments.masks import get_action_mask, get_info_mask, write_mask
from ogive.environments.rollout import TimeStep, check_length

MAX_REPLAY_STEPS = 100_000
"""The maximum number of an episode's actions that are stored for resuming it."""
MAX_BATCH_STEPS, MAX_BATCH_VALUES = 256, 2**18
"""Limits on the consecutive steps that are checked at once."""
MAX_CLONED_VALUES = 2**14
"""The limit on the values in the observations of all clones."""
NUMBER_TYPES = float, int, np.floating, np.integer
FLOAT_DTYPES = np.dtype(np.float32), np.dtype(np.float64)

Outcome = tuple[float, bool, bool, InfoValues]
"""A step's reward, `terminated`, `ended` and logged info."""


class Placement(NamedTuple):
    """The position and role of some environments within a larger batch."""

    entropy: tuple[int, ...] | None
    """Seeds what their constructors draw from the global generators."""
    copies: bool = False
    """Whether several copies run concurrently, in any process."""
    first_row: int = 0
    """The offset in the larger batch, whose other rows other processes step."""
    episodes: int | None = None
    """The number of episodes to run. A single environment is not reset after the last."""
    lanes: int = 1
    """Those episodes have the seeds that this many rows would give them."""
    clones: int = 0
    """How many clones of the environment may run beside it, if that gives the same episodes."""


class SerialEnvs(Envs):
    """Each episode has its own seed, so replaying its seed and actions restores it exactly."""

    def __init__(
        self,
        envs: Sequence[gym.Env],
        env_spec: EnvironmentSpec,
        placement: Placement,
        *,
        owned: bool,
    ) -> None:
        leaves = env_spec.observations.leaves
        self._feature_count = sum(leaf.features for leaf in leaves)
        is_array = not leaves[0].path and leaves[0].dtype == "float32"
        self._array_shape = leaves[0].shape if is_array else None
        count = min(placement.clones, MAX_CLONED_VALUES // self._feature_count)
        clones, uses_random = clone_env(envs[0], count) if count else ([], False)
        self._owned, envs = envs if owned else (), [*envs, *clones]
        super().__init__(env_spec, len(envs))
        self._envs, self._placement = envs, placement
        self._idle_rows: set[int] = set()
        self._discrete = env_spec.actions.discrete_actions is not None
        self._has_masks = [False] * len(envs)
        self._seed, self._raw_obs = 0, [None] * len(envs)
        self._episodes = [0] * len(envs)
        self._actions: list[list[Shaped[np.ndarray, "..."]]] = [[] for _ in envs]
        self._skips, self._stride = [0] * len(envs), 1
        # A seed makes ALE load its ROM again, which can take as long as the whole episode.
        self._seeds_once = type(envs[0].unwrapped).__module__.startswith("ale_py.")
        self._seeded: set[int] = set()
        stock = all(map(is_stock, envs))
        if clones:
            self._global_rngs = GlobalRngs(len(envs), uses_random)
        elif not stock:
            self._global_rngs = GlobalRngs(0 if placement.episodes else len(envs))
        self.may_repeat = placement.copies and not (stock or self._seeds_once)
        self._generators = [find_generators(env) if self.may_repeat else [] for env in envs]

    def _reset(self, seed: int) -> Observations:
        self._seed, self._episodes, self._seeded = seed, [0] * self.num_envs, set()
        obs = self._allocate_batch()
        for row in range(self.num_envs):
            self._reset_row(row, obs, self._stride - 1)
        return obs

    def _skip_episodes(self, counts: Int[np.ndarray, "envs"]) -> Observations:
        obs = self._allocate_batch()
        for row in np.flatnonzero(counts).tolist():
            self._skips[row] += int(counts[row])
            self._reset_row(row, obs, int(counts[row]) - 1)
        return obs

    def _set_episode_stride(self, copies: int) -> None:
        self._stride = copies

    def _step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step:
        next_obs = obs = self._allocate_batch()
        outcomes = [
            self._step_idle_row(row, next_obs)
            if row in self._idle_rows
            else self._step_row(row, action, next_obs, row)
            for row, action in enumerate(self.env_spec.actions.to_env_sequence(actions))
        ]
        if not self._placement.episodes:  # an evaluation is never resumed
            # Copied, and only now: an environment that raises leaves the last whole step's state.
            for history, action in zip(self._actions, np.array(actions), strict=True):
                if len(history) < MAX_REPLAY_STEPS:
                    history.append(action)
        *columns, info = zip(*outcomes, strict=True)
        reward, terminated, ended = map(np.array, columns)
        is_last = self.num_envs == 1 and self._episodes[0] + 1 == self._placement.episodes
        if np.count_nonzero(ended) and not is_last:
            obs = {name: array.copy() for name, array in next_obs.items()}
            for row in np.flatnonzero(ended).tolist():
                self._episodes[row] += 1
                self._reset_row(row, obs, self._stride - 1)
        valid = np.ones(self.num_envs, bool)
        return Step(reward, next_obs, terminated, ended, valid, obs, info if any(info) else ())

    def rollout_episodes(
        self, obs: Observations, select_action: Callable[[Any, bool], Any], max_length: int
    ) -> Iterator[TimeStep]:
        """Run `rollout` on a single environment, with consecutive steps checked as one batch.

        Args:
            obs: The result of `reset`.
            select_action: Maps the environment's own observation, and whether it is the first of
                an episode, to the action as it is stored and as the environment takes it.
            max_length: The limit on the steps of an episode.
        """
        rngs, episode, length = PolicyRngs(), 0, 0
        act = rngs.wrap_policy(select_action) if self._global_rngs else select_action
        size = min(MAX_BATCH_STEPS, MAX_BATCH_VALUES // self._feature_count + 1)
        with self.use_env_rngs():
            while episode != self._placement.episodes:
                next_obs = self.env_spec.observations.allocate_batch(size)
                actions = []
                outcomes = []
                try:
                    with rngs.detect_draws():
                        for index in range(min(size, max_length + 1 - length)):
                            stored, action = act(self._raw_obs[0], not length + index)
                            outcomes.append(outcome := self._step_row(0, action, next_obs, index))
                            actions.append(stored)
                            if outcome[2]:
                                break
                except Exception as error:
                    if outcomes:  # an earlier step's bad value may be the cause
                        self._check_steps(next_obs, outcomes)
                    if isinstance(error, BadValueError):
                        raise self.make_step_error(error, 1) from error
                    raise
                step, rows = self._check_steps(next_obs, outcomes), np.arange(len(outcomes))
                check_length(length := length + len(rows), max_length)
                both = concatenate_batches([obs, step.obs])
                before = {name: column[:-1] for name, column in both.items()}
                obs = {name: column[-1:] for name, column in both.items()}
                yield TimeStep(before, np.array(actions), step, rows, np.full_like(rows, episode))
                if step.ended[-1]:
                    episode, length = episode + 1, 0
                    if episode != self._placement.episodes:
                        obs = self._start_episode(episode)

    def _start_episode(self, episode: int) -> Observations:
        """Begin episode number `episode` of a single environment."""
        self._episodes[0], obs = episode, self._allocate_batch()
        with describe_reset_errors():
            self._reset_row(0, obs, 0)
            self._check_observations(obs, acting=np.ones(1, bool))
        return obs

    def _check_steps(self, written: Observations, outcomes: list[Outcome]) -> Step:
        """Check and count consecutive steps, whose observations are the first rows of `written`."""
        *columns, info = zip(*outcomes, strict=True)
        reward, terminated, ended = map(np.array, columns)
        obs = {name: array[: len(info)] for name, array in written.items()}
        try:
            check_rewards(reward)
            self._check_observations(obs, acting=~ended)
        except BadValueError as error:
            for index in range(len(info) * (len(info) > 1)):  # to name the first that fails
                self._check_steps({k: v[index:] for k, v in written.items()}, [outcomes[index]])
            raise self.make_step_error(error, 1) from error
        self.steps += len(info)
        terminated |= ended & self.truncation_terminates
        valid = np.ones_like(ended)
        return Step(reward, obs, terminated, ended, valid, obs, info if any(info) else ())

    def get_state(self) -> dict[str, Any] | None:
        if any(len(actions) >= MAX_REPLAY_STEPS for actions in self._actions):
            return None
        rows = enumerate(self._actions, self._placement.first_row)
        return {
            "seed": self._seed,
            "episodes": list(self._episodes),
            "actions": {str(row): np.array(history) for row, history in rows},
            "skips": list(self._skips),
            "stride": self._stride,
        }

    def restore_state(self, state: dict[str, Any]) -> Observations | None:
        if len(state["episodes"]) != self.num_envs:
            return None
        self._seed, self._episodes, self._seeded = state["seed"], list(state["episodes"]), set()
        self._skips, self._stride = list(state.get("skips", self._skips)), state.get("stride", 1)
        self.begun, self.may_repeat = True, self.may_repeat and not any(self._skips)
        obs, first = self._allocate_batch(), self._placement.first_row
        try:
            with self.use_env_rngs():
                for row, (skips, count) in enumerate(zip(self._skips, self._episodes, strict=True)):
                    self._reset_row(row, obs, skips + count * self._stride * (self._stride > 1))
                for row in range(self.num_envs):
                    if not self._replay_actions(row, state["actions"][str(first + row)], obs):
                        return None
            self._check_observations(obs, acting=np.ones(self.num_envs, bool))
        except BadValueError:
            return None
        return obs

    def get_raw_observations(self) -> list[Any]:
        return self._raw_obs

    def close(self) -> None:
        was_open, self.closed = not self.closed, True
        with ExitStack() as stack:  # one that fails to close must not keep the others open
            for env in self._owned if was_open else ():
                stack.callback(env.close)

    def _replay_actions(
        self, row: int, actions: Shaped[np.ndarray, "time ..."], out: Observations
    ) -> bool:
        self._actions[row] = list(actions)
        to_env = self.env_spec.actions.to_env_sequence
        return not any(self._step_row(row, to_env(x[None])[0], out, row)[2] for x in actions)

    def _reset_row(self, row: int, out: Observations, skip_count: int) -> None:
        """Reset environment `row`, after skipping `skip_count` of the simulator's episodes."""
        lane, count = self._placement.first_row + row, self._episodes[row]
        if self._placement.episodes:
            count, lane = divmod(episode := row + count * self.num_envs, self._placement.lanes)
            if episode >= self._placement.episodes:
                self._idle_rows.add(row)
        entropy = [self._seed, lane, count]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
        reset_seed = None if self._seeds_once and row in self._seeded else seed
        self._seeded.add(row)
        for _ in range(skip_count + 1):
            if self._global_rngs:
                self._global_rngs.enter_row(row)
                seed_globals(seed)
                reseed_generators(self._generators[row], seed)
            observation, info = call_reset(self._envs[row].reset, reset_seed)
        self._actions[row] = []
        self._has_masks[row] = self._envs[row].has_wrapper_attr("action_masks")
        self._write_obs(out, row, row, observation, info)
        if self._global_rngs:
            self._global_rngs.exit_row(row, stepped=False)

    def _step_idle_row(self, row: int, out: Observations) -> Outcome:
        """Repeat the observation of a clone that has no episode left to run."""
        self._write_obs(out, row, row, self._raw_obs[row], {})
        return 0.0, False, False, {}

    def _step_row(self, row: int, action: Any, out: Observations, index: int) -> Outcome:
        """Step environment `row`, and write its observation to `out` at `index`."""
        if rngs := self._global_rngs:
            rngs.enter_row(row)
        observation, reward, terminated, truncated, info = call_step(self._envs[row].step, action)
        number = reward if type(reward) is float else _read_reward(reward)
        self._write_obs(out, index, row, observation, info)
        if rngs and rngs.swaps_python:
            rngs.exit_row(row, stepped=True)
        is_logged = self.log_info or SUCCESS in info
        logged = extract_info_values(info, self.log_info) if is_logged else {}
        return number, bool(terminated), bool(terminated or truncated), logged

    def _write_obs(self, out: Observations, index: int, row: int, obs: Any, info: dict) -> None:
        if type(obs) is np.ndarray and obs.shape == self._array_shape and obs.dtype in FLOAT_DTYPES:
            out["observation"][index] = obs  # what the general case does, in a third of the time
        else:
            self.env_spec.observations.write_observation(out, index, obs)
        self._raw_obs[row] = obs
        if self._discrete and (info or self._has_masks[row] or MASK in out):
            env = self._envs[row]
            mask = get_action_mask(env, info) if self._has_masks[row] else get_info_mask(info)
            write_mask(out, index, mask, self.env_spec)

    def _allocate_batch(self) -> Observations:
        return self.env_spec.observations.allocate_batch(self.num_envs)


def _read_reward(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, NUMBER_TYPES) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise BadValueError(f"the reward is {reward!r:.60}, not one number") from None
