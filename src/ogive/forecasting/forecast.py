"""`ogive.forecast`, and the `Forecast` that it returns."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ogive.checkpoints.file import write_checkpoint
from ogive.core.errors import OgiveError, validate_integer, validate_probability
from ogive.core.observations import BadValueError, get_batch_size
from ogive.datasets.logs import Logs
from ogive.distributions.distribution import Distribution
from ogive.environments.augmentations import read_augmented_observation
from ogive.environments.source import EnvLike, EnvSource
from ogive.evaluation.calibration import Calibration, run_calibration
from ogive.evaluation.episodes import (
    get_predictor,
    resolve_env_options,
    validate_rollout_args,
    with_workers,
)
from ogive.evaluation.evaluate import make_runner
from ogive.evaluation.outcomes import Predictions
from ogive.evaluation.predicted_distributions import (
    EmpiricalDistribution,
    ForecastDistribution,
    OffPolicyDistribution,
    warn_if_out_of_support,
)
from ogive.evaluation.repeats import count_distinct, describe_repeats
from ogive.forecasting.forecaster import Forecaster, collect_observed_outcomes
from ogive.forecasting.network import FOLD_COUNT, NO_STEP
from ogive.forecasting.off_policy import OffPolicyEvaluation
from ogive.logging.progress import show_progress
from ogive.training.cache import configure_cache

MIN_EPISODES, MAX_EPISODES = 2 * FOLD_COUNT, 100_000


class Forecast:
    """The distribution of one policy's return-to-go, from any state."""

    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster = forecaster

    @property
    def episodes(self) -> int:
        """The number of episodes that the forecast was fitted to."""
        return len(self._forecaster.totals)

    @property
    def distinct_episodes(self) -> int:
        """The number of distinct episodes: below `episodes` if the simulator replayed data."""
        return self._forecaster.distinct_episodes or self.episodes

    @property
    def gamma(self) -> float:
        """The discount factor. At 1, returns are undiscounted."""
        return self._forecaster.gamma

    @property
    def start(self) -> Distribution:
        """The distribution of the return from the initial state, over the sampled episodes.

        From logs, its `mean`, `quantile`, `cvar` and `risk` have the `low` and `high` ends of a
        95% confidence interval.
        """
        totals, refits = self._forecaster.totals, self._forecaster.refits
        if refits is not None:
            return OffPolicyDistribution(totals, refits, self._forecaster.model_error)
        z = EmpiricalDistribution(totals)
        z.episodes = self.distinct_episodes
        return z

    @property
    def coverage(self) -> float | None:
        """The fraction of the policy's steps that the logs support. None from a simulator."""
        return self._forecaster.coverage

    def return_distribution(self, observation: Any, step: Any = None) -> Distribution:
        """Return the distribution of the return-to-go from `observation`, which may be a batch.

        `step` is the step index within the episode: one integer, or one per observation.
        If it is None, the result is marginalized over the steps at which `observation` occurs.
        """
        env_spec = self._forecaster.env_spec
        try:
            obs, single = read_augmented_observation(env_spec, observation)
        except BadValueError as error:
            raise OgiveError(
                f"The {error}. observation must be the policy's input, or a batch of inputs. An "
                "agent's input is an observation of `agent.wrap(env)`."
            ) from None
        values, in_support = self._forecaster.predict_returns(
            obs, _validate_steps(step, get_batch_size(obs))
        )
        hint = (
            "The result is the pooled distribution of all their returns, and may be inaccurate. "
            "Fit the forecast to episodes that reach this observation at this step."
        )
        warn_if_out_of_support(in_support, self.episodes, hint)
        z = ForecastDistribution(values[0] if single else values)
        z.episodes = self.distinct_episodes
        z.familiar = bool(in_support[0]) if single else in_support
        return z

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write or overwrite the file `path`, for `ogive.load`. The policy is not included."""
        write_checkpoint(Path(path), self._forecaster.to_tree())

    def __repr__(self) -> str:
        note = describe_repeats(self.distinct_episodes, self.episodes)
        summary = f"Forecast(episodes={self.episodes}, gamma={self.gamma:g})"
        return f"{summary}\n{note}" if note else summary


def forecast(
    policy: Any,
    env: EnvLike | Logs,
    *,
    gamma: float = 1.0,
    episodes: int = 500,
    seed: int = 0,
    deterministic: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_workers: int = 0,
) -> Forecast:
    """Roll out `policy`, and fit the distribution of its return-to-go from each state.

    Args:
        policy: An `ogive.Agent`, an object with Stable-Baselines3's `predict`, or a function from
            one observation to an action. With logs, None means the behavior policy.
        env: An id, a function that makes an environment, an instance or a vector environment. Or
            logs, for off-policy evaluation, which rejects a policy that they do not cover.
        gamma: The discount factor. At 1, the return is the sum of the raw rewards.
        episodes: The number of episodes to run. A tail probability of α needs 10 / α or more.
        seed: Seeds the episodes, the policy's noise and the fit.
        deterministic: As in `evaluate`.
        env_kwargs: Defaults to an agent's own, if it was trained on `env`.
        env_workers: The number of processes that step copies of a slow simulator in parallel.
    """
    gamma, predictor = validate_probability("gamma", gamma), get_predictor(policy)
    configure_cache(on=predictor is None or predictor.settings.compilation_cache)
    if isinstance(env, Logs):
        seed = validate_integer("seed", seed, 0)
        return Forecast(
            OffPolicyEvaluation(policy, env, gamma, seed, deterministic).fit_forecaster()
        )
    source, episodes, seed = validate_rollout_args(env, episodes, seed)
    if not MIN_EPISODES <= episodes <= MAX_EPISODES:
        raise OgiveError(f"episodes must be {MIN_EPISODES} to {MAX_EPISODES:,}, not {episodes:,}.")
    agent_options = predictor.env_options if predictor else None
    options = replace(resolve_env_options(agent_options, source, env_kwargs), env=source.id)
    rollout_options = with_workers(options, env_workers)
    runner = make_runner(policy, source, episodes, seed, deterministic, rollout_options)
    with show_progress("Episodes", 0, episodes, plain=False) as display:
        data, clusters = collect_observed_outcomes(runner, gamma, display.advance)
    distinct_count, totals = count_distinct(clusters, episodes), data.realised[data.time == 0]
    if note := describe_repeats(distinct_count, episodes):
        warnings.warn(note, stacklevel=2)
    if clusters is not None and distinct_count >= 2 * FOLD_COUNT:
        # Duplicate episodes share a fold, or training data would leak into the held-out error.
        labels = clusters[data.episode]
        data = data._replace(episode=labels).select_rows(np.argsort(labels, kind="stable"))
    env_spec = runner.env_spec
    forecaster = Forecaster.from_outcomes(data, env_spec, seed, options, gamma, deterministic)
    return Forecast(replace(forecaster, totals=totals, distinct_episodes=distinct_count))


@run_calibration.register
def _calibrate_forecast(
    fitted_forecast: Forecast,
    policy: Any,
    source: EnvSource,
    episodes: int,
    seed: int,
    deterministic: bool | None,
    env_kwargs: dict[str, Any] | None,
) -> Calibration:
    if policy is None:
        raise OgiveError("policy is None, and a forecast does not store one. Pass it as policy=.")
    forecaster = fitted_forecast._forecaster
    options = resolve_env_options(forecaster.options, source, env_kwargs)
    deterministic = forecaster.deterministic if deterministic is None else deterministic
    # The seed offset keeps these episodes disjoint from those of the fit.
    runner = make_runner(policy, source, episodes, seed + 2**64, deterministic, options)
    with show_progress("Episodes", 0, episodes, plain=False) as display:
        data, clusters = collect_observed_outcomes(runner, forecaster.gamma, display.advance)
    episode, time, obs, returns, bootstrap_discount = data
    if runner.env_spec.augmentations != forecaster.env_spec.augmentations:
        raise OgiveError(
            f"The policy's state augmentations {runner.env_spec.augmentations} differ from the "
            f"forecast's, {forecaster.env_spec.augmentations}. Pass the policy it was fitted to."
        )
    forecaster.env_spec.check_compatible(runner.env_spec)
    values, in_support = forecaster.predict_returns(obs, time)
    notes = [f"{1 - in_support.mean():.1%} of the steps were rare or unseen when it was fitted."]
    weights = np.full_like(values, 1 / values.shape[1])
    predictions = Predictions(episode, time, values, weights, returns, bootstrap_discount)
    return Calibration(predictions, tuple(notes) * bool(in_support.mean() < 0.99), clusters)


def _validate_steps(step: Any, rows: int) -> np.ndarray:
    if step is None:
        return np.full(rows, NO_STEP)
    steps = np.asarray(None)
    with suppress(ValueError):
        steps = np.asarray(step)
    is_numeric = steps.dtype.kind in "iuf" and np.isfinite(steps).all()
    if not is_numeric or steps.shape not in ((), (rows,)) or (steps < 0).any() or (steps % 1).any():
        raise OgiveError(
            f"step must be an integer >= 0, or one for each of the {rows:,} observations, "
            f"not {step!r:.60}."
        )
    return np.broadcast_to(np.minimum(steps.astype(float), 2**30), rows)
