import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from ogive import Distribution, OgiveError
from ogive.config.risk import Risk
from ogive.distributions.atoms import Atoms
from ogive.distributions.risk import compute_budget_utility, compute_exponential_shortfall
from ogive.networks.risk_objective import RiskObjective

Z = Distribution([10, -2, 4], [2, 1, 1])
DISTORTIONS = {
    "mean": lambda t: t,
    "cvar:0.3": lambda t: 0.3 * t,
    "wang:-0.75": lambda t: norm.cdf(norm.ppf(t) - 0.75),
    "wang:0.5": lambda t: norm.cdf(norm.ppf(t) + 0.5),
    "cpw:0.71": lambda t: t**0.71 / (t**0.71 + (1 - t) ** 0.71) ** (1 / 0.71),
    "cpw:0.28": lambda t: t**0.28 / (t**0.28 + (1 - t) ** 0.28) ** (1 / 0.28),
    "pow:2": lambda t: t ** (1 / 3),
    "pow:-2": lambda t: 1 - (1 - t) ** (1 / 3),
}


@pytest.mark.parametrize("spec", DISTORTIONS)
def test_distortion_measure_averages_quantiles_at_distorted_levels(spec):
    levels = DISTORTIONS[spec]((np.arange(20_000) + 0.5) / 20_000)
    assert Z.risk(spec) == pytest.approx(Z.quantile(levels).mean(), abs=1e-3)


def test_mean_cvar_and_mean_std_match_closed_form():
    assert Z.risk("mean-cvar:0.25:0.2") == pytest.approx(0.8 * 5.5 + 0.2 * -2)
    assert Z.risk(" Mean-Std: 2") == pytest.approx(5.5 - 2 * 24.75**0.5)


@pytest.mark.parametrize("spec", ["cvar:0.5", "wang:-1", "pow:-2", "mean-cvar:0.1:1", "mean-std:1"])
@given(st.integers(0, 2**32 - 1))
def test_risk_averse_measures_are_below_mean_and_affine_equivariant(spec, seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(size=6), rng.random(6)
    z = Distribution(values, weights)
    assert z.risk(spec) < z.mean()
    assert Distribution(7 + 100 * values, weights).risk(spec) == pytest.approx(
        7 + 100 * z.risk(spec)
    )


@pytest.mark.parametrize(
    "spec",
    [
        *("cvar", "cvar:0", "cvar:1.1", "cvar:x", "cvar:nan", "cvar:0.1:1", "mean:1", "wang:inf"),
        *("cpw:0.27", "pow:", "mean-cvar:0.1", "mean-cvar:0.1:2", "mean-std"),
    ],
)
def test_invalid_parameter_error_shows_measure_syntax(spec):
    with pytest.raises(OgiveError, match=f"should be written {spec.split(':')[0]}"):
        Z.risk(spec)


def test_unknown_measure_error_suggests_closest_name():
    with pytest.raises(OgiveError, match="Did you mean 'cvar'"):
        Z.risk("var:0.1")


seeds, levels = st.integers(0, 2**32 - 1), st.floats(0.001, 1)


def make_random_atoms(seed):
    """Return atoms that include ties and zero weights."""
    rng = np.random.default_rng(seed)
    weights = rng.random(8) * (np.arange(8) > 1)
    return rng.integers(-4, 4, 8) / 2, weights / weights.sum()


@pytest.mark.parametrize("spec", [*DISTORTIONS, "mean-cvar:0.2:0.7", "mean-std:1.5"])
@given(seeds, st.floats(-1e3, 1e3), st.floats(1e-3, 1e3))
def test_every_measure_is_affine_equivariant(spec, seed, shift, scale):
    values, weights = make_random_atoms(seed)
    expected = shift + scale * Distribution(values, weights).risk(spec)
    actual = Distribution(shift + scale * values, weights).risk(spec)
    assert actual == pytest.approx(expected, abs=1e-6)


@given(seeds, levels, levels)
def test_cvar_increases_with_level_up_to_mean(seed, one, other):
    z = Distribution(*make_random_atoms(seed))
    assert z.cvar(min(one, other)) <= z.cvar(max(one, other)) + 1e-9
    assert z.cvar(1) == pytest.approx(z.mean())


@given(seeds, st.integers(1, 50))
def test_cvar_equals_mean_of_worst_sorted_samples(seed, tail_count):
    samples = np.random.default_rng(seed).lognormal(size=50)
    assert Distribution(samples).cvar(tail_count / 50) == pytest.approx(
        np.sort(samples)[:tail_count].mean()
    )


@given(seeds, levels, st.floats(0, 1))
def test_utility_at_optimal_budget_equals_measure(seed, alpha, weight):
    (values, weights), spec = make_random_atoms(seed), f"mean-cvar:{alpha}:{weight}"
    utilities = (
        compute_budget_utility(Risk.parse(spec), values, (b - values).clip(0)) for b in values
    )
    scores = [weight * b + weights @ utility for b, utility in zip(values, utilities, strict=True)]
    assert max(scores) == pytest.approx(Distribution(values, weights).risk(spec), abs=1e-9)


@pytest.mark.parametrize("spec", ["cvar:0.3", "wang:0.5", "cpw:0.71", "pow:-2", "mean-std:1.5"])
def test_risk_objective_matches_distribution_risk_with_finite_gradient(spec):
    objective = jax.jit(jax.value_and_grad(lambda z: RiskObjective(Risk.parse(spec))(z, {})))
    for values, weights in [*map(make_random_atoms, range(20)), (np.ones(8), np.eye(8)[3])]:
        value, gradient = objective(Atoms(jnp.float32(values), jnp.float32(weights)))
        assert value == pytest.approx(Distribution(values, weights).risk(spec), abs=1e-4)
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize("budget", [-1000, -9, -1, 2, 5])
def test_exponential_shortfall_matches_samples(budget):
    samples = 2 + 3 * np.log((np.arange(200_000) + 0.5) / 200_000)
    shortfall = jax.value_and_grad(compute_exponential_shortfall, (0, 1))
    value, gradient = shortfall(*jnp.float32([-1, 2, budget]))
    assert value == pytest.approx((budget - samples).clip(0).mean(), abs=1e-4)
    point, point_gradient = shortfall(*jnp.float32([2, 2, budget]))
    assert point == max(budget - 2, 0) and np.isfinite([gradient, point_gradient]).all()
