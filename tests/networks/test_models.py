import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium import spaces

from ogive.config.resolve import resolve_settings
from ogive.core.observations import MASK
from ogive.core.spec import EnvironmentSpec
from ogive.distributions.atoms import Atoms
from ogive.distributions.scale import ReturnScale
from ogive.networks.heads import HEADS
from ogive.networks.inference import Inference
from ogive.networks.models import (
    DeterministicActorCritic,
    QNetwork,
    StochasticActorCritic,
    sample_epsilon_greedy_noise,
)
from ogive.networks.modules import label_parameter_groups
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import Torso

VECTOR = spaces.Box(-1, 1, (3,))
MODELS = {
    "ppo": (StochasticActorCritic, spaces.Box(-1, 1, (2,))),
    "dqn": (QNetwork, spaces.Discrete(4)),
    "ddpg": (DeterministicActorCritic, spaces.Box(-1, 1, (2,))),
}
SMALL = {"hidden_sizes": (8, 8), "num_quantiles": 6, "num_atoms": 6, "num_cosines": 4}
OBS = {"observation": np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)}


def make_model(algo, actions=None, **overrides):
    model_class, default_actions = MODELS[algo]
    env_spec = EnvironmentSpec(VECTOR, default_actions if actions is None else actions)
    return model_class(
        env_spec,
        resolve_settings(algo, SMALL | overrides).build_options(NetworkOptions),
        np.random.default_rng(0),
    )


