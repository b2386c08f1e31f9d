"""A forecast's ensemble: one network per cross-validation fold, each correcting a prior."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ogive.config.risk import Risk
from ogive.core.spec import EnvironmentSpec
from ogive.forecasting.support import Support
from ogive.networks.forecast import ForecastOutput
from ogive.networks.heads.readout import Readout
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.layers import Rng
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import Torso

FOLD_COUNT, QUANTILE_COUNT, MAX_QUANTILES = 5, 32, 256
NETWORK_OPTIONS = NetworkOptions(
    normalize_observations=True,
    image_encoder="pooled",
    hidden_sizes=(64, 64),
    activation="relu",
    layer_norm=False,
    head_norm=False,
    smooth_actions=False,
    memory=None,
    memory_size=64,
    sequence_length=16,
    measure=Risk(),
    exponential_tail=False,
    head="quantile",
    scale_returns=True,
    num_quantiles=QUANTILE_COUNT,
    num_acting_quantiles=None,
    num_cosines=64,
    kappa=0.0,
    sum_quantiles=False,
    tail_means=True,
    num_atoms=51,
    v_min=None,
    v_max=None,
    fraction_ent_coef=0.001,
    weight_targets=True,
)
"""Independent of every preset, so that tuning an agent changes no forecast."""
CONTEXT_SIZE = 6
SNAP_INSIDE, SNAP_OUTSIDE = 0.04, 0.3
"""Values within this many spreads of a recurring extreme return are snapped to it."""
NO_STEP = -1
"""The step index that requests the return marginalized over steps."""
PRIOR_KEY = "prior"
"""The observation key of the prior quantiles, which the members correct."""

Quantiles = Float[Array, "quantiles"]
"""Quantiles at uniform levels. The outermost two are tail means."""


class EnsembleMember(eqx.Module):
    """Shifts a prior, scales it about its mean and adds residuals. Initially the identity."""

    torso: Torso
    readout: Readout

    def __init__(self, env_spec: EnvironmentSpec, quantile_count: int, rng: Rng) -> None:
        self.torso = Torso(env_spec, NETWORK_OPTIONS, rng, action_size=CONTEXT_SIZE)
        self.readout = Readout(self.torso.features, 1, 2 + quantile_count, NETWORK_OPTIONS, rng)

    def __call__(
        self, preprocessor: "ForecastPreprocessor", obs: Obs, step: Int[Array, ""]
    ) -> Quantiles:
        (out,) = self.readout(
            self.torso(preprocessor.inputs(obs), preprocessor.compute_context(obs, step))
        )
        prior = preprocessor.get_prior(obs)
        center, scale = prior.mean(), jnp.exp(jnp.clip(out[0], -8, 4))
        return_scale = preprocessor.unit
        return center + return_scale * out[1] + scale * (prior - center + return_scale * out[2:])


class ForecastPreprocessor(eqx.Module):
    """The preprocessing that the members share. It has no trainable parameters."""

    inputs: ObservationNormalizer
    last_step: Float[Array, ""]
    """The largest step index that enough episodes reached."""
    unit: Float[Array, ""]
    """The return scale: the RMS error of the priors' means."""
    pooled: Quantiles
    """The return quantiles, pooled over all steps."""

    def get_prior(self, obs: Obs) -> Quantiles:
        return obs.get(PRIOR_KEY, self.pooled)

    def compute_context(self, obs: Obs, step: Int[Array, ""]) -> Float[Array, "context"]:
        """Encode whether `step` is known, its value, and the prior's location and shape."""
        progress = 4 * step / jnp.maximum(self.last_step, 1) - 2
        timing = jnp.where(
            step <= NO_STEP, jnp.array([-1.0, 0.0]), jnp.stack([jnp.ones(()), progress])
        )
        prior, pooled_range = self.get_prior(obs), self.unit + self.pooled[-1] - self.pooled[0]
        mean, quartile = prior.mean(), prior[len(prior) // 4]
        location = jnp.clip(4 * (mean - self.pooled.mean()) / pooled_range, -10, 10)
        gaps = jnp.abs(jnp.stack([prior[0], quartile, prior[-1]]) - mean)
        return jnp.concatenate([timing, location[None], jnp.log(0.3 + gaps / self.unit)])


class Ensemble(eqx.Module):
    """The mixture of the members, which is wider than each where they disagree."""

    reader: ForecastPreprocessor
    members: tuple[EnsembleMember, ...]
    shifts: Float[Array, "2 quantiles"]
    """Each quantile's conformal shift, in spreads: without the step index, and with it."""
    least_spread: Float[Array, ""]
    narrowing: Float[Array, ""]
    """Shrinks the mixture, which is wider and more accurate than its calibrated members."""
    extremes: Float[Array, "2"]
    """The minimum and maximum return, if many episodes had exactly that value. Else ±1e30."""
    support: Support

    @staticmethod
    def make_template(
        env_spec: EnvironmentSpec, arrays: dict[str, np.ndarray], prefix: str = ""
    ) -> "Ensemble":
        """Return a template with the shapes of the `arrays` whose names start with `prefix`."""

        def make_zeros(*names: str) -> list[Array]:
            return [jnp.zeros(arrays[prefix + name].shape) for name in names]

        scales = make_zeros("reader/last_step", "reader/return_std", "reader/pooled")
        preprocessor = ForecastPreprocessor(
            ObservationNormalizer(env_spec.leaves, normalize=True), *scales
        )
        member = EnsembleMember(env_spec, len(preprocessor.pooled), np.random.default_rng(0))
        members = (member,) * FOLD_COUNT
        support = Support(
            *make_zeros(*(f"support/{x}" for x in ("min", "max", "anchors", "radius")))
        )
        shifts, min_spread, narrowing, extremes = make_zeros(
            "shifts", "least_spread", "narrowing", "extremes"
        )
        return Ensemble(preprocessor, members, shifts, min_spread, narrowing, extremes, support)

    @property
    def inputs(self) -> ObservationNormalizer:
        return self.reader.inputs

    def __call__(self, obs: Obs, step: Int[Array, ""]) -> ForecastOutput:
        """Predict the return quantiles. Outside the support, fall back to the prior."""
        preprocessor, (values, _) = self.reader, self.predict_mixture(obs, step)
        inner = jnp.clip(values, values[1], values[-2])  # outliers must not shift the others
        values -= (1 - self.narrowing) * (inner - inner.mean())
        width = compute_spread(values, 0)
        for extreme, inward_sign in zip(self.extremes, (1, -1), strict=True):
            distance = inward_sign * (values - extreme)
            is_near = (-SNAP_OUTSIDE * width <= distance) & (distance <= SNAP_INSIDE * width)
            values = jnp.where(is_near, extreme, values)
        in_support = self.support.contains_observation(preprocessor.inputs, obs)
        in_support &= step <= preprocessor.last_step
        return ForecastOutput(
            jnp.where(in_support, values, preprocessor.get_prior(obs)), in_support
        )

    def predict_mixture(self, obs: Obs, step: Int[Array, ""]) -> tuple[Quantiles, Float[Array, ""]]:
        """Return the mixture's quantiles, and the ratio of its spread to the members'."""
        shifts = jnp.where(step <= NO_STEP, self.shifts[0], self.shifts[1])
        parts = [jnp.sort(member(self.reader, obs, step)) for member in self.members]
        parts = [q + shifts * compute_spread(q, self.least_spread) for q in parts]
        values = jnp.sort(jnp.concatenate(parts)).reshape(-1, len(parts)).mean(axis=1)
        member_spread = compute_spread(sum(parts) / len(parts), self.least_spread)
        return values, (compute_spread(values, self.least_spread) / member_spread)[0]


def compute_spread(
    values: Float[Any, "*batch quantiles"], min_spread: Any
) -> Float[Any, "*batch 1"]:
    return values[..., -2:-1] - values[..., 1:2] + min_spread
