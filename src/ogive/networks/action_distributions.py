"""The action distributions that a stochastic policy outputs for one observation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ogive.distributions.imitation import compute_matching_loss, compute_smoothed_cross_entropy

MASKED_LOGIT = -1e9
"""The logit of a masked action. It is finite to keep the gradient finite."""


class Gaussian(NamedTuple):
    mean: Float[Array, "*batch n"]
    log_std: Float[Array, "*batch n"]

    def sample(self, normal_noise: Float[Array, "n"]) -> Float[Array, "n"]:
        return self.mean + jnp.exp(self.log_std) * normal_noise

    def get_greedy_action(self, bounds: Float[Array, "2 n"]) -> Float[Array, "n"]:
        """Return the mean of the samples after the environment clips them to `bounds`."""
        std, (low, high) = jnp.exp(self.log_std), bounds
        clipped = jnp.clip(self.mean, low, high)
        below, above = (
            _compute_normal_excess(jnp.abs(self.mean - bound) / std) for bound in (low, high)
        )
        return clipped + std * (below - above)

    def compute_cloning_loss(
        self, label: Float[Array, "n"], bounds: Float[Array, "2 n"]
    ) -> Float[Array, ""]:
        return compute_matching_loss(self.mean, self.get_greedy_action(bounds), label)

    def log_prob(self, action: Float[Array, "n"]) -> Float[Array, ""]:
        z_score = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(z_score**2 / 2 + self.log_std + math.log(2 * math.pi) / 2)

    def entropy(self) -> Float[Array, ""]:
        return jnp.sum(self.log_std + math.log(2 * math.pi * math.e) / 2)

    def kl_divergence(self, other: "Gaussian") -> Float[Array, ""]:
        log_ratio = self.log_std - other.log_std
        z_score = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum((jnp.expm1(2 * log_ratio) + z_score**2) / 2 - log_ratio)

    def apply_fisher(self, tangent: "Gaussian") -> "Gaussian":
        """Return the product of the Fisher information matrix and `tangent`."""
        return Gaussian(tangent.mean * jnp.exp(-2 * self.log_std), 2 * tangent.log_std)


def _compute_normal_excess(x: Float[Array, "n"]) -> Float[Array, "n"]:
    """Return E[(N - x)₊] for standard normal N and x ≥ 0. Above 5 it is below float32 precision."""
    capped = jnp.minimum(x, 5)
    tail = (1 - jax.lax.erf(capped / math.sqrt(2))) / 2
    return jnp.where(x < 5, jnp.exp(-(capped**2) / 2) / math.sqrt(2 * math.pi) - capped * tail, 0)


class SquashedGaussian(NamedTuple):
    """A Gaussian transformed by tanh."""

    gaussian: Gaussian

    def sample(self, normal_noise: Float[Array, "n"]) -> Float[Array, "n"]:
        return jnp.tanh(self.gaussian.sample(normal_noise))

    def log_prob_of_sample(self, normal_noise: Float[Array, "n"]) -> Float[Array, ""]:
        """Compute the log-density from `normal_noise`: tanh cannot be inverted near ±1."""
        magnitude = jnp.abs(self.gaussian.sample(normal_noise))
        log_jacobian = 2 * (math.log(2) - magnitude - jnp.log(1 + jnp.exp(-2 * magnitude)))
        base_log_prob = -(normal_noise**2 + math.log(2 * math.pi)) / 2
        return jnp.sum(base_log_prob - self.gaussian.log_std - log_jacobian)


class Categorical(NamedTuple):
    """One discrete action component or, with leading axes, several independent ones."""

    log_probs: Float[Array, "*choices n"]

    @staticmethod
    def from_masked_logits(
        logits: Float[Array, "*choices n"], mask: Bool[Array, "..."]
    ) -> "Categorical":
        return Categorical(jax.nn.log_softmax(jnp.where(mask, logits, MASKED_LOGIT)))

    def sample(self, gumbel_noise: Float[Array, "*choices n"]) -> Int[Array, "*choices"]:
        return jnp.argmax(self.log_probs + gumbel_noise, axis=-1)

    def compute_cloning_loss(
        self, label: Int[Array, "*choices"], bounds: None = None
    ) -> Float[Array, ""]:
        is_legal = self.log_probs > MASKED_LOGIT / 2
        return compute_smoothed_cross_entropy(self.log_probs, is_legal, label)

    def log_prob(self, action: Int[Array, "*choices"]) -> Float[Array, ""]:
        return jnp.sum(jax.nn.one_hot(action, self.log_probs.shape[-1]) * self.log_probs)

    def entropy(self) -> Float[Array, ""]:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs)

    def kl_divergence(self, other: "Categorical") -> Float[Array, ""]:
        return jnp.sum(jnp.exp(self.log_probs) * (self.log_probs - other.log_probs))

    def apply_fisher(self, tangent: "Categorical") -> "Categorical":
        return Categorical(jnp.exp(self.log_probs) * tangent.log_probs)


class HybridDistribution(NamedTuple):
    """Independent discrete and continuous components. An action holds the discrete ones first."""

    choices: Categorical
    amounts: Gaussian

    def sample(self, noise: Float[Array, "outputs"]) -> Float[Array, "n"]:
        gumbel, normal = jnp.split(noise, [self.choices.log_probs.size])
        discrete = self.choices.sample(gumbel.reshape(self.choices.log_probs.shape))
        return jnp.concatenate([discrete.astype(jnp.float32), self.amounts.sample(normal)])

    def get_greedy_action(self, bounds: Float[Array, "2 amounts"]) -> Float[Array, "n"]:
        discrete = jnp.argmax(self.choices.log_probs, axis=-1).astype(jnp.float32)
        return jnp.concatenate([discrete, self.amounts.get_greedy_action(bounds)])

    def compute_cloning_loss(
        self, label: Float[Array, "n"], bounds: Float[Array, "2 amounts"]
    ) -> Float[Array, ""]:
        discrete, continuous = jnp.split(label, [len(self.choices.log_probs)])
        discrete_loss = self.choices.compute_cloning_loss(discrete.astype(jnp.int32))
        return discrete_loss + self.amounts.compute_cloning_loss(continuous, bounds)

    def log_prob(self, action: Float[Array, "n"]) -> Float[Array, ""]:
        discrete, continuous = jnp.split(action, [len(self.choices.log_probs)])
        return self.choices.log_prob(discrete.astype(jnp.int32)) + self.amounts.log_prob(continuous)

    def entropy(self) -> Float[Array, ""]:
        return self.choices.entropy() + self.amounts.entropy()

    def kl_divergence(self, other: "HybridDistribution") -> Float[Array, ""]:
        return self.choices.kl_divergence(other.choices) + self.amounts.kl_divergence(other.amounts)

    def apply_fisher(self, tangent: "HybridDistribution") -> "HybridDistribution":
        return HybridDistribution(
            self.choices.apply_fisher(tangent.choices), self.amounts.apply_fisher(tangent.amounts)
        )
