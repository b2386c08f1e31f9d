"""`ogive.read_logs`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from gymnasium import spaces

from ogive.core.columns import normalize_label
from ogive.core.errors import OgiveError, validate_integer
from ogive.datasets.from_minari import read_minari_logs
from ogive.datasets.logs import Logs
from ogive.datasets.spaces import parse_space
from ogive.tables import TABLE_SUFFIXES


def read_logs(
    source: Any,
    *,
    observation: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    reward: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    truncated: str | None = None,
    terminated: str | None = None,
    action_probability: str | None = None,
    time_format: str | None = None,
    one_step_episodes: bool | None = None,
    window_length: int | None = None,
    labels: Mapping[str, Sequence[str | int]] | None = None,
    observation_space: spaces.Space | str | None = None,
    action_space: spaces.Space | str | None = None,
) -> Logs:
    """Read an offline RL dataset from a table with a row for each step, or from Minari.

    A column argument that is not given defaults to its own name. A file from `Logs.save`
    needs no arguments. Episodes are sorted by id.

    Args:
        source: A CSV, Parquet or Excel file, a pandas or Polars frame, or a Minari dataset, its
            directory or its id.
        observation: The observation columns, known before the action. Text becomes categories.
        action: The action column, or several. Text becomes discrete actions, and so do
            integers, unless the algorithm needs continuous ones.
        reward: The reward column.
        episode: The episode id column. Rows of different episodes may be interleaved.
        time: A column of numbers or dates to sort each episode by. If unset, the row order.
        truncated: A column that is true where an episode was truncated.
        terminated: A column that is true in a terminal step. With one, an episode that has no
            such step is truncated. Without one, an episode that is not truncated is terminated.
        action_probability: The column of the behavior policy's probability of each logged action.
        time_format: The strptime format of `time`, such as "%d/%m/%Y", or "number". Needed only
            where the values are ambiguous.
        one_step_episodes: Whether each row is a whole episode, as in a contextual bandit.
        window_length: Splits the rows, or each episode's, into truncated episodes of this length.
        labels: By column, all of its labels in the order in which a simulator numbers them.
        observation_space: Overrides the inferred one, as a space or as text: "Discrete(16)".
            Columns match a Dict's keys by name, and fill an array in the order of `observation`.
        action_space: Likewise, such as "Box(0, 1000)".
    """
    arguments = {name: value for name, value in locals().items() if name != "source"}
    is_path = isinstance(source, str | os.PathLike)
    if hasattr(source, "storage") or (is_path and not is_table(source)):
        if any(value is not None for value in arguments.values()):
            raise OgiveError(
                "Columns are named for a frame, or for a file that ends in "
                f"{', '.join(TABLE_SUFFIXES)}, and {str(source)!r:.80} is neither. A Minari "
                "dataset needs no names."
            )
        return read_minari_logs(source)
    for name in ("reward", "episode", "time", "truncated", "terminated", "action_probability"):
        if not isinstance(arguments[name], str | None):
            raise OgiveError(f"{name} must name one column, and is {arguments[name]!r:.60}.")
    if time_format is not None and not (time and isinstance(time_format, str)):
        raise OgiveError("time_format is a format such as '%d/%m/%Y', and needs time= too.")
    if one_step_episodes not in (None, False, True):
        raise OgiveError(f"one_step_episodes is True or False, not {one_step_episodes!r:.60}.")
    if one_step_episodes and (episode or window_length):
        raise OgiveError("one_step_episodes=True takes neither episode= nor window_length=.")
    if window_length is not None:
        arguments["window_length"] = validate_integer("window_length", window_length, 1)
    for role in ("observation", "action"):
        arguments[role] = _check_names(arguments[role])
        arguments[f"{role}_space"] = parse_space(f"{role}_space", arguments[f"{role}_space"])
    arguments["labels"] = _check_labels(labels)
    from ogive.datasets.from_table import TableOptions, read_table_logs  # It imports Polars.

    return read_table_logs(source, TableOptions(**arguments))


TABLE_ARGUMENTS = tuple(inspect.signature(read_logs).parameters)[1:]
"""The table arguments of `read_logs`, each of which is also a setting."""


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in TABLE_SUFFIXES


def _check_names(given: Any) -> list[str] | None:
    if given is None or isinstance(given, str):
        return [given] if given else None
    try:
        return list(map(str, given))
    except TypeError:
        raise OgiveError(f"Name a column, or a list of them, and not {given!r:.60}.") from None


def _check_labels(given: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(given, Mapping | None):
        raise OgiveError(f"labels must be like {{'order': ['buy', 'sell']}}, not {given!r:.60}.")
    checked = {}
    for name, each in (given or {}).items():
        labels = list(each) if hasattr(each, "__getitem__") and not isinstance(each, str) else []
        convert = int if all(isinstance(label, Integral) for label in labels) else str
        is_valid = labels and all(isinstance(label, str | Integral) for label in labels)
        if not is_valid or len(set(map(normalize_label, labels))) < len(labels):
            raise OgiveError(
                f"labels[{name!r}] must list distinct texts or whole numbers, not {each!r:.60}."
            )
        checked[str(name)] = tuple(map(convert, labels))
    return checked
