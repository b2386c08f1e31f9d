"""Translates between a table's schema and a simulator's spaces."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from jaxtyping import Int

from ogive.core.columns import Column, ValueRange, fill_space, flatten_to_columns, list_ranges
from ogive.core.errors import OgiveError
from ogive.core.observations import BadValueError
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import build_nested_value
from ogive.environments.masks import get_action_mask
from ogive.environments.matching import match_columns


class Translation:
    """Converts batches of one `role` between the spaces of a `table` and of a `simulator`.

    A number keeps its logged value. A text label becomes its index in the order that the user gave.
    """

    def __init__(self, role: str, table: EnvironmentSpec, simulator: EnvironmentSpec) -> None:
        schema, self._role = table.schema, role
        self.table_space, self.space = (getattr(x, f"{role}_space") for x in (table, simulator))
        columns = getattr(schema, role)
        table_order = schema.order if role == "observation" else range(len(columns))
        names, is_ordered = [column.name for column in columns], role not in schema.sorted_roles
        if isinstance(self.space, spaces.Dict) and self.space == self.table_space:
            names = list(flatten_to_columns(role, self.table_space))
            order = [
                table_order[x] for x in match_columns(role, names, self.space, is_ordered=True)
            ]
        else:
            order = match_columns(role, names, self.space, is_ordered=is_ordered)
        # For each of the table space's values, its index in the simulator's space.
        self._indices = np.argsort(order)[list(table_order)].tolist()
        self._simulator_ranges = list_ranges(self.space)
        self._ranges = list_ranges(self.table_space)
        self._columns = [
            _relabel(
                columns[x], self._simulator_ranges[index], columns[x].name in schema.sorted_labels
            )
            for x, index in zip(table_order, self._indices, strict=True)
        ]

    @property
    def is_identity(self) -> bool:
        """Whether every value keeps its index and its number."""
        labels = (column.labels for column in self._columns if column.labels)
        is_same = all(each == tuple(range(len(each))) for each in labels)
        return is_same and self._indices == sorted(self._indices)

    @property
    def is_contained(self) -> bool:
        """Whether the simulator's space has every unlabeled value, up to float32's rounding."""
        entries = zip(self._columns, self._ranges, self._indices, strict=True)
        for column, table_range, index in entries:
            env_range = self._simulator_ranges[index]
            with np.errstate(over="ignore"):
                bounds = np.array(
                    [env_range.low, table_range.low, table_range.high, env_range.high], np.float32
                )
            is_inside = (bounds[:-1] <= bounds[1:]).all()
            is_inside &= table_range.is_discrete >= env_range.is_discrete
            if not (column.labels or is_inside):
                return False
        return True

    def to_simulator(self, batch: Any, *, clip: bool = False) -> Any:
        """With `clip`, values are clipped to its bounds, and rounded for an integer Box."""
        codes = flatten_to_columns(self._role, self.table_space, batch).values()
        values = dict(
            zip(self._indices, map(Column.decode_codes, self._columns, codes), strict=True)
        )
        columns = [values[index] for index in range(len(values))]
        if clip:
            columns = list(map(_clip, columns, self._simulator_ranges))
        return fill_space(self._role, self.space, columns)

    def to_table(self, batch: Any) -> Any:
        values = list(flatten_to_columns(self._role, self.space, batch).values())
        codes = [
            x.encode_values(values[index])
            for x, index in zip(self._columns, self._indices, strict=True)
        ]
        return fill_space(self._role, self.table_space, codes)

    def list_mask_keys(self) -> tuple[list[Any], list[Any]]:
        """Return a key for each value of the table's flat mask, and of the simulator's."""
        table_keys = []
        for column, bounds, index in zip(self._columns, self._ranges, self._indices, strict=True):
            if bounds.is_discrete:
                table_keys += [(index, x) for x in column.labels or bounds.list_values()]
        simulator_keys = []
        for index, bounds in enumerate(self._simulator_ranges):
            if bounds.is_discrete:
                simulator_keys += [(index, x) for x in bounds.list_values()]
        return table_keys, simulator_keys


def _relabel(column: Column, target: ValueRange, is_sorted: bool) -> Column:
    """Return the column with the simulator's numbers as its labels."""
    name, labels = column
    if not labels or (
        not column.is_text and target.low <= min(labels) <= max(labels) <= target.high
    ):
        return column
    if is_sorted:
        raise BadValueError(
            f"column {name!r} has the labels {labels!s:.200}, and their numbers in the simulator "
            f"are not known. Give read_logs labels={{{name!r}: [...]}}, in the simulator's order"
        )
    start = target.low if target.is_discrete else 0
    if target.is_discrete and len(labels) != target.high - start + 1:
        raise BadValueError(
            f"column {name!r} has {len(labels)} labels, and the simulator has "
            f"{target.high - start + 1} values for it. List them all in labels="
        )
    return Column(name, tuple(range(start, start + len(labels))))


