"""Fits an ensemble to each step's return-to-go, with cross-validation over episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ogive.algorithms.optimizers import Optimizer
from ogive.core.spec import EnvironmentSpec
from ogive.distributions.atoms import Atoms
from ogive.distributions.losses import compute_quantile_loss, compute_tail_excess
from ogive.distributions.scale import TINY
from ogive.evaluation.outcomes import Outcomes, StepColumns
from ogive.forecasting.conformal import compute_conformal_shifts
from ogive.forecasting.network import (
    FOLD_COUNT,
    NO_STEP,
    PRIOR_KEY,
    QUANTILE_COUNT,
    Ensemble,
    EnsembleMember,
    ForecastPreprocessor,
    Quantiles,
    compute_spread,
)
from ogive.forecasting.support import compute_min_visit_count, estimate_support
from ogive.networks.compilation import disable_x64, jit
from ogive.networks.heads.regression import make_uniform_levels
from ogive.networks.inference import call_in_padded_batches
from ogive.networks.inputs import Obs, ObservationNormalizer
from ogive.networks.modules import replace_fields
from ogive.normalization.observations import Normalizer
from ogive.training.devices import get_cpu_device, move_to_cpu

BATCH_SIZE, UPDATES_PER_CALL, MAX_BYTES_PER_CALL, SAMPLE_SIZE = 128, 64, 2**26, 1024
MIN_IMPROVEMENT = 0.002
PLATEAU_DECAY = 1e-3
"""The learning rate decays on a plateau: by this factor, if the plateau lasted the whole fit."""
POLYAK_RATE = 0.03
"""A member's weights are an exponential moving average, with this step size."""
EARLY_FRACTION = 0.5
"""The fraction of samples weighted toward early steps, which are few but queried most."""
OPTIMIZER = Optimizer(5e-3, 1e-8, None, 0.0, "adam")


class TruncationBootstraps(NamedTuple):
    """The states at which returns were truncated. Each is bootstrapped from the forecast there."""

    kept: StepColumns
    of_step: Int[np.ndarray, "steps"]
    """For each step, the row of `kept` whose return `Outcomes.bootstrap_weight` discounts."""


class TrainingBatch(NamedTuple):
    obs: dict[str, Any]
    step: Int[Any, "updates batch"]
    returns: Float[Any, "updates batch"]


