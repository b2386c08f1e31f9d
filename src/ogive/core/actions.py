"""The agent's action encoding: zero-based indices, or flat vectors scaled to [-1, 1]."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Shaped

from ogive.core.observations import BadValueError

UNBOUNDED_THRESHOLD = 1e18
"""Bounds of at least this magnitude, such as float32's maximum, are treated as infinite."""

Path = tuple[str | int, ...]


class ActionPart(NamedTuple):
    """A leaf of an action space: its `path` in the space, and its `columns` in the encoding."""

    path: Path
    layout: "ActionLayout"
    columns: slice = slice(None)

    def slice_actions(self, actions: Shaped[Any, "batch ..."]) -> Shaped[Any, "batch ..."]:
        values = actions.reshape(len(actions), math.prod(actions.shape[1:]))[:, self.columns]
        return values.reshape(len(values), *self.layout.shape)


class ActionLayout(ABC):
    """Converts between an action space and the agent's single-array action encoding."""

    space: Any
    kind: str
    shape: tuple[int, ...]
    dtype: type[np.generic]
    output_shape: tuple[int, ...]
    """The shape of the policy's outputs and of its sampling noise."""
    parts: tuple[ActionPart, ...]
    discrete_actions: "DiscreteActions | None" = None
    continuous_actions: "ContinuousActions | None" = None
    """The concatenation of all discrete parts, and that of all continuous parts."""
    raw = False
    """Whether continuous actions are stored unscaled, in the environment's units."""

    @abstractmethod
    def to_env(self, actions: Shaped[np.ndarray, "batch ..."]) -> Any:
        """Decode `actions` to the batch format of a vector environment."""

    @abstractmethod
    def from_env(self, actions: Any) -> Shaped[np.ndarray, "batch ..."]:
        """Encode a single environment action, or a batch in the format of `to_env`."""

    def to_env_sequence(self, actions: Shaped[np.ndarray, "batch ..."]) -> Any:
        """Decode `actions` to a sequence of single environment actions."""
        return self.to_env(actions)

    def from_env_single(self, action: Any) -> Shaped[np.ndarray, "..."]:
        """Encode one `action`. A scalar and an array of size 1 are interchangeable."""
        with suppress(ValueError):
            if np.size(action) == 1 == math.prod(self.space.shape):
                action = np.reshape(action, self.space.shape)
        actions = self.from_env(action)
        if len(actions) != 1:
            raise BadValueError(f"that is {len(actions)} actions for one observation")
        return actions[0]

    def split_by_path(self, actions: Shaped[np.ndarray, "batch ..."]) -> dict[Path, np.ndarray]:
        """Decode `actions` to the environment's values for each part, keyed by path."""
        return {part.path: part.layout.to_env(part.slice_actions(actions)) for part in self.parts}

    def read_mask(self, mask: Any, row_count: int) -> Bool[np.ndarray, "rows *choices actions"]:
        raise BadValueError("An action mask needs discrete actions. Leave it out.")


