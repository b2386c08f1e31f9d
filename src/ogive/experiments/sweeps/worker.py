"""Trains and scores one job, in a worker process."""

import signal
import sys
import traceback
import warnings
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from filelock import FileLock

import ogive
from ogive.config.files import serialize_settings
from ogive.config.schema import RUNTIME_SETTINGS
from ogive.core.errors import OgiveError
from ogive.core.imports import import_encoder
from ogive.experiments.sweeps.directories import format_differences
from ogive.experiments.sweeps.job import LOCK, Job, Record, Result, read_record, write_results
from ogive.logging.keys import STEPS
from ogive.logging.run_directory import CHECKPOINT, PROGRESS, RunDirectory
from ogive.processes.interrupts import STOP_SIGNALS, Interrupts

if TYPE_CHECKING:
    from ogive.agent_state import AgentState

MIN_EPISODES = 10
MAX_WARNINGS = 5


def main(job: Job) -> Record:
    """Run `job`. A stop signal raises SystemExit, so that the simulator is closed."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda signal_number, _: sys.exit(128 + signal_number))
    # A worker of a sweep that was killed may still be saving.
    with FileLock(job.directory / LOCK):
        return (job.task or run_job)(job)


def run_job(job: Job) -> Record:
    """Start or resume `job` from its directory, and record the outcome."""
    record = read_record(job.directory)
    assert record
    record.result = record.error = None

    def record_warning(message: Any, category: type[Warning], *_: Any) -> None:
        print(f"Warning: {message}", file=sys.stderr)
        if category is UserWarning:
            record.warnings = [*dict.fromkeys([*record.warnings, str(message)])][:MAX_WARNINGS]

    try:
        with warnings.catch_warnings():
            warnings.showwarning = record_warning  # type: ignore[assignment]
            # An import may swallow a signal handler's SystemExit, or convert it to another error.
            with (interrupts := Interrupts()).defer_signals(*STOP_SIGNALS):
                agent = _create_or_load_agent(job)
            interrupts.deliver_pending()
            with closing(agent):
                agent.learn(None, plain=True)
                record.result, record.identity = _score_run(agent, job), agent.problem.env
    except Exception as error:
        traceback.print_exc()
        prefix = "" if isinstance(error, OgiveError) else f"{type(error).__name__}: "
        record.error = f"{prefix}{error}"[:1000]
    with Interrupts().defer_signals(*STOP_SIGNALS):  # there is nothing left to stop
        record.write_json(job.directory)
        with suppress(OgiveError):  # the sweep process hits and reports the same error
            write_results(job.out)
    return record


def _create_or_load_agent(job: Job) -> "AgentState":
    from ogive.agent_state import AgentState
    from ogive.builders.configuration import configure_agent
    from ogive.environments.source import EnvSource

    encoder = import_encoder(job.encoder)
    if not (job.directory / CHECKPOINT).exists():
        directory = RunDirectory(job.directory, exist_ok=True)  # it has the sweep's files
        return AgentState.create_new(
            job.algo, job.env, job.run_settings, directory, encoder=encoder
        )
    settings = configure_agent(job.algo, EnvSource(job.env), job.run_settings)[0]
    expected = serialize_settings(settings)
    overrides = {
        name: expected[name] for name in expected.keys() & {*RUNTIME_SETTINGS, "total_steps"}
    }
    agent = AgentState.load(job.directory, job.env, overrides, job.directory, encoder=encoder)
    if changed := format_differences(serialize_settings(agent.settings), expected, job.settings):
        raise OgiveError(f"Its checkpoint is another run's: {changed}. Move the directory.")
    return agent


def _score_run(agent: "AgentState", job: Job) -> Result:
    """Score by the last evaluation, or by a new one if it had fewer than `MIN_EPISODES`."""
    from ogive.tables.run_log import read_run_log  # it imports Polars

    logged = read_run_log(job.directory / PROGRESS, [STEPS]).get_numbers("eval/mean_reward")
    score, settings = logged[-1] if logged else None, agent.settings
    if score is None or settings.eval_episodes < MIN_EPISODES:
        episodes = max(settings.eval_episodes, MIN_EPISODES)
        score = ogive.evaluate(
            agent.predictor, job.env, episodes, job.seed, deterministic=settings.eval_deterministic
        ).mean()
    best = max((value for value in logged if value is not None), default=None)
    scores = {"return": score, "best_return": best, "minutes": round(agent.history.seconds / 60, 3)}
    return Result.model_validate(job._asdict() | scores)
