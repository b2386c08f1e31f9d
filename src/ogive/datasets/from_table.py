"""Builds `Logs` from a table's columns."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ogive.core.columns import Column, Columns, fill_space, list_ranges, normalize_text
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import make_action_layout
from ogive.datasets.column_group import ColumnGroup, TableOptions, Values, encode_cells
from ogive.datasets.episodes import find_endings, rank_ids, sort_rows, split_windows
from ogive.datasets.hashing import hash_rows
from ogive.datasets.logs import NEXT_PREFIX, Logs
from ogive.datasets.saving import SavedSchema, read_schema
from ogive.datasets.spaces import find_outside_bounds
from ogive.environments.masks import add_observed_mask
from ogive.environments.matching import find_mask_columns, join_mask_columns
from ogive.logging.progress import show_progress
from ogive.tables.cells import ColumnParser
from ogive.tables.table import Table

ROLES = ("observation", "action")


def read_table_logs(source: Any, options: TableOptions) -> Logs:
    """Read a table with its saved schema, unless that is stale or `options` name other columns."""
    names = [*(options.observation or ()), *(options.action or ())]
    table = Table(source, [options.reward or "reward", options.episode or "episode", *names])
    saved = (
        read_schema(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else None
    )
    if saved and _is_applicable(saved, options):
        logs = _read_with_schema(table, options, saved)
    else:
        logs = _read_table(table, options, None)
    if options.one_step_episodes and not options.time:
        # The rows have neither ids nor times to sort by.
        columns = {
            k: x for k, x in logs.to_columns().items() if k != "episode" and not np.ma.isMA(x)
        }
        return logs.select_episodes(np.argsort(hash_rows(columns)))
    return split_windows(logs, options.window_length) if options.window_length else logs


def _is_applicable(saved: SavedSchema, options: TableOptions) -> bool:
    names = [[options.reward or "reward"], [options.episode or "episode"]]
    expected = [["reward"], ["episode"]]
    for role in ROLES:
        expected.append([column.name for column in getattr(saved.env_spec.schema, role)])
        names.append(getattr(options, role) or expected[-1])
    is_same = all(
        [*map(normalize_text, x)] == [*map(normalize_text, y)]
        for x, y in zip(names, expected, strict=True)
    )
    return is_same and not options.one_step_episodes


def _read_with_schema(table: Table, options: TableOptions, saved: SavedSchema) -> Logs:
    try:
        if saved.matches_logs(logs := _read_table(table, options, saved)):
            return logs
        reason = "It holds none of the episodes that were saved."
    except OgiveError as error:
        reason = str(error)
    message = f"{table.where} does not match the schema that was saved with it. {reason}"
    try:
        logs = _read_table(table, options, None)
    except OgiveError as error:
        raise error if str(error) == reason else OgiveError(f"{message} {error}") from None
    warnings.warn(f"{message} Its spaces and labels are inferred from its values.", stacklevel=4)
    return logs


def _find_cells(
    table: Table, options: TableOptions, groups: Sequence[ColumnGroup]
) -> dict[str, ColumnParser]:
    """Return the reward, episode, time, flag and probability columns, by argument name."""
    used = {each.name for group in groups for each in group.cells}
    cells = {"reward": ColumnParser(table.require_column(options.reward or "reward"), "numbers")}
    for key in ("episode", "truncated", "terminated", "action_probability"):
        given = getattr(options, key)
        name = table.require_column(given) if given else table.find_column(key)
        if name and (given or key == "episode" or name not in used):
            cells[key] = ColumnParser(name, "ids" if key == "episode" else "numbers")
    if options.time:
        cells["time"] = ColumnParser(
            table.require_column(options.time), "time", time_format=options.time_format
        )
    if options.one_step_episodes:
        cells.pop("episode", None)
    elif not (cells.keys() & {"episode", "terminated"} or options.window_length):
        raise OgiveError(
            f"{table.where} has no column 'episode'. Its header is {', '.join(table.names):.300}. "
            "Name the column of episode ids as episode=. If each row is a whole episode, give "
            "one_step_episodes=True. If the rows are one long series, give window_length=, the "
            "rows in each episode. On the command line these are settings: --set window_length=24."
        )
    known = {normalize_text(column.name) for group in groups for column in group.columns}
    for name in (name for name in options.labels if normalize_text(name) not in known):
        raise OgiveError(f"labels names {name!r}, which is no observation or action column.")
    return cells


def _read_table(table: Table, options: TableOptions, saved: SavedSchema | None) -> Logs:
    observation, action = groups = [
        ColumnGroup.from_table(table, role, options, saved) for role in ROLES
    ]
    cells = _find_cells(table, options, groups)
    if table.find_column("action_mask") not in (None, *(each.name for each in observation.cells)):
        raise OgiveError(
            f"{table.where} has one column 'action_mask'. Give each action a column of its own, "
            "such as action_mask.sell or action_mask.0."
        )
    masks = [ColumnParser(name, "numbers") for name in find_mask_columns(table.names)]
    finals = []
    if cells.keys() & {"truncated", "terminated"} or options.window_length:
        for part in (observation.cells, masks):
            names = [
                table.find_column(NEXT_PREFIX + each.name.removeprefix("'").strip())
                for each in part
            ]
            if not all(names):
                break
            finals += [
                ColumnParser(str(x), "either", base) for x, base in zip(names, part, strict=True)
            ]
    all_cells = [*observation.cells, *action.cells, *cells.values(), *masks, *finals]
    rows = table.read_columns(all_cells, partial(show_progress, "Rows", 0, plain=False))
    try:
        order, lengths, truncated = _group_rows(cells, rows, options)
        rows, last = rows[order], np.cumsum(lengths) - 1
        mask_names = [each.name for each in masks]
        obs_values, action_values = (group.take_values(order, mask_names, rows) for group in groups)
        env_spec = _build_spec(observation, action, saved)
        obs_values += [each.take_values()[0][order] for each in masks]
        cast_to_float32 = bool(observation.saved and not env_spec.precise)
        read_obs = partial(_read_observations, env_spec, mask_names, cast_to_float32)
        obs, final_obs, has_final = (read_obs(obs_values), None, np.zeros_like(truncated))
        if finals and truncated.any():
            final_values = [column[last] for column in obs_values[: len(finals)]]
            columns = [*observation.columns, *map(Column, mask_names)]
            has_final = _fill_finals(final_values, finals, columns, order[last], truncated)
            final_obs = read_obs(final_values) if has_final.any() else None
        actions = _read_actions(
            env_spec, [action_values[index] for index in action.order], rows, saved
        )
        probabilities = None
        if "action_probability" in cells:
            probabilities = _read_probabilities(cells["action_probability"], order, rows, env_spec)
    except BadValueError as error:
        raise OgiveError(f"In {table.where}, {error}.") from None
    action_names = [each.name for each in action.cells]
    if not (action.is_ordered or action_names == sorted(action_names, key=table.names.index)):
        message = f"Actions are arrays of {', '.join(action_names)}, in alphabetical order."
        warnings.warn(f"{message} Give action= for another order.", stacklevel=4)
    reward = cells["reward"].take_values()[0][order]
    logs = Logs(
        env_spec.update_from_observations(obs), obs, actions, reward, lengths, truncated, final_obs
    )
    return replace(
        logs, action_probability=probabilities, missing_finals=~has_final, source_rows=rows
    )


def _group_rows(
    cells: dict[str, ColumnParser], rows: Int[np.ndarray, "rows"], options: TableOptions
) -> tuple[Int[np.ndarray, "rows"], Int[np.ndarray, "episodes"], Bool[np.ndarray, "episodes"]]:
    """Return the order of the rows, each episode's length, and whether it was truncated."""
    episode = rank_ids(*cells["episode"].take_values()) if "episode" in cells else None
    keys = {} if episode is None else {cells["episode"].name: episode}
    if time := cells.get("time"):
        keys[time.name] = time.take_values()[0]
    order = sort_rows(keys, rows, is_unique=bool(time and not options.one_step_episodes))
    episode = np.arange(len(rows)) if options.one_step_episodes else episode
    flags = {
        key: cells[key].take_values()[0][order] != 0
        for key in cells.keys() & {"terminated", "truncated"}
    }
    truncated = flags.get("truncated", np.zeros(len(rows), bool))
    episode = None if episode is None else episode[order]
    return order, *find_endings(episode, flags.get("terminated"), truncated, rows[order])


