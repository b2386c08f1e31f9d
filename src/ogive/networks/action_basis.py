"""Generalization across discrete actions: adjacent indices, or similar joint actions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ogive.networks.joint_actions import enumerate_joint_actions

CUTOFF_FREQUENCY, ROLLOFF_EXPONENT, MIN_GAIN = 3, 3, 2e-3
"""With `smooth`, a cosine's initial gain decays from 1 with frequency, steeply past the cutoff."""
MAX_INTERACTIONS, INTERACTION_GAIN = 256, 0.5
"""Limit on interaction terms, and the factor on a term's gain for each additional component."""


class ActionBasis(eqx.Module):
    """A cosine basis over the action index, with learned gains. The first term is the constant 1.

    A network that outputs the coefficients generalizes from an action to its neighbors. If
    `smooth`, high frequencies start with low gain, so they fit no noise until the data need them.
    With several components, a term is a product of one cosine each, as in a factorial design.
    """

    log_gains: Float[Array, "terms"]
    """Relative to the initial gains."""
    counts: tuple[int, ...] = eqx.field(static=True)
    smooth: bool = eqx.field(static=True)
    rate: float = eqx.field(static=True)
    """The gains' learning rate, as a multiple of the weights'."""

    def __init__(self, counts: tuple[int, ...], *, smooth: bool = True, rate: float = 1.0) -> None:
        self.counts, self.smooth, self.rate = counts, smooth, rate
        self.log_gains = jax.device_put(np.zeros(len(self._select_frequencies()), np.float32))

    def __call__(self) -> Float[Array, "actions terms"]:
        frequencies, actions = self._select_frequencies(), enumerate_joint_actions(self.counts)
        cosines = np.ones((len(actions), len(frequencies)), np.float32)
        for action, frequency, count in zip(actions.T, frequencies.T, self.counts, strict=True):
            cosines *= np.cos(np.pi * np.outer(action + 0.5, frequency) / count)
        decay = (1 + (frequencies / CUTOFF_FREQUENCY) ** 2) ** -(ROLLOFF_EXPONENT * self.smooth)
        degree = np.count_nonzero(frequencies, axis=1)
        initial = np.maximum(decay.prod(axis=1) * INTERACTION_GAIN ** (degree - 1), MIN_GAIN)
        log_gains = jnp.minimum(np.log(initial) + self.rate * self.log_gains, 0) * (degree > 0)
        return jnp.exp(log_gains)[None, :] * cosines

    def _select_frequencies(self) -> Int[np.ndarray, "terms choices"]:
        """Return all main effects, and the lowest-order, lowest-frequency interactions."""
        candidates = enumerate_joint_actions(self.counts)
        degree = np.count_nonzero(candidates, axis=1)
        order = np.lexsort((candidates.sum(axis=1), degree))
        return candidates[order[: np.sum(degree <= 1) + MAX_INTERACTIONS]]
