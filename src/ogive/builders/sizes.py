"""Rejects sizes that are each within their limit, but together need too much memory."""

import math
from typing import Any

import numpy as np

from ogive.config.values import MAX_WEIGHTS
from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.networks.options import NetworkOptions
from ogive.processes.memory import get_available_bytes, record_memory_requirement

FLOAT_BYTES = 4
BACKWARD_PASS_FACTOR = 4
"""A gradient step holds about this many times the activations of a forward pass."""


class WeightCountingGenerator(np.random.Generator):
    """Counts weights during initialization, and raises before a layer exceeds `MAX_WEIGHTS`."""

    def __init__(self, seed: int) -> None:
        super().__init__(np.random.PCG64([seed, 0]))
        self._weight_count = 0

    def standard_normal(self, size: Any, dtype: Any) -> Any:
        self._weight_count += int(np.prod(size))
        if self._weight_count > MAX_WEIGHTS:
            outputs, inputs = np.resize(size, 2)
            raise OgiveError(
                f"The networks exceed the limit of {MAX_WEIGHTS:,} weights, at a layer from "
                f"{inputs:,} to {outputs:,} values. Lower hidden_sizes, or use a smaller space of "
                "observations or actions."
            )
        return super().standard_normal(size, dtype)


class IterationMemory:
    """Estimates the peak memory of one iteration. Counts are of float32 values."""

    def __init__(self, env_spec: EnvironmentSpec, network: NetworkOptions) -> None:
        leaves, head = env_spec.leaves, network.head
        self.stored = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        self._atoms_setting = "num_atoms" if head == "categorical" else "num_quantiles"
        self.atoms = 1 if head == "scalar" else getattr(network, self._atoms_setting)
        *torso, last = network.hidden_sizes
        if head in ("implicit", "fqf"):  # each level has its own embedding and last layer
            last = self.atoms * (last + sum(torso[-1:]))
        self.forwards = sum(leaf.features for leaf in leaves) + sum(torso) + last + self.atoms

    def compute_step_bytes(self, per_step: int) -> int:
        """Return the bytes per step. Observations are held raw, and as `obs` and `next_obs`."""
        return 3 * self.stored + FLOAT_BYTES * per_step

    def check_available(
        self, steps: int, per_step: int, batch_size: int, per_sample: int, steps_setting: str
    ) -> None:
        rollout_bytes = steps * self.compute_step_bytes(per_step)
        update_bytes = (
            FLOAT_BYTES * batch_size * (per_sample + BACKWARD_PASS_FACTOR * self.forwards)
        )
        record_memory_requirement(required_bytes := rollout_bytes + update_bytes)
        if required_bytes > (available := get_available_bytes()):
            hint = f"{steps_setting} or num_envs" if rollout_bytes > update_bytes else "batch_size"
            hint += f", or {self._atoms_setting}" * (self.atoms > 1)
            raise OgiveError(
                f"Iterations of {steps:,} steps and batches of {batch_size:,} need about "
                f"{required_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of memory is "
                f"available. Lower {hint}."
            )