def perturb_weights(model):
    """Perturb the weights, as NumPy arrays. Zero-initialized outputs would hide most bugs."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: np.float32(np.asarray(x) + rng.normal(size=x.shape)) if x.ndim == 2 else x, model
    )


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("algo", MODELS)
def test_every_model_supports_every_head(algo, head):
    model = make_model(algo, head=head)
    discrete, n = algo == "dqn", 1 if head == "scalar" else 6

    def run_model(model, obs, key):
        action = model.step(None, obs, jax.numpy.zeros(4 if discrete else 2)).action
        critic = model.critic.rescale_outputs(ReturnScale.make_empty())
        features = critic.torso(model.inputs(obs), action if algo == "ddpg" else None)
        target = critic.head.compute_bootstrap(features, critic.head(features), key).select_row(0)
        grads = jax.grad(lambda head: head.compute_loss(features, 0, target, key).loss)(critic.head)
        return action, model.predict_returns(obs, None), model.predict_returns(obs, action), grads

    action, policy_z, action_z, _ = jax.eval_shape(
        jax.vmap(run_model, (None, 0, None)), model, OBS, jax.random.key(0)
    )
    assert action.shape == ((5,) if discrete else (5, 2))
    assert isinstance(policy_z, Atoms)
    assert {leaf.shape for leaf in (*policy_z, *action_z)} == {(5, n)}
    labels = label_parameter_groups(model.critic)
    assert jax.tree.structure(labels) == jax.tree.structure(model.critic)
    assert set(jax.tree.leaves(labels)) == {"main", "statistics", *["fractions"] * (head == "fqf")}


@pytest.mark.parametrize("algo", MODELS)
def test_acting_weights_select_same_actions_as_full_model(algo):
    model = perturb_weights(make_model(algo, scale_returns=False))
    noise = np.zeros((5, 4 if algo == "dqn" else 2), np.float32)
    actions = Inference(model).step(OBS, noise).action
    np.testing.assert_array_equal(
        Inference(model.prune_for_acting()).step(OBS, noise).action, actions
    )
    assert (model.prune_for_acting().critic is None) == (algo != "dqn")


def test_greedy_return_is_distribution_of_single_action():
    plain = dict.fromkeys(("tail_means", "scale_returns", "dueling"), False)
    model = make_model("dqn", spaces.Discrete(2), head="quantile", num_quantiles=2, **plain)
    quantiles = np.float32([0, 10, 4, 4])
    model = eqx.tree_at(lambda m: m.critic.head.readout.readout.output.bias, model, quantiles)
    np.testing.assert_array_equal(Inference(model).predict_returns(OBS, None)[0], [[0, 10]] * 5)


def test_q_network_selects_and_evaluates_best_unmasked_action():
    inference = Inference(perturb_weights(make_model("dqn", scale_returns=False)))
    q = np.hstack([inference.predict_returns(OBS, np.full(5, action))[0] for action in range(4)])
    greedy = np.zeros((5, 4), np.float32)
    np.testing.assert_array_equal(inference.step(OBS, greedy).action, q.argmax(1))

    masked = OBS | {MASK: q < q.max(1, keepdims=True)}
    np.testing.assert_array_equal(inference.step(masked, greedy).action, q.argsort(1)[:, -2])
    values, _ = inference.predict_returns(masked, None)
    np.testing.assert_allclose(values[:, 0], np.sort(q)[:, -2], rtol=1e-5)


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_exploration_is_uniform_over_unmasked_actions(algo):
    row_count = 2000
    obs = {
        "observation": np.zeros((row_count, 3), np.float32),
        MASK: np.tile([False, True, False, True], (row_count, 1)),
    }
    noise = np.random.default_rng(0).gumbel(size=(row_count, 4)).astype(np.float32)
    counts = np.bincount(
        Inference(make_model(algo, spaces.Discrete(4))).step(obs, noise).action, minlength=4
    )
    assert counts[0] == counts[2] == 0
    assert counts[1] / row_count == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, [[1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]]),
        (np.array([[True, True, True], [False, True, True]]), [[0.5, 0.5, 0], [0, 0.5, 0.5]]),
    ],
)
def test_multi_discrete_padding_actions_have_zero_probability(mask, expected):
    policy = make_model("ppo", spaces.MultiDiscrete([2, 3])).actor
    log_probs = jax.jit(lambda *args: policy(*args).log_probs)({"observation": np.zeros(3)}, mask)
    np.testing.assert_allclose(np.exp(log_probs), expected, atol=0.01)


@pytest.mark.parametrize(("shape", "std"), [((1,), 1), ((4,), 0.5), ((5, 5), 0.2)])
def test_default_initial_std_gives_unit_norm_noise(shape, std):
    policy = make_model("ppo", spaces.Box(-3, 3, shape), initial_std=None).actor
    assert policy.get_metrics()["std"] == pytest.approx(std)


def test_gaussian_std_starts_at_initial_std_and_stays_below_max():
    policy = make_model("ppo", initial_std=0.3).actor

    @jax.jit
    def maximize_entropy(policy, obs):
        def ascent_step(_, policy):
            grads = jax.grad(lambda policy: policy(obs, None).entropy())(policy)
            return jax.tree.map(lambda weight, grad: weight + 100 * grad, policy, grads)

        return policy.get_metrics()["std"], jax.lax.fori_loop(
            0, 50, ascent_step, policy
        ).get_metrics()["std"]

    first, last = maximize_entropy(policy, {"observation": np.zeros(3)})
    assert first == pytest.approx(0.3)
    assert 1.99 < last <= 2


def test_deterministic_actor_stays_in_bounds_and_critic_depends_on_action():
    inference = Inference(perturb_weights(make_model("ddpg", scale_returns=False)))
    noise = np.tile(np.float32([5, -5]), (5, 1))
    extreme = inference.step(OBS, noise).action
    np.testing.assert_array_equal(extreme, noise / 5)
    policy_z, _ = inference.predict_returns(OBS, None)
    greedy = inference.step(OBS, 0 * noise).action
    np.testing.assert_allclose(inference.predict_returns(OBS, greedy)[0], policy_z, rtol=1e-4)
    assert not np.allclose(inference.predict_returns(OBS, extreme)[0], policy_z)


@pytest.mark.parametrize(("power", "weights"), [(0, [4, 4, 4, 0]), (1, [2, 6, 3, 0])])
def test_random_action_is_sampled_by_rank_among_unmasked_actions(power, weights):
    model = make_model("dqn", dueling=False, scale_returns=False, exploration_rank_power=power)
    model = eqx.tree_at(
        lambda m: m.critic.head.readout.readout.output.bias, model, np.float32([0, 5, 3, 9])
    )
    obs = {"observation": np.zeros((4000, 3), "f4"), MASK: np.tile(np.arange(4) < 3, (4000, 1))}
    noise = sample_epsilon_greedy_noise(1, np.random.default_rng(0), (4000, 4))
    counts = np.bincount(Inference(model).step(obs, noise).action, minlength=4)
    assert counts / 4000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def test_only_augmentation_inputs_have_larger_initial_weights():
    plain = EnvironmentSpec(VECTOR, spaces.Discrete(2))
    options = resolve_settings("dqn", {"hidden_sizes": (2000, 4)}).build_options(NetworkOptions)
    torso = Torso(
        dataclasses.replace(plain, augmentations=("budget",)), options, np.random.default_rng(0)
    )
    assert np.std(torso.layers[0].dense.weight, axis=0) == pytest.approx([1.5, *[0.5] * 3], rel=0.1)
