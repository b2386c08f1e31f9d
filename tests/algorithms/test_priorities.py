"""Prioritized learning, on closed-form examples and in full agents."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parts import make_learner
from toy_tasks import Bandit, make_small_agent, train_and_log

import ogive
import ogive.tasks
from ogive.algorithms.base import Schedule
from ogive.algorithms.priorities import compute_effective_sample_size
from ogive.config.resolve import resolve_settings, validate_settings
from ogive.distributions.atoms import Atoms
from ogive.replay.table import ReplayOptions

# At a return scale of 2, the expected errors are 0 and 3. With ε = 1 the inverses are 1 and 1/4.
PREDICTED = Atoms(jnp.float32([[5, 5], [0, 16]]), jnp.float32([[0.5, 0.5], [0.75, 0.25]]))


def make_priority(**given):
    defaults = {
        "head": "quantile",
        "priority": "learning",
        "priority_alpha": 1,
        "priority_epsilon": 1,
    }
    return make_learner(validate_settings("qrdqn", defaults | given)).td.learning_priority


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [1.6, 0.4]),
        ({"priority_cap": 1.2}, [1.2, 0.4]),
        ({"priority_eta": 0.5}, [4 / 3, 2 / 3]),
    ],
)
def test_priority_weights_match_closed_form(given, expected):
    assert make_priority(**given)(PREDICTED, jnp.float32(2)) == pytest.approx(expected)


def test_priority_weights_have_zero_gradient():
    gradient = jax.grad(lambda z: make_priority()(z, jnp.float32(2))[1])(PREDICTED)
    assert not gradient.values.any() and not gradient.weights.any()


def test_effective_sample_size_matches_kish_formula():
    assert compute_effective_sample_size(jnp.float32([1, 3])) == pytest.approx(16 / 10)


def test_dual_priority_with_zero_eta_equals_sampling_priority():
    sampling, zero_eta, dual = (
        make_learner(resolve_settings("d4pg", {"priority": priority} | overrides))
        for priority, overrides in [("sampling", {}), ("dual", {"priority_eta": 0}), ("dual", {})]
    )
    assert eqx.tree_equal(zero_eta, sampling)
    assert not eqx.tree_equal(dual, sampling)


@pytest.mark.parametrize("mode", ["learning", "dual"])
@pytest.mark.slow
def test_prioritization_preserves_probability_of_loss(mode):
    agent = ogive.Agent("c51", "ogive/Bet-v0", priority=mode, forecast_share=0).learn(10_000)
    assert 0.08 < agent.return_distribution([0, 0], action=1).cdf(-0.5) < 0.12


@pytest.mark.slow
def test_all_zero_errors_stay_finite():
    agent = make_small_agent("qrdqn", lambda: Bandit(lambda *_: 0), priority="dual", n_step=2)
    assert all(map(math.isfinite, train_and_log(agent, 600)[-1].values()))
    assert agent.return_distribution([1.0, 1.0]).values == pytest.approx(0, abs=1e-9)


def test_actor_error_matches_initial_learner_error_and_is_never_overwritten():
    agent = make_small_agent(
        "qrdqn", priority="dual", target_update_interval=1, polyak=1, n_step=2
    ).learn(1536)
    trainer = agent._state.trainer
    stored = trainer._data._experience._storage.extras["actor_error"]
    before = stored.copy()
    rollout = trainer._collect_rollout(agent._state.predictor.model, needs_critic=True).trajectory
    replay = type(trainer._data)(
        trainer._env_spec, agent.config.build_options(ReplayOptions), agent.config.num_envs
    )
    replay.add(rollout)
    batches, slots = replay.sample(1, np.random.default_rng(0))
    state = trainer.state.learner  # before any update, the learner has the actor's weights
    frozen = Schedule(np.float32(0), trainer.state.rewards.range, np.float32(0)), np.int32(0)
    errors = trainer._learn(state, batches, *frozen).errors
    actor_errors = replay._experience._storage.extras["actor_error"][slots]
    assert actor_errors.std() > 1e-3
    np.testing.assert_allclose(errors, actor_errors, atol=1e-4)
    agent.learn(512)
    assert (stored == before)[before > 0].all()
    assert np.count_nonzero(stored) > np.count_nonzero(before) > 1000
