"""The categorical projection."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.distributions.atoms import Atoms


def project_onto_support(target: Atoms, support: Float[Array, "n"]) -> Float[Array, "n"]:
    """Split each atom between its two neighbors on the even `support` (Bellemare et al. 2017).

    Mass outside the support goes to the nearest bound.
    """
    last = support.shape[0] - 1
    position = jnp.clip((target.values - support[0]) / (support[-1] - support[0]), 0, 1) * last
    below = jnp.minimum(position.astype(jnp.int32), last - 1)
    upper_mass = target.weights * (position - below)
    projected = jnp.zeros_like(support).at[below].add(target.weights - upper_mass)
    return projected.at[below + 1].add(upper_mass)


def compute_clipped_mass(target: Atoms, support: Float[Array, "n"]) -> Float[Array, ""]:
    """Return the mass of `target` that lies more than half an atom spacing outside `support`."""
    tolerance = (support[1] - support[0]) / 2
    outside = (target.values < support[0] - tolerance) | (target.values > support[-1] + tolerance)
    return jnp.sum(jnp.where(outside, target.weights, 0))
