"""The problem that a run's results belong to, and whether a resume continues it."""

import warnings
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from ogive.core.errors import OgiveError
from ogive.datasets.source import LogSource
from ogive.environments.identity import REVISION_KEYS, Identity, find_changed_keys, format_changes
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource


@dataclass(frozen=True)
class Problem:
    """`eval_env` is None if the run has none. Before format 3, an identity has at most an id."""

    env: Identity = field(default_factory=dict)
    eval_env: Identity | None = None

    @property
    def scoring_env(self) -> Identity:
        return self.env if self.eval_env is None else self.eval_env


def identify_source(source: EnvSource) -> Identity:
    """Return the identity of a source that has been described."""
    if isinstance(source, LogSource):
        return {"class": "Logs", "data": source.logs.name}
    return source.identity


def check_same_env(problem: Problem, env: str, options: EnvOptions) -> None:
    """Raise unless `env` is the environment that an agent with `options` was trained on."""
    with closing(EnvSource(env)) as source:
        kwargs = source.select_env_kwargs(options)
        source.infer_spec(replace(options, env_kwargs=kwargs, env_workers=0))
    if set(find_changed_keys(problem.env, source.identity)) - {*REVISION_KEYS}:
        changes = format_changes(problem.env, source.identity)
        raise OgiveError(f"{env} is not the environment that it was trained on: {changes}.")


def check_resume(old: Problem, new: Problem, directory: Path, *, new_kwargs: bool) -> None:
    """Raise if a resume would add scores from another environment to a run's directory.

    Args:
        old: The problem in the run's checkpoint.
        new: The problem that it is resumed with.
        directory: The run's directory.
        new_kwargs: Whether the user has changed `env_kwargs`, which a resume permits.
    """
    hint = "To train this agent on another problem, load it with a new directory as out=."
    if old.eval_env is not None and new.eval_env is None:
        name = old.eval_env.get("id") or old.eval_env.get("class")
        raise OgiveError(
            f"The run in {directory} was evaluated on an eval_env{f' ({name})' * bool(name)}, and "
            f"its scores and best.ogive belong to that. Give it again, as eval_env= or --eval-env. "
            f"{hint}"
        )
    changed = set(find_changed_keys(old.scoring_env, new.scoring_env)) - {*REVISION_KEYS}
    if changed and not (new_kwargs and "class" not in changed):
        raise OgiveError(
            f"The run in {directory} was evaluated on another environment: "
            f"{format_changes(old.scoring_env, new.scoring_env)}. Give the same "
            f"{'env' if new.eval_env is None else 'eval_env'} again. {hint}"
        )
    changes = format_changes(old.env, new.env) or format_changes(old.scoring_env, new.scoring_env)
    if changes and not new_kwargs:
        warnings.warn(
            f"The environment of the run in {directory} has changed: {changes}. A report does not "
            "pool this run with others.",
            stacklevel=4,
        )
