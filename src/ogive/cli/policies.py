"""Loads the policies that command-line arguments name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ogive.cli.options import resolve_env_id
from ogive.core.errors import OgiveError
from ogive.core.imports import import_encoder, import_object


def read_policy(location: str, best: bool, encoder: str | None) -> Any:
    """Load a checkpoint or import `module:function`. An existing path may contain a colon."""
    from ogive.logging.checkpoint_lookup import find_checkpoint
    from ogive.saved_agent import load_policy

    if ":" in location and not Path(location).exists():
        return import_object(location, "a policy")
    file = find_checkpoint(Path(location), best=best)
    return load_policy(file, import_encoder(encoder), if_needed=True).predictor


def infer_env_id(policies: Iterable[Any], given: str | None) -> str:
    from ogive.evaluation.episodes import get_predictor

    env_ids = {each.settings.env for each in map(get_predictor, policies) if each}
    if given is None and len(env_ids) != 1:
        raise OgiveError(
            "There is no one environment that agents here were trained on. Give --env."
        )
    return given or resolve_env_id(None, *env_ids)


def read_named_policies(
    arguments: list[str], best: bool = False, encoder: str | None = None
) -> dict[str, Any]:
    """Load each `[NAME=]POLICY` argument. An existing path may contain `=`."""
    policies = {}
    for argument in arguments:
        name, _, location = argument.partition("=")
        if not location or Path(argument).exists():
            name = location = argument
        if name in policies:
            raise OgiveError(f"{name!r} is given twice. Name them apart, as in NAME=POLICY.")
        policies[name] = read_policy(location, best, encoder)
    return policies
