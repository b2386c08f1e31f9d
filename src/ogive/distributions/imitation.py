"""Supervised losses for cloning a policy's actions."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

NEIGHBOR_WEIGHT, UNIFORM_WEIGHT = 0.1, 0.02
"""Label smoothing, relative to the label's weight: for each adjacent action, and for all others."""
HUBER_THRESHOLD, MAX_LABEL = 0.05, 0.997
"""In half-widths of the action bounds. A label at a bound would need an infinite output."""


def compute_smoothed_cross_entropy(
    log_probs: Float[Array, "*choices n"],
    is_legal: Bool[Array, "*choices n"],
    label: Int[Array, "*choices"],
) -> Float[Array, ""]:
    """Return the cross-entropy with a smoothed `label`, so that the clone can still explore."""
    distance = jnp.abs(
        jnp.expand_dims(label, -1) - jax.lax.broadcasted_iota(int, log_probs.shape, label.ndim)
    )
    uniform = UNIFORM_WEIGHT / log_probs.shape[-1]
    weights = is_legal * ((distance == 0) + NEIGHBOR_WEIGHT * (distance == 1) + uniform)
    weights /= weights.sum(axis=-1, keepdims=True)
    return -jnp.sum(weights * jnp.where(is_legal, log_probs, 0))


def compute_matching_loss(
    output: Float[Array, "n"], action: Float[Array, "n"], label: Float[Array, "n"]
) -> Float[Array, ""]:
    """Return the Huber error of `action`, a squashed `output`, from `label`.

    The gradient skips the squashing, as logistic regression's does, so it never saturates. A small
    threshold keeps the steps of a threshold rule sharp.
    """
    action = output + jax.lax.stop_gradient(action - output)
    label = jnp.where(jnp.abs(label) <= 1, jnp.clip(label, -MAX_LABEL, MAX_LABEL), label)
    return optax.huber_loss(action, label, delta=HUBER_THRESHOLD).mean() / HUBER_THRESHOLD
