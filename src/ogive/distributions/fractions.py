"""FQF's quantile fractions: the breakpoints of a step approximation to a quantile function."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

UNIFORM_FRACTION = 0.02
"""The fraction of the mass that is always spread uniformly, so that no width can vanish."""


def compute_widths(logits: Float[Array, "n"]) -> Float[Array, "n"]:
    return (1 - UNIFORM_FRACTION) * jax.nn.softmax(logits) + UNIFORM_FRACTION / logits.shape[0]


def compute_inner_fractions(widths: Float[Array, "n"]) -> Float[Array, "n-1"]:
    return jnp.cumsum(widths)[:-1]


def compute_midpoints(widths: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.cumsum(widths) - widths / 2


def compute_width_entropy(widths: Float[Array, "n"]) -> Float[Array, ""]:
    return -jnp.sum(widths * jnp.log(widths))


def compute_fraction_gradient(
    *, midpoint_values: Float[Array, "n"], fraction_values: Float[Array, "n-1"]
) -> Float[Array, "n-1"]:
    """Return the gradient of the 1-Wasserstein error in each inner fraction (Yang et al. 2019)."""
    return 2 * fraction_values - midpoint_values[1:] - midpoint_values[:-1]
