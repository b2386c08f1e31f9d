"""The interface of a batch of environments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError, Observations, align_keys
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Flags, Trajectory
from ogive.environments.global_rngs import GlobalRngs
from ogive.environments.info import InfoValues
from ogive.environments.masks import add_observed_mask, check_mask

PROBE_SKIPS = 8
"""Copies skip fewer episodes than this, until it is seen that skipping changes their starts."""


class Step(NamedTuple):
    """The result of one action in each environment."""

    reward: Float[np.ndarray, "envs"]
    next_obs: Observations
    """The successor observation. Where an episode ended, this is its true final observation."""
    terminated: Bool[np.ndarray, "envs"]
    """No return follows."""
    ended: Bool[np.ndarray, "envs"]
    """The episode is over, by termination or by truncation."""
    valid: Bool[np.ndarray, "envs"]
    """False where the environment ignored the action and spent the step on a reset."""
    obs: Observations
    """The observation for the next action, after any autoreset."""
    info: Sequence[InfoValues] = ()
    """The logged values from each environment's info. May be empty if there are none."""

    @property
    def restarted(self) -> Bool[np.ndarray, "envs"]:
        """Where `obs` may begin an episode."""
        return self.ended | ~self.valid

    def add_carried_key(self, name: str, after: Float[np.ndarray, "envs n"], start: Any) -> "Step":
        """Add the observation key `name`, set to `after`, or to `start` where an episode begins."""
        current = np.where(self.restarted[:, None], start, after)
        return self._replace(
            next_obs=self.next_obs | {name: after.astype(np.float32)},
            obs=self.obs | {name: current.astype(np.float32)},
        )


class Envs(ABC):
    """Autoresetting environments, whose outputs are validated and never mutated afterwards."""

    def __init__(self, env_spec: EnvironmentSpec, num_envs: int) -> None:
        self.env_spec = env_spec
        self.num_envs = num_envs
        self.steps = 0
        self.unwrapped_envs: list[Any] = []
        self.log_info: tuple[str, ...] = ()
        self.begun = self.closed = self.truncation_terminates = False
        self.may_repeat = False
        """Whether these could be copies of a simulator that keeps its own order of episodes."""
        self.distinct_rows = num_envs
        """Rows from this index on repeat the episodes of earlier rows."""
        self._global_rngs: GlobalRngs | None = None

    def use_env_rngs(self) -> AbstractContextManager[None]:
        """Swap in the simulators' global RNGs. Entering once around many steps saves time."""
        return self._global_rngs.swap_globals() if self._global_rngs else nullcontext()

    def reset(self, seed: int) -> Observations:
        self.begun = True
        with describe_reset_errors():
            with self.use_env_rngs():
                obs = self._reset(seed)
                if self.may_repeat and self.num_envs > 1 and _has_equal_rows(obs):
                    obs = self._stagger_episodes(obs)
            self.may_repeat = False
            self._check_observations(obs, acting=np.ones(self.num_envs, bool))
        return obs

    def step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step:
        """Take actions in the agent's own units."""
        try:
            with self.use_env_rngs():
                step = self._step(actions)
            check_rewards(step.reward)
            if step.obs is step.next_obs:
                self._check_observations(step.obs, acting=~step.ended)
            else:
                self._check_observations(step.next_obs, acting=~step.ended)
                self._check_observations(step.obs, acting=step.ended)
                next_obs, obs = align_keys(step.next_obs, step.obs)
                step = step._replace(next_obs=next_obs, obs=obs)
        except BadValueError as error:
            raise self.make_step_error(error, 1) from error
        self.steps += int(np.count_nonzero(step.valid))
        if self.truncation_terminates:
            return step._replace(terminated=step.terminated | step.ended)
        return step

    def check_rollout(self, trajectory: Trajectory, ended: Flags) -> None:
        """Validate and count, as `step` does, a rollout from one compiled call."""
        try:
            check_rewards(trajectory.reward.ravel())
            for obs, acting in ((trajectory.obs, trajectory.valid), (trajectory.next_obs, ~ended)):
                flat = {name: column.reshape(-1, *column.shape[2:]) for name, column in obs.items()}
                self.env_spec.observations.validate_batch(flat)
                check_mask(flat, self.env_spec, acting.ravel())
        except BadValueError as error:
            raise self.make_step_error(error, len(ended)) from error
        self.steps += ended.size
        trajectory.terminated[:] |= ended & self.truncation_terminates

    def make_step_error(self, error: BadValueError, length: int) -> OgiveError:
        """Return `error` with its location: within the next `length` steps of each environment."""
        first, last = self.steps + 1, self.steps + length * self.num_envs
        detail = f" (step {last // self.num_envs} of one of the {self.num_envs} environments)"
        location = (
            f"step {first}" if first == last else f"steps {first} to {last}{detail * (length == 1)}"
        )
        return OgiveError(f"At {location}, {error}. Fix the environment's step.")

    def get_state(self) -> dict[str, Any] | None:
        """Return the state that restores the episodes in progress, or None if unsupported."""
        return None

    def restore_state(self, state: dict[str, Any]) -> Observations | None:
        """Restore the episodes in progress. Return their observations, or None on failure."""
        return None

    @abstractmethod
    def get_raw_observations(self) -> list[Any]:
        """Return each row's current observation, as its environment returned it."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _reset(self, seed: int) -> Observations: ...

    @abstractmethod
    def _step(self, actions: Shaped[np.ndarray, "envs ..."]) -> Step: ...

    def _skip_episodes(self, counts: Int[np.ndarray, "envs"]) -> Observations:
        """Reset each row `counts` more times with the same seed. Only those rows are valid."""
        raise NotImplementedError

    def _set_episode_stride(self, copies: int) -> None:
        """Each row is one episode further on in the simulator's order than the row before."""
        self.distinct_rows = 1

    def _stagger_episodes(self, obs: Observations) -> Observations:
        """Offset identical copies to different episodes. A no-op if the seed fixes the episode."""
        rows = np.arange(self.num_envs)
        skips = rows % PROBE_SKIPS
        obs = merge_rows(skips > 0, self._skip_episodes(skips), obs)
        if _has_equal_rows(obs):
            return obs
        self._set_episode_stride(self.num_envs)
        if (rows > skips).any():
            return merge_rows(rows > skips, self._skip_episodes(rows - skips), obs)
        return obs

    def _check_observations(self, obs: Observations, acting: Bool[np.ndarray, "envs"]) -> None:
        self.env_spec.observations.validate_batch(obs)
        add_observed_mask(obs, self.env_spec)
        check_mask(obs, self.env_spec, acting)