def _clip(values: Any, target: ValueRange) -> Any:
    clipped = np.clip(values.astype(float), target.low, target.high)
    return clipped if target.dtype.kind == "f" else np.rint(clipped)


def find_indices(keys: Sequence[Any], source: Sequence[Any]) -> Int[np.ndarray, "keys"]:
    """Return each key's index in `source`, or -1."""
    indices = {key: index for index, key in enumerate(source)}
    return np.array([indices.get(key, -1) for key in keys], int)


class TranslatedActions(gym.ActionWrapper):
    """Takes actions in the table's space, and gives masks for that space."""

    def __init__(self, env: gym.Env, translation: Translation, simulator: EnvironmentSpec) -> None:
        super().__init__(env)
        self.action_space, self._translation = translation.table_space, translation
        self._layout = simulator.actions
        self._mask_indices = find_indices(*translation.list_mask_keys())

    def action(self, action: Any) -> Any:
        batch = self._translation.to_simulator(action, clip=True)
        return self._layout.to_env_sequence(self._layout.from_env(batch))[0]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, self._translate_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, self._translate_mask(info)

    def _translate_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        discrete = self._layout.discrete_actions
        if not discrete or (mask := get_action_mask(self.env, info)) is None:
            return info
        joined = self._layout.read_mask(mask, 1)[0][discrete.valid_action_mask]
        return info | {"action_mask": np.append(joined, True)[self._mask_indices]}


class TranslatedObservations(gym.ObservationWrapper):
    """Gives observations in the table's space."""

    def __init__(self, env: gym.Env, translation: Translation) -> None:
        super().__init__(env)
        self.observation_space, self._translation = translation.table_space, translation

    def observation(self, observation: Any) -> Any:
        batch = self._translation.to_table(observation)
        return build_nested_value(
            self.observation_space, (), lambda path: reduce(getitem, path, batch)[0]
        )


def adapt_to_table(env: Any, agent: EnvironmentSpec) -> Any:
    """Give `env` the spaces of an agent that learned from a table, or raise OgiveError."""
    prefix, schema = "single_" * isinstance(env, VectorEnv), agent.schema
    simulator = EnvironmentSpec(
        getattr(env, f"{prefix}observation_space"),
        getattr(env, f"{prefix}action_space"),
        agent.image_layout,
        raw_actions=True,
    )
    _ = simulator.observations, simulator.actions  # Each raises for an unsupported space.
    try:
        actions, observations = Translation("action", agent, simulator), None
        if not actions.is_contained:
            raise BadValueError(
                f"their action space is {agent.action_space}, and its own is "
                f"{simulator.action_space}, which does not contain that"
            )
        if "observation" in schema.inferred_spaces or schema.has_text:
            observations = Translation("observation", agent, simulator)
    except BadValueError as error:
        raise OgiveError(f"The agent's logs do not fit this environment: {error}.") from None
    adapted = env
    is_same = actions.is_identity and agent.action_space == simulator.action_space
    if not is_same:
        adapted = TranslatedActions(_require_single(adapted), actions, simulator)
    is_same = agent.observations.leaves == simulator.observations.leaves
    if observations and not (observations.is_identity and is_same):
        adapted = TranslatedObservations(_require_single(adapted), observations)
    return adapted


def _require_single(env: gym.Env | VectorEnv) -> gym.Env:
    if isinstance(env, VectorEnv):
        raise OgiveError(
            "The agent's logs have other spaces or labels than this VectorEnv, and only single "
            "environments are translated. Give an id, or a function that makes one environment."
        )
    return env
