"""`ogive.tune`."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ogive.config.files import format_yaml, serialize_settings
from ogive.config.schema import RUNTIME_SETTINGS, Settings
from ogive.config.values import MAX_WORKERS
from ogive.core.disk import lock_directory, translate_write_errors, write_file
from ogive.core.errors import OgiveError, validate_integer
from ogive.core.imports import import_extra
from ogive.datasets.logs import Logs
from ogive.environments.identity import Identity, format_changes
from ogive.environments.options import EnvOptions
from ogive.environments.registry import serialize_with_registry
from ogive.environments.source import EnvLike, EnvSource
from ogive.experiments.sweeps import launchers
from ogive.experiments.sweeps.job import Job
from ogive.experiments.sweeps.plan import resolve_run
from ogive.networks.custom import Encoder
from ogive.processes.process import check_platform
from ogive.processes.ray_cluster import RayCluster

if TYPE_CHECKING:
    from ogive.experiments.tuning.study import Study

DEFINITION_FILE, BEST, PAGE, LOCK_FILE = "study.json", "best.yaml", "study.html", ".study.lock"
MAX_TRIALS = 1000


def tune(
    algo: str,
    env: EnvLike,
    *,
    steps: int = 100_000,
    trials: int = 30,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    space: Mapping[str, Any] | None = None,
    jobs: int = 1,
    ray: str | None = None,
    encoder: Encoder | None = None,
    **settings: Any,
) -> "Study":
    """Search for the settings with the best score by the agent's `risk`.

    The defaults are the first trial. The best three and the defaults are then trained on three
    new seeds, and the best and the defaults on three more, for a score without selection bias.

    Args:
        algo: As for `Agent`.
        env: An id, or a function that creates an environment.
        steps: Environment steps in each training run.
        trials: The number of configurations to try. Increase it to extend a finished study.
        seed: Seeds the search, and every training run in it.
        out: A directory for the trials, `best.yaml` and `study.html`. The same call resumes it.
        space: A list of choices or a range `(low, high)` for each setting. Default: the family's.
        jobs: The number of concurrent training runs. Above 1, each has its own process.
        ray: The `host:port` of a Ray cluster to train on.
        encoder: As for `Agent`.
        **settings: Fixed in every trial. One that is also in `space` applies to the first trial.
    """
    import_extra("optuna", "tune", "Tuning")
    from ogive.experiments.tuning.search import Search
    from ogive.experiments.tuning.space import SearchSpace
    from ogive.experiments.tuning.study import Study

    steps, seed = validate_integer("steps", steps, 1), validate_integer("seed", seed, 0)
    trials, jobs = validate_integer("trials", trials, 1), validate_integer("jobs", jobs, 1)
    if trials > MAX_TRIALS or jobs > MAX_WORKERS:
        raise OgiveError(f"The limits are {MAX_TRIALS:,} trials and {MAX_WORKERS} jobs.")
    if (source := EnvSource(env)).is_instance:
        raise OgiveError("Each trial needs environments of its own. Give an id or a function.")
    if "total_steps" in settings:
        raise OgiveError("Give each trial's length as steps, not as total_steps.")
    defaults, memory = resolve_run(algo, env, encoder, settings | {"total_steps": steps})
    # With a whole-episode risk measure, gamma is part of the problem and is not tuned.
    domain = SearchSpace(
        algo, space, settings | {"gamma": None} if defaults.episode_risk else settings
    )
    # A forecast affects the score only if it selects the risk budget.
    fixed = settings if defaults.episode_risk else {"forecast_share": 0} | settings
    with ExitStack() as stack:
        path = stack.enter_context(TemporaryDirectory()) if out is None else out
        directory = Path(path).absolute()
        template = Job(algo, source.id or "", "", seed, steps, fixed, None, directory, memory)
        launcher, uses_workers = launchers.make_inline_launcher(), jobs > 1 or ray is not None
        if uses_workers:
            check_platform("Tuning with jobs or ray", "Leave them out")
            cluster = ray and stack.enter_context(closing(RayCluster(ray)))
            launcher = (
                launchers.make_ray_launcher(cluster, [template] * jobs, jobs)
                if cluster
                else launchers.make_local_launcher([template] * jobs, jobs)
            )
        code = (sys.path, serialize_with_registry(env, encoder)) if uses_workers else (env, encoder)
        definition = _get_definition(defaults, settings) | {"seed": seed, "space": domain.plain}
        definition |= _describe_code(env, encoder, source, defaults)
        _acquire_directory(stack, directory, definition, source.identity)
        search = Search(template, domain, serialize_settings(defaults), code, uses_workers)
        study = Study(search, search.run_stages(trials, launcher), settings)
        if out is not None:
            explicit = {
                name: value
                for name, value in serialize_settings(defaults).items()
                if name in settings and not isinstance(settings[name], Logs)
            }
            tuned = {name: study.best[name] for name in domain.plain if name in study.best}
            write_file(directory / BEST, format_yaml({"algo": algo} | explicit | tuned))
            write_file(directory / PAGE, study.page())
    return study


def _get_definition(defaults: Settings, explicit: Mapping[str, Any]) -> dict[str, Any]:
    names = {"algo", "env", "total_steps", *explicit} - {*RUNTIME_SETTINGS}
    return {name: value for name, value in serialize_settings(defaults).items() if name in names}


def _describe_code(env: Any, encoder: Any, source: EnvSource, settings: Settings) -> dict[str, Any]:
    """Return names and spaces that identify an `env` and an `encoder` passed as functions."""
    with closing(source):
        env_spec = source.infer_spec(settings.build_options(EnvOptions))
    return {
        "function": getattr(getattr(env, "func", env), "__qualname__", None),
        "encoder": getattr(getattr(encoder, "func", encoder), "__qualname__", None),
        "observations": str(env_spec.observation_space),
        "actions": str(env_spec.action_space),
    }


def _acquire_directory(
    stack: ExitStack, directory: Path, definition: dict[str, Any], identity: Identity
) -> None:
    """Lock `directory`, which must be empty or contain the study with this `definition`."""
    file = directory / DEFINITION_FILE
    text = json.dumps(definition | {"identity": identity}, indent=2)
    with translate_write_errors(directory):
        if not file.exists() and any(not path.name.startswith(".") for path in directory.glob("*")):
            raise OgiveError(f"{directory} is not empty. Pass another out.")
        stack.enter_context(lock_directory(directory / LOCK_FILE, "study"))
        if not file.exists():
            write_file(file, text)
        try:
            saved, current = json.loads(file.read_bytes()), json.loads(text)
        except ValueError:
            raise OgiveError(f"{file} is damaged. Pass another out.") from None
    changes = format_changes(saved.pop("identity", {}), current.pop("identity"))
    changed = (name for name in saved | current if repr(saved.get(name)) != repr(current.get(name)))
    if name := next(changed, None):
        raise OgiveError(
            f"{directory} holds another study: {name} was {saved.get(name)!r:.80} and is now "
            f"{current.get(name)!r:.80}. Restore it, or pass another out."
        )
    if changes:
        raise OgiveError(
            f"{directory} holds a study of another environment: {changes}. Restore it, or pass "
            "another out."
        )
