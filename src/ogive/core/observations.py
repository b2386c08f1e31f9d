"""Conversion of observations to a flat dict of arrays, one per leaf of the space."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from ogive.core.errors import OgiveError

Observations = dict[str, Shaped[np.ndarray, "..."]]
"""Each leaf and state augmentation, keyed by name. Leading axes are batch axes.

Optional entries are present only when needed: `MASK`, `CARRY` and a leaf's `remainder_key`.
"""

MASK = "mask"
CARRY = "carry"
PREVIOUS = "previous"
"""Per sequence step: 1 if it continues the previous step, and the previous action."""
SEQUENCE_INDEX = "place"
"""The index of a replayed observation in its sequence."""
RECURRENT_OUTPUT_PREFIX = "recalled "
"""Key prefix, followed by a network's slot: its recurrent output, unrolled over a sequence."""
FEATURES = "features "
"""Key prefix, followed by a network's slot: its features, computed with batch statistics."""
REMAINDER = " remainder"
MAX_MAGNITUDE = 1e38
"""Observations are clipped to this magnitude, so that float32 differences do not overflow."""
MAX_FEATURES = 2**22
MIN_LARGE_IMAGE_SIDE = 36
"""The minimum image side for the Nature CNN. Smaller images are treated as grids."""


class BadValueError(OgiveError):
    """A value is invalid for its space. The handler adds the value's origin to the message."""


@dataclass(frozen=True)
class Leaf:
    """One array of an observation, with the metadata that determines its encoder."""

    path: tuple[str | int, ...]
    kind: Literal["vector", "image", "categories"]
    shape: tuple[int, ...]
    dtype: str
    spatial_axes: tuple[int, ...] = ()
    max_pixel: float = 1.0
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    added: str = ""
    """The name of a state augmentation, which is not part of the observation space."""

    @property
    def name(self) -> str:
        if self.added:
            return self.added
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def remainder_key(self) -> str:
        """The key of the float32 rounding residual, such as the seconds of a timestamp."""
        return self.name + REMAINDER

    @property
    def features(self) -> int:
        return sum(self.sizes) if self.kind == "categories" else math.prod(self.shape)

    def extract_array(self, observation: Any) -> Shaped[np.ndarray, "..."]:
        try:
            for key in self.path:
                observation = observation[key]
            array = np.asarray(observation)
        except (KeyError, IndexError, TypeError, ValueError):
            raise BadValueError(f"{self.name} is missing, or is not one array") from None
        if array.dtype == object and all(isinstance(x, Real | np.bool_) for x in array.flat):
            array = array.astype(float)  # a row of a table whose columns differ in type
        if self.shape == (1,) and (array.ndim == 0 or (self.path and len(array) == array.size > 1)):
            array = array.reshape(*array.shape[:1], 1)  # a scalar, or a table's column
        if array.dtype.kind not in "biuf":
            raise BadValueError(f"{self.name} is not numeric: {observation!r:.60}")
        if self.dtype == "float32" or array.dtype == self.dtype:
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        if (cast != array).any():
            raise BadValueError(f"{self.name} must hold whole numbers within its space")
        return cast

    def check_values(self, batch: Shaped[np.ndarray, "batch ..."]) -> None:
        if self.kind == "categories":
            index = batch.reshape(len(batch), len(self.sizes)) - np.array(self.starts)
            if ((index < 0) | (index >= np.array(self.sizes))).any():
                raise BadValueError(f"{self.name} lies outside its space")
        elif batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
            raise BadValueError(f"{self.name} is not finite")


