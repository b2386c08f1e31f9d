"""Comparison of the user's baseline policies with the runs, on the same new episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from ogive.config.risk import Risk
from ogive.core.errors import OgiveError
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource
from ogive.evaluation.comparison import DEFAULT_COMPARISON_EPISODES, Comparison
from ogive.evaluation.episodes import resolve_env_options
from ogive.evaluation.evaluate import Evaluation, evaluate_runner, make_runner
from ogive.experiments.reports.agent_selection import (
    RolloutOptions,
    apply_to_median_run,
    format_exception,
    select_encoder,
    select_envs,
)
from ogive.experiments.reports.groups import TaskResults
from ogive.experiments.reports.logged_runs import LoggedRun
from ogive.experiments.reports.rollouts import EVAL_SEED
from ogive.saved_agent import SavedAgent

MAX_GROUPS = 6


@dataclass(eq=False)
class BaselineComparison:
    task: TaskResults
    table: Comparison
    """The baseline policies come first."""
    rules: list[str]

    @cached_property
    def figures(self) -> dict[str, Any]:
        return self.table.as_dict(self.pairs)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return list(product(self.rules, list(self.table)[len(self.rules) :]))


def compare_with_baselines(
    tasks: Sequence[TaskResults], report_options: RolloutOptions, announce: Callable[[str], None]
) -> tuple[list[BaselineComparison], list[str]]:
    """Return a comparison for each task where a baseline and an agent run, and failure notes."""
    comparisons, notes, env_ids = [], list[str](), [task.env for task in tasks]
    for task in tasks if report_options.rules else ():
        announce(f"Evaluating the rules on {task.name}")
        groups = task.groups[:MAX_GROUPS]
        risks = (Risk.parse(group.settings["risk"]) for group in groups)
        risk = next((item for item in risks if not item.is_mean), Risk.parse("cvar:0.1"))
        episodes = report_options.episodes or max(
            DEFAULT_COMPARISON_EPISODES, risk.min_episode_count
        )
        agents, rules = {}, {}
        for group in groups:
            try:
                envs = select_envs(task.env, env_ids, report_options.envs)
                encoder = select_encoder(group.settings["encoder"], report_options.encoders)
                evaluate = partial(_evaluate_agent, episodes)
                result, source, options = apply_to_median_run(group, envs, encoder, evaluate)
                agents[group.label] = result
            except OgiveError as error:
                notes.append(f"{group.label} on {task.name} has no rule comparison. {error}")
        for name, rule in report_options.rules.items() if agents else ():
            try:
                runner = make_runner(rule, source, episodes, EVAL_SEED, None, options)
                rules[f"{name} (rule)"] = evaluate_runner(runner)
            except Exception as error:  # a policy for one environment may raise anything on another
                notes.append(
                    f"The rule {name} cannot run on {task.name}. {format_exception(error)}"
                )
        if rules:
            table = Comparison(rules | agents, risk, source.seeds_each_episode)
            comparisons.append(BaselineComparison(task, table, list(rules)))
    return comparisons, notes


def _evaluate_agent(
    episodes: int, run: LoggedRun, agent: SavedAgent, env: str
) -> tuple[Evaluation, EnvSource, EnvOptions]:
    """Return the evaluation of `agent`, with the environment source and options that it used."""
    source = EnvSource(env)
    options = replace(resolve_env_options(agent.predictor.env_options, source, None), env_workers=0)
    runner = make_runner(agent.predictor, source, episodes, EVAL_SEED, None, options)
    return evaluate_runner(runner), source, options
