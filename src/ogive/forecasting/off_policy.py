"""Off-policy evaluation: the distribution of a policy's return, from logs of another policy."""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq

from ogive.core.errors import OgiveError
from ogive.core.trajectory import compute_returns_to_go
from ogive.datasets.conforming import conform_logs
from ogive.datasets.holdout import MIN_EVALUATION_EPISODES, select_unseen_episodes
from ogive.datasets.logs import Logs
from ogive.environments.options import EnvOptions
from ogive.evaluation.episodes import get_predictor
from ogive.evaluation.outcomes import MAX_STORED_STEPS, Outcomes
from ogive.evaluation.predicted_distributions import (
    ModelError,
    OffPolicyDistribution,
    average_slices,
)
from ogive.forecasting.forecaster import Forecaster
from ogive.forecasting.logged_policy import LoggedStates, TargetPolicy
from ogive.forecasting.matching import check_agreement
from ogive.forecasting.stitching import Rollouts, Stitcher
from ogive.logging.progress import show_progress

REPLICATES, QUANTILE_COUNT = 32, 1000
MIN_TRAJECTORIES, TRAJECTORIES_PER_EPISODE, MAX_REPLICATE_STEPS = 500, 2, 1_000_000
"""Of each bootstrap replicate. Monte Carlo error is part of the spread between replicates."""
PILOT_TRAJECTORIES, MIN_COVERAGE, MIN_EFFECTIVE_EPISODES = 1000, 0.5, 5
MAX_UNMATCHED_EPISODES, MAX_UNFINISHED_EPISODES = 0.02, 0.01


class OffPolicyEvaluation:
    """The return of `policy` from an episode's start. Raises OgiveError without support.

    Attributes:
        start: The distribution of that return, with confidence intervals.
        coverage: The fraction of the policy's steps that the logs support.
    """

    def __init__(
        self,
        policy: Any,
        logs: Logs,
        gamma: float = 1.0,
        seed: int = 0,
        deterministic: bool | None = None,
    ) -> None:
        if logs.episodes < MIN_EVALUATION_EPISODES:
            raise OgiveError(
                f"A forecast takes logs of {MIN_EVALUATION_EPISODES} episodes or more."
            )
        if predictor := get_predictor(policy):
            logs = select_unseen_episodes(
                conform_logs(logs, predictor.env_spec), predictor.datasets
            )
        self._gamma, self._seed, self._deterministic = gamma, seed, deterministic
        self._rng = np.random.default_rng([seed, 8])
        self._states = states = LoggedStates.from_logs(logs, gamma)
        self._policy = TargetPolicy(policy, logs, states, deterministic, seed)
        self._stitcher: Stitcher | None = None
        agrees = check_agreement(states, np.arange(len(states.time)), self._policy.actions)
        if agrees.all() and not states.lacks_successor.any():
            self._logged_returns = compute_returns_to_go(states.reward, gamma, states.is_terminal)
            self.start = OffPolicyDistribution(
                self._logged_returns[logs.start_indices], np.zeros((0, QUANTILE_COUNT))
            )
            self.coverage, self._mean_length = 1.0, 1.0
            return
        propensities = None
        is_discrete = not logs.env_spec.actions.continuous_actions
        if policy is not None and is_discrete and logs.action_probability is not None:
            propensities = logs.action_probability[states.row]
        self._stitcher = Stitcher(states, self._policy, gamma, propensities, self._rng)
        self._bootstrap(self._stitcher, logs.episodes)

    def fit_forecaster(self) -> Forecaster:
        """Fit the ensemble that gives the return from any state, to one trajectory from each."""
        states, policy = self._states, self._policy
        row_count = min(MAX_STORED_STEPS, REPLICATES * MAX_REPLICATE_STEPS / self._mean_length)
        is_sampled = self._rng.random(len(states.time)) < row_count / len(states.time)
        rows = np.flatnonzero(is_sampled | (states.time == 0))
        if self._stitcher:
            rollouts = self._stitcher.roll_out(rows, np.ones(self.start.episodes))
            is_supported = (rollouts.unmatched == 0) | (states.time[rows] == 0)
            returns = _limit_returns(rollouts.returns, rollouts.unadjusted_returns)
            rows, returns = rows[is_supported], returns[is_supported]
        else:
            returns = self._logged_returns[rows]
        obs = policy.get_observations(rows, policy.augmentation_values[rows])
        names = (
            name for leaf in policy.env_spec.leaves for name in (leaf.name, leaf.remainder_key)
        )
        obs = {name: obs[name] for name in names if name in obs}
        data = Outcomes(states.episode[rows], states.time[rows], obs, returns, np.zeros(len(rows)))
        forecaster = Forecaster.from_outcomes(
            data, policy.env_spec, self._seed, EnvOptions(), self._gamma, self._deterministic
        )
        return replace(
            forecaster,
            totals=self.start.values,
            refits=self.start.replicates,
            coverage=self.coverage,
            model_error=self.start.model_error,
        )

    def _bootstrap(self, stitcher: Stitcher, episode_count: int) -> None:
        """Simulate under Bayesian bootstrap weights on the logged episodes."""
        starts, rng = np.flatnonzero(self._states.time == 0), self._rng

        def roll_out(count: int, weights: Float[np.ndarray, "episodes"]) -> Rollouts:
            levels = (np.arange(count) + rng.random()) / count * weights.sum()
            episodes = np.cumsum(weights)[:-1].searchsorted(levels)
            return stitcher.roll_out(starts[episodes], weights)

        pilot = roll_out(PILOT_TRAJECTORIES, np.ones(episode_count))
        _check_support(pilot, episode_count, self._gamma)
        self.coverage, self._mean_length = pilot.coverage, pilot.visits.sum() / PILOT_TRAJECTORIES
        count = min(
            TRAJECTORIES_PER_EPISODE * episode_count, MAX_REPLICATE_STEPS / self._mean_length
        )
        replicates, visits = [], np.zeros(len(self._states.time))
        with show_progress("Replicates", 0, REPLICATES, plain=False) as display:
            for _ in range(REPLICATES):
                weights = rng.standard_exponential(episode_count)
                rollouts = roll_out(max(int(count), MIN_TRAJECTORIES), weights)
                visits += rollouts.visits
                replicates.append(rollouts[:4])
                display.advance(1)
        adjusted, unadjusted, extrapolation, unmatched = np.hstack(replicates)
        returns = _limit_returns(adjusted, unadjusted)
        effective_episodes = float(episode_count * visits.mean() ** 2 / np.mean(visits**2))
        if effective_episodes < MIN_EFFECTIVE_EPISODES:
            _raise_unsupported(
                f"it takes actions that fewer than {MIN_EFFECTIVE_EPISODES} episodes"
            )
        # An extrapolated return may err by a standard deviation, and an unmatched one by two.
        margin = float(np.mean(extrapolation + unmatched) * returns.std())
        self.start = OffPolicyDistribution(
            average_slices(returns, episode_count),
            np.array([average_slices(x, QUANTILE_COUNT) for x in np.split(returns, REPLICATES)]),
            ModelError(average_slices(unadjusted, QUANTILE_COUNT), margin, effective_episodes),
        )


