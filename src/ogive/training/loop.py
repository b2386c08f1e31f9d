"""Runs a trainer, with logging, evaluation and checkpoints between iterations."""

import itertools
import math
import shlex
import signal
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ogive.config.files import format_settings_yaml, serialize_settings
from ogive.core.errors import OgiveError
from ogive.environments.rollout import EndlessEpisodeError
from ogive.logging.keys import STOPPED
from ogive.logging.progress import show_progress
from ogive.logging.run_directory import RunDirectory
from ogive.logging.trackers import BackgroundTracker, TrackedRun
from ogive.processes.interrupts import STOP_SIGNALS, Interrupts
from ogive.training.cache import configure_cache
from ogive.training.forecast_phase import ForecastPhase
from ogive.training.history import History
from ogive.training.hooks import TrainingHook
from ogive.training.periodic_evaluation import PeriodicEvaluator, summarize_evaluation
from ogive.training.trainer import DivergedError, IterationResult, Trainer

MIN_LOG_COUNT = 20
EVALUATION_COUNT = 10


@dataclass
class TrainingLoop:
    trainer: Trainer
    forecast_phase: ForecastPhase
    history: History
    run_directory: RunDirectory | None
    save: Callable[[Path, bool], None]
    """Takes a path and `policy_only`."""
    evaluator: PeriodicEvaluator | None
    encoder: Any
    state_lock: Callable[[], AbstractContextManager[Any]]
    """A lock held while the state is inconsistent, so that another thread's save waits."""
    hooks: Sequence[TrainingHook] = ()

    def train_until(
        self, stop: int, on_log: Callable[[dict[str, float]], bool], *, plain: bool
    ) -> None:
        """Train until `stop` steps, or until `on_log` returns false."""
        settings, self._interrupts = self.trainer.settings, Interrupts()
        self._stop = stop
        self._has_endless_episode, had_forecast = False, self.trainer.has_forecast
        # Without a run directory there is nothing to save, so keep the user's signal handlers.
        stop_signals = [
            n for n in STOP_SIGNALS if self.run_directory or signal.getsignal(n) == signal.SIG_DFL
        ]
        with ExitStack() as stack:
            # Before writing to the run directory, so that an error here leaves it unused.
            for hook in self.hooks:
                hook.check_ready()
            configure_cache(on=settings.compilation_cache)
            self.trainer.start_collecting()
            stack.callback(self.trainer.collector.pause)
            stack.enter_context(self._interrupts.defer_signals(signal.SIGINT, *stop_signals))
            if self.run_directory:
                stack.enter_context(
                    self.run_directory.open_for_writing(
                        format_settings_yaml(settings), settings.env
                    )
                )
            self._tracking = (
                stack.enter_context(self._open_tracking()) if settings.tracker else None
            )
            try:
                label = f"{settings.algo} {settings.env or ''}".strip()
                with show_progress(label, self.trainer.steps, stop, plain=plain) as self._display:
                    self._run_iterations(on_log)
                    with self.state_lock():
                        self._finish_call()
            except DivergedError:
                raise  # keep the last checkpoint, which predates the divergence
            except BaseException:
                if self.run_directory:
                    self._save_final_checkpoint()
                    resume_command = self._format_resume_command(
                        str(self.run_directory.path), self._stop
                    )
                    message = f"Saved a checkpoint at step {self.trainer.steps:,}."
                    with suppress(OSError):  # after SIGHUP there is no terminal
                        print(message, "To resume:", resume_command, file=sys.stderr)
                raise
            self._save_final_checkpoint()
            self._interrupts.deliver_pending()
        expects_forecast = had_forecast or self.forecast_phase.recorder.begun_at is not None
        has_ended = settings.forecast_share and self.trainer.steps >= self.trainer.schedule.end
        if expects_forecast and has_ended and not self.trainer.has_forecast:
            warnings.warn(
                "The agent ends without a forecast, since too few episodes fit into its last "
                "steps, so it predicts from its critic. Train for longer in one call, or raise "
                "forecast_share.",
                stacklevel=4,
            )

    def _run_iterations(self, on_log: Callable[[dict[str, float]], bool]) -> None:
        trainer, history = self.trainer, self.history
        self._start_time, self._first_step = time.monotonic(), trainer.steps
        earlier_seconds, saved_at = history.seconds, self._start_time
        if self.run_directory and not self.run_directory.checkpoint.exists():
            self._save_checkpoint()
        # Log first, so that a run interrupted during an evaluation repeats that evaluation.
        while self._log_if_due(on_log, self._stop) and trainer.steps < self._stop:
            self._interrupts.deliver_pending()
            if time.monotonic() - saved_at >= trainer.settings.checkpoint_seconds:
                self._save_checkpoint()
                saved_at = time.monotonic()
            with self.state_lock():
                previous_steps, result = trainer.steps, self._run_iteration()
                history.seconds = earlier_seconds + time.monotonic() - self._start_time
                history.add_iteration(result)
                if self.run_directory:
                    self.run_directory.log_episodes(result.episodes, history.seconds)
                if trainer.steps >= self._stop:
                    self._finish_call()
            self._display.advance(trainer.steps - previous_steps)

    def _run_iteration(self) -> IterationResult:
        is_learning = not self.forecast_phase.is_due(self.history.lengths)
        for hook in self.hooks:
            if result := hook.prepare_iteration(is_learning=is_learning):
                return result
        if not is_learning:
            return self.forecast_phase.run_iteration()
        self.forecast_phase.recorder.restore_state(None)
        return self.trainer.run_iteration(self.history.lengths)

    def _finish_call(self) -> None:
        self.trainer.finish_update()
        for hook in self.hooks:
            hook.finish_call()

    def _log_if_due(self, on_log: Callable[[dict[str, float]], bool], stop: int) -> bool:
        """Evaluate and log if either is due. Return whether training should continue."""
        steps, settings, history = self.trainer.steps, self.trainer.settings, self.history
        total_steps, is_final = max(settings.total_steps or 1, stop), steps >= stop

        def is_due(interval: int, last_step: int) -> bool:
            interval = max(interval, 1)
            return steps // interval > last_step // interval or (is_final and steps > last_step)

        metrics = {}
        if is_due(
            interval := settings.eval_interval or total_steps // EVALUATION_COUNT,
            history.evaluated_at,
        ):
            metrics = self._evaluate(interval)
        if not (
            metrics
            or is_due(min(settings.log_interval, total_steps // MIN_LOG_COUNT), history.logged_at)
        ):
            return True
        speed = (steps - self._first_step) / max(time.monotonic() - self._start_time, 1e-3)
        metrics |= {"time/total_timesteps": steps, "time/fps": speed}
        metrics |= history.get_metrics() | self.trainer.get_timings()
        if history.stopped_at == self.trainer.schedule.end <= steps:
            metrics[STOPPED] = 1
        history.logged_at = steps
        if self.run_directory:
            self.run_directory.log_metrics(steps, metrics)
        if self._tracking:
            self._tracking.log(steps, metrics)
        self._display.update_metrics(metrics)
        own_support = (settings.v_min, settings.v_max) != (None, None)
        history.emit_warnings(settings.gamma, settings.log_info, own_support=own_support)
        return on_log(metrics)

    def _evaluate(self, interval: int) -> dict[str, float]:
        """Evaluate, save the best agent, check early stopping, and return the metrics to log."""
        trainer, history, run_directory = self.trainer, self.history, self.run_directory
        # If no training episode has ended either, the task's episodes never end.
        if self.evaluator is None or (self._has_endless_episode and not history.episodes):
            return {}
        predictor = trainer.predictor()
        steps = trainer.steps
        start_step = max(trainer.schedule.begun, 0)
        run_steps = max(trainer.schedule.end - start_step, 1)
        try:
            with self._interrupts.allow_signals():
                best_file = run_directory.best if run_directory else None
                result, score, gain = self.evaluator.validate_candidate(
                    predictor, best_file, run_steps, interval
                )
            history.stalled = 0 if gain > 0 else history.stalled + 1
            if gain >= 0:
                history.best_score, history.best_at = score, steps
            # Once the policy is frozen, a later agent differs only by a better forecast.
            # A hook may have deployed other weights after the evaluation at that step.
            begun_at = self.forecast_phase.recorder.begun_at
            frozen_at = begun_at and begun_at + bool(self.hooks)
            if run_directory and history.best_at >= (steps if frozen_at is None else frozen_at):
                self.save(run_directory.best, True)
            self._check_early_stopping(score)
            if steps >= trainer.schedule.end:
                with self._interrupts.allow_signals():
                    result = self.evaluator.score_final(
                        predictor, result, steps, steps - start_step
                    )
        except EndlessEpisodeError as error:
            warnings.warn(f"{error} Training continues without this evaluation.", stacklevel=2)
            self._has_endless_episode, history.evaluated_at = True, steps
            return {}
        history.evaluated_at = steps
        if run_directory:
            run_directory.log_evaluation(steps, list(result.returns), list(result.lengths))
        return summarize_evaluation(result, trainer.settings.measure)

    def _check_early_stopping(self, score: float) -> None:
        trainer, history, settings = self.trainer, self.history, self.trainer.settings
        reached = settings.stop_score is not None and score >= settings.stop_score
        if trainer.is_learning and (
            reached or history.stalled >= (settings.stop_patience or math.inf)
        ):
            with self.state_lock():
                self.forecast_phase.start_early(history.lengths)
            self._stop, history.stalled = min(self._stop, trainer.schedule.end), 0
            history.stopped_at = trainer.schedule.end
            self._display.set_stop_step(self._stop)

    @contextmanager
    def _open_tracking(self) -> Iterator[BackgroundTracker]:
        settings = self.trainer.settings
        history = self.history
        run_directory = self.run_directory
        failed = True
        assert settings.tracker
        history.tracked_as = history.tracked_as or uuid.uuid4().hex
        name = f"{settings.algo} {settings.env or ''} seed {settings.seed}"
        tracking = BackgroundTracker(
            settings.tracker, TrackedRun(history.tracked_as, name, serialize_settings(settings))
        )
        try:
            yield tracking
            failed = False
        finally:
            tracking.finish(run_directory.list_artifacts() if run_directory else [], failed=failed)

    def _save_checkpoint(self) -> None:
        if self.run_directory:
            self.save(self.run_directory.checkpoint, False)

    def _save_final_checkpoint(self) -> None:
        """Save a checkpoint, falling back to the run directory's parent or the temp directory."""
        try:
            self._save_checkpoint()
        except DivergedError:
            raise
        except OgiveError as error:
            assert self.run_directory
            name = f"{self.run_directory.path.name}-rescued-{time.strftime('%Y%m%d-%H%M%S')}.ogive"
            directories = [self.run_directory.path.parent, Path(tempfile.gettempdir())]
            for policy_only, directory in itertools.product(
                (False, True), filter(Path.is_dir, directories)
            ):
                try:
                    self.save(directory / name, policy_only)
                except OgiveError:
                    continue
                subject = "The agent, without its replay buffer," if policy_only else "The agent"
                raise OgiveError(
                    f"{error} {subject} was saved at step {self.trainer.steps:,} in "
                    f"{directory / name}. To resume, load it with a new directory as out=."
                ) from error
            raise

    def _format_resume_command(self, path: str, stop: int) -> str:
        """Return the resume command, with the modules and cluster that a checkpoint cannot set."""
        settings, encoder, eval_env = self.trainer.settings, self.encoder, self.history.had_eval_env
        as_planned, address = stop == settings.total_steps, self.trainer.collector.ray_address
        name = ":".join(getattr(encoder, part, "<>") for part in ("__module__", "__qualname__"))
        unnamed = encoder and (name.startswith("__main__:") or "<" in name)
        if settings.env and as_planned and not unnamed:
            argv = ["ogive", "resume", path]
            argv += ["--eval-env", "ENV"] if eval_env else []
            argv += ["--env", settings.env] if ":" in settings.env else []
            argv += ["--encoder", name] if encoder else []
            argv += ["--set", f"ray_address={address}"] if address else []
            return shlex.join(argv)
        arguments = [repr(path), f"env={settings.env!r}" if settings.env else "env=..."]
        arguments += [f"out={path!r}"] + ["eval_env=..."] * eval_env
        arguments += ["encoder=..."] if encoder else []
        arguments += [f"ray_address={address!r}"] if address else []
        steps = "" if as_planned else max(stop - self.trainer.steps, 1)
        return f"ogive.load({', '.join(arguments)}).learn({steps})"
