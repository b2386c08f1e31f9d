"""One update under the `paper` preset, against rlax's losses and Adam on reference networks."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from extras import require_extra
from gymnasium import spaces
from parts import make_learner, make_model

from ogive.algorithms.base import Schedule
from ogive.checkpoints.arrays import flatten_pytree
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Batch, Minibatches, Trajectory
from ogive.distributions.scale import Moments

rlax = require_extra("rlax", "rlax")

ACTIONS, SUPPORT = 3, jnp.linspace(-10, 10, 51)
UNIFORM, NORMAL = 0.3, 0.49
"""The value of every random sample, so that both implementations see the same levels and noise."""


def apply_dense(weights, name, x):
    return x @ weights[f"{name}/weight"].T + weights[f"{name}/bias"]


def apply_readout(weights, features):
    return apply_dense(
        weights, "head/output", jax.nn.relu(apply_dense(weights, "head/last_hidden", features))
    )


def predict_actions(weights, x):
    return apply_readout(weights, x).reshape(ACTIONS, -1)


def dqn(online, target, x, action, reward, discount, y):
    values, next_z = predict_actions(online, x)[:, 0], predict_actions(target, y)[:, 0]
    return rlax.l2_loss(rlax.q_learning(values, action, reward, discount, next_z))


def c51(online, target, x, action, reward, discount, y):
    logits, next_z = predict_actions(online, x), predict_actions(target, y)
    return rlax.categorical_q_learning(SUPPORT, logits, action, reward, discount, SUPPORT, next_z)


def qrdqn(online, target, x, action, reward, discount, y):
    levels, next_z = (jnp.arange(200) + 0.5) / 200, predict_actions(target, y).T
    return rlax.quantile_q_learning(
        predict_actions(online, x).T,
        levels,
        action,
        reward,
        discount,
        next_z,
        next_z,
        huber_param=1,
    )


def predict_quantiles(weights, x, levels):
    cosines = jnp.cos(jnp.pi * jnp.outer(levels, jnp.arange(64)))
    return apply_readout(
        weights, jax.nn.relu(apply_dense(weights, "head/level_embedding", cosines)) * x[None]
    )


def fqf(online, target, x, action, reward, discount, y):
    """Return the FQF loss at its initial, uniform fractions."""
    levels = (jnp.arange(32) + 0.5) / 32
    z, next_z = predict_quantiles(online, x, levels), predict_quantiles(target, y, levels)
    return rlax.quantile_q_learning(
        z, levels, action, reward, discount, next_z, next_z, huber_param=1
    )


def iqn(online, target, x, action, reward, discount, y):
    levels, grid = (jnp.arange(64) + UNIFORM) / 64, (jnp.arange(32) + 0.5) / 32
    z, next_z = predict_quantiles(online, x, levels), predict_quantiles(target, y, levels)
    return rlax.quantile_q_learning(
        z,
        levels,
        action,
        reward,
        discount,
        predict_quantiles(target, y, grid),
        next_z,
        huber_param=1,
    )


def rainbow(online, target, x, action, reward, discount, y):
    def apply_dueling(weights, obs):
        state, advantages = jnp.split(apply_readout(weights, obs).reshape(1 + ACTIONS, -1), [1])
        return state + advantages - advantages.mean(axis=0)

    noisy = dict(online)
    for layer in ("head/last_hidden", "head/output"):
        noisy[f"{layer}/weight"] += online[f"{layer}/std/0"] * NORMAL
        noisy[f"{layer}/bias"] += online[f"{layer}/std/1"] * NORMAL**0.5
    selector = jax.nn.softmax(apply_dueling(online, y)) @ SUPPORT
    return rlax.categorical_double_q_learning(
        SUPPORT,
        apply_dueling(noisy, x),
        action,
        reward,
        discount,
        SUPPORT,
        apply_dueling(target, y),
        selector,
    )


def randomize_outputs(model, rng):
    def randomize(path, array):
        is_output = ".output." in jax.tree_util.keystr(path)
        return jnp.float32(rng.normal(0, 0.3, array.shape)) if is_output else array

    return jax.tree.map_with_path(randomize, model)


def run_one_update(algo, actions, batch, **overrides):
    """Run one update. Return the initial model, the target model and the updated model."""
    overrides |= {"preset": "paper", "hidden_sizes": (8,), "v_min": -10, "v_max": 10}
    settings, rng = resolve_settings(algo, overrides), np.random.default_rng(1)
    initial = make_model(EnvironmentSpec(spaces.Box(-9, 9, (4,)), actions), settings)
    model, target = randomize_outputs(initial, rng), randomize_outputs(initial, rng)
    learner = make_learner(settings)
    state = learner.init(model)
    if isinstance(batch, Batch):
        critic = state.critics["critic"]
        scale = critic.scale._replace(moments=Moments(*jnp.float32([0, 1, 1])))
        critics = {"critic": critic._replace(target=target.critic, scale=scale)}
        state = state._replace(critics=critics, target_policy=learner.init(target).policy)
        batch = jax.tree.map(lambda row: row[None], batch)
    schedule = Schedule(np.float32(1), np.zeros(2, "f4"), np.float32(0))
    # Only the weights are returned, so that no metric or target update is compiled.
    update = eqx.filter_jit(lambda *arguments: learner.update(*arguments).state.model)
    return model, target, update(state, batch, schedule, jax.random.key(0))


def make_batch(action):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 32, 4), np.float32)
    reward, weight = rng.standard_normal(32, "f4"), rng.random(32, "f4")
    discount = np.float32(0.99 * (rng.random(32) < 0.8))
    return Batch(
        {"observation": x}, action, reward[..., None], discount, {"observation": y}, weight, {}
    )


def assert_update_matches(compute_loss, optimizer, before, after, rate, steps=1):
    def apply_step(_, carry):
        weights, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    @jax.jit
    def train(weights):
        return jax.lax.fori_loop(0, steps, apply_step, (weights, optimizer.init(weights)))[0]

    before, after = flatten_pytree(before), flatten_pytree(after)
    with jax.numpy_rank_promotion("allow"):
        expected = train(before)
    assert max(np.abs(expected[name] - before[name]).max() for name in before) > rate / 2
    for name in before:
        np.testing.assert_allclose(after[name], expected[name], atol=0.02 * rate, rtol=0)


@pytest.mark.parametrize(
    ("reference", "rate", "epsilon"),
    [
        *[(reference, 2.5e-4, 0.01 / 32) for reference in (dqn, c51)],
        *[(reference, 5e-5, 0.01 / 32) for reference in (qrdqn, iqn, fqf)],
        (rainbow, 6.25e-5, 1.5e-4),
    ],
)
def test_q_learning_update_matches_reference(reference, rate, epsilon, monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda _, shape: jnp.full(shape, UNIFORM))
    monkeypatch.setattr(jax.random, "normal", lambda _, shape: jnp.full(shape, NORMAL))
    batch = make_batch(np.arange(32, dtype="i4") % ACTIONS)
    model, target, after = run_one_update(reference.__name__, spaces.Discrete(ACTIONS), batch)
    samples = (
        batch.obs["observation"],
        batch.action,
        batch.reward,
        batch.discount,
        batch.next_obs["observation"],
    )

    def compute_loss(weights):
        losses = jax.vmap(partial(reference, weights, target_weights))(*samples)
        return jnp.mean(batch.weight * losses)

    target_weights = flatten_pytree(target.critic)
    assert_update_matches(
        compute_loss, optax.adam(rate, eps=epsilon), model.critic, after.critic, rate
    )


def apply_policy(weights, x):
    return apply_dense(weights, "output", jax.nn.relu(apply_dense(weights, "last_hidden", x)))


def test_d4pg_update_matches_reference():
    batch = make_batch(np.linspace(-1, 1, 64, dtype="f4").reshape(32, 2))
    model, target, after = run_one_update("d4pg", spaces.Box(-1, 1, (2,)), batch)
    x, y = batch.obs["observation"], batch.next_obs["observation"]
    critic, target_critic, target_actor = map(
        flatten_pytree, (model.critic, target.critic, target.actor)
    )

    def critic_loss(weights):
        z = apply_readout(weights, jnp.hstack([x, batch.action]))
        next_z = apply_readout(
            target_critic, jnp.hstack([y, jnp.tanh(apply_policy(target_actor, y))])
        )
        loss_fn = jax.vmap(rlax.categorical_td_learning, (None, 0, 0, 0, None, 0))
        return jnp.mean(
            batch.weight * loss_fn(SUPPORT, z, batch.reward, batch.discount, SUPPORT, next_z)
        )

    def actor_loss(weights):
        def compute_value(action):
            return jnp.sum(jax.nn.softmax(apply_readout(critic, jnp.hstack([x, action]))) @ SUPPORT)

        action = jnp.tanh(apply_policy(weights, x))
        return jnp.mean(jax.vmap(rlax.dpg_loss)(action, jax.grad(compute_value)(action)))

    assert_update_matches(critic_loss, optax.adam(1e-4), model.critic, after.critic, 1e-4)
    assert_update_matches(actor_loss, optax.adam(1e-4), model.actor, after.actor, 1e-4)


def clipped_loss(log_prob, old_log_prob, advantage):
    return rlax.clipped_surrogate_pg_loss(jnp.exp(log_prob - old_log_prob), advantage, 5e-4)


def reinforce_loss(log_prob, _, advantage):
    return -jnp.mean(log_prob * advantage)


@pytest.mark.parametrize(
    ("algo", "surrogate", "given", "epochs", "rates"),
    [
        ("dppo", clipped_loss, {"clip_range": 5e-4}, 3, (1e-4, 3e-4)),
        ("da2c", reinforce_loss, {}, 1, (7e-4, 7e-4)),
    ],
)
def test_policy_gradient_update_matches_reference(algo, surrogate, given, epochs, rates):
    """Use one rollout. PPO's clip range is so narrow that its last two epochs are clipped."""
    rng = np.random.default_rng(0)
    states, action = rng.standard_normal((33, 4), "f4"), rng.standard_normal((32, 2), "f4")
    reward, ended = rng.standard_normal(32, "f4"), rng.random(32) < 0.2
    obs, next_obs, first = (
        {"observation": states[:-1]},
        {"observation": states[1:]},
        np.roll(ended, 1),
    )
    rollout = Trajectory(obs, action, reward[:, None], next_obs, ended, first, np.ones(32, bool))
    rows = np.tile(range(32), (epochs, 1))
    batch = Minibatches(jax.tree.map(lambda row: row[:, None], rollout), rows)
    plain = {"activation": "relu", "scale_returns": False, "normalize_observations": False}
    model, _, after = run_one_update(algo, spaces.Box(-1, 1, (2,)), batch, **plain, **given)
    discount, levels = np.float32(0.99 * ~ended), (jnp.arange(64) + 0.5) / 64

    def log_prob(weights):
        mean, std = apply_policy(weights, states[:-1]), 2 * jax.nn.sigmoid(weights["std"])
        return jax.scipy.stats.norm.logpdf(action, mean, std).sum(axis=1)

    def policy_loss(weights):
        values = apply_readout(old_critic, states).mean(axis=1)
        gae = rlax.truncated_generalized_advantage_estimation(reward, discount, 0.95, values)
        return surrogate(log_prob(weights), log_prob(old_policy), (gae - gae.mean()) / gae.std())

    def critic_loss(weights):
        target = reward[:, None] + discount[:, None] * apply_readout(weights, states[1:])
        loss_fn = jax.vmap(partial(rlax.quantile_regression_loss, huber_param=1), (0, None, 0))
        predicted = apply_readout(weights, states[:-1])
        return jnp.mean(loss_fn(predicted, levels, jax.lax.stop_gradient(target))) / 64

    def make_optimizer(rate):
        return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    old_policy, old_critic = flatten_pytree(model.actor), flatten_pytree(model.critic)
    rate, critic_rate = rates
    assert_update_matches(policy_loss, make_optimizer(rate), model.actor, after.actor, rate, epochs)
    assert_update_matches(
        critic_loss, make_optimizer(critic_rate), model.critic, after.critic, critic_rate, epochs
    )
