"""The state and lifecycle of an agent, behind the public `Agent`."""

import copy
import dataclasses
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ogive.builders.configuration import configure_agent
from ogive.builders.registry import make_builder
from ogive.checkpoints.file import read_checkpoint, write_checkpoint
from ogive.config.files import serialize_settings
from ogive.config.schema import Settings
from ogive.core.disk import translate_write_errors
from ogive.core.errors import OgiveError, validate_integer
from ogive.core.imports import import_extra
from ogive.datasets.holdout import record_split
from ogive.datasets.logs import Logs
from ogive.datasets.source import LogSource, make_source
from ogive.environments.augmentations import AugmentationWrapper, remove_augmentation_wrapper
from ogive.environments.identity import format_changes
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvLike, EnvSource
from ogive.environments.wrappers import wrap_with_horizon
from ogive.evaluation.predictor import Predictor
from ogive.imitation.hook import BaselineHook, check_baseline
from ogive.imitation.record import BaselineRecord
from ogive.logging.checkpoint_lookup import find_checkpoint
from ogive.logging.run_directory import CHECKPOINT, RunDirectory
from ogive.networks.custom import Encoder
from ogive.saved_agent import SavedAgent, load_policy
from ogive.training.forecast_phase import ForecastPhase
from ogive.training.history import History
from ogive.training.hooks import TrainingHook
from ogive.training.loop import TrainingLoop
from ogive.training.periodic_evaluation import PeriodicEvaluator
from ogive.training.problem import Problem, check_resume, identify_source
from ogive.training.schedule import TrainingSchedule
from ogive.training.sharing import CloudpickleWrapper, FairLock
from ogive.training.trainer import Trainer


