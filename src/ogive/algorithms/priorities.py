"""Prioritized learning: each sample's loss weight depends on its expected error."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.distributions.atoms import Atoms, Scalar


class LearningPriority(eqx.Module):
    """q ∝ (expected error + ε)^-η, which reduces the weight of samples with noisy returns.

    It depends on the prediction and never on the outcome. All outcomes of one state and action
    therefore have equal weight, which leaves their distribution unbiased.
    """

    eta: Scalar
    epsilon: Scalar
    cap: Scalar

    def __call__(self, predicted: Atoms, return_scale: Scalar) -> Float[Array, "batch"]:
        """Return each sample's weight, normalized to a mean of 1 and then clipped at `cap`."""
        distances = jnp.abs(predicted.values - predicted.mean()[:, None])
        expected_error = jnp.sum(predicted.weights * distances, axis=1) / return_scale
        weights = jax.nn.softmax(-self.eta * jnp.log(expected_error + self.epsilon))
        return jax.lax.stop_gradient(jnp.minimum(len(weights) * weights, self.cap))


def compute_effective_sample_size(weights: Float[Array, "batch"]) -> Float[Array, ""]:
    """Return Kish's effective sample size of `weights`."""
    return jnp.sum(weights) ** 2 / jnp.maximum(jnp.sum(weights**2), 1e-30)
