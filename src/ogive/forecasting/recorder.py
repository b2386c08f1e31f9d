"""Records the frozen policy's rollouts at the end of training, and fits a forecast to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from ogive.actors.actor import RolloutResult
from ogive.config.values import MAX_ENVS
from ogive.core.observations import Observations, concatenate_batches, get_batch_size
from ogive.evaluation.outcomes import MAX_STORED_STEPS, StepColumns
from ogive.forecasting.correction import (
    SUMMARY_KEY,
    CriticCorrection,
    make_summary_spec,
    summarize_observation,
)
from ogive.forecasting.fitting import EnsembleFitter
from ogive.forecasting.network import FOLD_COUNT
from ogive.forecasting.recorded_steps import (
    RECORD_PARTS,
    STEP_COLUMNS,
    compute_decorrelation_span,
    compute_outcomes,
)
from ogive.networks.compilation import jit
from ogive.networks.inference import call_in_padded_batches
from ogive.networks.models import Model
from ogive.replay.n_step import Transform
from ogive.training.devices import move_to_cpu
from ogive.training.forecast_phase import ForecastRecorder

MIN_STEPS = 256
STEPS_PER_UPDATE, UPDATE_COUNT_RANGE = 16, (1280, 6400)
"""The fit's update count is proportional to the recorded steps, clipped to this range."""


@dataclass
class CorrectionRecorder(ForecastRecorder):
    gamma: float
    seed: int
    streams: int
    quantiles: int

    def __post_init__(self) -> None:
        self._parts: dict[str, list[StepColumns]] = {}
        self.restore_state(None)

    def is_worthwhile(self, steps_left: int, episode_lengths: Sequence[int]) -> bool:
        length = min(fmean(episode_lengths or [math.inf]), compute_decorrelation_span(self.gamma))
        episodes = self.streams * (steps_left / self.streams // length)
        return self.begun_at is not None or (steps_left >= MIN_STEPS and episodes >= 2 * FOLD_COUNT)

    def start_recording(self, steps: int, steps_left: int) -> None:
        if self.begun_at is None:
            self.begun_at, self._keep_probability = steps, MAX_STORED_STEPS / steps_left

    def add_rollout(self, model: Model, collected: RolloutResult) -> bool:
        assert self.begun_at is not None
        if collected.asked_at < self.begun_at:
            return False
        trajectory, ended, actor = collected.trajectory, collected.ended, str(collected.actor)
        valid, first = trajectory.valid, trajectory.first
        running = self._in_progress[actor]["going"] if actor in self._in_progress else ~first[0]
        if running.shape != first[0].shape or (running & first[0]).any():  # the actor restarted
            self._truncate_episodes(model, actor)
        uniform = np.random.default_rng([self.seed, 7, collected.asked_at]).random(valid.shape)
        is_sampled = valid & (first | (uniform < self._keep_probability))
        truncated = valid & ended & ~trajectory.terminated
        final_indices = self._final_count + truncated.cumsum().reshape(truncated.shape) - 1
        final = np.where(truncated, final_indices, -1)
        stream = np.broadcast_to(
            collected.actor * MAX_ENVS + np.arange(len(first[0])), truncated.shape
        )
        columns = stream, trajectory.reward, trajectory.terminated, ended, is_sampled, final
        new_parts = {
            "steps": {name: x[valid] for name, x in zip(STEP_COLUMNS, columns, strict=True)}
        }
        for part, obs, rows in (
            ("kept", trajectory.obs, is_sampled),
            ("finals", trajectory.next_obs, truncated),
        ):
            if rows.any():
                new_parts[part] = self._summarize_observations(model, _select_rows(obs, rows))
        # Append last, so that an interrupt leaves the parts consistent.
        for part, added in new_parts.items():
            self._parts[part].append(added)
        self._final_count += int(truncated.sum())
        self._in_progress[actor] = {
            "obs": _select_rows(trajectory.next_obs, -1),
            "going": (valid & ~ended)[-1],
        }
        return True

    def fit_forecast(self, model: Model, rewards: Transform) -> CriticCorrection | None:
        for actor in list(self._in_progress):
            self._truncate_episodes(model, actor)
        parts = {
            name: concatenate_batches(chunks) for name, chunks in self._parts.items() if chunks
        }
        steps, forecast = parts["steps"], None
        steps["reward"] = rewards(steps["reward"], steps["terminated"])
        data, truncations, episodes = compute_outcomes(parts, self.gamma)
        if episodes >= FOLD_COUNT:
            env_spec = make_summary_spec(data.kept[SUMMARY_KEY].shape[1])
            update_count = int(np.clip(len(data.time) / STEPS_PER_UPDATE, *UPDATE_COUNT_RANGE))
            ensemble = EnsembleFitter(
                env_spec, data, self.seed, 0, update_count, truncations, warns_of_outliers=False
            ).fit_ensemble()
            forecast = move_to_cpu(CriticCorrection(jnp.int32(episodes), ensemble))
        self.restore_state({"begun_at": self.begun_at})
        return forecast

    def get_state(self) -> dict[str, Any] | None:
        if self.begun_at is None:
            return None
        self._parts = {
            name: chunks and [concatenate_batches(chunks)] for name, chunks in self._parts.items()
        }
        parts = {name: chunks[0] for name, chunks in self._parts.items() if chunks}
        progress = {"begun_at": self.begun_at, "share_kept": self._keep_probability}
        return progress | parts | {"open": dict(self._in_progress)}

    def restore_state(self, state: dict[str, Any] | None) -> None:
        state = state or {}
        self.begun_at, self._keep_probability = state.get("begun_at"), state.get("share_kept", 1.0)
        self._in_progress: dict[str, dict[str, Any]] = dict(state.get("open", {}))
        """Per actor: the latest observations, and the mask of episodes that are still running."""
        self._parts = {name: [state[name]] if name in state else [] for name in RECORD_PARTS}
        self._final_count = sum(map(get_batch_size, self._parts["finals"]))

    def _truncate_episodes(self, model: Model, actor: str) -> None:
        """Truncate the running episodes of `actor` at their latest step, as a time limit does."""
        steps = concatenate_batches(self._parts["steps"])
        summaries = self._summarize_observations(model, self._in_progress[actor]["obs"])
        for env in np.flatnonzero(self._in_progress.pop(actor)["going"]):
            last = np.flatnonzero(steps["stream"] == int(actor) * MAX_ENVS + env)[-1]
            steps["final"][last] = self._final_count + env
        self._parts["steps"] = [steps]
        self._parts["finals"].append(summaries)
        self._final_count += get_batch_size(summaries)

    def _summarize_observations(self, model: Model, obs: Observations) -> StepColumns:
        call = partial(_summarize_batch, model, self.quantiles)
        return jax.device_get(call_in_padded_batches(call, obs, None))


def _select_rows(obs: Observations, rows: Bool[np.ndarray, "time envs"] | int) -> Observations:
    return {name: column[rows] for name, column in obs.items()}


_summarize_batch = jit(
    lambda model, n, obs, _: jax.vmap(lambda row: summarize_observation(model, row, n))(obs),
    static_argnums=1,
)