class AgentState:
    """Can predict at once, and can learn after `attach_env` gives it an environment."""

    def __init__(self, saved: SavedAgent, encoder: Encoder | None, baseline: Any = None) -> None:
        self._baseline = baseline
        self._saved, self._encoder, self.history = saved, encoder, saved.history
        self.rng = np.random.default_rng([saved.predictor.settings.seed, 3])
        self.trainer: Trainer | None = None
        self._run_directory: RunDirectory | None = None
        self._source: EnvSource | None = None
        self._eval_source: EnvSource | None = None
        """`eval_env`, even if periodic evaluation is disabled."""
        self._evaluator: PeriodicEvaluator | None = None
        self._log_offsets: dict[Path, Any] = {}
        self._best_backup: str | None = None
        """The backup filename for best.ogive, if a resume has changed how it is scored."""
        self._state_lock, self._learning_lock = FairLock(), threading.Lock()

    @staticmethod
    def create_new(
        algo: str,
        env: EnvLike | Logs,
        given: dict[str, Any],
        directory: RunDirectory | None = None,
        eval_env: EnvLike | None = None,
        encoder: Encoder | None = None,
        baseline: Any = None,
    ) -> "AgentState":
        with _closing_on_error(source := make_source(env, algo, given)):
            settings, env_spec = configure_agent(
                algo, source, given, has_baseline=baseline is not None
            )
            builder = make_builder(settings, env_spec)
            predictor = Predictor(
                builder.build_model(encoder), env_spec, settings, builder.build_augmentations()
            )
            schedule = TrainingSchedule(settings.total_steps is None)
            seed = None if encoder is None else settings.seed
            record = None if baseline is None else BaselineRecord()
            saved = SavedAgent(predictor, 0, schedule, History(), seed, baseline=record)
            state = AgentState(saved, encoder, baseline)
            state.attach_env(
                source, None if eval_env is None else EnvSource(eval_env), directory, given
            )
        return state

    @staticmethod
    def load(
        path: Path,
        env: EnvLike | Logs | None,
        changes: dict[str, Any],
        out: Path | None = None,
        eval_env: EnvLike | None = None,
        encoder: Encoder | None = None,
        baseline: Any = None,
    ) -> "AgentState":
        tree = read_checkpoint(file := find_checkpoint(path))
        saved = tree.get("settings") if env is not None else None
        source = make_source(env, saved["algo"], saved | changes) if saved else None
        resumes = out is not None and file.resolve() == (out / CHECKPOINT).resolve()
        # Anything but a resume is a new run, and a checkpoint alone must not enable a tracker.
        changes = changes if resumes or not source else {"tracker": None} | changes
        stored = SavedAgent.from_tree(tree, encoder, source, changes)
        # With these offsets, overwriting a run's checkpoint leaves the run resumable.
        log_offsets = {file.resolve(): tree["logs"]} if "logs" in tree else {}
        if source is None:
            if out is not None or eval_env is not None or baseline is not None:
                raise OgiveError(
                    "out, eval_env and baseline are for training, which needs env= too."
                )
            state = AgentState(stored, encoder)
            state.history.tracked_as, state._log_offsets = None, log_offsets
            return state
        with _closing_on_error(source):
            settings, env_spec = stored.predictor.settings, stored.predictor.env_spec
            described = source.infer_spec(settings.build_options(EnvOptions, logged=env_spec))
            env_spec.check_compatible(described, to_train=True)
            old, had_eval_env = stored.problem, stored.history.had_eval_env
            if env_changes := format_changes(old.env, identify_source(source)):
                stored = SavedAgent.from_tree(tree, encoder, source, changes, changes_env=True)
                stored.history.earlier_settings.append([stored.steps, {"env": env_changes}])
            state = AgentState(stored, encoder, baseline)
            state.history.tracked_as = state.history.tracked_as if resumes else None
            state.history.best_score = None  # rescore any best agent in the directory
            directory = (
                None if out is None else _open_run_directory(file, tree, out, resumes=resumes)
            )
            eval_source = None if eval_env is None else EnvSource(eval_env)
            with _closing_on_error(eval_source or source):
                state.attach_env(source, eval_source, directory, changes)
                new = state.problem
                changed = {
                    name
                    for name in ("env_kwargs", "sticky_actions", "risk")
                    if repr(tree["settings"].get(name))
                    != repr(serialize_settings(settings).get(name))
                }
                if resumes:
                    new_kwargs = "env_kwargs" in changed & changes.keys()
                    check_resume(old, new, file.parent, new_kwargs=new_kwargs)
            if resumes and (changed or format_changes(old.scoring_env, new.scoring_env)):
                state._best_backup = f"best-until-{state.steps}.ogive"
            is_scored_alike = had_eval_env == (eval_env is not None) and not (
                "sticky_actions" in changed or format_changes(old.scoring_env, new.scoring_env)
            )
            if stored.baseline and (baseline is not None or not is_scored_alike):
                stored.baseline.evaluations = {}
            state._log_offsets = {} if env_changes else log_offsets
        return state

    @property
    def predictor(self) -> Predictor:
        predictor = self.trainer.predictor() if self.trainer else self._saved.predictor
        predictor.datasets = self._saved.predictor.datasets
        return predictor

    @property
    def settings(self) -> Settings:
        return (self.trainer or self._saved.predictor).settings

    @property
    def problem(self) -> Problem:
        return self._saved.problem

    @property
    def baseline_record(self) -> BaselineRecord | None:
        return self._saved.baseline

    @property
    def steps(self) -> int:
        return (self.trainer or self._saved).steps

    def attach_env(
        self,
        source: EnvSource,
        eval_source: EnvSource | None,
        directory: RunDirectory | None,
        given: dict[str, Any],
    ) -> None:
        """Prepare for training. The `given` settings may include a dataset of demonstrations."""
        saved, predictor = self._saved, self._saved.predictor
        if self._baseline is not None:
            check_baseline(self._baseline, saved.baseline, source)
        self._source, self._run_directory, identity = source, directory, identify_source(source)
        periodic_source = _select_eval_source(source, eval_source, predictor, bool(directory))
        self._evaluator = None
        if periodic_source:
            self._evaluator = PeriodicEvaluator(
                periodic_source, lambda file: load_policy(file, self._encoder).predictor
            )
        self._eval_source, self.history.had_eval_env = eval_source, eval_source is not None
        builder = make_builder(predictor.settings, predictor.env_spec)
        if tracker := predictor.settings.tracker:  # before anything is written
            import_extra(tracker, tracker, f"tracker={tracker!r}")
        if (demonstrations := given.get("demonstrations")) is not None and isinstance(
            source, LogSource
        ):
            raise OgiveError("An agent that learns from logs takes no demonstrations beside them.")
        trainer = builder.build_trainer(
            source, predictor.model, demonstrations if isinstance(demonstrations, Logs) else None
        )
        if isinstance(source, LogSource):
            predictor.datasets |= record_split(
                source.logs, dict(predictor.settings)["holdout_fraction"]
            )
        trainer.initialize_state(
            saved.steps, saved.schedule, saved.training, predictor.augmentations
        )
        if saved.baseline is None:
            trainer.set_anchor_weight(0)
        self._forecast_phase = ForecastPhase(trainer, builder.make_forecast_recorder())
        self._forecast_phase.recorder.restore_state((saved.training or {}).get("stage"))
        eval_identity = None if directory else saved.problem.eval_env
        if eval_source:  # it is not described while eval_interval is 0
            eval_identity = eval_source.identity or saved.problem.eval_env or {}
        problem = Problem(identity or saved.problem.env, eval_identity)
        self.trainer = trainer
        self._saved = dataclasses.replace(saved, training=None, problem=problem)

    def learn(
        self,
        steps: int | None,
        on_log: Callable[[dict[str, float]], bool] = lambda metrics: True,
        *,
        plain: bool,
    ) -> None:
        """Train for `steps`. `plain` prints progress as lines when there is no terminal."""
        with self._lock_exclusively():
            if self.trainer is None and self._source:
                self.attach_env(self._source, self._eval_source, None, {})
            if self.trainer is None:
                raise OgiveError("This agent has no environment. To train it, load it with env=.")
            stop = self.settings.total_steps
            if steps is not None:
                stop = self.steps + validate_integer("steps", steps, 1)
            if stop is None:
                raise OgiveError("learn() needs steps, or the total_steps setting; both are None.")
            self.trainer.schedule_until(stop)
            parts = self.trainer, self._forecast_phase, self.history, self._run_directory, self.save
            loop = TrainingLoop(
                *parts,
                self._evaluator,
                self._encoder,
                self._state_lock,
                self._make_hooks(self.trainer),
            )
            loop.train_until(stop, on_log, plain=plain)

    def save(self, path: Path, policy_only: bool) -> None:
        file, directory = path.resolve(), self._run_directory
        is_run_file = directory and file in (
            directory.checkpoint.resolve(),
            directory.best.resolve(),
        )
        with (
            self._state_lock(),
            directory.guard_save() if directory and is_run_file else nullcontext(),
        ):
            tree = self._to_tree(policy_only)
            if directory and is_run_file and self._best_backup and directory.best.exists():
                with translate_write_errors(backup := directory.path / self._best_backup):
                    shutil.copyfile(directory.best, backup)
            self._best_backup = None if is_run_file else self._best_backup
            if "training" in tree and directory and file == directory.checkpoint.resolve():
                tree["logs"] = directory.sync_log_offsets()
            elif "training" in tree and file in self._log_offsets:
                tree["logs"] = self._log_offsets[file]
            write_checkpoint(path, tree)

    def wrap(self, env: gym.Env, risk: str | None) -> gym.Env:
        if risk is not None and not self.settings.episode_risk:
            raise OgiveError(
                "wrap takes a risk under risk_scope='episode', where it sets the budget. A "
                "Q-learning agent without a budget takes it in predict."
            )
        predictor, horizon = self.predictor.with_risk(risk), self.settings.time_limit == "horizon"
        if (predictor.augmentations or horizon) and not isinstance(env, gym.Env):
            raise OgiveError(f"wrap takes one gymnasium.Env, not {type(env).__name__}.")
        env = remove_augmentation_wrapper(env)
        env = wrap_with_horizon(env, predictor.env_spec) if horizon else env
        if not predictor.augmentations:
            return env
        return AugmentationWrapper(
            env, predictor.augmentations, lambda: self.predictor.with_risk(risk).augmentations
        )

    def close(self) -> None:
        with self._lock_exclusively(), ExitStack() as closing:
            for part in (self._eval_source, self._source, self.trainer and self.trainer.collector):
                if part:
                    closing.callback(part.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy predicts the same and trains in its own environments, with no run directory."""
        with self._state_lock():
            tree = copy.deepcopy(self._to_tree(policy_only=False))
        sources = self._source, self._eval_source
        copyable = self._source and not any(source and source.is_instance for source in sources)
        code = (
            self._encoder,
            self.settings.env_kwargs,
            sources if copyable else None,
            self._baseline,
        )
        return _restore_copy, (tree, copy.deepcopy(self.rng), *map(CloudpickleWrapper, code))

    def __deepcopy__(self, memo: dict[int, Any]) -> "AgentState":
        return copy.copy(self)

    def _make_hooks(self, trainer: Trainer) -> list[TrainingHook]:
        if not ((record := self.baseline_record) and (source := self._source)):
            return []
        return [BaselineHook(record, self._baseline, trainer, source, self._eval_source or source)]

    def _to_tree(self, policy_only: bool) -> dict[str, Any]:
        saved = self._saved
        if trainer := self.trainer:
            trainer.finish_update()
            training = None
            if not policy_only:
                training = trainer.get_state() | {
                    "stage": self._forecast_phase.recorder.get_state()
                }
            fields = self.predictor, trainer.steps, trainer.schedule, self.history
            saved = SavedAgent(*fields, saved.encoder_seed, training, saved.problem, saved.baseline)
        elif policy_only:
            saved = dataclasses.replace(saved, training=None)
        return saved.to_tree()

    @contextmanager
    def _lock_exclusively(self) -> Iterator[None]:
        if not self._learning_lock.acquire(blocking=False):
            raise OgiveError(
                "This agent is learning, so it cannot start again or be closed. Wait for learn to "
                "return, or have its callback return False."
            )
        try:
            yield
        finally:
            self._learning_lock.release()


def _restore_copy(
    tree: dict[str, Any],
    rng: np.random.Generator,
    encoder: CloudpickleWrapper,
    kwargs: CloudpickleWrapper,
    sources: CloudpickleWrapper,
    baseline: CloudpickleWrapper,
) -> AgentState:
    changes = {"tracker": None} | ({} if kwargs.value is None else {"env_kwargs": kwargs.value})
    saved = SavedAgent.from_tree(tree, encoder.value, None, changes)
    state = AgentState(saved, encoder.value, baseline.value)
    state.rng = rng
    state._source, state._eval_source = map(copy.copy, sources.value or (None, None))
    return state


def _open_run_directory(
    file: Path, tree: dict[str, Any], out: Path, *, resumes: bool
) -> RunDirectory:
    """Return the checkpoint's own run directory if `resumes`, and otherwise a new one."""
    if not resumes:
        return RunDirectory(out)
    if "logs" not in tree:
        raise OgiveError(
            f"{file} is not from the run in its directory. Give a new directory as out=."
        )
    return RunDirectory(out, tree["logs"])


def _select_eval_source(
    source: EnvSource, eval_source: EnvSource | None, predictor: Predictor, enabled_by_default: bool
) -> EnvSource | None:
    """Return the source for periodic evaluation, or None if it is disabled."""
    interval = predictor.settings.eval_interval
    options = predictor.settings.build_options(EnvOptions)
    has_early_stopping = (predictor.settings.stop_score, predictor.settings.stop_patience) != (
        None,
        None,
    )
    if has_early_stopping and (interval == 0 or (source.is_instance and not eval_source)):
        raise OgiveError(
            "stop_score and stop_patience use periodic evaluation, which needs an eval_interval "
            "above 0 and, with an instance or with logs, eval_env=."
        )
    if interval == 0:
        return None
    if eval_source:
        if eval_source.shares_instance(source):
            raise OgiveError(
                "eval_env is the training instance, so evaluation would interrupt its "
                "episodes. Give a second one."
            )
        eval_options = dataclasses.replace(
            options,
            env_kwargs=eval_source.select_env_kwargs(options),
            env_workers=0,
            logged=predictor.env_spec,
        )
        predictor.env_spec.check_compatible(eval_source.infer_spec(eval_options))
        return eval_source
    if source.is_instance and interval:
        raise OgiveError("An instance cannot be cloned, so periodic evaluation needs eval_env=.")
    return (
        source
        if (enabled_by_default or interval or has_early_stopping) and not source.is_instance
        else None
    )


@contextmanager
def _closing_on_error(source: EnvSource) -> Iterator[None]:
    """Close `source` on an error, since a notebook keeps the traceback and its objects alive."""
    try:
        yield
    except BaseException:
        source.close()
        raise
