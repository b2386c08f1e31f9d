"""Groups a table's rows into episodes, in an order that is independent of the row order."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Bool, Int, Shaped

from ogive.core.observations import BadValueError
from ogive.datasets.logs import Logs


def rank_ids(codes: Shaped[np.ndarray, "rows"], ids: Any) -> Int[np.ndarray, "rows"]:
    """Return each row's episode index. Numeric ids sort by value, before the sorted text."""
    numbers = pl.Series(ids).cast(pl.Float64, strict=False).to_numpy()
    return np.argsort(np.argsort(numbers, kind="stable"))[codes.astype(int)]


def sort_rows(
    keys: dict[str, Shaped[np.ndarray, "rows"]], rows: Int[np.ndarray, "rows"], *, is_unique: bool
) -> Int[np.ndarray, "rows"]:
    """Return the stable order by `keys`, primary key first. If `is_unique`, reject ties."""
    order = np.lexsort([rows, *reversed(keys.values())])
    if is_unique:
        ties = np.all([key[order[1:]] == key[order[:-1]] for key in keys.values()], axis=0)
        for index in np.flatnonzero(ties)[:1]:
            raise BadValueError(
                f"rows {rows[order[index]]:,} and {rows[order[index + 1]]:,}, have the same "
                f"{' and the same '.join(map(repr, keys))}, so their order is not known"
            )
    return order


def find_endings(
    episode: Int[np.ndarray, "rows"] | None,
    terminated: Bool[np.ndarray, "rows"] | None,
    truncated: Bool[np.ndarray, "rows"],
    rows: Int[np.ndarray, "rows"],
) -> tuple[Int[np.ndarray, "episodes"], Bool[np.ndarray, "episodes"]]:
    """Return the length of each episode in sorted rows, and whether it was truncated.

    Without `episode`, the flags separate episodes, and the rows after the last are unfinished.
    """
    if episode is None:
        terminated = np.zeros_like(truncated) if terminated is None else terminated
        is_last = np.append((terminated | truncated)[:-1], True)
    else:
        is_last = np.append(episode[1:] != episode[:-1], True)
    last = np.flatnonzero(is_last)
    lengths = np.diff(last, prepend=-1)
    if terminated is None:
        return lengths, np.logical_or.reduceat(truncated, last + 1 - lengths)
    for index in np.flatnonzero(terminated & ~is_last)[:1]:
        raise BadValueError(
            f"row {rows[index]:,} is terminated, but its episode goes on in row "
            f"{rows[index + 1]:,}. Give each episode an id of its own, or correct the flag"
        )
    return lengths, ~terminated[last]


def split_windows(logs: Logs, length: int) -> Logs:
    """Split each episode into truncated ones of `length` steps. Its last may be shorter."""
    rows = np.flatnonzero(logs.is_last_step | (logs.step_indices % length == length - 1))
    episode, is_end = logs.episode_indices[rows], logs.is_last_step[rows]
    return replace(
        logs,
        lengths=np.diff(rows, prepend=-1),
        truncated=~is_end | logs.truncated[episode],
        finals={name: x[rows] for name, x in logs.get_observation_pairs(slice(None))[1].items()},
        missing_finals=is_end & ~logs.has_final[episode],
    )
