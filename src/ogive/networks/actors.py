"""Actor networks."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ogive.core.spec import EnvironmentSpec
from ogive.networks.action_basis import ActionBasis
from ogive.networks.action_distributions import Categorical, Gaussian, HybridDistribution
from ogive.networks.inputs import Obs
from ogive.networks.layers import Dense, HiddenLayer, Rng
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import Torso

MAX_STD = 2.0
"""A Gaussian policy's maximum standard deviation, in half-widths of the action bounds."""
SMOOTH_LOGIT_SCALE = 3.0
"""Logits that are smooth over the actions need a much larger range to select a single action."""
GAIN_RATE = 10.0
"""The basis gains' rate: unordered actions must be separated before exploration stops."""


class ActionNetwork(eqx.Module):
    """One output for each action or action component, initialized near zero."""

    torso: Torso
    hidden: HiddenLayer
    output: Dense
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        env_spec: EnvironmentSpec,
        options: NetworkOptions,
        rng: Rng,
        shape: tuple[int, ...] = (),
    ) -> None:
        self.shape, width = shape or env_spec.actions.output_shape, options.hidden_sizes[-1]
        self.torso = Torso(env_spec, options, rng, slot=1)
        noise = options.weight_noise
        self.hidden = HiddenLayer(self.torso.features, width, options.activation, rng, noise=noise)
        self.output = Dense(width, math.prod(self.shape), rng, gain=0.01, noise=noise)

    def __call__(self, inputs: Obs) -> Float[Array, "..."]:
        return self.output(self.hidden(self.torso(inputs))).reshape(self.shape)


class StochasticPolicy(eqx.Module):
    """A policy over independent categorical components, Gaussian components, or both.

    A Gaussian's mean depends on the state, and its standard deviation does not.
    """

    network: ActionNetwork
    basis: ActionBasis | None
    spread: Float[Array, "amounts"] | None
    counts: tuple[int, ...] = eqx.field(static=True)
    logits_shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, env_spec: EnvironmentSpec, options: NetworkOptions, rng: Rng) -> None:
        discrete = env_spec.actions.discrete_actions
        continuous = env_spec.actions.continuous_actions
        self.network = ActionNetwork(env_spec, options, rng)
        self.counts = tuple(discrete.counts.ravel().tolist()) if discrete else ()
        self.logits_shape = discrete.output_shape if discrete else (0,)
        self.basis = self.spread = None
        if discrete and options.smooth_actions:
            self.basis = ActionBasis((max(self.counts),), rate=GAIN_RATE)
        if continuous:
            # By default, the noise vector's expected squared norm is 1 in any dimension.
            std = options.initial_std or continuous.shape[0] ** -0.5
            logit = math.log(std / (MAX_STD - std))
            self.spread = jax.device_put(np.full(continuous.shape, logit, np.float32))

    def __call__(self, inputs: Obs, mask: Bool[Array, "*choices actions"] | None) -> Any:
        """Return the action distribution for `inputs`, restricted to `mask`."""
        outputs = self.network(inputs)
        if self.spread is None:
            return self._make_categorical(outputs, mask)
        if not self.counts:
            return Gaussian(outputs, self.log_std)
        logits, means = jnp.split(outputs, [math.prod(self.logits_shape)])
        discrete = self._make_categorical(logits.reshape(self.logits_shape), mask)
        return HybridDistribution(discrete, Gaussian(means, self.log_std))

    @property
    def log_std(self) -> Float[Array, "amounts"]:
        assert self.spread is not None
        return math.log(MAX_STD) + jax.nn.log_sigmoid(self.spread)

    def sample_noise(self, rng: Rng, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        """Sample Gumbel noise for the logits, and normal noise for the means."""
        if self.spread is None:
            return rng.gumbel(size=shape).astype(np.float32)
        noise = rng.standard_normal(shape, np.float32)
        logits = noise[..., : math.prod(self.logits_shape)]
        logits[:] = rng.gumbel(size=logits.shape)
        return noise

    def get_metrics(self) -> dict[str, Float[Array, ""]]:
        return {} if self.spread is None else {"std": jnp.mean(jnp.exp(self.log_std))}

    def _make_categorical(
        self, logits: Float[Array, "*choices actions"], mask: Bool[Array, "*choices actions"] | None
    ) -> Categorical:
        if self.basis:
            logits = SMOOTH_LOGIT_SCALE * logits @ self.basis().T
        counts = np.reshape(self.counts, (*logits.shape[:-1], 1))
        is_valid = jnp.asarray(np.arange(logits.shape[-1]) < counts)
        return Categorical.from_masked_logits(logits, is_valid if mask is None else is_valid & mask)