def _check_support(rollouts: Rollouts, episode_count: int, gamma: float) -> None:
    """Small logs lack some rare transitions by chance, which matters less than sampling error."""
    unmatched = rollouts.unmatched.mean()
    if unmatched > max(MAX_UNMATCHED_EPISODES, 2 / episode_count**0.5):
        _raise_unsupported(f"{unmatched:.0%} of its episodes would take an action that they never")
    if rollouts.coverage < MIN_COVERAGE:
        _raise_unsupported(
            f"{1 - rollouts.coverage:.0%} of its steps would take an action that they seldom"
        )
    if rollouts.unfinished > MAX_UNFINISHED_EPISODES:
        raise OgiveError(
            f"The logs do not show how this policy's episodes end: {rollouts.unfinished:.0%} of "
            f"them never terminate, so the return has no estimate. Give a gamma below {gamma:g}."
        )


def _raise_unsupported(cause: str) -> NoReturn:
    raise OgiveError(
        f"The logs do not cover this policy: {cause} show in such a state, so any figure would "
        "be a guess. Log episodes that try its actions, or keep it nearer to the logged ones."
    )


def _limit_returns(
    returns: Float[np.ndarray, "trajectories"], unadjusted: Float[np.ndarray, "trajectories"]
) -> Float[np.ndarray, "trajectories"]:
    """Clip adjusted returns to the range of the unadjusted, such as 0 to 1, keeping the mean."""
    mean, low, high = returns.mean(), unadjusted.min(), unadjusted.max()

    def compute_excess(offset: float) -> float:
        return (returns + offset).clip(low, high).mean() - mean

    bracket = low - returns.max(), high - returns.min()
    if not compute_excess(bracket[0]) < 0 < compute_excess(bracket[1]) or not compute_excess(0):
        return returns
    return (returns + brentq(compute_excess, *bracket, xtol=1e-9 * (high - low))).clip(low, high)
