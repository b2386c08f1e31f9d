"""Calibration of saved agents' return distributions against new episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest

from ogive.config.risk import Risk
from ogive.core.errors import OgiveError
from ogive.evaluation.calibration import Calibration, check_has_distribution, describe_predictions
from ogive.evaluation.estimates import Estimate, describe_small_tail
from ogive.evaluation.outcomes import Predictions
from ogive.experiments.reports.agent_selection import (
    RolloutOptions,
    apply_to_median_run,
    select_encoder,
    select_envs,
    strip_module,
)
from ogive.experiments.reports.groups import Group, TaskResults
from ogive.experiments.reports.logged_runs import LoggedRun
from ogive.experiments.reports.rollouts import collect_predictions
from ogive.experiments.reports.text import format_count, format_list
from ogive.saved_agent import SavedAgent

MAX_CALIBRATED = 12


@dataclass(eq=False)
class CalibratedRun:
    task: TaskResults
    group: Group
    run: LoggedRun
    env: str
    steps: int
    predictions: Predictions
    check: Calibration
    fractions: Predictions | None
    """One episode predicted by the `fqf` head, since a forecast's fractions are evenly spaced."""

    @property
    def verdict(self) -> str:
        if not self.check.is_judged:
            return "too few episodes to judge"
        errors = " and ".join(self.check.faults)
        return f"predictions {errors}" if errors else "no fault found"

    @cached_property
    def figures(self) -> dict[str, float | Estimate]:
        """The calibration metrics. CVaR is omitted, with a note, if there are too few episodes."""
        figures: dict[str, float | Estimate] = {
            "50% interval covers": self.check.coverage(0.5),
            "90% interval covers": self.check.coverage(0.9),
        }
        for name, measure in (("mean", "mean"), ("CVaR(0.1)", "cvar:0.1")):
            tail_fraction = Risk.parse(measure).tail_fraction
            if not describe_small_tail(tail_fraction, self.check.distinct_episodes):
                predicted, observed = self.check.risk(measure)
                figures |= {f"Predicted {name}": predicted, f"Realised {name}": observed}
        return figures | {"CRPS": self.check.crps()}


def calibrate_groups(
    tasks: Sequence[TaskResults], options: RolloutOptions, announce: Callable[[str], None]
) -> tuple[list[CalibratedRun], list[str]]:
    """Calibrate the groups in rank order across `tasks`. Also return notes on those skipped."""
    if options.episodes == 0:
        return [], ["No return distributions are shown, because --episodes is 0."]
    ranks = zip_longest(*([(task, group) for group in task.groups] for task in tasks))
    env_ids = [task.env for task in tasks]
    calibrated, attempt_count = [], 0
    skipped: dict[str, list[str]] = defaultdict(list)
    for task, group in (pair for rank in ranks for pair in rank if pair):
        name = f"{group.label} on {task.name}"
        try:
            if group.settings["head"] == "scalar" and not group.settings.get("forecast_share"):
                raise OgiveError("A scalar head predicts only the mean.")
            envs = select_envs(task.env, env_ids, options.envs)
            encoder = select_encoder(group.settings["encoder"], options.encoders)
            if attempt_count == MAX_CALIBRATED:
                raise OgiveError(f"Only {attempt_count} groups are evaluated. Pass fewer runs.")
            attempt_count += 1
            announce(f"Evaluating {name}")
            callback = partial(_calibrate_run, task, group, options.episodes)
            calibrated.append(apply_to_median_run(group, envs, encoder, callback))
        except OgiveError as error:
            skipped[str(error)].append(name)
    notes = [
        f"No return distributions for {format_list(x)}. {reason}" for reason, x in skipped.items()
    ]
    for env in options.envs:
        if None not in env_ids and strip_module(env) not in map(strip_module, env_ids):
            notes.append(f"--env {env} was not used, because no run was trained on it.")
    return sorted(calibrated, key=lambda item: tasks.index(item.task)), notes


def _calibrate_run(
    task: TaskResults,
    group: Group,
    episodes: int | None,
    run: LoggedRun,
    agent: SavedAgent,
    env: str,
) -> CalibratedRun:
    check_has_distribution(predictor := agent.predictor)
    predictions, clusters, truncations = collect_predictions(predictor, env, episodes)
    notes = describe_predictions(predictor)
    if truncations:
        notes += (f"A time limit stopped {format_count(truncations, 'long episode')}.",)
    calibration = Calibration(predictions, notes, clusters)
    fractions = None
    if predictor.settings.head == "fqf":
        fractions, *_ = collect_predictions(predictor.without_forecast(), env, 1)
    return CalibratedRun(task, group, run, env, agent.steps, predictions, calibration, fractions)
