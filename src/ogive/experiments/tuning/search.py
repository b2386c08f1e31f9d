"""The stages of a search: sample trials, select among the best, and score on held-out seeds."""

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import optuna

from ogive.core.errors import OgiveError
from ogive.experiments.sweeps.job import Job, Record
from ogive.experiments.sweeps.launchers import Launcher
from ogive.experiments.sweeps.running import JobListener, run_jobs
from ogive.experiments.tuning.space import SearchSpace
from ogive.experiments.tuning.trials import Stage, Trial, TrialRunner, create_study, read_trials
from ogive.logging.progress import print_line

FINALISTS, REPEATS = 3, 3


@dataclass
class Search(JobListener):
    """A hyperparameter search. The trial files are its entire state, so it can always resume."""

    template: Job
    """Its directory is the study's, and its seed is the search's."""
    space: SearchSpace
    defaults: dict[str, Any]
    code: Any
    is_packed: bool

    def __post_init__(self) -> None:
        self.out = self.template.directory
        self.trials = read_trials(self.out)

    def run_stages(self, trial_count: int, launcher: Launcher) -> int:
        """Run `trial_count` trials and the later stages. Return the best trial's number."""
        self._run_trials(self._suggest_trials(trial_count), launcher)
        ranked = sorted(self.get_trials("search"), key=lambda trial: -trial.score)
        best = [trial.number for trial in ranked if trial.state == "complete"][:FINALISTS]
        if not best:
            raise OgiveError(
                f"Every trial failed, the first with {self.get_trials('search')[0].error}"
            )
        self._run_trials(self._generate_repeats("choose", {0, *best}), launcher)
        winner = max(best, key=lambda number: fmean(self.get_scores("choose", number)))
        winner = winner if self._beats_defaults(winner) else 0
        self._run_trials(self._generate_repeats("report", {0, winner}), launcher)
        return winner

    def get_trials(self, stage: Stage) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.stage == stage]

    def get_scores(self, stage: Stage, number: int) -> list[float]:
        return [trial.score for trial in self.get_trials(stage) if trial.number == number]

    def build_study(self, **options: Any) -> optuna.Study:
        """Return an Optuna study of the search trials that have ended."""
        study, space = create_study(**options), self.space
        for trial in (trial for trial in self.get_trials("search") if trial.state != "waiting"):
            point = space.to_params(self.defaults | trial.settings)
            study.add_trial(trial.to_optuna(point, space.distributions))
        return study

    def on_job_end(self, job: Job, record: Record) -> None:
        trial = read_trials(self.out)[job.variant]
        if trial.state == "waiting":  # its worker died
            trial.state, trial.error = "failed", record.error
            trial.write_json(self.out)
        self.trials[trial.name] = trial
        outcome = trial.error or f"{trial.scores[-1]:.5g}{', pruned' * (trial.state == 'pruned')}"
        print_line(f"{trial.name}: {outcome}", sys.stderr)

    def _suggest_trials(self, trial_count: int) -> Iterator[Trial]:
        """Yield trials lazily, so that each is sampled from the latest results."""
        for number in range(trial_count):
            trial = Trial(stage="search", number=number, settings={})
            if number and trial.name not in self.trials:
                seed = trial.derive_seeds(self.template.seed)[0]
                with warnings.catch_warnings(action="ignore"):
                    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=8)
                    point = self.build_study(sampler=sampler).ask(self.space.distributions).params
                trial.settings = self.space.to_settings(point)
            yield trial

    def _generate_repeats(self, stage: Stage, numbers: Collection[int]) -> Iterator[Trial]:
        for source in (trial for trial in self.get_trials("search") if trial.number in numbers):
            for repeat in range(REPEATS):
                yield Trial(
                    stage=stage, number=source.number, repeat=repeat, settings=source.settings
                )

    def _run_trials(self, trials: Iterable[Trial], launcher: Launcher) -> None:
        registered = (self.trials.setdefault(trial.name, trial) for trial in trials)
        jobs = (self._make_job(trial) for trial in registered if trial.state == "waiting")
        run_jobs(jobs, launcher, self)

    def _make_job(self, trial: Trial) -> Job:
        trial.write_json(self.out)
        template = self.template
        return template._replace(
            variant=trial.name,
            seed=trial.derive_seeds(template.seed)[0],
            settings=template.settings | trial.settings,
            directory=self.out / trial.name,
            task=TrialRunner(trial, template.seed, self.code, self.is_packed),
        )

    def _beats_defaults(self, number: int) -> bool:
        """Require a gain above one standard error, since the best of several is biased upward."""
        scores, baseline = self.get_scores("choose", number), self.get_scores("choose", 0)
        if -float("inf") in scores + baseline:
            return min(scores) > min(baseline)
        gains = [score - base for score, base in zip(scores, baseline, strict=True)]
        return fmean(gains) > stdev(gains) / len(gains) ** 0.5
