"""Losses for quantile regression and for learning from demonstrations."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ogive.distributions.atoms import Atoms, Scalar

Sums = tuple[Float[Array, "n"], Float[Array, "n"]]


def compute_quantile_loss(
    predicted: Float[Array, "n"], levels: Float[Array, "n"], target: Atoms, kappa: float
) -> Float[Array, ""]:
    """Return |τ - 1[u < 0]| · Huber_κ(u) / κ for u = target - prediction (Dabney et al. 2018).

    It is averaged over targets by their weights, and over predictions. At κ = 0 it is the pinball
    loss, whose minimum is the true quantile. Any larger κ biases the tails toward the mean.

    Only `predicted` gets a gradient. It is accumulated with the loss, one target at a time, which
    is several times as fast on a CPU as building and differentiating a matrix of all pairs.
    """
    detached = jax.lax.stop_gradient(predicted)

    def accumulate_atom(sums: Sums, atom: tuple[Array, Array]) -> tuple[Sums, None]:
        value, weight = atom
        error = value - detached
        slope = jnp.sign(error) if kappa == 0 else jnp.clip(error * (1 / kappa), -1, 1)
        descent = weight * jnp.where(error < 0, 1 - levels, levels) * slope
        return (sums[0] + descent * (error - slope * (kappa / 2)), sums[1] + descent), None

    zeros = jnp.zeros_like(detached)
    sums, _ = jax.lax.scan(
        accumulate_atom, (zeros, zeros), (target.values, target.weights), unroll=8
    )
    loss, descent = jax.lax.stop_gradient(sums)
    return jnp.mean(loss - descent * (predicted - detached))


def compute_tail_excess(thresholds: Float[Array, "2"], target: Atoms) -> Float[Array, "2"]:
    """Return the expected excess of `target` below `thresholds[0]` and above `thresholds[1]`.

    Divided by the probability of passing a threshold, this is its distance to the tail's mean.
    """
    below = jnp.maximum(thresholds[0] - target.values, 0)
    above = jnp.maximum(target.values - thresholds[1], 0)
    return jnp.stack([below @ target.weights, above @ target.weights])


def apply_tail_means(z: Atoms, excess: Float[Array, "2"]) -> Atoms:
    """Move each outermost atom to its tail's mean, to represent events rarer than one atom."""
    lowest = z.values[1:2] - jnp.maximum(excess[0], 0) / z.weights[0]
    highest = z.values[-2:-1] + jnp.maximum(excess[1], 0) / z.weights[-1]
    return Atoms(jnp.concatenate([lowest, z.values[1:-1], highest]), z.weights)


def compute_cql_loss(scores: Float[Array, "actions"], action: Int[Array, ""]) -> Float[Array, ""]:
    """Return CQL's penalty on high `scores` other than that of `action` (Kumar et al. 2020)."""
    return jax.nn.logsumexp(scores) - scores[action]


def compute_margin_loss(
    scores: Float[Array, "actions"], action: Int[Array, ""], margin: Scalar
) -> Float[Array, ""]:
    """Return the amount by which `action` fails to lead by `margin` (Hester et al. 2018)."""
    is_other = jnp.arange(scores.shape[0]) != action
    return jnp.max(scores + margin * is_other) - scores[action]
