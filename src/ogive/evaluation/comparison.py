"""Paired comparison of several policies on the same episode seeds."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from ogive.config.risk import MIN_TAIL_EPISODES, Risk
from ogive.core import notebook
from ogive.core.errors import OgiveError, format_suggestion
from ogive.core.imports import import_extra
from ogive.distributions.distribution import Distribution
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvLike, EnvSource
from ogive.evaluation.episodes import (
    get_predictor,
    resolve_env_options,
    validate_rollout_args,
    with_workers,
)
from ogive.evaluation.estimates import Estimate, estimate_difference
from ogive.evaluation.evaluate import Evaluation, evaluate_runner, make_runner, with_log_info
from ogive.evaluation.repeats import describe_thin_tail
from ogive.logging.progress import show_progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_COMPARISON_EPISODES = 200
LEVELS = (0.05, 0.5, 0.95)
MAX_POLICIES = 100
MAX_PAIRED = 4
"""With more policies than this, the table compares each with the first only."""
TABLES = {"policies": "Policy", "differences": "Difference", "info": "Info, as means"}
UNPAIRED_NOTE = (
    "This environment takes no seed for each episode, so the policies met different ones. A "
    "function that makes a single environment gives narrower intervals."
)


class Comparison(Mapping[str, Evaluation]):
    """Each policy's `Evaluation` under its name. The nth episodes of all had the same seed."""

    def __init__(self, evaluations: dict[str, Evaluation], risk: Risk, paired: bool = True) -> None:
        self._evaluations = _share_clusters(evaluations) if paired else evaluations
        self._risk, self._paired = risk, paired
        self.episodes = len(next(iter(evaluations.values())).returns)

    @property
    def distinct_episodes(self) -> int:
        """The sample size of the intervals: below `episodes` if some are replays."""
        return _select_limiting(self.values()).distinct_episodes

    def difference(self, first: str, second: str, measure: str = "mean") -> Estimate:
        """Return `first` minus `second` in a `measure` such as `"mean"` or `"cvar:0.05"`.

        Episodes are resampled in pairs, so noise common to both does not widen the interval.
        """
        if note := self._check_tail(Risk.parse(measure).tail_fraction):
            warnings.warn(note, stacklevel=2)
        left, right = self[first], self[second]
        clusters = _select_limiting([left, right]).clusters
        return estimate_difference(lambda z: z.risk(measure), left.returns, right.returns, clusters)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each policy's distribution of returns on `ax`, with its mean and risk measure."""
        from ogive.evaluation import plots

        returns = {name: Distribution(result.returns) for name, result in self.items()}
        return plots.plot_policies(returns, self._risk, ax)

    def as_dict(self, pairs: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
        """Return the table's statistics, with None for those that have too few episodes.

        `pairs` selects the differences: each is two policy names, and the first is subtracted.
        Unset, all pairs or, with more than four policies, each policy minus the first.
        """
        measures = {
            str(risk): self._check_tail(risk.tail_fraction) for risk in (Risk(), self._risk)
        }
        levels = {level: self._check_tail(min(level, 1 - level)) for level in LEVELS}
        max_pairs = None if len(self) <= MAX_PAIRED else len(self) - 1
        pairs = pairs or list(combinations(self, 2))[:max_pairs]
        notes = [
            *self._describe_repeats(),
            *measures.values(),
            *levels.values(),
            UNPAIRED_NOTE * (not self._paired),
        ]

        def summarize(result: Evaluation) -> dict[str, Estimate | None]:
            return {
                name: None if note else result.risk(name) for name, note in measures.items()
            } | {f"{p:.0%}": None if note else result.quantile(p) for p, note in levels.items()}

        return {
            "episodes": self.episodes,
            "distinct_episodes": self.distinct_episodes,
            "policies": {name: summarize(result) for name, result in self.items()},
            "differences": {
                f"{later} - {earlier}": {
                    name: None if note else self.difference(later, earlier, name)
                    for name, note in measures.items()
                }
                for earlier, later in pairs
            },
            "info": {name: each.info_means() for name, each in self.items() if each.info},
            "notes": list(dict.fromkeys(filter(None, notes))),
        }

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each episode of each policy."""
        frames = {name: result.to_frame() for name, result in self.items()}
        pandas = import_extra("pandas", "notebook", "to_frame")
        return pandas.concat(frames, names=["policy", "episode"]).reset_index()

    def _repr_html_(self) -> str:
        tables = self.as_dict()
        parts = [notebook.render_table(heading, tables[key]) for key, heading in TABLES.items()]
        parts += map(notebook.render_paragraph, tables["notes"])
        return "".join(parts) + notebook.render_plot(self.plot)

    def __repr__(self) -> str:
        table = self.as_dict()
        title = (
            f"Returns of {'the same ' * self._paired}{self.episodes:,} episodes, with 95% intervals"
        )
        parts = [_format_table(heading, table[key]) for key, heading in TABLES.items()]
        return "\n\n".join(filter(None, [title, *parts, "\n".join(table["notes"])]))

    def __getitem__(self, name: str) -> Evaluation:
        if name not in self._evaluations:
            raise UnknownPolicyError(
                f"No policy is named {name!r}.{format_suggestion(str(name), self)}"
            )
        return self._evaluations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._evaluations)

    def __len__(self) -> int:
        return len(self._evaluations)

    def _check_tail(self, fraction: float) -> str | None:
        if self.episodes < MIN_TAIL_EPISODES:
            return f"Too few episodes support any interval. Play {MIN_TAIL_EPISODES} or more."
        return describe_thin_tail(fraction, self.distinct_episodes, self.episodes)

    def _describe_repeats(self) -> Iterator[str]:
        """Name the policies that a note is about, unless it is about all."""
        for note in dict.fromkeys(note for result in self.values() for note in result.notes):
            names = [repr(name) for name, result in self.items() if note in result.notes]
            yield note if len(names) == len(self) else f"For {', '.join(names)}: {note}"


class UnknownPolicyError(OgiveError, KeyError):
    __str__ = OgiveError.__str__


def compare(
    policies: Mapping[str, Any],
    env: EnvLike,
    episodes: int | None = None,
    seed: int = 0,
    *,
    risk: str = "cvar:0.1",
    deterministic: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_workers: int = 0,
    log_info: Sequence[str] | None = None,
) -> Comparison:
    """Evaluate each policy on the same episode seeds. Print the result for a table.

    Args:
        policies: By name: agents, objects with Stable-Baselines3's `predict`, or functions from
            one observation to an action.
        env: An id, a function that makes an environment, an instance or a vector environment.
        episodes: For each policy. Unset, 200, or more if the tail needs them.
        seed: Seeds the episodes, and the policies' noise.
        risk: The measure to show beside the mean. It changes no policy.
        deterministic: As in `evaluate`.
        env_kwargs: Unset, the agents' own, which must then agree.
        env_workers: Processes that step copies of a slow simulator in parallel.
        log_info: Keys of the environment's `info` to show for every policy. Unset, the agents' own.
    """
    is_named = isinstance(policies, Mapping) and all(isinstance(name, str) for name in policies)
    if not (is_named and 0 < len(policies) <= MAX_POLICIES):
        raise OgiveError(
            f"compare takes 1 to {MAX_POLICIES} policies by name, as in "
            "{'rule': rule, 'agent': agent}."
        )
    measure = Risk.parse(risk)
    default = max(DEFAULT_COMPARISON_EPISODES, measure.min_episode_count)
    source, episodes, seed = validate_rollout_args(
        env, default if episodes is None else episodes, seed
    )
    options = with_workers(_resolve_options(policies, source, env_kwargs), env_workers)
    agents = filter(None, map(get_predictor, policies.values()))
    saved = dict.fromkeys(key for agent in agents for key in agent.settings.log_info)
    options = with_log_info(options, list(saved) if log_info is None else log_info)
    runners = {
        name: make_runner(policy, source, episodes, seed, deterministic, options)
        for name, policy in policies.items()
    }
    with show_progress("Episodes", 0, len(runners) * episodes, plain=False) as display:
        results = {
            name: evaluate_runner(runner, display.advance) for name, runner in runners.items()
        }
    return Comparison(results, measure, source.seeds_each_episode)


def _select_limiting(results: Iterable[Evaluation]) -> Evaluation:
    """Return the result with the fewest distinct episodes, unless that is one and others vary.

    A policy that does nothing may get one outcome from episodes that differ for the others.
    """
    return min(results, key=lambda each: (each.distinct_episodes == 1, each.distinct_episodes))


def _share_clusters(results: dict[str, Evaluation]) -> dict[str, Evaluation]:
    """Apply one policy's clusters to all, since a stochastic policy may hide replayed episodes."""
    clusters = _select_limiting(results.values()).clusters
    return {
        name: replace(result, clusters=clusters) if result.distinct_episodes > 1 else result
        for name, result in results.items()
    }


def _resolve_options(
    policies: Mapping[str, Any], source: EnvSource, env_kwargs: dict[str, Any] | None
) -> EnvOptions:
    """Return the environment options for all `policies`. Raise if the agents' options differ."""
    predictors = {name: get_predictor(policy) for name, policy in policies.items()}
    saved = {
        name: resolve_env_options(each.env_options, source, env_kwargs)
        for name, each in predictors.items()
        if each
    }
    for (first, left), (second, right) in combinations(saved.items(), 2):
        for setting in ("env_kwargs", "sticky_actions"):
            values = [getattr(options, setting) for options in (left, right)]
            if _format_value(values[0]) != _format_value(values[1]):
                raise OgiveError(
                    f"{first!r} has {setting} {values[0]!r:.80} and {second!r} has "
                    f"{values[1]!r:.80}, so they would play different simulators. Give one "
                    "env_kwargs to ogive.compare, in Python."
                )
    return next(iter(saved.values()), None) or resolve_env_options(None, source, env_kwargs)


def _format_value(value: Any) -> str:
    """Return a comparable string, since arrays in `value` cannot be compared with `==`."""
    return repr(sorted(value.items()) if isinstance(value, dict) else value)


def _format_table(heading: str, rows: dict[str, dict[str, Estimate | None]]) -> str:
    if not rows:
        return ""
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    lines = [[heading, *names]]
    for name, row in rows.items():
        label = "".join(char if char.isprintable() else " " for char in name)
        lines.append(
            [label, *("too few" if each is None else repr(each) for each in map(row.get, names))]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
