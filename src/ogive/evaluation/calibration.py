"""Calibration of an agent's predicted distributions against Monte Carlo returns."""

import warnings
from collections.abc import Callable
from functools import cached_property, singledispatch
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ogive.config.risk import Risk
from ogive.core.errors import OgiveError, validate_integer, validate_probability
from ogive.distributions.distribution import Distribution, LearnedDistribution
from ogive.environments.source import EnvLike, EnvSource
from ogive.evaluation import scoring
from ogive.evaluation.episodes import (
    EpisodeRunner,
    get_predictor,
    resolve_env_options,
    validate_rollout_args,
)
from ogive.evaluation.estimates import Clusters, Estimate, estimate_ratio, estimate_with_interval
from ogive.evaluation.outcomes import Predictions, record_predictions
from ogive.evaluation.predictor import Predictor
from ogive.evaluation.repeats import count_distinct, describe_repeats, describe_thin_tail

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ATOM_TOLERANCE = 0.03
"""An atom matches a recurring return within this fraction of the returns' range."""
BIAS_IN_STDS, BIAS_IN_RETURNS = 0.1, 0.01
"""A start's bias is material past both these fractions: of the returns' std, and of their size."""
BIAS_INTERVAL_SCALE = 1.15
"""Widens the realized 95% interval to about 97.5%, since both the mean and the tail are tested."""
MAX_BOOTSTRAP_WEIGHT = 0.2
MIN_JUDGED_EPISODES = 10
MAX_CALIBRATION_EPISODES = 100_000
MAX_INITIAL_STATES = 10_000


class PredictedAndObserved(NamedTuple):
    predicted: float
    realised: Estimate