def _build_spec(
    observation: ColumnGroup, action: ColumnGroup, saved: SavedSchema | None
) -> EnvironmentSpec:
    groups = observation, action
    assert observation.space is not None and action.space is not None
    columns = Columns(
        tuple(observation.columns),
        tuple(action.columns[index] for index in action.order),
        tuple(observation.order),
        inferred_spaces=tuple(group.role for group in groups if group.is_inferred),
        sorted_roles=tuple(group.role for group in groups if not group.is_ordered),
        sorted_labels=(*observation.sorted_labels, *action.sorted_labels),
    )
    if saved and observation.saved:
        return replace(saved.env_spec, action_space=action.space, columns=columns, masked=False)
    return EnvironmentSpec(observation.space, action.space, columns=columns)


def _fill_finals(
    final_values: Values,
    finals: Sequence[ColumnParser],
    columns: Sequence[Column],
    last_rows: Int[np.ndarray, "episodes"],
    truncated: Bool[np.ndarray, "episodes"],
) -> Bool[np.ndarray, "episodes"]:
    """Write truncated episodes' final values into `ends`, and return which episodes have them."""
    parsed = [
        (values[last_rows], labels) for values, labels in map(ColumnParser.take_values, finals)
    ]
    has_final = truncated & np.any([~np.isnan(values) for values, _ in parsed], axis=0)
    for end, cells, column, (values, labels) in zip(
        final_values, finals, columns, parsed, strict=False
    ):
        if np.isnan(values[has_final]).any():
            raise BadValueError(f"{cells.name!r} is empty where an episode was cut off")
        end[has_final] = encode_cells(column, values[has_final], labels)
    return has_final


