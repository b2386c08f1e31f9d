"""One-sided SOAP (Vyas et al. 2024): Adam in the eigenbasis of each layer's input covariance.

A layer's inputs are correlated, so plain Adam spends most of each step on their common component.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ogive.distributions.atoms import Scalar

MAX_ROTATED_INPUTS = 256
"""A wider layer is not rotated, since the rotation would cost more than its gradient."""
SECOND_MOMENT_DECAY = 0.99
COVARIANCE_INTERVAL, COVARIANCE_DECAY = 4, 0.98
FIRST_ROTATION, ROTATION_INTERVAL = 16, 128
"""The update count at the first recomputation of the eigenbasis, and the interval after it."""

SquareMatrix = Float[Array, "inputs inputs"]


class SoapState(NamedTuple):
    """Pytrees shaped like the network. The last two hold None for an array that is not rotated."""

    adam: Any
    covariance: Any
    axes: Any


def scale_by_soap(momentum: float, eps: Scalar) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(momentum, SECOND_MOMENT_DECAY, eps)

    def init(network: Any) -> SoapState:
        bases = jax.tree.map(_init_basis, network)
        return SoapState(adam.init(network), jax.tree.map(jnp.zeros_like, bases), bases)

    def update(gradient: Any, state: SoapState, params: Any = None) -> tuple[Any, SoapState]:
        count = state.adam.count + 1
        covariance = jax.lax.cond(
            count % COVARIANCE_INTERVAL == 0,
            lambda: jax.tree.map(_update_covariance, gradient, state.covariance),
            lambda: state.covariance,
        )
        state = state._replace(covariance=covariance)
        state = jax.lax.cond(
            count % ROTATION_INTERVAL == FIRST_ROTATION, _update_bases, lambda x: x, state
        )
        directions, moments = adam.update(_multiply_leaves(gradient, state.axes), state.adam)
        inverse = jax.tree.map(jnp.transpose, state.axes)
        return _multiply_leaves(directions, inverse), state._replace(adam=moments)

    return optax.GradientTransformation(init, update)


def _init_basis(array: Array) -> SquareMatrix | None:
    is_rotated = array.ndim == 2 and array.shape[1] <= MAX_ROTATED_INPUTS
    return jnp.eye(array.shape[1], dtype=array.dtype) if is_rotated else None


def _update_covariance(
    gradient: Float[Array, "..."], covariance: SquareMatrix | None
) -> SquareMatrix | None:
    return None if covariance is None else COVARIANCE_DECAY * covariance + gradient.T @ gradient


def _update_bases(state: SoapState) -> SoapState:
    """Recompute the eigenbases, and rotate Adam's moments into them."""
    bases = jax.tree.map(_compute_eigenbasis, state.covariance)
    rotations = jax.tree.map(lambda old, new: old.T @ new, state.axes, bases)
    first = _multiply_leaves(state.adam.mu, rotations)
    second = _multiply_leaves(state.adam.nu, jax.tree.map(jnp.square, rotations))
    return SoapState(state.adam._replace(mu=first, nu=second), state.covariance, bases)


def _compute_eigenbasis(covariance: SquareMatrix) -> SquareMatrix:
    return jnp.linalg.eigh(covariance / (jnp.trace(covariance) + 1e-30))[1]


def _multiply_leaves(arrays: Any, matrices: Any) -> Any:
    return jax.tree.map(lambda a, matrix: a if matrix is None else a @ matrix, arrays, matrices)
