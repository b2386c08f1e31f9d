"""The serializable specification of an agent's environment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from ogive.core.actions import ActionLayout
from ogive.core.columns import Column, Columns, flatten_to_columns, list_ranges
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, REMAINDER, Leaf, ObservationLayout, Observations
from ogive.core.structured_actions import make_action_layout

MASK_KEYS = ("action_mask", "action_masks")


@dataclass(frozen=True)
class EnvironmentSpec:
    observation_space: spaces.Space
    action_space: spaces.Space
    image_layout: str = "auto"
    masked: bool = False
    """Whether the agent has received action masks, or the observation space contains one."""
    stacked_frames: int = 0
    """The number of frames stacked on the first axis, zero-padded after a reset. 0 if unstacked."""
    augmentations: tuple[str, ...] = ()
    """The names of the state augmentations that the agent observes."""
    horizon: int | None = None
    """Under `time_limit="horizon"`, the agent's steps in a full episode, or None if unknown."""
    precise: bool = False
    """Whether the agent has received observations that exceed float32 precision."""
    raw_actions: bool = False
    """Whether continuous actions are unscaled. Always False for an Ogive agent."""
    columns: Columns | None = None
    """The schema of the tabular dataset that the spec was read from."""
    reward_count: int = 1
    """The length of the last axis of `Trajectory.rewards`."""

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """The network inputs: the observation leaves, then the state augmentations."""
        augmentations = (
            Leaf((), "vector", (1,), "float32", added=name) for name in self.augmentations
        )
        return (*self.observations.leaves, *augmentations)

    @cached_property
    def observations(self) -> ObservationLayout:
        return ObservationLayout(self.observation_space, self.image_layout)

    @cached_property
    def actions(self) -> ActionLayout:
        return make_action_layout(self.action_space, raw=self.raw_actions)

    @cached_property
    def mask_leaves(self) -> tuple[Leaf, ...]:
        """The observation leaves that hold the action mask: one, or one per discrete part."""
        if not self.actions.discrete_actions:
            return ()
        leaves = [x for x in self.observations.leaves if any(key in MASK_KEYS for key in x.path)]

        def find_part_index(leaf: Leaf) -> int:
            """Return the index of the action part that `leaf` masks, or 0 if none matches."""
            start = 1 + max(depth for depth, key in enumerate(leaf.path) if key in MASK_KEYS)
            matches = (
                leaf.path[start:][: len(part.path)] == part.path for part in self.actions.parts
            )
            return next((index for index, is_match in enumerate(matches) if is_match), 0)

        return tuple(sorted(leaves, key=find_part_index))

    @cached_property
    def schema(self) -> Columns:
        """Its `columns` or, without a table, those that `Logs.save` writes for its spaces."""
        if self.columns:
            return self.columns
        observation = tuple(map(Column, flatten_to_columns("observation", self.observation_space)))
        action = tuple(map(Column, flatten_to_columns("action", self.action_space)))
        return Columns(observation, action, tuple(range(len(observation))))

    @cached_property
    def action_choices(self) -> dict[str, list[Any]]:
        """The labels or numbers of each discrete action column, in the order of a flat mask."""
        pairs = zip(self.schema.action, list_ranges(self.action_space), strict=True)
        return {
            name: list(labels or x.list_values()) for (name, labels), x in pairs if x.is_discrete
        }

    def update_from_observations(self, obs: Observations) -> "EnvironmentSpec":
        """Return the spec with `masked` and `precise` set if `obs` shows that they apply."""
        masked = self.masked or MASK in obs
        precise = self.precise or any(name.endswith(REMAINDER) for name in obs)
        changed = (masked, precise) != (self.masked, self.precise)
        return replace(self, masked=masked, precise=precise) if changed else self

    def check_compatible(
        self, other: "EnvironmentSpec", *, to_train: bool = False, what: str = "environment"
    ) -> None:
        """Raise OgiveError if an agent built for this spec is incompatible with `other`."""
        expected, actual = (
            [replace(leaf, max_pixel=1.0) for leaf in spec.leaves]
            for spec in (self.observations, other.observations)
        )
        if expected != actual:
            error = _make_mismatch_error(
                "observation", self.observation_space, other.observation_space, what
            )
            names = " and ".join(self.augmentations)
            hint = names and f" Ogive adds the {names} itself, so leave `agent.wrap` out."
            raise OgiveError(f"{error}{hint}")
        paths = [[part.path for part in spec.actions.parts] for spec in (self, other)]
        if self.action_space != other.action_space or paths[0] != paths[1]:
            raise _make_mismatch_error("action", self.action_space, other.action_space, what)
        if to_train and self.stacked_frames != other.stacked_frames:
            raise OgiveError(
                "This environment differs from the agent's in how it stacks frames. To continue "
                "training, give the environment as it was first given."
            )

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": _space_to_json(self.observation_space),
            "action_space": _space_to_json(self.action_space),
            "image_layout": self.image_layout,
            "masked": self.masked,
            "stacked_frames": self.stacked_frames,
            "signals": list(self.augmentations),
            "horizon": self.horizon,
            "precise": self.precise,
        } | ({"columns": self.columns.to_json()} if self.columns else {})

    @staticmethod
    def from_json(data: dict[str, Any]) -> "EnvironmentSpec":
        parsed_spaces = {
            key: _space_from_json(data[key]) for key in ("observation_space", "action_space")
        }
        fields: dict[str, Any] = data | parsed_spaces
        fields["augmentations"] = tuple(fields.pop("signals"))
        fields["columns"] = Columns.from_json(data["columns"]) if "columns" in data else None
        return EnvironmentSpec(**fields)


def _make_mismatch_error(
    role: str, expected: spaces.Space, actual: spaces.Space, source: str
) -> OgiveError:
    return OgiveError(
        f"The agent's {role} space is {_format_space(expected)}, "
        f"and this {source}'s is {_format_space(actual)}. "
        "Give one with the agent's spaces."
    )


def _format_space(space: spaces.Space) -> str:
    if isinstance(space, spaces.Box) and space.low.size > 4:
        bounds = f"from {space.low.min()} to {space.high.max()}"
        return f"a {space.dtype} Box of shape {space.shape} {bounds}"
    return " ".join(str(space).split())


def _space_to_json(space: spaces.Space) -> dict[str, Any]:
    fields: dict[str, Any]
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[k, _space_to_json(s)] for k, s in space.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [_space_to_json(part) for part in space.spaces]}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Discrete():
            fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            fields = {"type": "MultiDiscrete", "n": space.nvec.tolist()}
            fields["start"] = space.start.tolist()
        case _:
            assert isinstance(space, spaces.Box)
            fields = {"type": "Box", "shape": list(space.shape)}
            for name, bound in (("low", space.low), ("high", space.high)):
                # Strings, because JSON has no infinity. A uniform bound is stored once.
                flat = bound.ravel()
                numbers = flat[:1] if (flat == flat[:1]).all() else flat
                fields[name] = [repr(number) for number in (numbers + 0).tolist()]
    return fields | {"dtype": str(space.dtype)}


def _space_from_json(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, _space_from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return spaces.Tuple(map(_space_from_json, data["spaces"]))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
    parse = float if np.issubdtype(data["dtype"], np.floating) else int
    low, high = (
        np.resize(np.array([parse(text) for text in data[name]], data["dtype"]), data["shape"])
        for name in ("low", "high")
    )
    return spaces.Box(low, high, dtype=data["dtype"])
