"""Containers for experience: rollouts from actors, and training batches for learners."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

Flags = Bool[np.ndarray, "time envs"]

ACTOR_ERROR, NO_ERROR = "actor_error", -1.0
"""Key of an extra: the prediction error under the actor's weights, if it was measured."""
EXPLORED = "explored"
"""Key of an extra: the action was exploratory, so earlier n-step windows end before it."""
DEMONSTRATED = "demonstrated"
"""Key of an extra: the step is from a demonstration."""
LOG_PROB = "log_prob"
"""Key of an extra: the behavior policy's log-probability, if the policy has since changed."""


class Trajectory(NamedTuple):
    """Consecutive transitions from a batch of environments, with actions in the agent's units."""

    obs: dict[str, Shaped[Any, "time envs ..."]]
    action: Shaped[Any, "time envs ..."]
    rewards: Float[Any, "time envs rewards"]
    """The environment's is the first. In float64, until the return offset is subtracted."""
    next_obs: dict[str, Shaped[Any, "time envs ..."]]
    terminated: Bool[Any, "time envs"]
    first: Bool[Any, "time envs"]
    """The transition does not follow from the one before it."""
    valid: Bool[Any, "time envs"]
    extras: dict[str, Shaped[Any, "time envs ..."]] = {}  # noqa: RUF012
    """Per-step extras by name. State augmentations are in `obs` instead."""

    @property
    def reward(self) -> Float[Any, "time envs"]:
        """The environment's reward."""
        return self.rewards[..., 0]

    def replace_reward(self, reward: Float[np.ndarray, "time envs"]) -> "Trajectory":
        """Return the trajectory with `reward` instead of the environment's."""
        return self._replace(rewards=np.concatenate([reward[..., None], self.rewards[..., 1:]], -1))


class Episode(NamedTuple):
    """One finished episode."""

    score: float
    """The raw, undiscounted return."""
    length: int
    terminated: bool
    info: dict[str, float] = {}  # noqa: RUF012
    """The episode's aggregates of the logged info values."""


class Minibatches(NamedTuple):
    """A rollout, and the step indices of each update's minibatch."""

    rollout: Trajectory
    rows: Int[Any, "updates batch"]


class Batch(NamedTuple):
    """N-step transitions for several updates."""

    obs: dict[str, Shaped[Any, "updates batch ..."]]
    action: Shaped[Any, "updates batch ..."]
    rewards: Float[Any, "updates batch rewards"]
    """The discounted sums over the window."""
    discount: Float[Any, "updates batch"]
    """γ^k for the k steps summed, or 0 after a termination."""
    next_obs: dict[str, Shaped[Any, "updates batch ..."]]
    weight: Float[Any, "updates batch"]
    """Importance weights."""
    extras: dict[str, Shaped[Any, "updates batch ..."]]
    """The extras of each window's first step."""
    history: dict[str, Shaped[Any, "updates sequences time ..."]] | None = None
    """For a recurrent agent: the sequences that contain each batch's observations, in order."""

    @property
    def reward(self) -> Float[Any, "updates batch"]:
        """The sum of the environment's rewards."""
        return self.rewards[..., 0]


def compute_returns_to_go(
    rewards: Float[np.ndarray, "time"], gamma: float, last: Any = False
) -> Float[np.ndarray, "time"]:
    """Return the discounted sum of `rewards` from each step to the next step where `last`."""
    discounts = np.broadcast_to(gamma * np.logical_not(last), len(rewards))
    reversed_steps = zip(rewards[::-1].tolist(), discounts[::-1].tolist(), strict=True)
    returns = accumulate(
        reversed_steps, lambda next_return, step: step[0] + step[1] * next_return, initial=0.0
    )
    return np.fromiter(returns, float)[:0:-1]