def merge_rows(
    rows: Bool[np.ndarray, "envs"], new: Observations, old: Observations
) -> Observations:
    """Return a copy of `old` with `rows` taken from `new`."""
    new, old = align_keys(new, old)
    result = {name: array.copy() for name, array in old.items()}
    for name, array in result.items():
        array[rows] = new[name][rows]
    return result


@contextmanager
def describe_reset_errors() -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise OgiveError(f"At the environment's reset, {error}.") from None


def check_rewards(rewards: Float[np.ndarray, "n"]) -> None:
    if not np.abs(rewards).max() < 1e18:
        worst = rewards[np.argmax(np.abs(rewards))]
        raise BadValueError(f"the reward is {worst}, and it must be finite and below 1e18")


def _has_equal_rows(obs: Observations) -> bool:
    return all((array == array[:1]).all() for array in obs.values())


def call_reset(reset: Callable[..., Any], seed: int | None, **kwargs: Any) -> tuple[Any, ...]:
    try:
        result = reset(seed=seed, **kwargs)
    except OgiveError:
        raise
    except Exception as error:
        raise OgiveError(
            f"The environment's reset(seed={seed}) raised {type(error).__name__}: {error}. "
            f"If the seed is the cause: {RESET_HINT}"
        ) from error
    return validate_result(result, "reset", RESET_FIELDS)


def call_step(step: Callable[[Any], Any], action: Any) -> tuple[Any, ...]:
    """Call `step`. A wrapper around an old environment fails before `validate_result` runs."""
    try:
        return validate_result(step(action), "step", STEP_FIELDS)
    except ValueError as error:
        if "(expected 5, got 4)" not in str(error):
            raise
        raise BadValueError(
            f"step returned 4 values, and Gymnasium asks for ({', '.join(STEP_FIELDS)})"
        ) from error


def validate_result(result: Any, call: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    """Return the `result` of `call` if it follows the Gymnasium API, not the old Gym API."""
    if not (
        isinstance(result, tuple) and len(result) == len(fields) and isinstance(result[-1], dict)
    ):
        actual = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BadValueError(
            f"{call} returned {actual}, and Gymnasium asks for ({', '.join(fields)})"
        )
    return result


RESET_HINT = (
    "Write `def reset(self, *, seed=None, options=None)`, accept any seed below 2**31, and "
    "pass it to `super().reset(seed=seed)`."
)
RESET_FIELDS = ("observation", "info")
STEP_FIELDS = ("observation", "reward", "terminated", "truncated", "info")
