import jax
import numpy as np
import pytest
from extras import require_extra
from hypothesis import given
from hypothesis import strategies as st

from ogive.distributions.atoms import Atoms
from ogive.distributions.projection import compute_clipped_mass, project_onto_support

rlax = require_extra("rlax", "rlax")

SUPPORT = np.float32([-1, 0, 1])


@pytest.mark.parametrize(
    ("reward", "expected"), [(0, [0, 1, 0]), (5, [0, 0, 1]), (-0.25, [0.25, 0.75, 0])]
)
def test_terminal_reward_projects_onto_adjacent_atoms(reward, expected):
    project_terminal = jax.jit(
        lambda z, reward: project_onto_support(z.apply_bellman_backup(reward, 0 * reward), z.values)
    )
    z = Atoms(SUPPORT, np.float32([0.5, 0.25, 0.25]))
    np.testing.assert_array_equal(project_terminal(z, np.float32(reward)), expected)


def test_target_at_upper_bound_projects_onto_last_atom():
    support = np.linspace(-10, 0.1, 8, dtype=np.float32)
    actual = jax.jit(project_onto_support)(Atoms(support[-1:], np.ones(1)), support)
    np.testing.assert_array_equal(actual, np.eye(8)[-1])


@given(st.integers(0, 2**32 - 1))
def test_projection_matches_rlax_and_preserves_clipped_mean(seed):
    rng = np.random.default_rng(seed)
    target, support = Atoms(rng.normal(0, 3, 7), rng.dirichlet(np.ones(7))), np.linspace(-3, 5, 11)
    actual = np.asarray(jax.jit(project_onto_support)(target, support))
    expected = jax.jit(rlax.categorical_l2_project)(*target, support)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert actual @ support == pytest.approx(target.values.clip(-3, 5) @ target.weights, abs=1e-5)


def test_clipped_mass_counts_only_mass_beyond_half_spacing():
    target = Atoms(np.float32([-1.6, -1.4, 1.4, 1.6]), np.float32([0.1, 0.2, 0.3, 0.4]))
    assert jax.jit(compute_clipped_mass)(target, SUPPORT) == pytest.approx(0.5)
