"""Policy evaluation on whole episodes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ogive.config.risk import Risk
from ogive.config.values import parse_column_names
from ogive.core import notebook
from ogive.core.errors import OgiveError, validate_probability
from ogive.distributions.distribution import Distribution
from ogive.environments.info import InfoAccumulator, InfoValues, describe_missing_keys
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvLike, EnvSource
from ogive.evaluation.callable_policy import CallablePolicy, CallablePolicyRunner
from ogive.evaluation.episodes import (
    EpisodeRunner,
    get_predictor,
    resolve_env_options,
    validate_rollout_args,
)
from ogive.evaluation.estimates import Clusters, Estimate, estimate_with_interval
from ogive.evaluation.repeats import (
    RepeatDetector,
    count_distinct,
    describe_repeats,
    describe_thin_tail,
)

Runner = EpisodeRunner | CallablePolicyRunner


@dataclass(frozen=True)
class Evaluation:
    """Each episode's raw, undiscounted return, and its length in steps.

    `quantile`, `cvar` and `risk` give floats with the `low` and `high` ends of a 95% interval.
    """

    returns: Float[np.ndarray, "episodes"]
    lengths: Int[np.ndarray, "episodes"]
    info: dict[str, Float[np.ndarray, "episodes"]] = field(default_factory=dict)
    """`KEY_sum`, `KEY_mean` and `KEY_last` for each key of `log_info`, and any `is_success`."""
    clusters: Clusters = None
    """A label shared by episodes that replay the same data. None where all are independent."""

    @property
    def distinct_episodes(self) -> int:
        """The sample size of the confidence intervals: below the episode count if some repeat."""
        return count_distinct(self.clusters, len(self.returns))

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats on the statistics."""
        note = describe_repeats(self.distinct_episodes, len(self.returns))
        return (note,) if note else ()

    def mean(self) -> float:
        """Return the mean of `returns`."""
        return float(self.returns.mean())

    def std(self) -> float:
        """Return the standard deviation of `returns`."""
        return float(self.returns.std())

    def quantile(self, p: float) -> Estimate:
        """Return the smallest value that a fraction `p` of `returns` do not exceed."""
        p = validate_probability("p", p)
        self._warn_if_small_tail(min(p, 1 - p))
        return estimate_with_interval(lambda z: z.quantile(p), self.returns, self.clusters)

    def cvar(self, alpha: float) -> Estimate:
        """Return the mean of the worst `alpha` fraction of `returns`."""
        return self.risk(f"cvar:{alpha}")

    def risk(self, measure: str) -> Estimate:
        """Return the risk `measure` of `returns`, which may be `"mean"`."""
        self._warn_if_small_tail(Risk.parse(measure).tail_fraction)
        return estimate_with_interval(lambda z: z.risk(measure), self.returns, self.clusters)

    def info_means(self) -> dict[str, Estimate]:
        """Return the mean of each metric in `info`, over the episodes that have it."""
        labels = np.arange(len(self.returns)) if self.clusters is None else self.clusters
        return {
            name: estimate_with_interval(
                Distribution.mean, values[~np.isnan(values)], labels[~np.isnan(values)]
            )
            for name, values in self.info.items()
        }

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each episode."""
        return notebook.make_data_frame(
            {"return": self.returns, "length": self.lengths} | self.info
        )

    def _repr_html_(self) -> str:
        means = {"return": self.risk("mean")} | self.info_means()
        rows = {name: {"Mean": mean} for name, mean in means.items()}
        heading = f"{len(self.returns):,} episodes"
        notes = "".join(map(notebook.render_paragraph, self.notes))
        plot = notebook.render_plot(Distribution(self.returns).plot)
        return notebook.render_table(heading, rows) + notes + plot

    def __repr__(self) -> str:
        details = f"std={self.std():.3g}, episodes={len(self.returns)}"
        return "\n".join([f"Evaluation(mean={self.mean():.5g}, {details})", *self.notes])

    def _warn_if_small_tail(self, fraction: float) -> None:
        if note := describe_thin_tail(fraction, self.distinct_episodes, len(self.returns)):
            warnings.warn(note, stacklevel=3)


def evaluate(
    agent: Any,
    env: EnvLike,
    episodes: int = 10,
    seed: int = 0,
    *,
    deterministic: bool | None = None,
    risk: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    log_info: Sequence[str] | None = None,
) -> Evaluation:
    """Run whole episodes without modifying the policy.

    Args:
        agent: An `ogive.Agent`, an object with Stable-Baselines3's `predict`, or a function from
            one observation to an action.
        env: An id, a function that makes an environment, an instance or a vector environment.
        episodes: The number of episodes.
        seed: Seeds the episodes, and the agent's noise.
        deterministic: Act without noise. Unset, true, or an agent's `eval_deterministic`.
        risk: A measure to act on in place of its own, for a Q-learning agent or one with a budget.
        env_kwargs: Unset, the agent's own, if `env` is what it was trained on.
        log_info: Keys of the environment's `info` to total for each episode. Unset, the agent's.
    """
    source, episodes, seed = validate_rollout_args(env, episodes, seed)
    if predictor := get_predictor(agent):
        agent = predictor.with_risk(risk)
    elif risk is not None:
        raise OgiveError("risk= changes how an Ogive agent chooses. For a figure, use .risk(spec).")
    options = resolve_env_options(predictor.env_options if predictor else None, source, env_kwargs)
    options = with_log_info(options, log_info)
    result = evaluate_runner(make_runner(agent, source, episodes, seed, deterministic, options))
    if 1 < result.distinct_episodes < episodes:  # a deterministic task is no cause for a warning
        warnings.warn(result.notes[0], stacklevel=2)
    return result


def with_log_info(options: EnvOptions, keys: Any) -> EnvOptions:
    keys = options.log_info if keys is None else parse_column_names(keys)
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        raise OgiveError(f"log_info takes a list of keys, not {keys!r:.60}.")
    return replace(options, log_info=tuple(keys))


def make_runner(
    policy: Any,
    source: EnvSource,
    episodes: int,
    seed: int,
    deterministic: bool | None,
    options: EnvOptions,
) -> Runner:
    """Return a runner. `options` configure the simulator, but an agent keeps its preprocessing."""
    if (predictor := get_predictor(policy)) is None:
        external = CallablePolicy(policy, deterministic is None or deterministic)
        return CallablePolicyRunner(external, source, episodes, seed, options)
    settings = predictor.settings
    options = replace(options, time_limit=settings.time_limit, image_layout=settings.image_layout)
    options = replace(options, life_loss_ends_return=False)
    deterministic = settings.eval_deterministic if deterministic is None else deterministic
    return EpisodeRunner(predictor, source, episodes, seed, deterministic, options)


def evaluate_runner(
    runner: Runner, on_ended: Callable[[int], None] = lambda count: None
) -> Evaluation:
    returns, lengths = np.zeros(runner.episodes), np.zeros(runner.episodes, int)
    totals, infos = InfoAccumulator(), dict[int, InfoValues]()
    for _, _, step, rows, episodes in (detector := RepeatDetector(runner)):
        for row, episode in zip(rows.tolist(), episodes.tolist(), strict=True) if step.info else ():
            totals.add_values(episode, step.info[row])
        np.add.at(returns, episodes, step.reward[rows])
        np.add.at(lengths, episodes, 1)
        if np.count_nonzero(step.ended):
            ended = episodes[step.ended[rows]].tolist()
            infos |= {episode: totals.pop_metrics(episode) for episode in ended}
            on_ended(len(ended))
    if runner.options and (note := describe_missing_keys(runner.options.log_info, infos.values())):
        warnings.warn(note, stacklevel=3)
    names = dict.fromkeys(name for metrics in infos.values() for name in metrics)
    info = {name: np.full(runner.episodes, np.nan) for name in names}
    for episode, metrics in infos.items():
        for name, value in metrics.items():
            info[name][episode] = value
    return Evaluation(returns, lengths, info, detector.find_clusters())
