"""The remaining budget: the state augmentation for optimizing the risk of a whole episode.

It starts at some b, and a reward r turns y into (y - r) / γ. So the episode's discounted return
falls short of b exactly when the return from here falls short of y.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri

from ogive.config.risk import Risk
from ogive.core.errors import OgiveError
from ogive.core.observations import Observations, concatenate_batches
from ogive.core.trajectory import Flags, Trajectory, compute_returns_to_go
from ogive.distributions.distribution import Distribution
from ogive.environments.augmentations import (
    AugmentationTracker,
    ReturnDistributionFn,
    StateAugmentation,
    add_augmentation,
)
from ogive.environments.options import ReturnOptions
from ogive.networks.inference import call_in_padded_batches
from ogive.networks.risk_objective import BUDGET
from ogive.normalization.rewards import compute_running_returns
from ogive.risk.frontier import Frontier

CLIP_MARGIN = 0.5
"""The budget is clipped this fraction of the return range outside it, where it has no effect."""
RECENT_RETURNS = RECENT_STARTS = 512
FOCUS_FRACTION = 0.5
"""The fraction of episodes whose initial budget is near the estimated optimum."""
START_STATE_COUNT = 64
CANDIDATE_COUNT, REFINEMENT_RADIUS = 32, 3
"""The budgets evaluated in each of two passes, and the second pass's radius around the best."""


