"""Transforms rewards for the learner, removing a large offset and limiting a lone outlier."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from ogive.core.trajectory import Trajectory

OUTLIER_RATIO = 100
"""The largest reward is an outlier if its magnitude is over this many times the second's."""
MAX_RELATIVE_SPREAD = 0.2
"""Returns get an offset if the returns implied by the first rewards agree within this fraction."""


def apply_return_offset(reward: Any, terminated: Any, return_offset: float, gamma: float) -> Any:
    """Shift `reward` so that every return is `return_offset` lower: potential-based shaping."""
    return reward - return_offset * (1 - gamma * ~terminated) if return_offset else reward


def compute_running_returns(
    trajectory: Trajectory, sums: Float[np.ndarray, "envs"], gamma: float
) -> tuple[Float[np.ndarray, "2"], Float[np.ndarray, "envs"]]:
    """Return the extremes of the running discounted reward sum, and the updated `sums`."""
    running = np.empty(trajectory.reward.shape)
    for time, (reward, discount) in enumerate(
        zip(trajectory.reward, gamma * ~trajectory.first, strict=True)
    ):
        running[time] = sums = discount * sums + reward
        sums = sums * ~trajectory.terminated[time]
    return np.array([running.min(), running.max()]), sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RewardTransform:
    """Shifts rewards by the return offset, and limits at most one step's reward: a lone outlier.

    The replay buffer keeps raw rewards, so that step counts in full once a second is comparable. A
    dataset cannot repeat a loss, so there the limit is at least the sum of all other magnitudes.
    """

    gamma: float = field(metadata={"static": True})
    return_offset: float = field(metadata={"static": True})
    may_limit: bool = field(metadata={"static": True})
    implied_range: list[float] | None
    """The extremes of the return if each reward repeated forever. None once the offset is fixed."""
    range: Float[np.ndarray, "2"] = field(default_factory=lambda: np.zeros(2, np.float32))
    """The minimum and maximum return seen, relative to the return offset."""
    peaks: list[float] = field(default_factory=list)
    """The two largest magnitudes of any step's reward, in ascending order."""
    logged_sum: float = 0.0
    """The sum of the magnitudes of logged rewards, without those in `peaks`."""
    running: dict[str, Any] = field(default_factory=dict)
    """By actor, the discounted reward sum of each episode in progress."""
    has_warned: bool = field(default=False, metadata={"static": True})

    def __call__(
        self, reward: Float[np.ndarray, "*shape"], terminated: Bool[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        shifted = apply_return_offset(reward, terminated, self.return_offset, self.gamma)
        return np.minimum(np.maximum(shifted, -self._reward_limit), self._reward_limit)

    def update_statistics(self, trajectory: Trajectory, actor: int = 0) -> Self:
        """Return the transform after `trajectory`. A negative `actor` marks logged episodes."""
        reward = trajectory.reward[trajectory.valid]
        terminated = trajectory.terminated[trajectory.valid]
        implied_range = None if self.gamma == 1 and not terminated.all() else self.implied_range
        if implied_range is not None and len(reward):
            implied_returns = np.append(reward / (1 - self.gamma * ~terminated), implied_range)
            implied_range = [float(implied_returns.min()), float(implied_returns.max())]
        magnitudes = np.abs(apply_return_offset(reward, terminated, self.return_offset, self.gamma))
        ordered = np.sort(np.append(self.peaks, magnitudes[magnitudes > 0]))
        logged_sum = self.logged_sum + (float(ordered[:-2].sum()) if actor < 0 else 0)
        new = replace(
            self, implied_range=implied_range, peaks=ordered[-2:].tolist(), logged_sum=logged_sum
        )
        transformed = new(trajectory.reward, trajectory.terminated) * trajectory.valid
        sums = np.resize(self.running.get(str(actor), 0.0), trajectory.reward.shape[1])
        extremes, sums = compute_running_returns(
            trajectory.replace_reward(transformed), sums, self.gamma
        )
        return replace(new, running=self.running | {str(actor): sums}).extend_range(extremes)

    def extend_range(self, returns: Float[np.ndarray, "n"]) -> Self:
        all_returns = np.concatenate([self.range, returns])
        return replace(self, range=np.array([all_returns.min(), all_returns.max()], np.float32))

    def fix_return_offset(self) -> "RewardTransform":
        """Call before each update. The first sets the offset: float32 rounds 1e9 + 1 to 1e9."""
        if (implied := self.implied_range) is None:
            return self._warn_of_outlier()
        if implied and 0 < np.ptp(implied) < MAX_RELATIVE_SPREAD * abs(np.mean(implied)):
            return RewardTransform(self.gamma, float(np.mean(implied)), self.may_limit, None)
        return replace(self, implied_range=None)._warn_of_outlier()

    @property
    def _reward_limit(self) -> float:
        if not self.may_limit or len(self.peaks) < 2:
            return np.inf
        return max(OUTLIER_RATIO * self.peaks[0], self.logged_sum)

    def _warn_of_outlier(self) -> Self:
        if self.has_warned or max(self.peaks, default=0) <= self._reward_limit:
            return self
        warnings.warn(
            f"One step's reward has magnitude {self.peaks[1]:.6g}, and no other exceeds "
            f"{self.peaks[0]:.6g}. Training limits it to {self._reward_limit:.6g} until a "
            "comparable one occurs. To count it in full, set limit_reward_outlier=False.",
            stacklevel=2,
        )
        return replace(self, has_warned=True)