class Calibration:
    """Predicted and realized returns. Each `Estimate` is a float with a `low` and a `high` bound.

    Attributes:
        distinct_episodes: How many of the `episodes` the confidence intervals are based on.
        predicted: The distribution that was predicted at each step.
        realised: The discounted return that followed it.
        pit: Each return's probability integral transform, randomized at atoms. Ideally uniform.
    """

    def __init__(
        self, predictions: Predictions, notes: tuple[str, ...] = (), clusters: Clusters = None
    ) -> None:
        self._predictions, self._notes, self._clusters = predictions, notes, clusters
        self.episodes = int(predictions.episode[-1]) + 1
        self.distinct_episodes = count_distinct(clusters, self.episodes)
        self.predicted = LearnedDistribution(predictions.values, predictions.weights)
        self.realised = realized = predictions.realised
        tolerance = ATOM_TOLERANCE * (np.ptp(realized) or abs(realized[0])) + 1e-9
        # A return that recurs only in replays of its own episode is no atom, unless all are one.
        episode = predictions.episode
        if clusters is not None and clusters.any():
            episode = clusters[episode]
        at_atoms = scoring.is_recurring(realized, episode)
        self._levels = scoring.compute_pit_range(self.predicted, realized, tolerance * at_atoms)
        low, high = self._levels
        self.pit = low + (high - low) * np.random.default_rng(0).random(len(low))

    def coverage(self, level: float = 0.9) -> Estimate:
        """Return the fraction of returns inside their central interval of probability `level`."""
        level = validate_probability("level", level)
        fraction = self._estimate_mean(
            self._pit_cdf(0.5 + level / 2) - self._pit_cdf(0.5 - level / 2)
        )
        if not fraction.has_interval:
            return fraction
        return Estimate(fraction, max(fraction.low, 0), min(fraction.high, 1))

    def crps(self) -> Estimate:
        """Return the mean continuous ranked probability score, in reward units. Lower is better."""
        return self._estimate_mean(scoring.compute_crps(self.predicted, self.realised))

    def mean(self) -> PredictedAndObserved:
        """Return the mean return from an episode's start."""
        return self.risk("mean")

    def cvar(self, alpha: float) -> PredictedAndObserved:
        """Return the mean of the worst `alpha` fraction of the returns from an episode's start."""
        return self.risk(f"cvar:{alpha}")

    def risk(self, measure: str) -> PredictedAndObserved:
        """Return the risk `measure` of the return from an episode's start."""
        tail = Risk.parse(measure).cvar_parameters
        if note := tail and describe_thin_tail(tail[0], self.distinct_episodes, self.episodes):
            warnings.warn(note, stacklevel=2)
        return self._compare_statistic(lambda z: z.risk(measure))

    @cached_property
    def biases(self) -> dict[str, float]:
        """Predicted minus realized, for those of `mean` and `cvar:0.1` that are biased at step 0.

        The prediction must lie outside the realized value's interval, and differ by a material
        amount. The tail is tested only if it holds enough distinct episodes.
        """
        if self._exact:
            return self._exact.biases
        if not self.is_judged:
            return {}
        returns = self._start_returns[1]
        threshold = max(BIAS_IN_STDS * returns.std(), BIAS_IN_RETURNS * abs(returns.mean()))
        biases = {}
        for measure in ("mean", "cvar:0.1"):
            if self.distinct_episodes >= Risk.parse(measure).min_episode_count:
                predicted, realized = self.risk(measure)
                margin = (realized.high if predicted > realized else realized.low) - realized
                if abs(predicted - realized) > max(BIAS_INTERVAL_SCALE * abs(margin), threshold):
                    biases[measure] = predicted - realized
        return biases

    def describe_biases(self) -> list[str]:
        """Return a sentence for each of `biases`."""
        return [
            f"Bias: the predicted {measure} from the start is too {'high' if bias > 0 else 'low'} "
            f"by {abs(bias):.4g}."
            for measure, bias in self.biases.items()
        ]

    @property
    def is_judged(self) -> bool:
        """Whether there are enough distinct episodes for `faults`, or the task is deterministic."""
        return (self._exact or self).distinct_episodes >= MIN_JUDGED_EPISODES

    @property
    def verdict(self) -> str:
        """A summary of `faults`."""
        if not self.is_judged:
            return "too few to judge"
        return (
            f"the predictions are {' and '.join(self.faults)}" if self.faults else "no fault found"
        )

    @cached_property
    def faults(self) -> tuple[str, ...]:
        """Which of `too narrow`, `too wide`, `too high` and `too low` the predictions are.

        Over all steps, a fault needs a fraction's whole interval to deviate: by 0.05 in a tail, 0.1
        in the middle. One of `biases` is a fault too, unless the wrong width explains it.
        """
        if self._exact:
            return self._exact.faults
        if not self.is_judged:
            return ()
        lower, median, upper = (
            self._estimate_mean(self._pit_cdf(level)) for level in (0.05, 0.5, 0.95)
        )
        # A shift empties the interval too, but on one side only.
        narrow = self.coverage(0.9).high < 0.85 and lower > 0.05 and upper < 0.95
        wide = self.coverage(0.5).low > 0.6
        bias = self.biases.get("mean") or (0 if narrow or wide else self.biases.get("cvar:0.1", 0))
        checks = {
            "too narrow": narrow,
            "too wide": wide,
            "too high": bias > 0 or median.low > 0.6 or (lower.low > 0.1 and not narrow),
            "too low": bias < 0 or median.high < 0.4 or (upper.high < 0.9 and not narrow),
        }
        return tuple(fault for fault, holds in checks.items() if holds)

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats on the statistics."""
        counts = self.distinct_episodes, self.episodes
        notes = [*self._notes, describe_repeats(*counts), describe_thin_tail(0.1, *counts)]
        if (weight := self._predictions.bootstrap_weight.mean()) > MAX_BOOTSTRAP_WEIGHT:
            notes.append(
                f"Time limits cut the episodes short, so {weight:.0%} of the realised returns, by "
                "discount, is the agent's own prediction. Longer episodes would test it harder."
            )
        return tuple(dict.fromkeys(filter(None, notes)))

    def plot(self) -> "Figure":
        """Plot the initial predicted and realized distributions, the PIT, and the coverage."""
        from ogive.evaluation import plots

        levels = np.linspace(0, 1, 11)
        coverages = [self.coverage(level) for level in levels]
        return plots.plot_calibration(*self._start_returns, self.pit, levels, coverages)

    def plot_fan(self, episode: int = 0, ax: "Axes | None" = None) -> "Axes":
        """Plot the predicted and the realized return at each step of `episode`, on `ax`."""
        from ogive.evaluation import plots

        if validate_integer("episode", episode, 0) >= self.episodes:
            raise OgiveError(f"The episodes are numbered 0 to {self.episodes - 1}, not {episode}.")
        steps = self._predictions.select_rows(self._predictions.episode == episode)
        return plots.plot_fan(
            steps.time, LearnedDistribution(steps.values, steps.weights), steps.realised, ax
        )

    def __repr__(self) -> str:
        mean, cvar = self.mean(), self._compare_statistic(lambda z: z.cvar(0.1))
        lines = [
            f"Calibration over {self.episodes:,} episodes: {self.verdict}",
            f"50% interval covers  {self.coverage(0.5)!r}",
            f"90% interval covers  {self.coverage(0.9)!r}",
            f"CRPS                 {self.crps()!r}",
            f"Mean from the start  predicted {mean.predicted:.4g}, realised {mean.realised!r}",
            f"CVaR(0.1)            predicted {cvar.predicted:.4g}, realised {cvar.realised!r}",
        ]
        return "\n  ".join([*lines, *self.describe_biases(), *self.notes])

    @cached_property
    def _exact(self) -> "Calibration | None":
        """Where every episode is the same, this simulator's return is known without error."""
        return (
            Calibration(self._predictions) if self.distinct_episodes == 1 < self.episodes else None
        )

    def _pit_cdf(self, level: float) -> Float[np.ndarray, "steps"]:
        if level >= 1:
            return np.ones(len(self.pit))
        return scoring.compute_uniform_cdf(*self._levels, level)

    def _estimate_mean(self, values: Float[np.ndarray, "steps"]) -> Estimate:
        """Return the mean of `values`. Steps are correlated, so whole episodes are resampled."""
        sums, steps = (np.bincount(self._predictions.episode, column) for column in (values, None))
        return estimate_ratio(sums, steps.astype(float), self._clusters)

    @cached_property
    def _start_returns(self) -> tuple[Distribution, Distribution]:
        starts = self._predictions.select_rows(self._predictions.time == 0)
        subset = starts.select_rows(slice(MAX_INITIAL_STATES))
        refined = LearnedDistribution(subset.values, subset.weights).refine_atoms()
        predicted = Distribution(refined.values.ravel(), refined.weights.ravel())
        return predicted, Distribution(starts.realised)

    def _compare_statistic(self, statistic: Callable[[Distribution], Any]) -> PredictedAndObserved:
        returns = self.realised[self._predictions.time == 0]
        observed = estimate_with_interval(statistic, returns, self._clusters)
        return PredictedAndObserved(float(statistic(self._start_returns[0])), observed)