@dataclass(frozen=True, kw_only=True)
class Budget(StateAugmentation):
    """`lowest` and `highest` are the extremes of the returns seen."""

    name: ClassVar[str] = BUDGET
    returns: ReturnOptions
    risk: Risk
    drawn: Float[np.ndarray, "n"] = field(default_factory=lambda: np.zeros(0, "f4"), compare=False)
    starts: Observations = field(default_factory=dict, compare=False)
    """The initial budgets and observations of recent training episodes."""
    frontier: Frontier | None = field(default=None, compare=False)

    def compute_next_value(self, value: Any, reward: Any) -> Any:
        return ((value - self.returns.clip_reward(reward)) / self.returns.gamma).clip(
            *self.value_bounds
        )

    @property
    def value_bounds(self) -> tuple[float, float]:
        margin = CLIP_MARGIN * (self.highest - self.lowest)
        return self.lowest - margin, self.highest + margin

    def extend_range(self, returns: Float[np.ndarray, "..."]) -> Self:
        lowest, highest = returns.min(initial=self.lowest), returns.max(initial=self.highest)
        return replace(self, lowest=float(lowest), highest=float(highest))

    def make_tracker(self, num_envs: int, rng: np.random.Generator) -> AugmentationTracker:
        return TrainingBudgetSampler(self, num_envs, rng)

    def update_from_rollout(
        self, trajectory: Trajectory, return_range: Float[np.ndarray, "2"]
    ) -> Self:
        first = trajectory.first & trajectory.valid
        new = {name: column[first] for name, column in trajectory.obs.items()}
        drawn = np.concatenate([self.drawn, new.pop(BUDGET)[:, 0]])[-RECENT_STARTS:]
        all_starts = concatenate_batches([self.starts, new]) if self.starts else new
        starts = {name: column[-START_STATE_COUNT:] for name, column in all_starts.items()}
        return (
            replace(self, drawn=drawn, starts=starts).extend_range(return_range).extend_range(drawn)
        )

    def resample_budgets(self, returns: ReturnDistributionFn, rng: np.random.Generator) -> Self:
        """Resample initial budgets from the policy's predicted returns, not the logged ones."""
        z = Distribution(
            *returns(
                add_augmentation(
                    self._start_batch, BUDGET, rng.choice(self.drawn, START_STATE_COUNT)
                )
            )
        )
        predicted_returns = z.quantile(rng.random(8)).ravel()
        new = rng.choice(
            predicted_returns, START_STATE_COUNT
        ) + 0.2 * predicted_returns.std() * rng.standard_normal(START_STATE_COUNT)
        drawn = np.append(self.drawn, new.clip(*self.value_bounds))[-RECENT_STARTS:]
        return replace(self, drawn=drawn.astype(np.float32))

    @property
    def _start_batch(self) -> Observations:
        """Recent initial observations, with a fixed row count to avoid recompilation."""
        rows = np.arange(START_STATE_COUNT)
        return {
            name: column.take(rows, axis=0, mode="wrap") for name, column in self.starts.items()
        }

    def select_initial_budget(self, returns: ReturnDistributionFn) -> Self:
        """Evaluate the frontier of the budgets used in training, and start from the best."""
        if not len(self.drawn):
            return self
        starts = self._start_batch

        def evaluate_budgets(budgets: Float[np.ndarray, "n"]) -> Frontier:
            return Frontier.from_predictions(
                budgets, (returns(add_augmentation(starts, BUDGET, b)) for b in budgets)
            )

        coarse = evaluate_budgets(np.quantile(self.drawn, np.linspace(0, 1, CANDIDATE_COUNT)))
        ends = coarse.budgets.take(
            coarse.select_best_index(self.risk) + np.array([-REFINEMENT_RADIUS, REFINEMENT_RADIUS]),
            mode="clip",
        )
        frontier = coarse.merge_with(
            evaluate_budgets(np.linspace(ends[0], ends[1], CANDIDATE_COUNT + 2)[1:-1])
        )
        return replace(self, frontier=frontier, drawn=self.drawn[:0], starts={}).adapt_to_risk(
            self.risk
        )

    def make_forecast_tracker(self, rng: np.random.Generator) -> AugmentationTracker:
        return FrontierBudgetSampler(self, rng) if self.frontier else AugmentationTracker(self)

    def adapt_to_risk(self, risk: Risk) -> Self:
        if self.frontier is None:
            raise OgiveError(
                f"This agent holds its budget for risk {self.risk} alone. To act on another "
                "measure, load it with env= and continue training."
            )
        return replace(
            self, start=float(self.frontier.budgets[self.frontier.select_best_index(risk)])
        )

    def get_inference_fields(self) -> dict[str, Any]:
        return super().get_inference_fields() | {
            "frontier": self.frontier and self.frontier._asdict()
        }

    def restore_state(self, fields: dict[str, Any]) -> Self:
        saved = fields.get("frontier")
        return super().restore_state(fields | ({"frontier": Frontier(**saved)} if saved else {}))

    def adapt_to_episodes(self, rewards: Iterable[Float[np.ndarray, "time"]]) -> Iterable[Self]:
        """Use the previous episode's return as each budget: its own would leak the outcome."""
        starts, lowest, highest = [], 0.0, 0.0
        for episode_rewards in rewards:
            returns = compute_returns_to_go(
                np.append(self.returns.clip_reward(episode_rewards), 0), self.returns.gamma
            )
            lowest, highest = returns.min(initial=lowest), returns.max(initial=highest)
            starts.append(returns[0])
        return [
            replace(self, start=b, lowest=float(lowest), highest=float(highest))
            for b in np.roll(starts, 1)
        ]

    def get_state(self) -> dict[str, Any]:
        return {"drawn": self.drawn, "starts": self.starts}


