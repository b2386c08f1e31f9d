"""Selection of the saved agent and the environment that represent a group in rollouts."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ogive.core.errors import OgiveError
from ogive.experiments.reports.groups import Group
from ogive.experiments.reports.logged_runs import LoggedRun
from ogive.logging.run_directory import CHECKPOINT
from ogive.networks.custom import Encoder
from ogive.saved_agent import SavedAgent, load_policy
from ogive.training.problem import check_same_env


@dataclass(frozen=True)
class RolloutOptions:
    """The user's options. Only these may name a module to import."""

    envs: Sequence[str] = ()
    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    episodes: int | None = None
    rules: Mapping[str, Any] = field(default_factory=dict)


def select_envs(
    saved: str | None, ids: Sequence[str | None], requested: Sequence[str]
) -> Sequence[str]:
    """Return candidate environment ids. Only `requested`, never `saved`, may import a module."""
    unmatched = [env for env in requested if env not in ids]
    if saved is None:
        if not requested:
            raise OgiveError("Its environment had no id. Name one with --env.")
        return unmatched or requested
    if saved in requested:
        return [saved]
    if renamed := [env for env in unmatched if strip_module(env) == strip_module(saved)]:
        return renamed
    if ":" in saved:
        raise OgiveError(
            "Its environment is in a module, and a run directory never triggers an import. "
            f"If you trust that module, add: --env {shlex.quote(saved)}"
        )
    return [saved]


def select_encoder(saved: str | None, encoders: Mapping[str, Encoder]) -> Encoder | None:
    """Match `saved` by name, which only a sweep records. Otherwise return the first encoder."""
    if saved is None:
        return None
    is_named = ":" in saved
    for name in sorted(encoders, key=lambda name: name != saved):
        if not is_named or strip_module(name) == strip_module(saved):
            return encoders[name]
    raise OgiveError(
        "It has a custom encoder, and a run directory never triggers an import. Add: --encoder "
        + (shlex.quote(saved) if is_named else "MODULE:FUNCTION")
    )


def apply_to_median_run[T](
    group: Group,
    envs: Sequence[str],
    encoder: Encoder | None,
    callback: Callable[[LoggedRun, SavedAgent, str], T],
) -> T:
    """Apply `callback` to the median-scoring run, or the nearest whose checkpoint loads."""
    order = np.argsort(group.scores, kind="stable")
    median_first = sorted(range(len(order)), key=lambda rank: abs(rank - (len(order) - 1) // 2))
    message = ""
    for run in (group.runs[order[rank]] for rank in median_first):
        try:
            agent = load_policy(run.directory / CHECKPOINT, encoder)
        except Exception as error:  # the user's encoder may raise anything
            message = format_exception(error)
            continue
        for env in envs:
            try:
                if run.settings["env"] is None:
                    check_same_env(agent.problem, env, agent.predictor.env_options)
                return callback(run, agent, env)
            except Exception as error:  # so may the user's environment
                message = format_exception(error)
        break
    raise OgiveError(message)


def format_exception(error: Exception) -> str:
    return str(error) if isinstance(error, OgiveError) else f"It raised {error!r:.300}."


def strip_module(name: str | None) -> str:
    return (name or "").rpartition(":")[2]