def _read_observations(
    env_spec: EnvironmentSpec, mask_names: list[str], cast_to_float32: bool, values: Values
) -> Observations:
    """Read the observation columns and any mask columns that follow them in `values`.

    `cast_to_float32` restores a float32 space's values, which were saved as shortest decimals.
    """
    space, order = env_spec.observation_space, env_spec.schema.order
    columns = [values[index] for index in order]
    if cast_to_float32:
        pairs = zip(columns, list_ranges(space), strict=True)
        columns = [x.astype(np.float32) if bounds.dtype == np.float32 else x for x, bounds in pairs]
    obs, _ = env_spec.observations.read_batch(fill_space("observation", space, columns))
    if masks := dict(zip(mask_names, values[len(order) :], strict=False)):
        obs[MASK] = env_spec.actions.read_mask(join_mask_columns(masks, env_spec), len(values[0]))
    add_observed_mask(obs, env_spec)
    return obs


def _read_actions(
    env_spec: EnvironmentSpec,
    values: Values,
    rows: Int[np.ndarray, "rows"],
    saved: SavedSchema | None,
) -> Any:
    space = env_spec.action_space
    layout, batch = make_action_layout(space, raw=True), fill_space("action", space, values)
    is_outside = np.zeros(len(rows), bool)
    for column, bounds in zip(values, list_ranges(space), strict=True):
        if bounds.is_discrete:
            is_outside |= (column < bounds.low) | (column > bounds.high) | (column % 1 != 0)
    if not (is_outside.any() or (saved and saved.exceeds_bounds)):
        is_outside = find_outside_bounds(env_spec, batch)
    if is_outside.any():
        raise BadValueError(f"the action of row {rows[is_outside].min():,} lies outside {space}")
    if layout.continuous_actions and "action" in env_spec.schema.inferred_spaces:
        return batch  # With all of the table's digits.
    return layout.to_env(layout.from_env(batch))


def _read_probabilities(
    cells: ColumnParser,
    order: Int[np.ndarray, "rows"],
    rows: Int[np.ndarray, "rows"],
    env_spec: EnvironmentSpec,
) -> Float[np.ndarray, "rows"]:
    values = cells.take_values()[0][order]
    maximum = np.inf if env_spec.actions.continuous_actions else 1
    for index in np.flatnonzero((values <= 0) | (values > maximum))[:1]:
        raise BadValueError(
            f"row {rows[index]:,}, has {values[index]:g} for {cells.name!r}. A logged action's "
            f"probability is above 0 and at most {maximum}"
        )
    return values
