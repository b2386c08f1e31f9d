"""An agent's forecast: an ensemble that corrects the critic's return distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Shaped

from ogive.checkpoints.arrays import restore_pytree
from ogive.core.spec import EnvironmentSpec
from ogive.distributions.atoms import Atoms, compute_mass_below
from ogive.distributions.interpolation import compute_slice_means
from ogive.forecasting.network import NO_STEP, PRIOR_KEY, Ensemble
from ogive.networks.compilation import disable_x64
from ogive.networks.forecast import ForecastOutput, PolicyForecast
from ogive.networks.inputs import Obs
from ogive.networks.models import Model
from ogive.training.devices import get_cpu_device, move_to_cpu

SUMMARY_KEY = "observation"
MAX_FEATURES = 128


class CriticCorrection(PolicyForecast):
    ensemble: Ensemble

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray]) -> "CriticCorrection":
        env_spec = make_summary_spec(
            len(arrays[f"ensemble/reader/observations/{SUMMARY_KEY}/mean"])
        )
        with jax.default_device(get_cpu_device()), disable_x64():
            template = CriticCorrection(
                jnp.int32(0), Ensemble.make_template(env_spec, arrays, "ensemble/")
            )
        return restore_pytree(move_to_cpu(template), arrays)

    def __call__(self, model: Any, obs: Obs) -> ForecastOutput:
        summary_obs = summarize_observation(model, obs, len(self.ensemble.reader.pooled))
        return self.ensemble(summary_obs, jnp.int32(NO_STEP))

    def predict_action_returns(self, model: Any, obs: Obs, action: Shaped[Array, "..."]) -> Atoms:
        shift = self(model, obs).values.mean() - model.predict_returns(obs, None).mean()
        values, weights = model.predict_returns(obs, action)
        return Atoms(values + shift, weights)


def summarize_observation(model: Model, obs: Obs, quantile_count: int) -> Obs:
    """Return the ensemble's input for `obs`: a short feature vector and the critic's quantiles."""
    z, leaves = model.predict_returns(obs, None), model.inputs.leaves
    prior = compute_slice_means(*z, compute_mass_below(z), quantile_count)
    sizes = [np.inf if leaf.kind == "image" else leaf.features for leaf in leaves]
    if sum(sizes) <= MAX_FEATURES and not model.recurrent_torsos:
        features = jnp.concatenate([model.inputs(obs)[leaf.name].ravel() for leaf in leaves])
    elif len(features := model.compute_features(obs)) > MAX_FEATURES:
        projection = np.random.default_rng(0).standard_normal((len(features), MAX_FEATURES), "f4")
        features = features @ (projection / len(features) ** 0.5)
    return {SUMMARY_KEY: features, PRIOR_KEY: prior}


def make_summary_spec(size: int) -> EnvironmentSpec:
    return EnvironmentSpec(Box(-np.inf, np.inf, (size,)), Box(-1, 1))
