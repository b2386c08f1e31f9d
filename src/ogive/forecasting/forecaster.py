"""A forecast's state and its serialization. `Forecast` is the public wrapper."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ogive.checkpoints.arrays import flatten_pytree, restore_pytree
from ogive.config.env_kwargs import deserialize_kwargs, serialize_kwargs
from ogive.core.observations import Observations
from ogive.core.spec import EnvironmentSpec
from ogive.environments.options import EnvOptions, ReturnOptions
from ogive.environments.rollout import TimeStep
from ogive.evaluation.estimates import Clusters
from ogive.evaluation.evaluate import Runner
from ogive.evaluation.outcomes import Outcomes, collect_outcomes
from ogive.evaluation.predicted_distributions import ModelError
from ogive.evaluation.repeats import RepeatDetector
from ogive.forecasting.fitting import EnsembleFitter
from ogive.forecasting.network import FOLD_COUNT, Ensemble
from ogive.logging.progress import show_progress
from ogive.networks.compilation import disable_x64, jit
from ogive.networks.inference import call_in_padded_batches
from ogive.training.devices import get_cpu_device, move_to_cpu

EXAMPLE_COUNT = 32
STEP_KNOWN_FRACTION, MAX_UPDATES = 0.75, 8000
PLAIN_FIELDS = (
    *("gamma", "deterministic", "totals", "examples"),
    *("refits", "coverage", "distinct_episodes"),
)
"""The fields of `Forecaster` that are saved unchanged, under their own names."""


@dataclass(frozen=True)
class Forecaster:
    model: Ensemble
    env_spec: EnvironmentSpec
    options: EnvOptions
    """The options that the environment was created with."""
    gamma: float
    deterministic: bool | None
    """The `deterministic` argument of the rollouts."""
    return_offset: float
    """The offset that is added to the model's returns."""
    totals: Float[np.ndarray, "episodes"]
    examples: Observations
    """A sample of the training observations, for verifying an export."""
    refits: Float[np.ndarray, "refits n"] | None = None
    """From logs: the initial state's quantiles in each bootstrap replicate, if any were needed."""
    coverage: float | None = None
    distinct_episodes: int | None = None
    """From a simulator: the number of episodes, excluding duplicates."""
    model_error: ModelError | None = None

    @staticmethod
    def from_outcomes(
        data: Outcomes,
        env_spec: EnvironmentSpec,
        seed: int,
        options: EnvOptions,
        gamma: float,
        deterministic: bool | None,
    ) -> "Forecaster":
        offset, totals = float(data.realised.mean()), data.realised[data.time == 0]
        precise = env_spec.update_from_observations(data.kept).precise
        env_spec = replace(env_spec, masked=False, precise=precise, raw_actions=False)
        centered = data._replace(realised=data.realised - offset)
        fitter = EnsembleFitter(env_spec, centered, seed, STEP_KNOWN_FRACTION, MAX_UPDATES)
        with show_progress("Folds", 0, FOLD_COUNT, plain=False) as display:
            model = fitter.fit_ensemble(lambda: display.advance(1))
        example_rows = np.linspace(0, len(data.time) - 1, EXAMPLE_COUNT, dtype=int)
        examples = data.select_rows(example_rows).kept
        return Forecaster(model, env_spec, options, gamma, deterministic, offset, totals, examples)

    @property
    def added_leaves(self) -> dict[str, dict[str, float]]:
        """The bounds of each state augmentation: infinite, since the true ones are not stored."""
        return {name: {"low": -np.inf, "high": np.inf} for name in self.env_spec.augmentations}

    def predict_returns(
        self, obs: Observations, step: Int[np.ndarray, "batch"]
    ) -> tuple[Float[np.ndarray, "batch n"], Bool[np.ndarray, "batch"]]:
        """Return equally weighted returns in ascending order, and the in-support mask of `obs`."""
        input_keys = {
            name for leaf in self.env_spec.leaves for name in (leaf.name, leaf.remainder_key)
        }
        obs = {name: obs[name] for name in obs.keys() & input_keys}
        call = partial(_predict_batch, self.model)
        values, in_support = call_in_padded_batches(call, obs, step.astype(np.int32))
        return np.asarray(values).astype(float) + self.return_offset, np.asarray(in_support)

    def to_tree(self) -> dict[str, Any]:
        options = self.options
        simulator = {"env": options.env, "env_kwargs": serialize_kwargs(options.env_kwargs)}
        return {
            "forecast": {
                "model": flatten_pytree(self.model),
                "interface": self.env_spec.to_json(),
                "simulator": simulator | {"sticky_actions": options.sticky_actions},
                "return_origin": self.return_offset,
                **{name: getattr(self, name) for name in PLAIN_FIELDS},
                "model_error": self.model_error and self.model_error._asdict(),
            }
        }

    @staticmethod
    def from_tree(tree: dict[str, Any]) -> "Forecaster":
        saved = tree["forecast"]
        env_spec, arrays = EnvironmentSpec.from_json(saved["interface"]), saved["model"]
        with jax.default_device(get_cpu_device()), disable_x64():
            model = Ensemble.make_template(env_spec, arrays)
        return Forecaster(
            restore_pytree(move_to_cpu(model), arrays),
            env_spec,
            EnvOptions(**deserialize_kwargs(saved["simulator"])),
            return_offset=saved["return_origin"],
            model_error=saved["model_error"] and ModelError(**saved["model_error"]),
            **{name: saved.get(name) for name in PLAIN_FIELDS},
        )


def collect_observed_outcomes(
    runner: Runner, gamma: float, on_ended: Callable[[int], None]
) -> tuple[Outcomes, Clusters]:
    """Return each step's observation and return-to-go, and the clusters of duplicate episodes."""

    def extract_observations(time_step: TimeStep) -> Observations:
        on_ended(int(time_step.step.ended[time_step.rows].sum()))
        obs = time_step.obs
        columns = {leaf.name: obs[leaf.name] for leaf in runner.env_spec.leaves}
        for leaf in runner.env_spec.observations.leaves:
            if (leaf.kind, leaf.dtype) == ("vector", "float32"):
                columns[leaf.remainder_key] = obs.get(leaf.remainder_key, 0 * obs[leaf.name])
        return columns

    detector = RepeatDetector(runner)
    data = collect_outcomes(
        detector, ReturnOptions(gamma, clip_rewards=False), extract_observations
    )
    required_keys = {leaf.name for leaf in runner.env_spec.leaves}
    columns = {k: v for k, v in data.kept.items() if k in required_keys or v.any()}
    return data._replace(kept=columns), detector.find_clusters()


_predict_batch = jit(jax.vmap(Ensemble.__call__, (None, 0, 0)))