@dataclass
class EnsembleFitter:
    """Fits an ensemble. `data.kept` holds observations, and its returns must suit float32."""

    env_spec: EnvironmentSpec
    data: Outcomes
    seed: int
    step_known: float
    """The fraction of samples whose input includes the step index."""
    max_updates: int
    """Per member. Training stops early after a sixth of them without improvement."""
    truncations: TruncationBootstraps | None = None
    warns_of_outliers: bool = True
    """False if the observations are Ogive's own features, which a user cannot change."""

    def fit_ensemble(self, on_fold: Callable[[], None] = lambda: None) -> Ensemble:
        with jax.default_device(get_cpu_device()), disable_x64():
            return move_to_cpu(self._fit_ensemble(on_fold))

    def _fit_ensemble(self, on_fold: Callable[[], None]) -> Ensemble:
        self._rng, data = np.random.default_rng([self.seed, 6]), self.data
        preprocessor = self._preprocessor = self._make_preprocessor()
        members, fold = [], data.episode % FOLD_COUNT
        held_out = np.empty(
            (1 + bool(self.step_known), len(fold), len(preprocessor.pooled)), np.float32
        )
        returns = np.empty(len(fold))
        for index in range(FOLD_COUNT):
            rows = np.flatnonzero(fold == index)
            members.append(member := self._fit_member(np.flatnonzero(fold != index), rows))
            subset = data.select_rows(rows)
            returns[rows] = self._sample_returns(rows, self._predict_bootstraps(member))
            for values, step in zip(held_out, (NO_STEP, subset.time), strict=False):
                values[rows] = self._predict_quantiles(member, subset.kept, step)
            on_fold()
        min_spread = 0.1 * compute_spread(held_out[-1], 0).mean() + TINY
        shifts = [
            compute_conformal_shifts(
                values, compute_spread(values, min_spread)[:, 0], returns, data.episode
            )
            for values in held_out
        ]
        extremes = _find_recurring_extremes(data)
        offsets, min_spread, extremes = map(
            jnp.float32, (np.array([shifts[0], shifts[-1]]), min_spread, extremes)
        )
        support = estimate_support(preprocessor.inputs, data, self._rng)
        ensemble = Ensemble(
            preprocessor, tuple(members), offsets, min_spread, jnp.ones(()), extremes, support
        )
        sample = data.select_rows(self._rng.integers(len(fold), size=SAMPLE_SIZE))
        steps = np.where(self.step_known, sample.time, NO_STEP).astype(np.int32)
        _, width_ratio = call_in_padded_batches(
            partial(_predict_mixtures, ensemble), sample.kept, steps
        )
        # Disagreement adds as much to the mixture's variance as it takes from its error's.
        return replace_fields(
            ensemble, narrowing=jnp.float32(np.clip(width_ratio, 1, 1.3).mean() ** -2)
        )

    def _make_preprocessor(self) -> ForecastPreprocessor:
        data, inputs = self.data, ObservationNormalizer(self.env_spec.leaves, normalize=True)
        columns = {name: column[:, None] for name, column in data.kept.items()}
        normalizer = Normalizer(outliers={} if self.warns_of_outliers else None)
        _, statistics = normalizer.update_statistics(
            inputs, columns, np.ones((len(data.time), 1), bool)
        )
        inputs = replace_fields(inputs, statistics=jax.device_put(statistics))
        final_steps = np.sort(data.time[np.append(np.diff(data.episode) > 0, True)])
        last_step = final_steps[-compute_min_visit_count(data.episode)] if self.step_known else 0
        returns = self._sample_returns(
            np.arange(len(data.time)), self.truncations and self.truncations.kept[PRIOR_KEY]
        )
        prior = data.kept.get(PRIOR_KEY, np.full((1, QUANTILE_COUNT), returns.mean()))
        return_scale = np.sqrt(np.mean((returns - prior.mean(axis=1)) ** 2)) + TINY
        fine_quantiles = np.quantile(returns, np.linspace(0, 1, 64 * prior.shape[1]))
        pooled = fine_quantiles.reshape(prior.shape[1], -1).mean(axis=1)
        return ForecastPreprocessor(inputs, *map(jnp.float32, (last_step, return_scale, pooled)))

    def _fit_member(
        self, train_rows: Int[np.ndarray, "n"], val_rows: Int[np.ndarray, "m"]
    ) -> EnsembleMember:
        """Train one member on `train_rows`, with early stopping on `val_rows`."""
        data, rng = self.data, self._rng
        row_bytes = sum(column[0].nbytes for column in data.kept.values())
        update_count = min(max(MAX_BYTES_PER_CALL // (BATCH_SIZE * row_bytes), 4), UPDATES_PER_CALL)
        member = EnsembleMember(self.env_spec, len(self._preprocessor.pooled), rng)
        state = member, member, OPTIMIZER.init(member)
        sampler = self._make_index_sampler(train_rows)
        val_indices = self._make_index_sampler(val_rows)(update_count)
        best_member, best_loss, stalled_calls, lr_scale = member, np.inf, 0, np.float32(1)
        for _ in range(self.max_updates // update_count):
            bootstraps = self._predict_bootstraps(state[1])
            val_batches = self._make_batches(val_indices, bootstraps, np.random.default_rng(0))
            loss = float(_compute_validation_loss(self._preprocessor, state[1], val_batches))
            stalled_calls = 0 if loss < (1 - MIN_IMPROVEMENT) * best_loss else stalled_calls + 1
            if loss < best_loss:
                best_member, best_loss = state[1], loss
            if stalled_calls * update_count >= self.max_updates / 6:
                break
            lr_scale *= np.float32(
                PLATEAU_DECAY ** (bool(stalled_calls) * update_count / self.max_updates)
            )
            batches = self._make_batches(sampler(update_count), bootstraps, rng)
            state = _run_updates(self._preprocessor, state, batches, lr_scale)
        return best_member

    def _make_index_sampler(
        self, rows: Int[np.ndarray, "n"]
    ) -> Callable[[int], Int[np.ndarray, "k batch"]]:
        early = 1 / (1 + self.data.time[rows])
        weights = (1 - EARLY_FRACTION) / len(rows) + EARLY_FRACTION * early / early.sum()
        cdf = np.cumsum(weights)[:-1]
        return lambda count: rows[cdf.searchsorted(self._rng.random((count, BATCH_SIZE)))]

    def _make_batches(
        self, rows: np.ndarray, bootstraps: Any, rng: np.random.Generator
    ) -> TrainingBatch:
        obs = {name: column[rows] for name, column in self.data.kept.items()}
        step = np.where(rng.random(rows.shape) < self.step_known, self.data.time[rows], NO_STEP)
        returns = self._sample_returns(rows, bootstraps, rng)
        return TrainingBatch(obs, step.astype(np.int32), returns.astype(np.float32))

    def _predict_bootstraps(
        self, member: EnsembleMember
    ) -> Float[np.ndarray, "truncations quantiles"] | None:
        return self.truncations and self._predict_quantiles(member, self.truncations.kept, NO_STEP)

    def _sample_returns(self, rows: np.ndarray, bootstraps: Any, rng: Any = None) -> np.ndarray:
        if not self.truncations:
            return self.data.realised[rows]
        levels = (rng or self._rng).integers(bootstraps.shape[1], size=rows.shape)
        bootstrap = bootstraps[self.truncations.of_step[rows], levels]
        return self.data.realised[rows] + self.data.bootstrap_weight[rows] * bootstrap

    def _predict_quantiles(
        self, member: EnsembleMember, obs: StepColumns, step: Any
    ) -> Float[np.ndarray, "rows n"]:
        steps = np.broadcast_to(step, len(next(iter(obs.values())))).astype(np.int32)
        return np.sort(
            call_in_padded_batches(partial(_predict_member, member, self._preprocessor), obs, steps)
        )


def _find_recurring_extremes(data: Outcomes) -> Float[np.ndarray, "2"]:
    returns = data.realised[data.bootstrap_weight == 0]
    episode = data.episode[data.bootstrap_weight == 0]
    extremes = np.array([returns.min(initial=np.inf), returns.max(initial=-np.inf)])
    counts = np.array([len(np.unique(episode[returns == extreme])) for extreme in extremes])
    return np.where(
        counts >= max(compute_min_visit_count(data.episode), 2), extremes, [-1e30, 1e30]
    )


def _compute_loss(values: Quantiles, outcome: Float[Array, ""]) -> Float[Array, ""]:
    """Return the pinball loss of the inner `values`, plus the loss of the two tail means."""
    n = len(values)
    target = Atoms.from_samples(outcome[None])
    frozen = jax.lax.stop_gradient(values)
    gaps = jnp.stack([frozen[1] - values[0], values[-1] - frozen[-2]])
    tail_errors = gaps / n - compute_tail_excess(frozen[jnp.array([1, -2])], target)
    tail_loss = jnp.sum(tail_errors**2) / 2
    return compute_quantile_loss(values[1:-1], make_uniform_levels(n)[1:-1], target, 0) + tail_loss


def _compute_batch_loss(
    preprocessor: ForecastPreprocessor, member: EnsembleMember, batch: TrainingBatch
) -> Float[Array, ""]:
    def compute_row_loss(obs: Obs, step: Array, outcome: Array) -> Float[Array, ""]:
        return _compute_loss(
            member(preprocessor, obs, step) / preprocessor.unit, outcome / preprocessor.unit
        )

    return jnp.mean(jax.vmap(compute_row_loss)(*batch))


@jit
def _run_updates(
    preprocessor: ForecastPreprocessor,
    state: Any,
    batches: TrainingBatch,
    lr_scale: Float[Array, ""],
) -> Any:
    def update(state: Any, batch: TrainingBatch) -> tuple[Any, None]:
        member, average, opt_state = state
        gradient = jax.grad(_compute_batch_loss, argnums=1)(preprocessor, member, batch)
        member, opt_state = OPTIMIZER.step(member, opt_state, gradient, lr_scale)
        return (member, optax.incremental_update(member, average, POLYAK_RATE), opt_state), None

    return jax.lax.scan(update, state, batches)[0]


@jit
def _compute_validation_loss(
    preprocessor: ForecastPreprocessor, member: EnsembleMember, batches: TrainingBatch
) -> Float[Array, ""]:
    return jnp.mean(jax.lax.map(partial(_compute_batch_loss, preprocessor, member), batches))


_predict_member = jit(jax.vmap(EnsembleMember.__call__, (None, None, 0, 0)))
_predict_mixtures = jit(jax.vmap(Ensemble.predict_mixture, (None, 0, 0)))
