"""The long trace's weight follows the bias that it corrects, and not its noise."""

import jax
import numpy as np
import pytest
from toy_tasks import make_small_agent

from ogive.algorithms.policy_batch import PolicyBatch
from ogive.algorithms.trace_shrinkage import TraceShrinkage


@pytest.mark.parametrize(("bias", "low", "high"), [(0, 0, 0.35), (0.5, 0.9, 1)])
def test_weight_is_high_only_if_correction_depends_on_action(bias, low, high):
    model, rng = make_small_agent("dppo")._state.predictor.model, np.random.default_rng(0)
    shrinkage, weights = TraceShrinkage.make_empty(model.actor), []
    for _ in range(200):
        obs, action = rng.normal(size=(256, 2)).astype("f"), rng.integers(2, size=256, dtype="i4")
        correction = np.float32(1e6 * (rng.normal(size=256) + bias * action))
        steps = PolicyBatch({"observation": obs}, action, correction, np.ones(256, "f"))
        shrinkage, weight = add_rollout(shrinkage, model, steps)
        weights.append(weight)
    assert weights[0] >= 0.89
    assert low <= np.mean(weights[50:]) <= high


@jax.jit
def add_rollout(shrinkage, model, steps):
    shrinkage = shrinkage.add_rollout(model, steps)
    return shrinkage, shrinkage.long_trace_weight
