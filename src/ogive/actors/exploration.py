"""Exploration strategies. Noise is sampled here, so action selection needs no PRNG key."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from ogive.actors.ez_greedy import EzGreedy
from ogive.actors.weight_noise import WeightNoise
from ogive.core.observations import MASK, Observations
from ogive.core.trajectory import EXPLORED, Flags, Trajectory
from ogive.environments.augmentations import StateAugmentation
from ogive.environments.base import Step
from ogive.networks.inference import Inference
from ogive.networks.models import Model, sample_epsilon_greedy_noise
from ogive.networks.policy import PolicyStep
from ogive.networks.weight_noise import get_noise_size

OU_DECAY = 0.85
"""The per-step autocorrelation of Ornstein-Uhlenbeck noise (θ = 0.15)."""
EXPLORATORY_STEPS_FACTOR = 4
"""A soft actor's samples count as exploratory for this many times `learning_starts` steps."""

Noise = Float[np.ndarray, "time envs ..."]
Actions = Shaped[np.ndarray, "time envs ..."]
ExploringPolicy = Callable[[Observations, Bool[np.ndarray, "envs"]], PolicyStep]
"""Takes observations, and whether each begins an episode."""


class Deployment(NamedTuple):
    """How the policy acts once learning has ended."""

    augmentations: tuple[StateAugmentation, ...]
    deterministic: bool


class TrainingProgress(NamedTuple):
    """The progress of a run, for schedules."""

    steps: int
    total_steps: int
    deployment: Deployment | None = None
    """Set during the forecast phase."""


