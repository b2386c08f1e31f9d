"""The torso, which maps an observation's leaves to one feature vector."""

from operator import getitem
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ogive.core.observations import (
    CARRY,
    FEATURES,
    PREVIOUS,
    RECURRENT_OUTPUT_PREFIX,
    SEQUENCE_INDEX,
    get_batch_size,
)
from ogive.core.spec import EnvironmentSpec
from ogive.networks.batch_norm import BatchNorm
from ogive.networks.custom import CustomEncoder
from ogive.networks.encoders import ImageEncoder
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.layers import HiddenLayer, Rng
from ogive.networks.memory import Memory
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions

AUGMENTATION_GAIN = 3
"""The gain on an augmentation's initial weights: the best action is sensitive to the budget."""


class BatchNormExtraInputs(NamedTuple):
    """Extra samples that contribute only to batch normalization statistics."""

    obs: Obs
    action: Float[Array, "*batch action"]


class Torso(eqx.Module):
    """Encodes and concatenates the leaves, then applies every hidden layer but the last.

    The last belongs to the head or policy that follows. Any memory's output joins the encoded
    leaves. Augmentations bypass the memory, so that a stored step can be relabeled with others.
    """

    images: dict[str, ImageEncoder]
    custom: CustomEncoder | None
    memory: Memory | None
    input_norm: BatchNorm | None
    layers: tuple[HiddenLayer, ...]
    slot: int = eqx.field(static=True)
    """The index of this torso in its model."""
    augmentations: tuple[str, ...] = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    """The names of the observation's leaves. Empty if a custom encoder reads them."""
    features: int = eqx.field(static=True)

    def __init__(
        self,
        env_spec: EnvironmentSpec,
        options: NetworkOptions,
        rng: Rng,
        action_size: int = 0,
        slot: int = 0,
    ) -> None:
        """Each torso has its own copy of a custom encoder, with separate weights."""
        encoder = options.encoder
        self.custom = custom = None if encoder is None else CustomEncoder(encoder, env_spec, rng)
        leaves = () if custom else env_spec.observations.leaves
        self.augmentations = tuple(sorted(env_spec.augmentations))
        self.names = tuple(sorted(leaf.name for leaf in leaves))
        self.images = {
            leaf.name: ImageEncoder(leaf, options.image_encoder, rng)
            for leaf in leaves
            if leaf.kind == "image"
        }
        size = sum(self.images.get(leaf.name, leaf).features for leaf in leaves)
        size += custom.features if custom else 0
        self.memory = Memory(size, env_spec.actions, slot, options, rng) if options.memory else None
        gains = _compute_input_gains(
            len(self.augmentations), size, self.memory.size if self.memory else 0, action_size
        )
        size = len(gains)
        self.slot, self.input_norm = slot, BatchNorm(size) if options.batch_norm else None
        layers, norms = [], {"layer_norm": options.layer_norm, "batch_norm": options.batch_norm}
        for width in options.hidden_sizes[:-1]:
            layers.append(HiddenLayer(size, width, options.activation, rng, **norms))
            size = width
        if layers:
            weight = np.asarray(layers[0].dense.weight) * gains
            dense = replace_fields(layers[0].dense, weight=jax.device_put(weight))
            layers[0] = replace_fields(layers[0], dense=dense)
        self.layers, self.features = tuple(layers), size

    def __call__(
        self, inputs: Obs, action: Float[Array, "action"] | None = None
    ) -> Float[Array, "features"]:
        if (cached := inputs.get(f"{FEATURES}{self.slot}")) is not None:
            return cached
        features = self._concatenate_inputs(inputs, action)
        for layer in filter(None, (self.input_norm, *self.layers)):
            features = layer(features)
        return features

    def precompute_features(
        self,
        inputs: ObservationNormalizer,
        obs: Obs,
        action: Float[Array, "batch action"] | None,
        history: Obs | None,
        extra_inputs: BatchNormExtraInputs | None = None,
    ) -> tuple[Obs, Self]:
        """Return the training batch `obs` with cached recurrent outputs and batch-norm features.

        Also return the torso with its running statistics updated from the batch.
        """
        obs = self.unroll_recurrent_state(inputs, obs, history)
        if not self.input_norm:
            return obs, self
        concatenate = jax.vmap(lambda obs, action: self._concatenate_inputs(inputs(obs), action))
        rows = concatenate(obs, action)
        if extra_inputs:
            extra_rows = concatenate(
                self.unroll_recurrent_state(inputs, extra_inputs.obs, history), extra_inputs.action
            )
            rows = jnp.concatenate([rows, extra_rows])
        (features, input_norm), layers = self.input_norm.apply_to_batch(rows), []
        for layer in self.layers:
            features, updated = layer.apply_to_batch(features)
            layers.append(updated)
        obs = obs | {f"{FEATURES}{self.slot}": features[: get_batch_size(obs)]}
        return obs, replace_fields(self, input_norm=input_norm, layers=tuple(layers))

    def compute_next_state(self, inputs: Obs) -> Float[Array, "size"]:
        """Return the memory's part of the carry after the observation `inputs`."""
        assert self.memory
        features = jnp.concatenate(self._encode_with_memory(inputs))
        encoded, output = jnp.split(features, [len(features) - self.memory.size])
        return self.memory.compute_next_state(encoded, output, inputs[CARRY])

    def unroll_recurrent_state(
        self, inputs: ObservationNormalizer, obs: Obs, history: Obs | None = None
    ) -> Obs:
        """Return the batch `obs` with cached features from unrolling the memory through time.

        `obs` is a concatenation of whole sequences, unless each row has a `SEQUENCE_INDEX` into
        `history`. Without this call, a network uses each row's stored carry.
        """
        if not (memory := self.memory):
            return obs

        def unroll_sequence(sequence: Obs) -> Float[Array, "time features"]:
            encoded = jax.vmap(lambda row: jnp.concatenate(self._encode_leaves(inputs(row))))(
                sequence
            )
            return jnp.hstack(
                [encoded, memory.unroll_sequence(encoded, sequence[PREVIOUS], sequence.get(CARRY))]
            )

        def split_sequences(column: Array) -> Array:
            padding = [(0, -len(column) % memory.sequence_length)] + [(0, 0)] * (column.ndim - 1)
            return jnp.pad(column, padding).reshape(-1, memory.sequence_length, *column.shape[1:])

        features = jax.vmap(unroll_sequence)(
            jax.tree.map(split_sequences, obs) if history is None else history
        )
        if history is not None:
            features = jax.vmap(getitem)(features, obs[SEQUENCE_INDEX].reshape(len(features), -1))
        rows = features.reshape(-1, features.shape[-1])[: get_batch_size(obs)]
        return obs | {f"{RECURRENT_OUTPUT_PREFIX}{self.slot}": rows}

    def _concatenate_inputs(
        self, inputs: Obs, action: Float[Array, "action"] | None
    ) -> Float[Array, "inputs"]:
        parts = [inputs[name] for name in self.augmentations] + self._encode_with_memory(inputs)
        return jnp.concatenate(parts if action is None else [*parts, action])

    def _encode_with_memory(self, inputs: Obs) -> list[Float[Array, "features"]]:
        if not self.memory:
            return self._encode_leaves(inputs)
        if (cached := inputs.get(f"{RECURRENT_OUTPUT_PREFIX}{self.slot}")) is not None:
            return [cached]
        encoded = jnp.concatenate(self._encode_leaves(inputs))
        return [encoded, self.memory(encoded, inputs.get(CARRY))]

    def _encode_leaves(self, inputs: Obs) -> list[Float[Array, "features"]]:
        if self.custom:
            return [self.custom(inputs)]
        return [
            self.images[name](inputs[name]) if name in self.images else inputs[name].ravel()
            for name in self.names
        ]


def _compute_input_gains(
    augmentations: int, encoded: int, memory: int, action: int
) -> Float[np.ndarray, "inputs"]:
    """Return the initial input gains, which keep a large memory from dominating other inputs."""
    others = augmentations + encoded + action
    gain, memory_gain = ((others + memory) / count for count in (others, max(memory, 1)))
    gains = np.sqrt([gain, gain, memory_gain, gain]) * [AUGMENTATION_GAIN, 1, 1, 1]
    return np.repeat(gains, [augmentations, encoded, memory, action]).astype(np.float32)
