"""Experiment trackers, which receive a run's settings, metrics and final files."""

import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from time import sleep, time
from typing import Any, NamedTuple

PROJECT = "ogive"
TIMEOUT_SECONDS = 120
"""How long the end of training waits for pending tracker calls."""
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS, FINAL_ATTEMPTS = 0.25, 60.0, 4


class TrackedRun(NamedTuple):
    id: str
    """Stays the same when the run is resumed."""
    name: str
    settings: dict[str, Any]


class Tracker(ABC):
    """An experiment tracker. Its library's environment variables configure the destination."""

    def __init__(self, library: Any) -> None:
        self.library = library

    @abstractmethod
    def start(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    @abstractmethod
    def finish(self, files: Sequence[Path], failed: bool) -> None: ...


class MlflowTracker(Tracker):
    def start(self, run: TrackedRun) -> None:
        self._client = client = self.library.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        experiment_id = self._ensure_experiment(name)
        existing_runs = client.search_runs([experiment_id], f"tags.ogive_run = '{run.id}'")
        if existing_runs:
            stored = existing_runs[0]
        else:
            stored = client.create_run(experiment_id, None, {"ogive_run": run.id}, run.name)
        self._id = stored.info.run_id
        # MLflow parameters are immutable, so a value that changed on resume becomes a tag.
        values = {name: str(value) for name, value in run.settings.items()}
        entities = self.library.entities
        params = [
            entities.Param(name, values[name]) for name in values.keys() - stored.data.params.keys()
        ]
        changed = (name for name, old in stored.data.params.items() if values.get(name, old) != old)
        tags = [entities.RunTag(f"resumed_with.{name}", values[name]) for name in changed]
        client.log_batch(self._id, params=params, tags=tags)
        client.update_run(self._id, status="RUNNING")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now, metric_type = int(1000 * time()), self.library.entities.Metric
        # MLflow rejects a whole batch if one metric name has an invalid character.
        names = (
            "".join(x if x.isalnum() or x in "/_-. " else "_" for x in name) for name in metrics
        )
        pairs = zip(names, metrics.values(), strict=True)
        self._client.log_batch(self._id, [metric_type(*pair, now, step) for pair in pairs])

    def finish(self, files: Sequence[Path], failed: bool) -> None:
        for file in files:
            self._client.log_artifact(self._id, str(file))
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _ensure_experiment(self, name: str) -> str:
        """Return the experiment's id. Another job of a sweep may create it at the same time."""
        try:
            if not (experiment := self._client.get_experiment_by_name(name)):
                return self._client.create_experiment(name)
        except Exception:
            if not (experiment := self._client.get_experiment_by_name(name)):
                raise
        return experiment.experiment_id


class WandbTracker(Tracker):
    def start(self, run: TrackedRun) -> None:
        project = os.environ.get("WANDB_PROJECT", PROJECT)
        self._run = self.library.init(
            project=project,
            id=run.id,
            name=run.name,
            config=run.settings,
            resume="allow",
            reinit="create_new",
            settings={"console": "off", "quiet": True},
        )
        # W&B's own step must be monotonic, and a resumed run's step is not.
        self._run.define_metric("*", step_metric="time/total_timesteps")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics)

    def finish(self, files: Sequence[Path], failed: bool) -> None:
        for file in files:
            self._run.save(file, base_path=file.parent, policy="now", glob=False)
        self._run.finish(int(failed))


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MlflowTracker, "wandb": WandbTracker}


class BackgroundTracker:
    """Calls a tracker on a background thread, so its errors and latency do not affect training.

    A failed call is retried, and later calls are queued in order behind it.
    """

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._tracker = name, TRACKERS[name](import_module(name))
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_finishing = threading.Event()
        self._last_error: str | None = None
        self._data_loss_reason: str | None = None
        self._thread = threading.Thread(target=self._process_calls, args=[run], daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: dict[str, float]) -> None:
        numbers = {name: float(value) for name, value in metrics.items()}
        self._calls.put(lambda: self._tracker.log(step, numbers))

    def finish(self, files: Sequence[Path], *, failed: bool) -> None:
        self._calls.put(lambda: self._tracker.finish(files, failed))
        self._calls.put(None)
        self._is_finishing.set()
        self._thread.join(TIMEOUT_SECONDS)
        timeout = f"it did not answer in {TIMEOUT_SECONDS} s" * self._thread.is_alive()
        if reason := self._data_loss_reason or timeout:
            self._warn_incomplete(reason)

    def _warn_incomplete(self, reason: str) -> None:
        warnings.warn(f"The tracker {self._name} lacks some of this run: {reason}", stacklevel=3)

    def _process_calls(self, run: TrackedRun) -> None:
        if self._call_with_retries(lambda: self._tracker.start(run), FINAL_ATTEMPTS):
            for call in iter(self._calls.get, None):
                self._call_with_retries(call, 1 if self._data_loss_reason else FINAL_ATTEMPTS)

    def _call_with_retries(self, call: Callable[[], None], final_attempts: int) -> bool:
        """Retry with backoff while training runs, and `final_attempts` times once it has ended."""
        delay = MIN_RETRY_SECONDS
        while final_attempts:
            final_attempts -= self._is_finishing.is_set()
            try:
                call()
            except Exception as error:
                message = f"{type(error).__name__}: {error}"[:300]
                if self._last_error is None:
                    with suppress(UserWarning):  # a filter that raises must not end this thread
                        self._warn_incomplete(f"{message}. The call is retried.")
                self._last_error = message
            else:
                return True
            if not self._is_finishing.wait(delay):
                delay = min(2 * delay, MAX_RETRY_SECONDS)
            elif final_attempts:
                sleep(MIN_RETRY_SECONDS)
        self._data_loss_reason = self._data_loss_reason or self._last_error
        return False
