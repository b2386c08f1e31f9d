"""Infers spaces from a table's values, and parses spaces that are given as text."""

import ast
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int

from ogive.core.columns import Column, normalize_label, normalize_text
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, MAX_FEATURES
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import MAX_ACTIONS, make_action_layout
from ogive.datasets.logs import Logs

MAX_CATEGORIES = 10_000
OUTLIER_FRACTION, OUTLIER_GAP, MIN_OUTLIER_ROWS = 0.02, 5, 20
"""Outliers are up to this fraction of rows, beyond a gap of this many times the rest's range."""
SPACE_TYPES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")

Values = Sequence[Float[np.ndarray, "rows"]]


def infer_observation_space(columns: Sequence[Column]) -> spaces.Space:
    """Return a MultiDiscrete of the labeled `columns`, followed by a Box of the others."""
    parts: dict[str, spaces.Space] = {}
    if counts := [len(column.labels) for column in columns if column.labels]:
        if sum(counts) > MAX_CATEGORIES:
            largest = max(columns, key=lambda column: len(column.labels or ()))
            raise OgiveError(
                f"The column {largest.name!r} has {max(counts):,} different texts, and the limit "
                f"is {MAX_CATEGORIES:,} categories in all. Leave it out of the observation."
            )
        parts["categories"] = spaces.MultiDiscrete(counts)
    if number_count := len(columns) - len(counts):
        parts["numbers"] = spaces.Box(-np.inf, np.inf, (number_count,), np.float64)
    return spaces.Dict(parts) if len(parts) > 1 else parts.popitem()[1]


def infer_action_space(
    columns: Sequence[Column],
    values: Values,
    mask_labels: dict[str, Any],
    rows: Int[np.ndarray, "rows"],
) -> tuple[list[Column], spaces.Space]:
    """Return the space, and the columns with labels for sparse integer values.

    Args:
        columns: The action columns, with the labels of their text or those that the user gave.
        values: Each column's values. Those of a labeled column are not used.
        mask_labels: By column, the labels that have a mask column, logged or not.
        rows: Each value's row number in the table.
    """
    labeled = [column.name for column in columns if column.labels]
    if any((x % 1).any() for column, x in zip(columns, values, strict=True) if not column.labels):
        if labeled:
            raise OgiveError(
                f"The action has text in {labeled[0]!r} and fractions in another column, and no "
                "agent learns such actions from logs. Round the fractions, or use one column."
            )
        return list(columns), infer_box(columns, values, rows)
    inferred, counts, starts = [], [], []
    for column, each in zip(columns, values, strict=True):
        logged = column.labels or tuple(map(int, np.unique(each)))
        masked = _read_mask_labels(logged, mask_labels.get(column.name, ()))
        choices = masked or logged
        span = 0 if column.labels else choices[-1] - choices[0] + 1
        is_range = 0 < span <= (1 if masked else 2) * len(choices)
        inferred.append(Column(column.name, None if is_range else choices))
        counts.append(span if is_range else len(choices))
        starts.append(choices[0] if is_range else 0)
    if not labeled and len(counts) * max(counts) > MAX_ACTIONS:
        return list(columns), infer_box(columns, values, rows)
    if len(counts) == 1:
        return inferred, spaces.Discrete(counts[0], start=starts[0])
    return inferred, spaces.MultiDiscrete(counts, start=starts)


def _read_mask_labels(logged: tuple[Any, ...], names: Collection[str]) -> tuple[Any, ...]:
    """Return every action that a mask column names, or none unless those include the logged."""
    labels = {normalize_label(label): label for label in logged}
    if not labels.keys() <= set(map(normalize_label, names)):
        return ()
    if isinstance(logged[0], str):
        return tuple(sorted((labels.get(normalize_label(x), x) for x in names), key=normalize_text))
    are_integers = all(name.removeprefix("-").isdecimal() for name in names)
    return tuple(sorted(set(map(int, names)))) if are_integers else ()