class DiscreteActions(ActionLayout):
    """A Discrete, MultiDiscrete or MultiBinary action space."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space = space
        self.dtype = np.int32
        self.discrete_actions = self
        self.parts = (ActionPart((), self),)
        if isinstance(space, spaces.MultiBinary):
            self.counts, self._start = np.full(space.shape, 2), np.zeros(space.shape, int)
        else:
            self.counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            self._start = np.asarray(space.start, int)
        self.kind = "discrete" if isinstance(space, spaces.Discrete) else "multi-discrete"
        self.shape = self.counts.shape
        self.output_shape = (*self.shape, int(self.counts.max()))

    def to_env(self, actions: Shaped[np.ndarray, "batch ..."]) -> Shaped[np.ndarray, "batch ..."]:
        return np.add(actions, self._start, dtype=self.space.dtype, casting="unsafe")

    def from_env(self, actions: Any) -> Shaped[np.ndarray, "batch ..."]:
        index = _to_batch(actions, self.shape) - self._start
        if ((index < 0) | (index >= self.counts) | (index % 1 != 0)).any():
            raise BadValueError(f"the action lies outside {self.space}")
        return index.astype(np.int32)

    @cached_property
    def valid_action_mask(self) -> Bool[np.ndarray, "*choices actions"]:
        """False at the padding of each dimension that has fewer actions than the largest."""
        return np.arange(self.output_shape[-1]) < self.counts[..., None]

    def read_mask(self, mask: Any, row_count: int) -> Bool[np.ndarray, "rows *choices actions"]:
        """Return the allowed actions from `mask`, which is per row or shared by all rows.

        A multi-discrete mask is concatenated as in sb3-contrib, one array per dimension
        as in Gymnasium's `sample`, or padded to `output_shape`.
        """
        mask_array = _to_mask_array(mask)
        shape = (row_count, *self.output_shape)
        action_count = int(self.counts.sum())
        dtype_kind = mask_array.dtype.kind
        # Accept only 0 and 1: an additive logit mask of 0 and -inf would be inverted.
        if dtype_kind == "b" or (
            dtype_kind in "iuf" and ((mask_array == 0) | (mask_array == 1)).all()
        ):
            result = np.zeros(shape, bool)
            if mask_array.shape in (shape, shape[1:]):
                return np.logical_and(mask_array, self.valid_action_mask[None], out=result)
            if mask_array.shape in ((row_count, action_count), (action_count,)):
                result[:, self.valid_action_mask] = mask_array
                return result
        hint = ", with the choices' masks joined end to end" * bool(self.shape)
        raise BadValueError(
            f"the action mask must hold a true or false for each of {action_count} actions{hint}, "
            f"and it is {mask!r:.60}"
        )


class ContinuousActions(ActionLayout):
    """A Box action space. Unbounded components are not scaled."""

    kind, dtype = "continuous", np.float32

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.continuous_actions, self.parts = space, self, (ActionPart((), self),)
        low, high = self.bounds
        bounded = (low > -UNBOUNDED_THRESHOLD) & (high < UNBOUNDED_THRESHOLD)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.bounded = bool(bounded.all())
        self.center, self.half_width = (high + low) / 2, (high - low) / 2
        self.shape = self.output_shape = low.shape

    @property
    def bounds(self) -> Float[np.ndarray, "2 n"]:
        return np.array([self.space.low.ravel(), self.space.high.ravel()], float)

    def to_env(self, actions: Shaped[np.ndarray, "batch n"]) -> Shaped[np.ndarray, "batch ..."]:
        scaled = (self.center + self.half_width * actions).reshape(len(actions), *self.space.shape)
        if not np.issubdtype(self.space.dtype, np.floating):
            scaled = np.rint(scaled)
        clipped = np.minimum(np.maximum(scaled, self.space.low), self.space.high)
        return clipped.astype(self.space.dtype)

    def from_env(self, actions: Any) -> Shaped[np.ndarray, "batch n"]:
        flat = _to_batch(actions, self.space.shape).reshape(-1, *self.shape)
        scale = np.where(self.half_width > 0, self.half_width, 1)
        return ((flat - self.center) / scale).astype(np.float32)


class RawActions(ContinuousActions):
    """Unscaled continuous actions: a scaling round trip could turn 0 into 1e-17."""

    raw = True

    def to_env(self, actions: Shaped[np.ndarray, "batch ..."]) -> Shaped[np.ndarray, "batch ..."]:
        return actions.reshape(len(actions), *self.space.shape).astype(self.space.dtype)

    def from_env(self, actions: Any) -> Shaped[np.ndarray, "batch ..."]:
        batch = _to_batch(actions, self.space.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = batch.astype(self.space.dtype)
        if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == batch).all():
            raise BadValueError(f"the action does not fit the type of {self.space}")
        return cast


def _to_mask_array(mask: Any) -> Shaped[np.ndarray, "..."]:
    """Convert `mask` to an array, concatenating per-dimension masks of unequal length."""
    with suppress(ValueError):
        return np.asarray(mask)
    with suppress(ValueError):
        return np.concatenate(mask, axis=-1)
    return np.asarray(None)


def _to_batch(actions: Any, shape: tuple[int, ...]) -> Shaped[np.ndarray, "batch ..."]:
    array = np.asarray(None)
    with suppress(ValueError):
        array = np.asarray(actions)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise BadValueError("the action must hold finite numbers")
    if shape not in (array.shape, array.shape[1:]):
        raise BadValueError(f"the action has shape {array.shape}, not {shape} or a batch of those")
    return array.reshape(-1, *shape)
