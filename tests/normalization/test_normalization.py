"""Observation statistics, after batches of 64 values of one feature."""

import equinox as eqx
import numpy as np
import pytest
from extras import mark_slow
from gymnasium import spaces

from ogive.core.observations import ObservationLayout
from ogive.networks.inputs import ObservationNormalizer
from ogive.normalization.observations import Normalizer
from ogive.normalization.sparse import SparseNormalizer

LAYOUT = ObservationLayout(spaces.Box(-np.inf, np.inf, (1,), np.float64))
STEPS = 12_800


def compute_moments(values, normalizer_class=Normalizer):
    inputs, normalizer = ObservationNormalizer(LAYOUT.leaves, True), normalizer_class()
    for batch in np.reshape(values, (-1, 64, 1)):
        obs = {name: column[None] for name, column in LAYOUT.read_batch(batch)[0].items()}
        normalizer, new = normalizer.update_statistics(inputs, obs, np.ones((1, 64), bool))
        inputs = eqx.tree_at(lambda inputs: inputs.statistics, inputs, new)
    mean, remainder, std, _ = (float(part[0]) for part in new["observation"])
    return mean + remainder, std


def sample_mixture(rng, probability, rare, usual):
    return np.where(rng.random(STEPS) < probability, rare, usual)


CLEAN_SAMPLERS = {
    "normal": lambda rng: rng.normal(3, 2, STEPS),
    "a time stamp": lambda rng: 1.7e9 + rng.uniform(-30, 30, STEPS),
    "heavy-tailed": lambda rng: rng.lognormal(0, 1, STEPS),
    "a rare flag": lambda rng: sample_mixture(rng, 0.001, 1, 0),
    "rare events of many sizes": lambda rng: sample_mixture(
        rng, 0.05, rng.uniform(1, 2, STEPS), rng.normal(0, 0.01, STEPS)
    ),
    "uneven levels": lambda rng: rng.choice([0, 1, 100, 200], STEPS),
    "growing": lambda rng: rng.normal(size=STEPS) * np.geomspace(1, 1000, STEPS),
    "late to vary": lambda rng: np.append(np.zeros(STEPS - 3), [100, 100.1, 100.2]),
}


@pytest.mark.parametrize("kind", CLEAN_SAMPLERS)
@pytest.mark.parametrize("seed", [0, *mark_slow(1, 2)])
def test_legitimate_values_are_all_included(kind, seed):
    values = CLEAN_SAMPLERS[kind](np.random.default_rng(seed))
    mean, std = compute_moments(values)
    assert mean == pytest.approx(values.mean(), abs=0.05 * values.std())
    assert std == pytest.approx(values.std(), rel=0.1)


BASE_SAMPLERS = {
    "normal": lambda rng: rng.normal(size=STEPS),
    "flag": lambda rng: 1.0 * rng.integers(2, size=STEPS),
    "count": lambda rng: 1.0 * rng.integers(5, size=STEPS),
}
CORRUPTIONS = {
    "one glitch": ([1000], 1e6),
    "two in the first round": ([3, 4], [1e6, 2e6]),
    "two codes": (np.arange(0, STEPS, 5), np.resize([9999, -9999], STEPS // 5)),
    "mostly missing": (np.flatnonzero(np.arange(STEPS) % 4), -999),
    "missing at first": (np.arange(640), 1e30),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("kind", BASE_SAMPLERS)
def test_glitches_and_sentinels_are_excluded(kind, corruption):
    values, (indices, corrupt_values) = (
        BASE_SAMPLERS[kind](np.random.default_rng(0)),
        CORRUPTIONS[corruption],
    )
    expected = values.mean(), values.std()
    values[indices] = corrupt_values
    assert compute_moments(values) == pytest.approx(expected, abs=0.06)


def test_outlier_burst_is_excluded():
    rng = np.random.default_rng(0)
    values = rng.normal(size=STEPS)
    values[1000:1048] = rng.uniform(1e6, 2e6, 48)
    assert compute_moments(values) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [([3, -3, *[0] * 14], (0, 3)), ([1, 5], (3, 2)), ([0], (0, 0)), ([4, 0, 0, 0], (1, 12**0.5))],
)
def test_sparse_feature_is_scaled_by_nonzero_magnitude(pattern, expected):
    actual = compute_moments(np.resize(pattern, 640), SparseNormalizer)
    assert actual == pytest.approx(expected, abs=1e-5)