def infer_box(
    columns: Sequence[Column], values: Values, rows: Int[np.ndarray, "rows"]
) -> spaces.Box:
    """Return the Box that spans `values`. Reject outliers, which would set the policy's scale."""
    for column, each in zip(columns, values, strict=True):
        for sign in (1, -1) if len(each) >= MIN_OUTLIER_ROWS else ():
            tail = math.ceil(OUTLIER_FRACTION * len(each))
            ascending = np.sort(sign * each.astype(float))[tail:]
            ranges, gaps = ascending[-tail - 1 : -1] - ascending[0], np.diff(ascending[-tail - 1 :])
            for index in np.flatnonzero((ranges > 0) & (gaps > OUTLIER_GAP * ranges))[:1]:
                is_outlier = sign * each > (bound := ascending[index - tail - 1])
                first = np.flatnonzero(is_outlier)[rows[is_outlier].argmin()]
                raise OgiveError(
                    f"In the logs, row {rows[first]:,} has {each[first]:g} for {column.name!r}, "
                    f"and all but {is_outlier.sum():,} of {len(each):,} rows have at "
                    f"{'most' if sign > 0 else 'least'} {sign * bound:g}. Correct it or remove its "
                    "episode. If it is a real action, give the bounds as action_space=."
                )
    low, high = (np.array(list(map(end, values)), np.float32) for end in (np.min, np.max))
    return spaces.Box(low, high)


def convert_to_continuous_actions(logs: Logs) -> Logs:
    """Return `logs` with Box actions, if theirs were inferred as discrete from integer values."""
    env_spec, schema = logs.env_spec, logs.env_spec.schema
    if env_spec.actions.continuous_actions or "action" not in schema.inferred_spaces:
        return logs
    if MASK in logs.obs or any(column.is_text for column in schema.action):
        return logs
    assert logs.source_rows is not None
    columns = tuple(Column(x.name) for x in schema.action)
    values = list(logs.get_action_columns().values())
    space = infer_box(columns, values, logs.source_rows)
    return replace(
        logs,
        env_spec=replace(env_spec, action_space=space, columns=replace(schema, action=columns)),
        action=np.stack(values, axis=-1).astype(float),
        action_probability=None,  # A probability is no density.
    )


def find_outside_bounds(env_spec: EnvironmentSpec, action: Any) -> Bool[np.ndarray, "rows"]:
    """Return which of a batch of actions lie outside a Box, by more than rounding."""
    layout = make_action_layout(env_spec.action_space)
    normalized = layout.from_env(action)
    is_outside = np.zeros(len(normalized), bool)
    for part in layout.parts:
        if continuous_actions := part.layout.continuous_actions:
            values = continuous_actions.center + continuous_actions.half_width * part.slice_actions(
                normalized
            )
            (low, high) = continuous_actions.bounds
            tolerance = 1e-3 * continuous_actions.half_width
            is_outside |= ((values < low - tolerance) | (values > high + tolerance)).any(axis=-1)
    return is_outside


def parse_space(name: str, given: Any) -> spaces.Space | None:
    """Return the argument `name` as a space. Text such as `Box(0, 1000)` is never executed."""

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name(kind), arguments, keywords) if kind in SPACE_TYPES:
                values = list(map(evaluate_node, arguments))
                if kind == "Box":
                    values[:2] = (np.float32(x) if isinstance(x, list) else x for x in values[:2])
                return getattr(spaces, kind)(
                    *values, **{str(x.arg): evaluate_node(x.value) for x in keywords}
                )
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate_node(operand)
            case ast.Name(word):
                return np.inf if word == "inf" else np.dtype(word)
            case ast.List(items):
                return list(map(evaluate_node, items))
            case ast.Tuple(items):
                shape = tuple(map(evaluate_node, items))
                if math.prod(x for x in shape if isinstance(x, int)) > MAX_FEATURES:
                    raise ValueError
                return shape
        return ast.literal_eval(node)

    try:
        is_text = isinstance(given, str)
        space = evaluate_node(ast.parse(given.strip(), mode="eval").body) if is_text else given
    except (SyntaxError, ValueError, TypeError, AssertionError, OverflowError):
        space = given
    if not isinstance(space, spaces.Space | None):
        raise OgiveError(
            f"{name} takes a Gymnasium space, or text such as 'Box(0, 1000)', "
            f"'Box([0, -1], [10, 1])' or 'Discrete(4)', and not {given!r:.80}."
        )
    return space
