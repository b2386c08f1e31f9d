"""The graph's inputs: the arguments of `predict`, as one named array per leaf."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from ogive.core.actions import Path
from ogive.core.observations import CARRY, MASK, Leaf, Observations
from ogive.environments.wrappers import group_augmented_leaves
from ogive.evaluation.predictor import Predictor
from ogive.forecasting.forecaster import Forecaster
from ogive.networks.models import Model

MAX_RELATIVE_SPACING = 1e-3
"""An input is float64 if float32's spacing would exceed this fraction of its std."""


class GraphInput(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: Float[np.ndarray, "..."] | None = None
    """The offset that is subtracted from a float64 input before the cast to float32."""
    labels: Int[np.ndarray, "columns codes"] | None = None
    """The numeric label of each code of a table's categories, padded by repetition."""


class Signature:
    """The graph's inputs: the leaves of an `agent.wrap` observation, then any mask and state."""

    def __init__(self, predictor: Predictor | Forecaster) -> None:
        self._env_spec = env_spec = predictor.env_spec
        self._leaves = group_augmented_leaves(env_spec)
        self.model: Any = predictor.model
        """The model, adjusted to take inputs from which `offset` has been subtracted."""
        names = build_array_names("observation", self._leaves)
        discrete = env_spec.actions.discrete_actions
        self.inputs = list(map(self._build_input, names, self._leaves.values()))
        self._extra_keys: list[str] = []
        """The networks' keys for the inputs that follow the observation's."""
        if discrete and env_spec.masked and not env_spec.mask_leaves:
            self.inputs.append(GraphInput("action_mask", (int(discrete.counts.sum()),), "bool"))
            self._extra_keys.append(MASK)
        if isinstance(predictor, Predictor) and (carry := predictor.model.init_carry()) is not None:
            self.inputs.append(GraphInput("state", carry.shape, "float32"))
            self._extra_keys.append(CARRY)

    def to_model_inputs(
        self, arrays: Sequence[Shaped[Array, "..."]]
    ) -> dict[str, Shaped[Array, "..."]]:
        """Return one row of the graph's inputs, keyed by the names that the networks read."""
        obs = dict(zip(self._extra_keys, arrays[len(self._leaves) :], strict=True))
        actions = self._env_spec.actions.discrete_actions
        for leaves, array in zip(self._leaves.values(), arrays, strict=False):
            ends = np.cumsum([leaf.features for leaf in leaves[:-1]])
            parts = jnp.split(array, ends) if len(leaves) > 1 else [array]
            obs |= {leaf.name: part for leaf, part in zip(leaves, parts, strict=True)}
        if masks := [obs[leaf.name] for leaf in self._env_spec.mask_leaves]:
            joined = masks[0] if len(masks) == 1 else jnp.hstack(list(map(jnp.ravel, masks)))
            obs[MASK] = joined > 0
        if actions and MASK in obs and obs[MASK].shape != actions.output_shape:
            # The masks of the action dimensions are concatenated. Values on padding are ignored.
            indices = actions.valid_action_mask.cumsum().reshape(actions.output_shape) - 1
            obs[MASK] = jnp.take(obs[MASK].astype(jnp.float32), indices, mode="clip") > 0
        return obs

    def to_graph_inputs(self, obs: Observations) -> dict[str, Shaped[np.ndarray, "batch ..."]]:
        arrays = self._join_leaves(obs)
        for each in self.inputs:
            if each.labels is not None:
                arrays[each.name] = each.labels[np.arange(len(each.labels)), arrays[each.name]]
        return arrays

    def _join_leaves(self, obs: Observations) -> dict[str, Shaped[np.ndarray, "batch ..."]]:
        arrays = [np.hstack([obs[leaf.name] for leaf in each]) for each in self._leaves.values()]
        if MASK in self._extra_keys and (discrete := self._env_spec.actions.discrete_actions):
            obs = obs | {MASK: obs[MASK][:, discrete.valid_action_mask]}
        arrays += [obs[name] for name in self._extra_keys]
        pairs = zip(self.inputs, arrays, strict=True)
        return {each.name: array.astype(each.dtype) for each, array in pairs}

    def to_predict_observation(self, obs: Observations) -> Any:
        """Return `obs` nested as in its space. A dict with integer keys stands in for a tuple."""
        root: dict[Any, Any] = {}
        for path, array in zip(self._leaves, self._join_leaves(obs).values(), strict=False):
            node, (*parents, last) = root, ("observation", *path)
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = array
        return root["observation"]

    def _build_input(self, name: str, leaves: tuple[Leaf, ...]) -> GraphInput:
        (leaf, *joined), schema = leaves, self._env_spec.columns
        shape = (sum(each.features for each in leaves),) if joined else leaf.shape
        if leaf.kind == "categories" and schema and schema.has_number_categories:
            columns = [column for column in schema.observation if column.labels]
            pairs = zip(columns, leaf.sizes, strict=True)
            numbers = [range(size) if x.is_text else x.labels or () for x, size in pairs]
            labels = np.array([np.resize(x, max(leaf.sizes)) for x in numbers], np.int64)
            return GraphInput(name, shape, "int64", labels=labels)
        if not (self._env_spec.precise and _needs_float64(self.model, leaf)):
            return GraphInput(name, shape, "int64" if leaf.kind == "categories" else "float32")
        # The graph subtracts the mean in float64, so the model receives only the residual.
        mean, offset = self.model.inputs.statistics[leaf.name].mean, np.zeros(shape)
        offset.flat[: leaf.features] = np.ravel(mean)
        self.model = eqx.tree_at(
            lambda m: m.inputs.statistics[leaf.name].mean, self.model, 0 * mean
        )
        return GraphInput(name, shape, "float64", offset)


def build_array_names(prefix: str, paths: Collection[Path]) -> list[str]:
    """Return a dotted name for each of `paths`, or bracketed names if dotted ones collide."""
    names = [".".join(map(str, (prefix, *path))) for path in paths]
    if len(set(names)) == len(names):
        return names
    return [prefix + "".join(f"[{key!r}]" for key in path) for path in paths]


def _needs_float64(model: Model, leaf: Leaf) -> bool:
    statistics = model.inputs.statistics.get(leaf.name)
    if statistics is None or leaf.added or (leaf.kind, leaf.dtype) != ("vector", "float32"):
        return False
    mean, std = np.asarray(statistics.mean), np.asarray(statistics.deviation)
    return bool(((std > 0) & (np.spacing(np.abs(mean)) > MAX_RELATIVE_SPACING * std)).any())
