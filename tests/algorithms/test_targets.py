"""Each learner's targets, on critics with fixed, known outputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from parts import make_learner, make_model

from ogive.algorithms.base import Schedule
from ogive.config.resolve import resolve_settings, validate_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Batch, Minibatches, Trajectory
from ogive.networks.modules import replace_fields

PLAIN = {"hidden_sizes": (1,), "scale_returns": False, "normalize_observations": False}
OBS_SPACE = spaces.Box(0, 99, (1,))


def set_linear_critic(model, slope, bias, feature=0):
    """Return `model` with a critic that outputs `slope * observation + bias`."""
    get_readout = lambda m: m.critic.head.readout.readout  # noqa: E731
    inputs = get_readout(model).hidden.dense.weight.shape[1]
    hidden = replace_fields(
        get_readout(model).hidden.dense, weight=jnp.eye(1, inputs, feature), bias=jnp.zeros(1)
    )
    weight = jnp.full((len(bias), 1), float(slope))
    output = replace_fields(get_readout(model).output, weight=weight, bias=jnp.float32(bias))
    return eqx.tree_at(
        lambda m: (get_readout(m).hidden.dense, get_readout(m).output), model, (hidden, output)
    )


def compute_env_targets(settings, model, rollout):
    rollout = jax.tree.map(lambda column: column[:, None], rollout)
    actual = eqx.filter_jit(make_learner(settings).dgae.compute_targets)(
        model, rollout, jax.random.key(0)
    )
    return jax.tree.map(lambda column: column[:, 0], actual)


@pytest.mark.parametrize(("terminated", "advantage", "target"), [(False, 8, 10), (True, -1, 1)])
def test_time_limit_bootstraps_and_next_episode_does_not_leak(terminated, advantage, target):
    settings = validate_settings("ppo", {"head": "scalar", "gamma": 0.9, **PLAIN})
    model = set_linear_critic(
        make_model(EnvironmentSpec(OBS_SPACE, spaces.Discrete(2)), settings), 1, [0]
    )
    rollout = Trajectory(
        obs={"observation": np.float32([[2], [50]])},
        action=np.zeros(2, np.int32),
        rewards=np.float32([[1], [1000]]),
        next_obs={"observation": np.float32([[10], [60]])},
        terminated=np.array([terminated, False]),
        first=np.array([True, True]),
        valid=np.array([True, True]),
    )
    advantages, returns, _ = compute_env_targets(settings, model, rollout)
    assert advantages[0] == pytest.approx(advantage)
    assert returns.mean()[0] == pytest.approx(target)


@pytest.mark.parametrize(
    ("changes", "mask", "expected"),
    [
        ({}, None, [0, 10]),
        ({}, [False, True], [4, 4]),
        ({"double_q": True}, None, [4, 4]),
        ({"risk": "cvar:0.5"}, None, [4, 4]),
    ],
)
def test_q_learning_bootstraps_from_distribution_of_single_unmasked_action(changes, mask, expected):
    overrides = {"head": "quantile", "num_quantiles": 2, "tail_means": False, **changes}
    learner = make_learner(settings := validate_settings("qrdqn", overrides | PLAIN))
    model = make_model(EnvironmentSpec(OBS_SPACE, spaces.Discrete(2)), settings)
    models = set_linear_critic(model, 0, [0, 0, 1, 1]), set_linear_critic(model, 0, [0, 10, 4, 4])
    obs = {"observation": np.ones(1, "f")} | ({} if mask is None else {"mask": np.array(mask)})
    assert (
        eqx.filter_jit(learner.compute_bootstrap)(*models, obs, jax.random.key(0)).values.tolist()
        == expected
    )


def test_importance_weights_affect_critic_loss_but_not_errors_or_actor():
    learner = make_learner(
        settings := validate_settings("ddpg", {"head": "scalar", "priority": "sampling"} | PLAIN)
    )
    model = set_linear_critic(
        make_model(EnvironmentSpec(OBS_SPACE, spaces.Box(-1, 1, (1,))), settings), 1, [0]
    )
    obs = {"observation": np.float32([[[1], [3]]])}
    # Errors of 2 and 4 are losses of 2 and 8.
    rewards, zeros = np.float32([[3, 7]]), np.zeros((1, 2), "f")
    batch = Batch(
        obs, zeros[..., None], rewards[..., None], zeros, obs, np.float32([[1, 0.25]]), {}
    )
    rate, polyak = np.float32(0), np.float32(0)
    arguments = (batch, Schedule(rate, np.zeros(2, "f"), polyak), jax.random.key(0))
    update = eqx.filter_jit(learner.update)
    state, errors, metrics = update(learner.init(model), *arguments)
    assert metrics["value_loss"] == pytest.approx(2)
    assert errors.tolist() == [[2, 4]]
    assert metrics["policy_loss"] == 0  # the return scale was not yet known
    assert update(state, *arguments).metrics["policy_loss"] * state.critics[
        "critic"
    ].scale.floored_std == pytest.approx(-2)


@pytest.mark.parametrize(
    ("risk", "terminated", "advantage"),
    [("cvar:0.5", False, 3.05), ("cvar:0.5", True, -4.04), ("mean-cvar:0.5:0", False, 2.5)],
)
def test_budget_utility_is_applied_inside_directional_metric(risk, terminated, advantage):
    """G(s) is {2, 4} and G(s′) is {8, 10}. With y = 4.5, r = 1 and γ = 0.5, y′ is 7.

    So W(s, y) is -3, and W(s′, y′) is 0, or -14 after a termination. Plain DGAE gives 5.5 - 3,
    or 1 - 3, of which a fiftieth breaks ties.
    """
    overrides = {"head": "quantile", "num_quantiles": 2, "tail_means": False, "gamma": 0.5}
    settings = validate_settings("dppo", overrides | PLAIN | {"risk": risk})
    model = make_model(
        EnvironmentSpec(OBS_SPACE, spaces.Discrete(2), augmentations=("budget",)), settings
    )
    model = set_linear_critic(model, 1, [0, 2], feature=1)
    obs, next_obs = (
        {"observation": np.float32([[x]]), "budget": np.float32([[y]])}
        for x, y in [(2, 4.5), (8, 7)]
    )
    flags = np.array([terminated]), np.array([True]), np.array([True])
    rollout = Trajectory(obs, np.zeros(1, np.int32), np.float32([[1]]), next_obs, *flags)
    assert compute_env_targets(settings, model, rollout)[0] == pytest.approx([advantage])


@pytest.mark.parametrize(
    ("length", "lambdas"), [(1, (0, 0.5)), (8, (0.5, 0.875)), (200, (0.9, 0.995))]
)
def test_undiscounted_lambdas_depend_on_episode_length(length, lambdas):
    learner = make_learner(resolve_settings("dppo", {"gamma": 1}))
    assert np.array(learner.dgae._compute_lambdas(length)) == pytest.approx(lambdas)


def test_return_variance_shortens_advantage_horizon_but_not_critic_horizon():
    """The next means are 7, 10 and 13, so the error's variance is 1. A third of each return's
    variance of 6 lies within the horizon. So k is 2, and a λ of 0.5 acts as 0.25.
    """
    states = np.float32([4, 7, 10, 13]).reshape(4, 1, 1)
    all_true = np.ones((3, 1), bool)
    obs, next_obs = ({"observation": part} for part in (states[:-1], states[1:]))
    rewards, first = np.float32([[1], [9], [-20]]), np.array([[True], [False], [False]])
    rollout = Trajectory(
        obs, np.zeros((3, 1), np.int32), rewards[..., None], next_obs, ~all_true, first, all_true
    )
    batch, schedule = Minibatches(rollout, np.arange(3)[None]), Schedule(1.0, np.zeros(2, "f"))

    def prepare_samples(**changes):
        overrides = {"head": "quantile", "num_quantiles": 2, "tail_means": False, "gamma": 0.8}
        learner = make_learner(settings := validate_settings("dppo", overrides | PLAIN | changes))
        model = make_model(EnvironmentSpec(OBS_SPACE, spaces.Discrete(2)), settings)
        state = learner.init(set_linear_critic(model, 1, [-(6**0.5), 6**0.5]))
        samples = eqx.filter_jit(learner.prepare_samples)(
            state, batch, schedule, jax.random.key(0)
        )[1]
        return samples.steps.advantage.tolist(), samples.targets.values.tolist()

    advantages, targets = prepare_samples(gae_lambda=0.5, adaptive_lambda=True)
    half, quarter = prepare_samples(gae_lambda=0.5), prepare_samples(gae_lambda=0.25)
    assert advantages == pytest.approx(quarter[0], rel=1e-4) != half[0]
    assert targets == half[1] != quarter[1]