class ObservationLayout:
    """Converts an environment's observations to `Observations`, and validates them."""

    def __init__(self, space: spaces.Space, image_layout: str = "auto") -> None:
        self.space = space
        self.leaves = tuple(_iterate_leaves(space, (), image_layout))
        self._named_leaves = [(leaf.name, leaf) for leaf in self.leaves]
        feature_count = sum(leaf.features for leaf in self.leaves)
        if not 0 < feature_count <= MAX_FEATURES:
            raise OgiveError(
                f"The observation space has {feature_count:,} values, and Ogive takes 1 to "
                f"{MAX_FEATURES:,}. Change it with an observation wrapper."
            )
        first_leaf = self.leaves[0]
        self._array_signature = (
            None if first_leaf.path else (first_leaf.shape, np.dtype(first_leaf.dtype))
        )

    @property
    def is_one_category(self) -> bool:
        return [(leaf.kind, len(leaf.sizes)) for leaf in self.leaves] == [("categories", 1)]

    def allocate_batch(self, row_count: int) -> Observations:
        """Allocate a batch for `write_observation`. Floats are float64 until `validate_batch`."""
        return {
            name: np.empty(
                (row_count, *leaf.shape), float if leaf.dtype == "float32" else leaf.dtype
            )
            for name, leaf in self._named_leaves
        }

    def write_observation(self, batch: Observations, row: int, observation: Any) -> None:
        """Copy `observation` into `batch[row]`, before the environment can mutate it."""
        for name, leaf in self._named_leaves:
            is_exact = self._matches_signature(observation)
            array = observation if is_exact else leaf.extract_array(observation)
            if array.shape != leaf.shape:
                raise BadValueError(f"{name} has shape {array.shape}, not {leaf.shape}")
            if batch[name].dtype == np.float32:  # `validate_batch` has already cast it
                batch[name] = batch[name].astype(float) + batch.pop(leaf.remainder_key, 0)
            batch[name][row] = array

    def validate_batch(self, batch: Observations) -> None:
        """Validate `batch` against the space, and cast its floats to float32 in place."""
        for name, leaf in self._named_leaves:
            leaf.check_values(batch[name])
            if batch[name].dtype == float:
                clipped = np.minimum(np.maximum(batch[name], -MAX_MAGNITUDE), MAX_MAGNITUDE)
                batch[name] = clipped.astype(np.float32)
                if leaf.kind == "vector" and np.count_nonzero(residual := clipped - batch[name]):
                    batch[leaf.remainder_key] = residual.astype(np.float32)

    def read_batch(self, observation: Any) -> tuple[Observations, bool]:
        """Return a validated batch copy of `observation`, and whether it was unbatched.

        A batch of nested observations is a list of them, or one whose every leaf is a batch.
        """
        if self._matches_signature(observation):
            (name, leaf), batch = self._named_leaves[0], observation[None].copy()
            leaf.check_values(batch)
            return {name: batch}, True
        is_nested = bool(self.leaves[0].path)
        if not (is_nested and isinstance(observation, list | tuple | np.ndarray)):
            return self.read_leaves(observation)
        try:
            rows = self._read_rows(observation)
        except BadValueError:
            return self.read_leaves(observation)
        with suppress(BadValueError):
            leaves = self.read_leaves(observation)
            is_tuple_flags = {isinstance(item, tuple) for item in observation}
            if isinstance(observation, tuple) and (leaves[1] or is_tuple_flags == {False}):
                return leaves
            if not (isinstance(observation, list) and is_tuple_flags == {True}):
                raise OgiveError(
                    "This could be several observations, or the parts of one batch. Give a list "
                    "of tuples, or a tuple with an array for each part."
                )
        return rows, False

    def _matches_signature(self, value: Any) -> bool:
        """Return whether `value` is an array of the stored shape and dtype (the fast path)."""
        return type(value) is np.ndarray and (value.shape, value.dtype) == self._array_signature

    def _read_rows(self, observations: Any) -> Observations:
        if not _get_length(observations):
            raise BadValueError("the batch is empty")
        batch = self.allocate_batch(len(observations))
        for row, observation in enumerate(observations):
            self.write_observation(batch, row, observation)
            _check_parts(self.space, observation)
        self.validate_batch(batch)
        return batch

    def read_leaves(self, observation: Any) -> tuple[Observations, bool]:
        arrays = {name: leaf.extract_array(observation) for name, leaf in self._named_leaves}
        _check_parts(self.space, observation)
        name, leaf = self._named_leaves[0]
        batch_shape = arrays[name].shape[:1] if arrays[name].ndim > len(leaf.shape) else ()
        for name, leaf in self._named_leaves:
            if arrays[name].shape != batch_shape + leaf.shape:
                raise BadValueError(
                    f"{name} has shape {arrays[name].shape}, not {leaf.shape} or a batch of those"
                )
            array = arrays[name] if batch_shape else arrays[name][None]
            needs_float64 = leaf.dtype == "float32" and not np.can_cast(array.dtype, np.float32)
            arrays[name] = array.astype(float if needs_float64 else leaf.dtype)
        self.validate_batch(arrays)
        return arrays, not batch_shape


