"""Compiled, batched inference on a model, with NumPy inputs and outputs."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped

from ogive.core.observations import CARRY, Observations, get_batch_size
from ogive.distributions.atoms import Atoms
from ogive.environments.augmentations import AugmentationTracker
from ogive.environments.base import Step
from ogive.environments.registry import deserialize_with_registry, serialize_with_registry
from ogive.networks.compilation import is_forked, jit
from ogive.networks.forecast import ForecastOutput
from ogive.networks.inputs import Obs
from ogive.networks.models import Model
from ogive.networks.policy import PolicyStep
from ogive.networks.weight_noise import apply_weight_noise
from ogive.processes.process import ObjectProcess

BATCH_SIZES = (1, 4, 16, 64, 256)


class Inference:
    """Flattens the model once: flattening at every step costs more than a small network does.

    A policy's carry is stored in the observations, so any buffer of observations stores it too.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._offset = model.objective.return_offset
        self._carry = model.init_carry()
        self._compiled_calls: dict[str, Callable[..., Any]] = {}

    def augment_initial_obs(
        self, obs: Observations, trackers: list[AugmentationTracker]
    ) -> Observations:
        """Return the initial `obs` of episodes, with an initial carry and the augmentations."""
        return reduce(
            lambda obs, tracker: tracker.augment_initial_obs(obs), trackers, self.attach_carry(obs)
        )

    def attach_carry(
        self, obs: Observations, carry: Any = None, first: Any = False
    ) -> Observations:
        """Return `obs` with `carry`, or with the initial carry where `first` or if it is None."""
        if self._carry is None:
            return obs
        shape = (get_batch_size(obs), len(self._carry))
        carry = self._carry if carry is None else carry
        carry = np.where(np.reshape(first, (-1, 1)), self._carry, carry)
        return obs | {CARRY: np.broadcast_to(carry, shape).astype(np.float32)}

    def step(
        self,
        obs: Observations,
        noise: Float[Any, "batch ..."],
        weight_noise: Float[np.ndarray, "batch size"] | None = None,
    ) -> PolicyStep:
        action, carry, extras = self.call("step", obs, noise, weight_noise)
        carry = None if carry is None else np.asarray(carry)
        return PolicyStep(np.asarray(action), carry, extras and jax.device_get(extras))

    def augment_step(
        self, obs: Observations, output: PolicyStep, step: Step, trackers: list[AugmentationTracker]
    ) -> Step:
        """Return the environment's `step`, with the carry and augmentations in its observations."""
        step = (
            step if output.carry is None else step.add_carried_key(CARRY, output.carry, self._carry)
        )
        for tracker in trackers:
            step = tracker.augment_step(obs, step)
        return step

    def predict_returns(
        self, obs: Observations, action: Shaped[np.ndarray, "batch ..."] | None = None
    ) -> tuple[Float[np.ndarray, "batch n"], Float[np.ndarray, "batch n"]]:
        """Return the critic's atoms. Given an `action`, any forecast corrects their mean."""
        values, weights = self.call("returns", obs, action)
        return np.asarray(values).astype(float) + self._offset, np.asarray(weights)

    def predict_forecast(self, obs: Observations, _: None = None) -> ForecastOutput:
        values, in_support = self.call("forecast", obs)
        return ForecastOutput(
            np.asarray(values).astype(float) + self._offset, np.asarray(in_support)
        )

    def call(self, method: str, *batches: Any) -> Any:
        if is_forked():
            return _get_fork_proxy(os.getpid()).call(self.model, method, batches)
        if method not in self._compiled_calls:
            model = self.model.prune_for_acting() if method == "step" else self.model
            leaves, structure = jax.tree.flatten(model)
            self._compiled_calls[method] = partial(_compile_methods(structure)[method], leaves)
        return self._compiled_calls[method](*batches)


def call_in_padded_batches[T](
    call: Callable[[Observations, Any], T], obs: Observations, extra_batch: np.ndarray | None
) -> T:
    """Split and pad `obs` to `BATCH_SIZES`, since each batch size needs its own compilation."""
    row_count = get_batch_size(obs)
    if not row_count or row_count in BATCH_SIZES:
        return call(obs, extra_batch)
    size, outputs = next((each for each in BATCH_SIZES if each > row_count), BATCH_SIZES[-1]), []
    for start in range(0, row_count, size):
        index = np.minimum(np.arange(start, start + size), row_count - 1)
        chunk = {name: column[index] for name, column in obs.items()}
        outputs.append(call(chunk, None if extra_batch is None else extra_batch[index]))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:row_count], *outputs)


def step_with_weight_noise(model: Model, obs: Obs, noise: Any, weight_noise: Any) -> PolicyStep:
    """Take one traced policy step for one environment, with any `weight_noise` applied."""
    model = model if weight_noise is None else apply_weight_noise(model, weight_noise)
    return model.step(obs.get(CARRY), obs, noise)


@lru_cache(maxsize=64)
def _compile_methods(structure: Any) -> dict[str, Any]:
    def step(leaves: list[jax.Array], obs: Obs, noise: Any, weight_noise: Any) -> tuple[Any, ...]:
        return tuple(
            step_with_weight_noise(jax.tree.unflatten(structure, leaves), obs, noise, weight_noise)
        )

    def predict_returns(leaves: list[jax.Array], obs: Obs, action: Any) -> Atoms:
        model = jax.tree.unflatten(structure, leaves)
        if model.forecast is None or action is None:
            return model.predict_returns(obs, action)
        return model.forecast.predict_action_returns(model, obs, action)

    def predict_forecast(leaves: list[jax.Array], obs: Obs) -> ForecastOutput:
        model = jax.tree.unflatten(structure, leaves)
        return model.forecast(model, obs)

    return {
        "step": jit(jax.vmap(step, (None, 0, 0, 0))),
        "returns": jit(jax.vmap(predict_returns, (None, 0, 0))),
        "forecast": jit(jax.vmap(predict_forecast, (None, 0))),
    }


class _ForkProxy:
    """Runs the calls of a forked process, such as a `multiprocessing` worker, in a spawned one."""

    def __init__(self) -> None:
        self._process, self._lock = ObjectProcess(_InferenceServer), threading.Lock()
        self._sent: Model | None = None

    def call(self, model: Model, method: str, batches: tuple[Any, ...]) -> Any:
        with self._lock:
            payload = (
                None
                if model is self._sent
                else (sys.path, serialize_with_registry(jax.device_get(model)))
            )
            self._process.send_request("call", payload, method, batches)
            self._sent = model
            return self._process.receive_response()


class _InferenceServer:
    def call(self, payload: Any, method: str, batches: tuple[Any, ...]) -> Any:
        if payload:
            self._inference = Inference(jax.device_put(*deserialize_with_registry(*payload)))
        return jax.device_get(self._inference.call(method, *batches))


@cache
def _get_fork_proxy(pid: int) -> _ForkProxy:
    return _ForkProxy()
