"""The interface between a learner and a head."""

from abc import abstractmethod
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import ReturnScale

Features = Float[Array, "features"]
Choice = Int[Array, ""] | int
Metrics = dict[str, Float[Array, ""]]


class HeadLoss(NamedTuple):
    """The loss, error and metrics of one sample."""

    loss: Float[Array, ""]
    error: Float[Array, ""]
    """The 1-Wasserstein distance from prediction to target, in reward units."""
    metrics: Metrics


class Head(eqx.Module):
    """Maps one sample's features to a return distribution for each of its outputs.

    Q-learning has an output for each action, and the other learners have one. Distributions and
    targets are in reward units; any scaling is internal to the head.
    """

    @abstractmethod
    def __call__(self, features: Features) -> Atoms:
        """Return the distributions, of shape `[choices, n]`. Deterministic given `features`."""

    @abstractmethod
    def compute_loss(
        self, features: Features, choice: Choice, target: Atoms, key: PRNGKeyArray
    ) -> HeadLoss:
        """Compute the loss of the distribution at index `choice` against `target`."""

    @abstractmethod
    def rescale_outputs(self, scale: ReturnScale) -> Self:
        """Return the head in the units of `scale`, with its predictions preserved."""

    def compute_bootstrap(self, features: Features, predicted: Atoms, key: PRNGKeyArray) -> Atoms:
        """Return the distributions that targets bootstrap from. `predicted` is `self(features)`."""
        return predicted

    def sample_lambda_mask(
        self, gae_lambda: Float[Array, "time 1"], shape: tuple[int, ...], key: PRNGKeyArray
    ) -> Float[Array, "..."]:
        """Sample a Bernoulli(λ) mask, which selects each value from one of two targets."""
        return jax.random.bernoulli(key, gae_lambda, shape).astype(jnp.float32)