@dataclass
class Exploration:
    """A stochastic policy explores by its own samples. `shape` is that of one step's noise."""

    rng: np.random.Generator
    shape: tuple[int, ...]

    def wrap_policy(
        self, policy: Inference, length: int, progress: TrainingProgress
    ) -> ExploringPolicy:
        """Return `policy` with exploration noise, for `length` steps of every environment."""
        rows = iter(self.sample_noise(policy.model, length, progress))
        return lambda obs, first: policy.step(obs, next(rows))

    def sample_rollout_noise(
        self,
        model: Model,
        length: int,
        progress: TrainingProgress,
        episode_started: Bool[np.ndarray, "envs"],
    ) -> tuple[Noise, Float[np.ndarray, "envs size"] | None]:
        """Return a whole rollout's action noise, and its weight noise or None."""
        return self.sample_noise(model, length, progress), None

    def sample_noise(self, model: Model, length: int, progress: TrainingProgress) -> Noise:
        return model.sample_noise(self.rng, (length, *self.shape))

    def observe_step(self, step: Step) -> None:
        """Receive the result of each action of `wrap_policy`."""

    def finish_rollout(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> dict[str, float]:
        """Add extras to `trajectory`, adapt the exploration level, and return metrics."""
        return {}

    def get_state(self) -> dict[str, Any]:
        """Return its entries in the actor's state."""
        return {"exploration": {"rng": self.rng.bit_generator.state}}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["exploration"]["rng"]


class NoExploration(Exploration):
    def sample_noise(self, model: Model, length: int, progress: TrainingProgress) -> Noise:
        return np.zeros((length, *self.shape), np.float32)


@dataclass
class OffPolicyExploration(Exploration):
    """Random actions during warmup, and then either action noise or weight noise."""

    learning_starts: int
    exploration: str
    weight_noise_steps: int
    n_step: int
    cut_traces: bool
    noise_scale: float
    """This actor's multiplier of the configured noise level."""

    def __post_init__(self) -> None:
        scale = None if self.exploration == "parameter" else self.noise_scale
        self._weight_noise = WeightNoise(self.rng, self.shape[0], self.weight_noise_steps, scale)

    def wrap_policy(
        self, policy: Inference, length: int, progress: TrainingProgress
    ) -> ExploringPolicy:
        if not self._perturbs_weights(progress):
            return super().wrap_policy(policy, length, progress)
        zero_noise, size = np.zeros(self.shape, np.float32), get_noise_size(policy.model)
        return lambda obs, first: policy.step(
            obs, zero_noise, self._weight_noise.sample_noise(size, first)
        )

    def sample_rollout_noise(
        self,
        model: Model,
        length: int,
        progress: TrainingProgress,
        episode_started: Bool[np.ndarray, "envs"],
    ) -> tuple[Noise, Float[np.ndarray, "envs size"] | None]:
        if not self._perturbs_weights(progress):
            return super().sample_rollout_noise(model, length, progress, episode_started)
        zero_noise = np.zeros((length, *self.shape), np.float32)
        return zero_noise, self._weight_noise.sample_noise(
            get_noise_size(model), episode_started, length
        )

    def finish_rollout(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> dict[str, float]:
        """Also adapt parameter noise to change actions as much as action noise would."""
        warming_up = progress.steps < self.learning_starts
        if self.cut_traces and self.n_step > 1:
            explored = warming_up or self._is_exploratory(policy, trajectory, progress)
            trajectory.extras[EXPLORED] = np.full_like(trajectory.valid, explored)
        if self.exploration != "parameter" or warming_up:
            return {}
        distance, target_distance = self._compute_distances(
            trajectory, self._compute_greedy_actions(policy, trajectory), progress
        )
        scale = self._weight_noise.adapt_scale(distance, target_distance)
        return {"rollout/parameter_noise": scale, "rollout/action_distance": float(distance)}

    def get_state(self) -> dict[str, Any]:
        noise_state = None if self.exploration == "action" else self._weight_noise.get_state()
        return super().get_state() | {"weight_noise": noise_state}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if self.exploration != "action":
            self._weight_noise.restore_state(state["weight_noise"])

    def _perturbs_weights(self, progress: TrainingProgress) -> bool:
        return self.exploration != "action"

    def _is_exploratory(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> Flags | bool:
        """Return which actions were off-policy. Small perturbations do not count."""
        return False

    @abstractmethod
    def _compute_distances(
        self, trajectory: Trajectory, greedy: Actions, progress: TrainingProgress
    ) -> tuple[Any, Any]:
        """Return the distance of the actions from `greedy`, and the target distance."""

    def _compute_greedy_actions(self, policy: Inference, trajectory: Trajectory) -> Actions:
        obs = {name: np.concatenate(column) for name, column in trajectory.obs.items()}
        no_noise = np.zeros((trajectory.valid.size, *self.shape[1:]), np.float32)
        return policy.step(obs, no_noise).action.reshape(trajectory.action.shape)


@dataclass
class EpsilonGreedy(OffPolicyExploration):
    """Weight noise, if there is any, replaces ε from the start."""

    exploration_steps: int | None
    exploration_fraction: float
    exploration_final_eps: float
    ez_greedy: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._search = EzGreedy(self.rng, self.shape) if self.ez_greedy else None

    def compute_epsilon(self, progress: TrainingProgress, scale: float = 1.0) -> float:
        """Return the probability of a random action."""
        if progress.steps < self.learning_starts:
            return 1.0
        decay_steps = self.exploration_steps or self.exploration_fraction * progress.total_steps
        final_epsilon = min(self.exploration_final_eps * scale, 1.0)
        return final_epsilon + (1 - final_epsilon) * max(1 - progress.steps / decay_steps, 0)

    def sample_noise(self, model: Model, length: int, progress: TrainingProgress) -> Noise:
        epsilon = self.compute_epsilon(progress, self.noise_scale)
        self._scores = sample_epsilon_greedy_noise(epsilon, self.rng, (length, *self.shape))
        if self._search and progress.steps >= self.learning_starts:
            self._scores = self._search.repeat_noise(self._scores)
        return self._scores

    def finish_rollout(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> dict[str, float]:
        if self._search and self._search.observe_rewards(trajectory):
            self._search = None
        current_epsilon = self.compute_epsilon(
            progress._replace(steps=progress.steps + int(trajectory.valid.sum()))
        )
        metrics = (
            {"rollout/exploration_rate": current_epsilon} if self.exploration == "action" else {}
        )
        return super().finish_rollout(policy, trajectory, progress) | metrics

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | (
            {"reward_search": self._search.get_state()} if self._search else {}
        )

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if self._search and "reward_search" in state:
            self._search.restore_state(state["reward_search"])
        else:
            self._search = None

    def _is_exploratory(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> Flags:
        if self.exploration == "action":
            is_nongreedy = self._scores > 0
        else:
            is_nongreedy = trajectory.action != self._compute_greedy_actions(policy, trajectory)
        return is_nongreedy.reshape(*trajectory.valid.shape, -1).sum(axis=-1) > 0

    def _compute_distances(
        self, trajectory: Trajectory, greedy: Actions, progress: TrainingProgress
    ) -> tuple[Any, Any]:
        action_count = (
            trajectory.obs[MASK].sum(axis=-1) if MASK in trajectory.obs else self.shape[-1]
        )
        target_distance = self.compute_epsilon(progress, self.noise_scale) * np.mean(
            1 - 1 / action_count
        )
        return np.mean(trajectory.action != greedy), target_distance


@dataclass
class ActionNoise(OffPolicyExploration):
    """Gaussian or Ornstein-Uhlenbeck noise."""

    action_noise: str
    noise_std: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._drift = np.zeros(self.shape, np.float32)

    def sample_noise(self, model: Model, length: int, progress: TrainingProgress) -> Noise:
        noise = super().sample_noise(model, length, progress)
        if progress.steps < self.learning_starts:
            return self._sample_warmup_noise(noise)
        for row in noise if self.action_noise != "gaussian" else ():
            self._drift = OU_DECAY * self._drift + (1 - OU_DECAY**2) ** 0.5 * row
            row[:] = self._drift
        return self.noise_scale * noise

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["exploration"]["drift"] = self._drift
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if (drift := state["exploration"]["drift"]).shape == self.shape:
            self._drift = drift

    def _sample_warmup_noise(self, noise: Noise) -> Noise:
        """Sample uniformly within the bounds, since an untrained actor outputs their center."""
        return self.rng.uniform(-1, 1, noise.shape).astype(np.float32)

    def _perturbs_weights(self, progress: TrainingProgress) -> bool:
        return super()._perturbs_weights(progress) and progress.steps >= self.learning_starts

    def _compute_distances(
        self, trajectory: Trajectory, greedy: Actions, progress: TrainingProgress
    ) -> tuple[Any, Any]:
        distance = np.sqrt(np.mean((trajectory.action - greedy) ** 2))
        return distance, self.noise_scale * self.noise_std


class PolicyNoise(ActionNoise):
    """Standard normal noise, which a soft actor scales by its own standard deviation."""

    def _sample_warmup_noise(self, noise: Noise) -> Noise:
        return noise

    def _is_exploratory(
        self, policy: Inference, trajectory: Trajectory, progress: TrainingProgress
    ) -> bool:
        """Early in training, n-step returns would favor the behavior most robust to noise."""
        return progress.steps < EXPLORATORY_STEPS_FACTOR * self.learning_starts
