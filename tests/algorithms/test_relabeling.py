"""Budget relabeling of replayed transitions."""

import dataclasses

import jax
import numpy as np
import pytest
from gymnasium import spaces
from parts import make_model

from ogive.algorithms.relabeling import relabel_budgets
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Batch


def test_relabeled_budgets_follow_reward_even_if_stored_budget_was_clipped():
    overrides = {"risk": "cvar:0.16", "risk_scope": "episode", "gamma": 0.5, "hidden_sizes": (4,)}
    env_spec = EnvironmentSpec(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    model = make_model(
        dataclasses.replace(env_spec, augmentations=("budget",)),
        resolve_settings("qrdqn", overrides),
    )
    ones = np.ones((2, 2000, 1), np.float32)
    before, after = ({"observation": ones, "budget": budget * ones} for budget in (100, 120))
    batch = Batch(before, None, 3 * ones, 0.5 * ones[..., 0], after, None, {})
    relabeled = jax.jit(relabel_budgets)(batch, model, np.float32(8), jax.random.key(0))
    budgets = np.asarray(relabeled.obs["budget"])
    np.testing.assert_allclose(relabeled.next_obs["budget"], (budgets - 3) / 0.5, atol=1e-4)
    # A new critic predicts exactly 0, so its std is the floor: a quarter of the return scale.
    resampled, stored = budgets[:, ::2], budgets[:, 1::2]
    assert (resampled.mean(), resampled.std()) == pytest.approx((-2, 3), abs=0.25)
    assert (stored.mean(), stored.std()) == pytest.approx((100, 4), abs=0.25)
