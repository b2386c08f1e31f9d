"""A user-defined encoder, which replaces the built-in observation encoders."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.networks.inputs import Obs
from ogive.networks.layers import Rng

Encoder = Callable[[spaces.Space, PRNGKeyArray], Callable[[Any], Array]]


class CustomEncoder(eqx.Module):
    weights: list[Float[Array, "..."]]
    code: "_EncoderDefinition" = eqx.field(static=True)
    features: int = eqx.field(static=True)

    def __init__(self, factory: Encoder, env_spec: EnvironmentSpec, rng: Rng) -> None:
        shapes = {
            leaf.name: jax.ShapeDtypeStruct(
                (leaf.features,) if leaf.kind == "categories" else leaf.shape, jnp.float32
            )
            for leaf in env_spec.observations.leaves
        }
        try:
            self.code = _EncoderDefinition(factory, env_spec, int(rng.integers(2**31)))
            self.weights = list(map(jnp.asarray, self.code.initial_weights))
            self.features = jax.eval_shape(self.code.apply, self.weights, shapes).size
        except Exception as error:
            raise OgiveError(
                "encoder must be a function of (observation_space, key) that returns an Equinox "
                "module, which turns one observation into one array. Trying it gave "
                f"{type(error).__name__}: {error}"
            ) from error

    def check_importable(self) -> None:
        """Reject classes that would be pickled by value, which Equinox cannot rebuild."""
        for cls in self.code.node_types:
            if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
                raise OgiveError(
                    f"Actors in other processes must import the encoder's class {cls.__name__}. "
                    "Define it at the top level of a module, not in the script or notebook itself."
                )

    def __call__(self, inputs: Obs) -> Float[Array, "features"]:
        return self.code.apply(self.weights, inputs)


class _EncoderDefinition:
    """The module without its weights. Another process rebuilds it from its factory, once."""

    def __init__(self, factory: Encoder, env_spec: EnvironmentSpec, seed: int) -> None:
        self._arguments, space = (factory, env_spec, seed), env_spec.observation_space
        module = factory(space, jax.random.key(seed))
        trainable, self._static = eqx.partition(module, eqx.is_inexact_array)
        self.initial_weights, self._structure = jax.tree.flatten(trainable)
        self.node_types: set[type] = set()
        jax.tree.leaves(module, self._record_node_type)
        names = {leaf.path: leaf.name for leaf in env_spec.observations.leaves}
        self._leaf_names = _nest_names(space, (), names)

    def apply(self, weights: list[Any], inputs: Obs) -> Float[Array, "features"]:
        module = eqx.combine(jax.tree.unflatten(self._structure, weights), self._static)
        return jnp.ravel(module(jax.tree.map(inputs.get, self._leaf_names)))

    def _record_node_type(self, node: Any) -> bool:
        self.node_types.add(type(node))
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_definition, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._arguments)


@cache
def _rebuild_definition(pickled: bytes) -> _EncoderDefinition:
    return _EncoderDefinition(*cloudpickle.loads(pickled))


def _nest_names(space: spaces.Space, path: tuple[Any, ...], names: dict[Any, str]) -> Any:
    """Return the leaf names, nested in dicts and tuples as `space` is."""
    if isinstance(space, spaces.Dict):
        return {key: _nest_names(part, (*path, key), names) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest_names(part, (*path, index), names) for index, part in enumerate(space))
    return names[path]
