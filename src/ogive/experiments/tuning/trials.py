"""A trial of a search, its training run, and the file that stores its result."""

import math
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import optuna
from pydantic import BaseModel, ValidationError

import ogive
from ogive.core.disk import write_file
from ogive.core.errors import OgiveError
from ogive.environments.registry import deserialize_with_registry
from ogive.experiments.sweeps.job import Job, Record

TRIAL_FILE = "trial.json"
EVAL_COUNT = 4
"""The number of evenly spaced evaluations in a trial. Pruning starts at the second."""
PRUNER = optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=2)
EPISODES = 30

Stage = Literal["search", "choose", "report"]


class Trial(BaseModel):
    """A training run. `number` identifies its settings, which later stages reuse on new seeds."""

    stage: Stage
    number: int
    repeat: int = 0
    settings: dict[str, Any]
    state: Literal["waiting", "complete", "pruned", "failed"] = "waiting"
    scores: list[float] = []
    error: str | None = None
    seconds: float = 0.0

    @property
    def name(self) -> str:
        suffix = "" if self.stage == "search" else f"-seed-{self.repeat}"
        return f"{self.stage}/trial-{self.number}{suffix}"

    @property
    def score(self) -> float:
        return self.scores[-1] if self.state == "complete" else -math.inf

    def derive_seeds(self, study_seed: int) -> list[int]:
        """Return the training and evaluation seeds. Competing trials share the evaluation seed."""
        prefix = [study_seed, ("search", "choose", "report").index(self.stage), self.repeat]
        entropies = [*prefix, 1, self.number * (self.stage == "search")], [*prefix, 2]
        return [int(np.random.SeedSequence(entropy).generate_state(1)[0]) for entropy in entropies]

    def write_json(self, out: Path) -> None:
        write_file(out / self.name / TRIAL_FILE, self.model_dump_json(indent=2) + "\n")

    def to_optuna(self, point: dict[str, Any], distributions: dict[str, Any]) -> Any:
        """TPE ignores a failed trial, and ranks a pruned one without scores last of all."""
        is_failed = self.state == "failed"
        state = optuna.trial.TrialState["PRUNED" if is_failed else self.state.upper()]
        return optuna.trial.create_trial(
            state=state,
            value=self.score if self.state == "complete" else None,
            params=point,
            distributions={name: distributions[name] for name in point},
            intermediate_values={} if is_failed else dict(enumerate(self.scores, 1)),
        )


def read_trials(out: Path) -> dict[str, Trial]:
    trials = []
    for file in out.glob(f"*/*/{TRIAL_FILE}"):
        try:
            trials.append(Trial.model_validate_json(file.read_bytes()))
        except (OSError, ValidationError):
            raise OgiveError(
                f"{file} is damaged. Delete its directory, and it is run again."
            ) from None
    return {item.name: item for item in sorted(trials, key=lambda item: (item.number, item.repeat))}


def create_study(**options: Any) -> optuna.Study:
    """Create an in-memory study, suppressing Optuna's log message."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        return optuna.create_study(direction="maximize", pruner=PRUNER, **options)
    finally:
        optuna.logging.set_verbosity(level)


@dataclass(frozen=True)
class TrialRunner:
    """A job's task, in-process or in a worker. `code` holds the environment and the encoder."""

    trial: Trial
    study_seed: int
    code: tuple[Any, Any] | tuple[list[str], bytes]
    is_packed: bool

    def __call__(self, job: Job) -> Record:
        trial = self.trial.model_copy(deep=True)
        out = job.directory.parents[1]
        start_time = time.monotonic()
        try:
            with warnings.catch_warnings(action="ignore"):
                trial.state = self._train(job, trial, out)
        except Exception as error:
            trial.state, trial.error = "failed", f"{type(error).__name__}: {error}"[:1000]
            write_file(job.directory / "error.log", traceback.format_exc())
        trial.seconds = round(time.monotonic() - start_time, 1)
        trial.write_json(out)
        return Record(variant=job.variant)

    def _train(self, job: Job, trial: Trial, out: Path) -> Literal["complete", "pruned"]:
        env, encoder = deserialize_with_registry(*self.code) if self.is_packed else self.code
        with ogive.Agent(job.algo, env, encoder=encoder, **job.run_settings) as agent:
            settings, eval_seed = agent.config, trial.derive_seeds(self.study_seed)[1]
            eval_count = EVAL_COUNT if trial.stage == "search" else 1
            episodes = max(EPISODES, settings.eval_episodes) * (EVAL_COUNT // eval_count)
            for index in range(1, eval_count + 1):
                stop_step = min(job.steps * index // eval_count, agent.config.total_steps or 0)
                if stop_step > agent.steps:
                    agent.learn(stop_step - agent.steps)
                result = ogive.evaluate(agent, env, episodes, eval_seed)
                trial.scores.append(float(ogive.Distribution(result.returns).risk(settings.risk)))
                if trial.number and index < eval_count and _should_prune(trial, out):
                    return "pruned"
        return "complete"


def _should_prune(trial: Trial, out: Path) -> bool:
    study = create_study()
    completed = (
        x for x in read_trials(out).values() if (x.stage, x.state) == ("search", "complete")
    )
    study.add_trials(other.to_optuna({}, {}) for other in completed)
    current = study.ask()
    for stage, score in enumerate(trial.scores, 1):
        current.report(score, stage)
    return current.should_prune()
