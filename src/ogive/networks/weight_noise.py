"""Parameter-space exploration. One flat vector of normal samples perturbs all of a network."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.networks.layers import Dense
from ogive.networks.modules import replace_fields


def get_noise_size(network: Any) -> int:
    return sum(map(_get_layer_noise_size, _find_exploring(network)))


def apply_weight_noise[T](network: T, noise: Float[Array, "size"]) -> T:
    nodes, structure = jax.tree.flatten(network, _is_exploring)
    for index, layer in enumerate(nodes):
        if _is_exploring(layer):
            layer_noise, noise = jnp.split(noise, [_get_layer_noise_size(layer)])
            nodes[index] = _perturb_layer(layer, layer_noise)
    return jax.tree.unflatten(structure, nodes)


def apply_training_noise[T](network: T, key: PRNGKeyArray) -> T:
    """Apply one noise sample for a batch, if `network` has noisy layers with a std to learn."""
    if all(layer.spread is None for layer in _find_exploring(network)):
        return network
    return apply_weight_noise(network, jax.random.normal(key, (get_noise_size(network),)))


def compute_noise_metrics(network: Any) -> dict[str, Float[Array, ""]]:
    stds = [
        jnp.mean(jnp.abs(layer.spread[0])) for layer in _find_exploring(network) if layer.spread
    ]
    return {"noisy_spread": jnp.mean(jnp.stack(stds))} if stds else {}


def _perturb_layer(layer: Dense, noise: Float[Array, "size"]) -> Dense:
    """Add factorized noise to a noisy layer (Fortunato et al. 2018), else independent noise."""
    outputs, inputs = layer.weight.shape
    if layer.spread is None:
        bias, weight = noise[:outputs], noise[outputs:].reshape(outputs, inputs)
    else:
        rows, columns = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [outputs])
        weight, bias = layer.spread[0] * jnp.outer(rows, columns), layer.spread[1] * rows
    return replace_fields(layer, weight=layer.weight + weight, bias=layer.bias + bias)


def _get_layer_noise_size(layer: Dense) -> int:
    outputs, inputs = layer.weight.shape
    return outputs + (inputs if layer.spread else outputs * inputs)


def _is_exploring(node: Any) -> bool:
    return isinstance(node, Dense) and node.explores


def _find_exploring(network: Any) -> list[Dense]:
    return [node for node in jax.tree.leaves(network, _is_exploring) if _is_exploring(node)]
