"""State augmentations: scalars that are updated each step and appended to observations."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from ogive.config.risk import Risk
from ogive.core.observations import BadValueError, Observations, get_batch_size
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Flags, Trajectory
from ogive.environments.base import Step
from ogive.environments.wrappers import extend_observation, extend_space, is_flat

ReturnDistributionFn = Callable[[Observations], tuple[np.ndarray, np.ndarray]]
"""The critic: maps observations to the values and weights of their return distributions."""


@dataclass(frozen=True, kw_only=True)
class StateAugmentation(ABC):
    """A subclass needs `name` and `compute_next_value`. Other methods are optional hooks."""

    name: ClassVar[str]
    start: float = 0.0
    """The value at the start of an episode."""
    lowest: float = 0.0
    highest: float = 0.0
    """The range of values, which training may widen."""

    @abstractmethod
    def compute_next_value(self, value: Any, reward: Any) -> Any:
        """Return the successor of `value` given `reward`. Both are NumPy or JAX arrays."""

    @property
    def value_bounds(self) -> tuple[float, float]:
        """The lower and upper bounds of the value."""
        return self.lowest, self.highest

    def make_tracker(self, num_envs: int, rng: np.random.Generator) -> "AugmentationTracker":
        """Return the tracker for an actor's training episodes."""
        return AugmentationTracker(self)

    def update_from_rollout(
        self, trajectory: Trajectory, returns_seen: Float[np.ndarray, "2"]
    ) -> Self:
        return self

    def resample_budgets(self, returns: ReturnDistributionFn, rng: np.random.Generator) -> Self:
        """Return the augmentation after an offline training iteration, which has no rollout."""
        return self

    def select_initial_budget(self, returns: ReturnDistributionFn) -> Self:
        """Return the augmentation for inference with a trained agent."""
        return self

    def make_forecast_tracker(self, rng: np.random.Generator) -> "AugmentationTracker":
        """Return the tracker for the forecast phase, which may sample other initial values."""
        return AugmentationTracker(self)

    def adapt_to_risk(self, risk: Risk) -> Self:
        """Return the inference-time augmentation that is best for the measure `risk`."""
        return self

    def get_inference_fields(self) -> dict[str, Any]:
        """Return the fields that inference needs."""
        return {"start": self.start, "lowest": self.lowest, "highest": self.highest}

    def adapt_to_episodes(self, rewards: Iterable[Float[np.ndarray, "time"]]) -> Iterable[Self]:
        """Return one augmentation per episode of `rewards`, which were recorded without it."""
        return itertools.repeat(self)

    def get_state(self) -> dict[str, Any]:
        """Return the fields that `update_from_rollout` sets, other than the range."""
        return {}

    def restore_state(self, fields: dict[str, Any]) -> Self:
        return replace(self, **fields)


class AugmentationTracker:
    """Writes a state augmentation into the observations of a batch of environments."""

    def __init__(self, augmentation: StateAugmentation) -> None:
        self.augmentation = augmentation

    def augment_initial_obs(self, obs: Observations) -> Observations:
        return add_augmentation(
            obs, self.augmentation.name, self.sample_initial_values((get_batch_size(obs),))
        )

    def augment_step(self, obs: Observations, step: Step) -> Step:
        name = self.augmentation.name
        next_value = self.augmentation.compute_next_value(obs[name][:, 0], step.reward)
        starts = self.sample_initial_values(step.reward.shape) if step.restarted.any() else 0
        return step.add_carried_key(
            name, np.reshape(next_value, (-1, 1)), np.reshape(starts, (-1, 1))
        )

    def sample_initial_values(self, shape: tuple[int, ...]) -> Any:
        """Return initial values for new episodes: a scalar, or an array of `shape`."""
        return self.augmentation.start

    def observe_rollout(
        self, trajectory: Trajectory, ended: Flags, returns: ReturnDistributionFn
    ) -> None:
        """Update the tracker from an iteration's `trajectory`."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def restore_state(self, state: dict[str, Any]) -> None:
        del state


def add_augmentation(obs: Observations, name: str, value: Any) -> Observations:
    rows = get_batch_size(obs)
    return obs | {name: np.broadcast_to(value, rows).astype(np.float32)[:, None]}


class AugmentationWrapper(gym.Wrapper):
    """Appends state augmentations. Training changes them, so each reset calls `latest`."""

    def __init__(
        self,
        env: gym.Env,
        augmentations: Sequence[StateAugmentation],
        latest: Callable[[], Sequence[StateAugmentation]] | None = None,
    ) -> None:
        super().__init__(env)
        self._augmentations, self._latest = augmentations, latest
        self._values = {augmentation.name: augmentation.start for augmentation in augmentations}
        names = list(self._values)
        self.observation_space = extend_space(env.observation_space, names, -np.inf, np.inf)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._augmentations = self._latest() if self._latest else self._augmentations
        self._values = {
            augmentation.name: augmentation.start for augmentation in self._augmentations
        }
        observation, info = self.env.reset(**kwargs)
        return extend_observation(self.observation_space, observation, **self._values), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        for augmentation in self._augmentations:
            next_value = augmentation.compute_next_value(
                np.float32(self._values[augmentation.name]), np.float64(reward)
            )
            self._values[augmentation.name] = np.asarray(next_value).item()
        observation = extend_observation(self.observation_space, observation, **self._values)
        return observation, reward, terminated, truncated, info

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the current augmentations without `latest`, which references the agent."""
        augmentations = self._latest() if self._latest else self._augmentations
        return vars(self) | {"_augmentations": augmentations, "_latest": None}


def remove_augmentation_wrapper(env: Any) -> Any:
    """Remove an outer `AugmentationWrapper` from `env`, since Ogive tracks augmentations itself."""
    return env.env if isinstance(env, AugmentationWrapper) else env


def read_augmented_observation(
    env_spec: EnvironmentSpec, observation: Any
) -> tuple[Observations, bool]:
    """Return a batch from an augmented `observation`, and whether it was unbatched."""
    space, names = env_spec.observation_space, env_spec.augmentations
    rows = env_spec.columns and env_spec.columns.read_rows(observation, space, names)
    observation, augmentations = rows or split_augmentations(space, names, observation)
    obs, is_single = env_spec.observations.read_batch(observation)
    for name, values in augmentations.items():
        if len(values) != get_batch_size(obs):
            raise BadValueError(f"{name} must be one number for each observation")
        obs = add_augmentation(obs, name, values)
    return obs, is_single


def split_augmentations(
    space: spaces.Space, names: Sequence[str], wrapped: Any
) -> tuple[Any, dict[str, Float[np.ndarray, "batch"]]]:
    """Split `wrapped` into the observation in `space` and the augmentations in `names`."""
    if not names:
        return wrapped, {}
    inner: Any
    try:
        if is_flat(space):
            inner, appended_values = np.split(np.asarray(wrapped), space.shape or (), axis=-1)
            columns = list(np.moveaxis(appended_values, -1, 0))
        elif isinstance(wrapped, list | tuple):
            inner, *columns = ([item[name] for item in wrapped] for name in ("observation", *names))
        else:
            inner, columns = wrapped["observation"], [wrapped[name] for name in names]
        values = {n: np.ravel(x).astype(float) for n, x in zip(names, columns, strict=True)}
    except (LookupError, TypeError, ValueError):
        raise BadValueError(f"observation has no {' and '.join(names)}") from None
    for name in names:
        if not np.isfinite(values[name]).all():
            raise BadValueError(f"{name} is not finite")
    return inner, values