class TrainingBudgetSampler(AugmentationTracker):
    """Samples budgets: 1/2 near the recent returns' α quantile, 1/4 near any, 1/4 uniformly.

    The optimal budget is a quantile of the optimal policy's returns. A single budget that tracked
    the current policy's quantile would stay in the first local optimum.
    """

    augmentation: Budget

    def __init__(self, budget: Budget, num_envs: int, rng: np.random.Generator) -> None:
        super().__init__(budget)
        self._rng, self._recent = rng, np.array([budget.start, budget.lowest, budget.highest])
        self._episode_returns, self._discount = np.zeros(num_envs), np.ones(num_envs)
        self._running = np.zeros(num_envs)

    def augment_initial_obs(self, obs: Observations) -> Observations:
        self._episode_returns = np.zeros_like(self._episode_returns)
        self._discount = np.ones_like(self._discount)
        return super().augment_initial_obs(obs)

    def observe_rollout(
        self, trajectory: Trajectory, ended: Flags, returns: ReturnDistributionFn
    ) -> None:
        """Record episode returns. A truncated one is bootstrapped by a sample from the critic."""
        gamma, restarted = self.augmentation.returns.gamma, ended | ~trajectory.valid
        episode_returns, discount = np.empty((2, *ended.shape))
        for time, reward in enumerate(trajectory.reward):
            episode_returns[time] = self._episode_returns + self._discount * reward
            discount[time] = self._discount * gamma
            self._episode_returns = np.where(restarted[time], 0, episode_returns[time])
            self._discount = np.where(restarted[time], 1, discount[time])
        extremes, self._running = compute_running_returns(trajectory, self._running, gamma)
        self.augmentation = self.augmentation.extend_range(episode_returns).extend_range(extremes)
        if (truncated := ended & ~trajectory.terminated).any():
            final_obs = {name: column[truncated] for name, column in trajectory.next_obs.items()}
            remaining_return = Distribution(
                *call_in_padded_batches(lambda obs, _: returns(obs), final_obs, None)
            )
            is_below_level = remaining_return.weights.cumsum(axis=1)[:, :-1] < self._rng.random(
                (truncated.sum(), 1)
            )
            episode_returns[truncated] += (
                discount[truncated]
                * remaining_return.values[
                    np.arange(len(is_below_level)), is_below_level.sum(axis=1)
                ]
            )
            self.augmentation = self.augmentation.extend_range(episode_returns)
        self._recent = np.concatenate([self._recent, episode_returns[ended]])[-RECENT_RETURNS:]

    def get_state(self) -> dict[str, Any]:
        running = {
            "earned": self._episode_returns,
            "discount": self._discount,
            "running": self._running,
        }
        extremes = [self.augmentation.lowest, self.augmentation.highest]
        return running | {"range": extremes, "recent": self._recent}

    def restore_state(self, state: dict[str, Any]) -> None:
        lowest, highest = state["range"]
        self.augmentation = replace(self.augmentation, lowest=lowest, highest=highest)
        self._recent = state["recent"]
        if len(state["earned"]) == len(self._episode_returns):
            self._episode_returns, self._discount = state["earned"], state["discount"]
            self._running = state["running"]

    def sample_initial_values(self, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        rng, recent = self._rng, self._recent
        assert self.augmentation.risk.cvar_parameters
        near = ndtr(
            ndtri(self.augmentation.risk.cvar_parameters[0]) + 0.5 * rng.standard_normal(shape)
        )
        mixture_sample = rng.random(shape)
        levels = np.where(mixture_sample < FOCUS_FRACTION, near, rng.random(shape))
        quantiles = np.sort(recent)[(levels * (len(recent) - 1)).round().astype(int)]
        uniform = rng.uniform(recent.min(), recent.max(), shape)
        centers = np.where(mixture_sample < (1 + FOCUS_FRACTION) / 2, quantiles, uniform)
        return centers + 0.2 * recent.std() * rng.standard_normal(shape)


class FrontierBudgetSampler(AugmentationTracker):
    """Samples the frozen policy's budgets over the frontier, mostly near the critic's best."""

    def __init__(self, budget: Budget, rng: np.random.Generator) -> None:
        assert budget.frontier
        super().__init__(budget)
        self._budgets, self._rng = budget.frontier.budgets, rng

    def sample_initial_values(self, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        rng, budgets = self._rng, self._budgets
        near = np.searchsorted(budgets, self.augmentation.start) + rng.normal(
            0, len(budgets) / 12, shape
        )
        positions = np.where(
            rng.random(shape) < FOCUS_FRACTION, near, rng.uniform(-1, len(budgets), shape)
        )
        return np.interp(positions, np.arange(len(budgets)), budgets)
