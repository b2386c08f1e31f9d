"""The soft actor-critics: their update rules, and the distributions that they expose to users."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from parts import BOX
from scipy import stats
from toy_tasks import (
    ONLY_STATE,
    STARTS,
    Bandit,
    Recall,
    Sides,
    Timed,
    assert_solves_sides,
    get_weights,
    have_same_weights,
    make_small_agent,
    train_and_log,
)

import ogive
from ogive.algorithms.sac import anneal_discount, sample_action
from ogive.builders.registry import make_builder
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.distributions.atoms import Atoms, truncate_upper_tail
from ogive.networks.action_distributions import Gaussian, SquashedGaussian
from ogive.networks.batch_norm import BatchNorm


def test_squashed_log_prob_matches_change_of_variables():
    mean, std, noise = np.float32([[0.3, -2, 0], [0.5, 1, 2], [1, -0.5, 20]])
    policy, inner = SquashedGaussian(Gaussian(jnp.array(mean), jnp.log(std))), mean + std * noise
    expected = stats.norm.logpdf(inner, mean, std) + 2 * np.log(np.cosh(inner.astype(float)))
    assert policy.log_prob_of_sample(jnp.array(noise)) == pytest.approx(expected.sum(), rel=1e-5)


def test_truncation_drops_highest_mass():
    z = truncate_upper_tail(Atoms(jnp.float32([5, 1, 3]), jnp.float32([0.1, 0.4, 0.5])), 0.2)
    np.testing.assert_allclose(z.weights, [0, 0.5, 0.5], atol=1e-6)


def test_batch_norm_standardizes_and_updates_running_statistics():
    x = jnp.float32([[1, 10], [3, 30], [5, 50]])
    y, updated = BatchNorm(2).apply_to_batch(x)
    np.testing.assert_allclose(y, stats.zscore(x), atol=1e-3)
    np.testing.assert_allclose(
        [updated.mean, updated.variance], [[0.03, 0.3], [0.99 + 0.08 / 3, 0.99 + 8 / 3]], 1e-5
    )


@pytest.mark.parametrize("algo", ["sac", "tqc"])
def test_soft_target_matches_paper(algo):
    settings = resolve_settings(
        algo,
        {"preset": "paper", "hidden_sizes": [8], "actor_sizes": [8], "initial_temperature": 0.3},
    )
    builder, rng = make_builder(settings, EnvironmentSpec(BOX, BOX)), np.random.default_rng(0)
    model = builder.build_model()
    critics = jax.tree.map(
        lambda x: x + rng.standard_normal(x.shape, "f4") * bool(x.ndim), model.soft_critics
    )
    obs, key = {"observation": jnp.float32([0.5])}, jax.random.key(0)
    sample = sample_action(model, obs, key)
    z = jax.jit(builder.build_learner().compute_soft_return)(model, critics, 1.0, obs, *sample, key)

    policy, noise = model.actor.get_distribution(obs), jax.random.normal(key, (1,))
    atoms = np.sort(critics(obs, policy.sample(noise)).values, axis=None)
    kept = atoms[:1] if algo == "sac" else atoms[: 5 * (25 - 2)]
    actual = np.sort(z.values[z.weights > 1e-5])
    np.testing.assert_allclose(actual, kept - 0.3 * policy.log_prob_of_sample(noise), atol=1e-5)


@pytest.mark.slow
def test_xqc_is_invariant_to_reward_scale():
    one, other = (
        make_small_agent("xqc", lambda scale=scale: Sides(True, scale))
        .learn(4500)
        .predict(STARTS, deterministic=True)[0]
        for scale in (1e-3, 1e4)
    )
    np.testing.assert_allclose(one.ravel(), [-0.5, 0.5], atol=0.25)
    np.testing.assert_allclose(one, other, atol=0.1)


@pytest.mark.slow
def test_xqc_with_batch_and_weight_norm_learns_and_resumes_exactly(tmp_path):
    def make_env():
        return Sides(True)

    agent = make_small_agent("xqc", batch_norm=True, priority="dual", total_steps=5000).learn(4700)
    agent.save(tmp_path / "agent.ogive")
    assert have_same_weights(agent.learn(), ogive.load(tmp_path / "agent.ogive", make_env).learn())
    assert_solves_sides(agent, make_env)
    np.testing.assert_allclose(
        np.linalg.norm(get_weights(agent)["policy/layer/0/weight"], axis=1), 1, 1e-5
    )


class RandomRewardEnv(Timed):
    """Three steps, each with a reward of -1 or 1 regardless of the action."""

    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        self.time += 1
        return ONLY_STATE + self.time, self.np_random.choice([-1.0, 1]), self.time == 3, False, {}


@pytest.mark.slow
def test_n_step_returns_begin_after_four_times_learning_starts():
    agents = [
        make_small_agent("xqc", RandomRewardEnv, learning_starts=128, n_step=n, total_steps=2000)
        for n in (1, 3)
    ]
    assert have_same_weights(*(agent.learn(512) for agent in agents))
    assert not have_same_weights(*(agent.learn(128) for agent in agents))


@pytest.mark.parametrize(
    ("preset", "progress", "max_n_step"),
    [("default", 0.5, 3), ("default", 0.6, 1), ("paper", 1, 3)],
)
def test_n_step_returns_end_halfway_through_training_by_default(preset, progress, max_n_step):
    settings = resolve_settings("xqc", {"preset": preset, "n_step": 3, "gamma": 0.5, "num_envs": 1})
    replay = make_builder(settings, EnvironmentSpec(BOX, BOX)).build_data_source()
    zeros, time = np.zeros((8, 1, 1), np.float32), np.arange(8)[:, None]
    obs = {"observation": zeros}
    replay.add(Trajectory(obs, zeros, zeros, obs, time < 0, time == 0, time >= 0))
    batch, _ = replay.sample(progress, np.random.default_rng(0))
    assert batch.discount.min() == 0.5**max_n_step


@pytest.mark.parametrize(("progress", "power"), [(0, 4), (0.375, 2), (0.75, 1), (1, 1)])
def test_horizon_grows_geometrically_for_three_quarters_of_training(progress, power):
    actual = anneal_discount(jnp.float32([0, 0.5, 1]), 0.25, jnp.float32(progress))
    np.testing.assert_allclose(actual, [0, 0.5**power, 1], 1e-6)


class ConstantRewardEnv(RandomRewardEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


@pytest.mark.slow
def test_short_horizon_applies_only_to_soft_critics():
    settings = {"gamma": 0.8, "scale_returns": False, "initial_temperature": 1e-6}
    agent = make_small_agent(
        "sac", ConstantRewardEnv, initial_horizon_share=0.01, total_steps=10**7, **settings
    )
    assert train_and_log(agent, 2000)[-1]["train/policy_loss"] == pytest.approx(-1, abs=0.1)
    assert agent.return_distribution(ONLY_STATE).mean() == pytest.approx(2.44, abs=0.1)


@pytest.mark.slow
def test_return_distribution_excludes_entropy_and_pessimism():
    agent = make_small_agent(
        "tqc",
        RandomRewardEnv,
        truncated_share=0.5,
        initial_temperature=10,
        target_entropy=0.6,
        gamma=1,
    )
    assert train_and_log(agent, 3000)[-1]["train/temperature"] > 1
    z = agent.return_distribution(ONLY_STATE)
    assert (z.mean(), z.std()) == pytest.approx((0, 3**0.5), abs=0.3)


@pytest.mark.slow
def test_temperature_drives_entropy_to_target():
    agent = make_small_agent(
        "sac",
        lambda: Bandit(lambda action, _: -(action[0] ** 2), BOX),
        initial_temperature=0.3,
        final_rate_share=1,
    )
    entropies = [row["train/entropy"] for row in train_and_log(agent, 3000)[-4:]]
    assert np.mean(entropies) == pytest.approx(-0.5, abs=0.25)


@pytest.mark.slow
def test_episode_cvar_policy_selects_low_risk_action():
    def make_env():
        return Bandit(lambda action, rng: (1 + action[0]) * rng.choice([-1, 2]), BOX)

    agent = make_small_agent("tqc", make_env, risk="cvar:0.25", risk_scope="episode").learn(2500)
    assert ogive.evaluate(agent, make_env, 40).returns.min() > -0.3


@pytest.mark.slow
def test_xqc_learns_with_actor_process():
    with make_small_agent("xqc", num_actors=1) as agent:
        assert_solves_sides(agent.learn(5000), lambda: Sides(True))


@pytest.mark.slow
def test_sac_learns_with_recurrent_memory():
    def make_env():
        return Recall(True)

    agent = make_small_agent(
        "sac", make_env, memory="gru", memory_size=8, sequence_length=4, num_critics=1, train_freq=4
    ).learn(6000)
    assert ogive.evaluate(agent, make_env, 20).returns.min() > 0.8
