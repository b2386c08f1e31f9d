from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from parts import make_learner, make_model

from ogive.algorithms.base import Schedule
from ogive.algorithms.dgae import RolloutTargets
from ogive.algorithms.policy_batch import PolicyBatch
from ogive.config.families import PolicyGradientSettings
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.networks.layers import Dense

ENV_SPEC = EnvironmentSpec(spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,)))


def make_problem(algo="trpo", **overrides):
    settings = PolicyGradientSettings(algo=algo, head="scalar", hidden_sizes=(8,), **overrides)
    rng = np.random.default_rng(0)
    obs, action = (rng.normal(size=(64, size)).astype(np.float32) for size in (3, 2))
    batch = PolicyBatch({"observation": obs}, action, action[:, 0], np.ones(64, np.float32))
    return settings, make_model(ENV_SPEC, settings), batch


@jax.jit
def update_policy(learner, model, batch, minibatches=None, lr_scale=1.0):
    samples, schedule = (
        RolloutTargets(batch, None, minibatches),
        Schedule(jnp.float32(lr_scale), jnp.zeros(2)),
    )
    state, metrics = learner.update_policy(
        learner.init(model), samples, schedule, jax.random.key(0)
    )
    return state.policy.actor, metrics


def compute_gaussians(model, policy, batch):
    actual = jax.vmap(lambda obs: policy(model.inputs(obs), None))(batch.obs)
    return np.asarray(actual.mean, float), np.exp(np.asarray(actual.log_std, float))


def compute_kl(model, policy, batch):
    (mean, std), (new_mean, new_std) = (
        compute_gaussians(model, p, batch) for p in (model.actor, policy)
    )
    kl = np.log(new_std / std) + (std**2 + (mean - new_mean) ** 2) / (2 * new_std**2) - 0.5
    return kl.sum(axis=1).mean()


def is_unchanged(policy, model):
    return np.array_equal(ravel_pytree(policy)[0], ravel_pytree(model.actor)[0])


@pytest.fixture(scope="module")
def trpo():
    settings, model, batch = make_problem(target_kl=0.02, cg_iterations=60)
    return partial(update_policy, make_learner(settings), model), model, batch


def test_accepted_trpo_step_improves_surrogate_within_kl_limit(trpo):
    step, model, batch = trpo
    policy, metrics = step(batch)
    assert metrics["step_accepted"] == 1
    assert 0.005 < compute_kl(model, policy, batch) <= 0.02
    assert metrics["kl"] == pytest.approx(compute_kl(model, policy, batch), rel=1e-3)
    assert compute_gaussians(model, policy, batch)[0][:, 0].mean() > 0.05


@pytest.mark.parametrize("actions", [ENV_SPEC.action_space, spaces.MultiDiscrete([2, 3])])
def test_trpo_step_matches_natural_gradient_from_dense_solve(actions):
    settings, _, batch = make_problem(target_kl=1e-3, cg_iterations=60)
    model = make_model(EnvironmentSpec(ENV_SPEC.observation_space, actions), settings)
    if isinstance(actions, spaces.MultiDiscrete):
        batch = batch._replace(action=(batch.action > 0).astype(np.int32))
    batch = batch._replace(weight=np.float32([0, 2] * 32))
    start, unravel = ravel_pytree(model.actor)

    def compute_mean(measure, parameters):
        def compute_sample(row):
            old, new = (p(model.inputs(row.obs), None) for p in (model.actor, unravel(parameters)))
            return row.weight * measure(row, old, new)

        return jax.vmap(compute_sample)(batch).mean()

    surrogate = partial(
        compute_mean, lambda row, old, new: row.advantage * new.log_prob(row.action)
    )
    kl = partial(compute_mean, lambda row, old, new: old.kl_divergence(new))
    gradient, fisher = jax.jit(lambda x: (jax.grad(surrogate)(x), jax.hessian(kl)(x)))(start)
    expected = np.linalg.solve(fisher + settings.cg_damping * np.eye(len(start)), gradient)
    expected *= np.sqrt(2 * settings.target_kl / (expected @ gradient))
    policy, _ = update_policy(make_learner(settings), model, batch)
    np.testing.assert_allclose(ravel_pytree(policy)[0] - start, expected, atol=1e-5)


@pytest.mark.parametrize("advantage", [0.0, np.nan])
def test_failed_line_search_leaves_policy_unchanged(trpo, advantage):
    step, model, batch = trpo
    policy, metrics = step(batch._replace(advantage=np.full(64, advantage, "f")))
    assert metrics["step_accepted"] == 0
    assert is_unchanged(policy, model)


def test_target_kl_stops_ppo_early():
    kl = {}
    for target_kl in (None, 0.002):
        settings, model, batch = make_problem(
            "ppo", target_kl=target_kl, clip_range=10, learning_rate=3e-3
        )
        batches = np.tile(np.arange(64, dtype=np.int32), (60, 1))
        policy, _ = update_policy(make_learner(settings), model, batch, batches)
        kl[target_kl] = compute_kl(model, policy, batch)
    assert 0 < kl[0.002] < 0.01 < 0.05 < kl[None]


def test_a2c_scales_down_only_steps_that_exceed_target_kl():
    def measure_kl(target_kl, lr_scale=1):
        settings, model, batch = make_problem("a2c", target_kl=target_kl, learning_rate=0.02)
        policy, _ = update_policy(make_learner(settings), model, batch, None, np.float32(lr_scale))
        return compute_kl(model, policy, batch)

    assert measure_kl(1.0) == pytest.approx(measure_kl(None), rel=1e-3) and measure_kl(None) > 1e-3
    assert measure_kl(1e-4) == pytest.approx(1e-4, rel=0.1)
    assert measure_kl(1e-4, lr_scale=0.5) == pytest.approx(2.5e-5, rel=0.1)


@pytest.mark.parametrize(("algo", "has_momentum"), [("a2c", False), ("ppo", True)])
def test_only_ppo_optimizer_has_momentum(algo, has_momentum):
    @jax.jit
    def apply_zero_gradient_after_step(optimizer, layer):
        ones, zeros = (jax.tree.map(fill, layer) for fill in (jnp.ones_like, jnp.zeros_like))
        _, opt_state = optimizer.step(layer, optimizer.init(layer), ones, jnp.ones(()))
        return optimizer.step(layer, opt_state, zeros, jnp.ones(()))[0]

    layer = Dense(2, 2, np.random.default_rng(0))
    after = apply_zero_gradient_after_step(
        make_learner(resolve_settings(algo, {})).optimizer, layer
    )
    assert np.array_equal(after.weight, layer.weight) != has_momentum