def is_optional(name: str) -> bool:
    return name in (MASK, CARRY) or name.endswith(REMAINDER)


def align_keys(*batches: Observations) -> list[Observations]:
    """Return `batches`, each filled to the union of their keys. Batch sizes may differ.

    A missing mask allows every action, and a missing rounding residual is zero.
    """
    examples = {name: array for batch in batches for name, array in batch.items()}

    def make_default(name: str, batch: Observations) -> Shaped[np.ndarray, "rows ..."]:
        return np.full(
            (get_batch_size(batch), *examples[name].shape[1:]), name == MASK, examples[name].dtype
        )

    return [
        batch | {name: make_default(name, batch) for name in examples if name not in batch}
        if len(batch) < len(examples)
        else batch
        for batch in batches
    ]


def concatenate_batches(parts: Sequence[Any]) -> Any:
    """Concatenate `parts`, which are arrays or dicts of arrays, along the first axis."""
    if not isinstance(parts[0], dict):
        return np.concatenate(parts)
    parts = align_keys(*parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def get_batch_size(obs: Mapping[str, Any]) -> int:
    return len(next(iter(obs.values())))


def _get_length(value: Any) -> int:
    return len(list(value)) if np.iterable(value) else 0


def _check_parts(space: spaces.Space, observation: Any) -> None:
    """Check the tuple lengths in `observation`, since extra items would be silently dropped."""
    if isinstance(space, spaces.Tuple):
        if _get_length(observation) != len(space):
            raise BadValueError(f"observation must have its Tuple space's {len(space)} parts")
        for index, part in enumerate(space):
            _check_parts(part, observation[index])
    elif isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        for key in space.keys() & observation.keys():
            _check_parts(space[key], observation[key])


def _iterate_leaves(
    space: spaces.Space, path: tuple[str | int, ...], layout: str
) -> Iterator[Leaf]:
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces, key=str):
                yield from _iterate_leaves(space[key], (*path, key), layout)
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from _iterate_leaves(part, (*path, index), layout)
        case spaces.Discrete() | spaces.MultiDiscrete():
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            starts, sizes = (tuple(np.ravel(array).tolist()) for array in (space.start, counts))
            yield Leaf(path, "categories", np.shape(counts), "int32", starts=starts, sizes=sizes)
        case spaces.MultiBinary():
            yield Leaf(path, "vector", space.shape, "int8")
        case spaces.Box():
            is_compact = space.dtype in (np.uint8, np.bool_)
            dtype = str(space.dtype) if is_compact else "float32"
            axes = _find_spatial_axes(space.shape, is_compact, layout)
            max_pixel = float(space.high.max(initial=1)) if is_compact else 1.0
            yield Leaf(path, "image" if axes else "vector", space.shape, dtype, axes, max_pixel)
        case _:
            name = Leaf(path, "vector", (), "").name
            raise OgiveError(
                f"Ogive cannot observe a {type(space).__name__} space, which {name} is. It takes "
                "Box, Discrete, MultiDiscrete and MultiBinary, and Dict and Tuple of those. "
                "Convert it with a wrapper, or drop it with gymnasium.wrappers.FilterObservation."
            )


def _find_spatial_axes(shape: tuple[int, ...], is_compact: bool, layout: str) -> tuple[int, ...]:
    """Return the height and width axes if `shape` is an image's, or else an empty tuple."""
    if layout == "table" or len(shape) not in (2, 3, 4):
        return ()
    axes = (0, 1)
    if len(shape) > 2:
        a, b, c = shape[-3:]  # a leading fourth axis stacks frames
        channels_first = layout == "channels_first" or (
            layout == "auto" and a != b and (b == c or a < c)
        )
        height = len(shape) - (2 if channels_first else 3)
        axes = (height, height + 1)
    side = min(shape[axis] for axis in axes)
    looks_like_image = (is_compact and len(shape) > 2) or (
        side >= MIN_LARGE_IMAGE_SIDE and (is_compact or len(shape) > 2)
    )
    return axes if side >= 3 and (looks_like_image or layout != "auto") else ()
