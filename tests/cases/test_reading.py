"""Statistics of predicted distributions are accurate."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import ONLY_STATE, Bandit, make_small_agent

import ogive
from ogive.networks.action_distributions import Gaussian


@pytest.mark.parametrize(
    ("algo", "mean", "std"),
    [
        ("qrdqn", 1e4, 100),
        pytest.param("iqn", 0, 1, marks=pytest.mark.slow),
        pytest.param("fqf", 1e4, 100, marks=pytest.mark.slow),
    ],
)
def test_normal_reward_tail_is_interpolated_between_atoms(algo, mean, std):
    agent = make_small_agent(algo, lambda: Bandit(lambda _, rng: rng.normal(mean, std))).learn(8000)
    z = agent.return_distribution(ONLY_STATE)
    assert (z.mean(), z.std()) == pytest.approx((mean, std), abs=0.2 * std)
    assert (z.quantile([0.05, 0.95]) - mean) / std == pytest.approx([-1.645, 1.645], abs=0.15)
    assert z.cvar(0.02) < z.cvar(0.05) == pytest.approx(mean - 2.063 * std, abs=0.25 * std)
    assert z.cdf(mean - 1.645 * std) == pytest.approx(0.05, abs=0.015)
    if algo == "fqf":
        assert z.weights.max() > 1.5 * z.weights.min() > 0.15 / len(z.weights), "uneven, none lost"


def test_clipped_gaussian_mean_matches_clipped_samples():
    mean, std = np.float32([0, 0.9, -3, 40, 0.5, 0.5]), np.float32([1, 0.6, 2, 0.1, 1, 1])
    bounds = np.float32([[-1, -1, -1, -1, 0, -1e18], [1, 1, 1, 1, 1e18, 1e18]])
    samples = mean + std * np.random.default_rng(0).standard_normal((10**6, 1))
    actual = jax.jit(Gaussian.get_greedy_action)(Gaussian(mean, np.log(std)), bounds)
    np.testing.assert_allclose(actual, samples.clip(*bounds).mean(axis=0), atol=3e-3)


def test_deterministic_action_outscores_clipped_samples():
    def make_env():
        return Bandit(lambda action, _: -((action[0] - 0.8) ** 2), spaces.Box(-1, 1, (1,)))

    agent = make_small_agent("dppo", make_env, initial_std=1.0).learn(3072)
    sampled, _ = agent.predict(np.ones((4000, 2)))
    assert np.mean(sampled == 1) > 0.3
    action, _ = agent.predict(ONLY_STATE, deterministic=True)
    assert action == pytest.approx(sampled.mean(), abs=0.03)
    greedy, stochastic = (
        ogive.evaluate(agent, make_env, 200, deterministic=d) for d in (True, False)
    )
    assert greedy.mean() > stochastic.mean()