def is_prediction_deterministic(predictor: Predictor) -> bool:
    """Return whether the policy that the agent's distributions describe is deterministic."""
    model = predictor.model
    return predictor.settings.eval_deterministic and bool(model.values_actions or model.forecast)


def check_has_distribution(predictor: Predictor) -> None:
    if predictor.settings.head == "scalar" and predictor.model.forecast is None:
        raise OgiveError(
            "This agent has no forecast, and its scalar head predicts a mean alone, so it has no "
            "distribution to check. Train it to the end with a forecast_share, or with another "
            "head, such as head='quantile'."
        )


def describe_predictions(predictor: Predictor) -> tuple[str, ...]:
    """Return notes on the source and the units of the predicted distributions."""
    source = "This agent has no forecast, so the predictions are its critic's."
    if forecast := predictor.model.forecast:
        source = f"The agent predicts by its forecast, from {int(forecast.episodes):,} episodes."
    clipped = "Returns are of clipped rewards, as in training."
    return (source,) + (clipped,) * predictor.settings.clip_rewards


def calibrate(
    agent: Any,
    env: EnvLike,
    episodes: int = 100,
    seed: int = 0,
    *,
    deterministic: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    policy: Any = None,
) -> Calibration:
    """Run whole episodes, and compare each step's prediction with its Monte Carlo return.

    Args:
        agent: An `ogive.Agent`, or a forecast.
        env: An id, a function that makes an environment, an instance or a vector environment.
        episodes: The number of episodes. A tail of α needs about 10 / α.
        seed: Seeds the episodes, and the agent's noise.
        deterministic: Unset, the policy that the predictions describe: the one that `evaluate`
            runs or, for a policy gradient without a forecast, the stochastic one.
        env_kwargs: Unset, the agent's own, if `env` is what it was trained on.
        policy: For a forecast, the policy that it was made of.
    """
    source, episodes, seed = validate_rollout_args(env, episodes, seed)
    if episodes > MAX_CALIBRATION_EPISODES:
        raise OgiveError(f"episodes is past calibration's limit of {MAX_CALIBRATION_EPISODES:,}.")
    return run_calibration(agent, policy, source, episodes, seed, deterministic, env_kwargs)


@singledispatch
def run_calibration(
    agent: Any,
    policy: Any,
    source: EnvSource,
    episodes: int,
    seed: int,
    deterministic: bool | None,
    env_kwargs: dict[str, Any] | None,
) -> Calibration:
    """Calibrate an agent. Other types that predict returns register an implementation."""
    if (predictor := get_predictor(agent)) is None:
        raise OgiveError(
            f"calibrate checks an ogive.Agent or a forecast, not {type(agent).__name__}. For "
            "another policy, make a forecast with ogive.forecast."
        )
    if policy is not None and policy is not agent:
        raise OgiveError("An agent predicts its own policy's return, so leave policy= out.")
    check_has_distribution(predictor)
    if deterministic is None:
        deterministic = is_prediction_deterministic(predictor)
    options = resolve_env_options(predictor.env_options, source, env_kwargs)
    runner = EpisodeRunner(predictor, source, episodes, seed, deterministic, options)
    predictions, clusters = record_predictions(runner)
    return Calibration(predictions, describe_predictions(predictor), clusters)
