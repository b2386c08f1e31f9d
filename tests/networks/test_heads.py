import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.distributions.atoms import Atoms
from ogive.distributions.distribution import Distribution
from ogive.distributions.scale import Moments, ReturnScale
from ogive.networks.critic import Critic
from ogive.networks.heads import HEADS
from ogive.networks.modules import label_parameter_groups
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import Torso

KEY = jax.random.key(0)
FEATURES = np.float32([0.5, -1, 2, 1])
SMALL = {"hidden_sizes": (8,), "num_quantiles": 8, "num_cosines": 4, "dueling": False}


def make_head(head, choices=2, **overrides):
    options = resolve_settings("dqn", SMALL | {"head": head} | overrides).build_options(
        NetworkOptions
    )
    return HEADS[head](len(FEATURES), choices, options, np.random.default_rng(0))


def perturb_weights(head):
    """Perturb the weights. Outputs are initialized to zero, which would hide most bugs."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: np.float32(np.asarray(x) + rng.normal(0, 0.3, x.shape)) if x.ndim == 2 else x,
        head,
    )


def set_logits(head, logits):
    """Return the categorical `head` with constant `logits` for any features."""
    return eqx.tree_at(lambda head: head.readout.output.bias, head, np.float32(logits).ravel())


def make_atoms(values, weights):
    return Atoms(np.float32(values), np.float32(weights))


def make_scale(mean, std, low, high):
    return ReturnScale(Moments(*np.float32([mean, std**2, 1])), np.float32(low), np.float32(high))


rescale_head = jax.jit(lambda head, scale: head.rescale_outputs(scale))
predict = jax.jit(lambda head, features=FEATURES: head(jnp.asarray(features)))


@jax.jit
def compute_loss_and_grads(head, target):
    def compute_loss(head, features):
        result = head.compute_loss(features, 0, target, KEY)
        return result.loss, result

    grads, result = jax.grad(compute_loss, (0, 1), has_aux=True)(head, jnp.asarray(FEATURES))
    return result, *grads


def make_trainer(head, steps=1500, **overrides):
    """Return a function that fits a critic to a target, at a constant zero observation."""
    options = resolve_settings(
        "ppo", {"head": head, "hidden_sizes": (16, 16), "num_cosines": 8} | overrides
    ).build_options(NetworkOptions)
    rng, box = np.random.default_rng(0), spaces.Box(0, 1, (1,))
    critic = Critic(Torso(EnvironmentSpec(box, box), options, rng), 1, options, rng)
    rates = {"main": optax.cosine_decay_schedule(0.02, steps), "fractions": 1e-3, "statistics": 0}
    optimizer = optax.partition(
        {name: optax.adam(rate) for name, rate in rates.items()}, label_parameter_groups
    )

    @jax.jit
    def train(target):
        obs = {"observation": jnp.zeros(1)}
        statistics = ReturnScale.make_empty().update_statistics(
            jax.tree.map(lambda x: x[None], target), jnp.ones(1), 1
        )
        start = critic.rescale_outputs(statistics.extend_range(target.values))

        def scan_step(state, key):
            critic, opt_state = state
            grads = jax.grad(lambda c: c.head.compute_loss(c.torso(obs), 0, target, key).loss)(
                critic
            )
            updates, opt_state = optimizer.update(grads, opt_state)
            return (optax.apply_updates(critic, updates), opt_state), None

        keys = jax.random.split(KEY, steps)
        (fitted, _), _ = jax.lax.scan(scan_step, (start, optimizer.init(start)), keys)
        return fitted.head(fitted.torso(obs)).select_row(0)

    return lambda values, weights: Distribution(*train(make_atoms(values, weights)))


@pytest.mark.parametrize("head", HEADS)
def test_head_learns_rare_loss_at_any_scale_and_bernoulli_from_constant_observation(head):
    train = make_trainer(head, num_atoms=301)
    for return_scale in (1, 0.01, 1e4):
        z = train([return_scale, -300 * return_scale], [0.995, 0.005])
        assert z.mean() / return_scale == pytest.approx(-0.505, abs=0.25)
        if head != "scalar":
            assert z.quantile(0.5) / return_scale == pytest.approx(1, abs=0.7)
            assert z.cvar(0.1) / return_scale == pytest.approx(-14.05, abs=2)
        if head == "fqf":
            assert z.weights.max() < 0.5
    if head != "scalar":
        bernoulli = train([0, 10], [0.5, 0.5])
        np.testing.assert_allclose(bernoulli.quantile([0.25, 0.75]), [0, 10], atol=0.5)


@pytest.mark.parametrize("head", ["quantile", "implicit"])
def test_outermost_atoms_equal_means_of_their_own_intervals(head):
    # Of 8 intervals, the lowest holds -40 and -20 equally, and the next -16 and then 0.
    low = [-40, -20, -16, 0], [1 / 16, 1 / 16, 1 / 24, 1 / 3]
    z = make_trainer(head, num_quantiles=8)([*low[0], *(-x for x in low[0])], low[1] * 2)
    assert z.values[[0, -1]] == pytest.approx([-30, 30], abs=1.5)


@pytest.mark.parametrize(
    ("head", "given"),
    [
        ("scalar", {}),
        ("quantile", {}),
        ("quantile", {"dueling": True}),
        ("quantile", {"smooth_actions": True}),
        ("implicit", {"dueling": True}),
        ("fqf", {"smooth_actions": True}),
    ],
    ids=str,
)
def test_rescaling_preserves_predictions(head, given):
    @jax.jit
    def rescale_twice(head, first, second):
        head = eqx.tree_at(
            lambda head: head.readout.readout, head.rescale_outputs(first), head.readout.readout
        )
        moved = head.rescale_outputs(second)
        return predict(head), predict(moved), moved.readout.unit

    start = perturb_weights(make_head(head, **given))
    before, after, return_scale = rescale_twice(
        start, make_scale(3, 2, 0, 9), make_scale(-40, 200, -900, 9)
    )
    assert np.ptp(np.asarray(before.values)) > 0.02
    assert return_scale == pytest.approx(200, rel=0.01)
    np.testing.assert_allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("dueling", [False, True])
def test_moving_support_preserves_predictions(dueling):
    head = rescale_head(make_head("categorical", dueling=dueling), make_scale(0, 1, -10, 10))
    logits = np.array([-(((np.linspace(-14, 14, 51) - mean) / 2) ** 2) / 2 for mean in (-3, 5)])
    head = set_logits(head, [logits.mean(0), *logits] if dueling else logits)
    moved = rescale_head(head, make_scale(0, 1, -10, 30))
    np.testing.assert_allclose(moved.ends, [-14, 38])
    for z in (Distribution(*predict(head)), Distribution(*predict(moved))):
        np.testing.assert_allclose([z.mean(), z.std()], [[-3, 5], [2, 2]], atol=0.05)


@pytest.mark.parametrize("low", [-100, -94.5, -30])
def test_large_support_move_keeps_mass_near_old_support(low):
    head = rescale_head(make_head("categorical"), make_scale(0, 1, -0.01, 0.01))
    z = Distribution(*predict(rescale_head(head, make_scale(0, 1, low, 100))))
    spacing = z.values[0, 1] - z.values[0, 0]
    assert (z.cdf(spacing) - z.cdf(-spacing) > 0.9).all()


@pytest.mark.parametrize(
    ("given", "ends"),
    [
        ({}, [-14, 14]),
        ({"v_min": -1}, [-1, 14]),
        ({"v_max": 2}, [-14, 2]),
        ({"v_min": -1, "v_max": 2}, [-1, 2]),
        ({"v_min": 100}, [100, 100.1]),
        ({"v_max": -100}, [-100.1, -100]),
    ],
)
def test_support_adapts_with_headroom_and_respects_configured_bounds(given, ends):
    head = rescale_head(make_head("categorical", **given), make_scale(0, 1, -10, 10))
    np.testing.assert_allclose(head.ends, ends, rtol=1e-6)
    assert eqx.tree_equal(
        jax.device_get(rescale_head(head, make_scale(0, 1, -13, 13))), jax.device_get(head)
    )


@pytest.mark.parametrize("head", HEADS)
def test_zero_then_growing_rewards_give_finite_results(head):
    @jax.jit
    def run_updates(head):
        def scan_step(state, size):
            head, statistics = state
            targets = Atoms.from_samples(size * jnp.array([[1.0, 2], [3, 4]]))
            statistics = statistics.update_statistics(targets, jnp.ones(2), 2)
            head = head.rescale_outputs(statistics)
            result, grads, _ = compute_loss_and_grads(head, targets.select_row(1))
            head = jax.tree.map(lambda weight, grad: weight - 0.01 * grad, head, grads)
            return (head, statistics), (result, grads, statistics.floored_std, predict(head))

        return jax.lax.scan(
            scan_step, (head, ReturnScale.make_empty()), jnp.array([0.0, 0, 1, 1, 100])
        )[1]

    _, _, units, z = history = jax.device_get(run_updates(make_head(head)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(history))
    assert units[-1] > 50 * units[-2] > 50
    if head == "categorical":
        assert z.values[-1].max() >= 350


def test_cross_entropy_is_finite_for_extreme_logits():
    head = set_logits(make_head("categorical", 1, num_atoms=2, v_min=0, v_max=1), [0, -200])
    result, grads, _ = compute_loss_and_grads(head, make_atoms([0, 1], [1, 0]))
    assert result.loss == pytest.approx(0, abs=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))

    result, _, _ = compute_loss_and_grads(head, make_atoms([0, 7], [0.75, 0.25]))
    assert (result.loss, result.error, result.metrics["clipped_mass"]) == (50, 1.75, 0.25)


@pytest.mark.parametrize(("head", "error"), [("scalar", 2), ("quantile", 5)])
def test_error_is_in_reward_units(head, error):
    result, _, _ = compute_loss_and_grads(
        rescale_head(make_head(head), make_scale(5, 9, 0, 9)), make_atoms([-2, 8], [0.5] * 2)
    )
    assert result.error == pytest.approx(error, abs=1e-4)


def test_each_fqf_loss_updates_only_its_own_parameters():
    head = perturb_weights(make_head("fqf", scale_returns=False))
    target = make_atoms([-2, 4], [0.5, 0.5])

    @jax.jit
    def compute_gradients(*args):
        def regression(head, features, target):
            return head._compute_loss(features, head._compute_quantiles(features), 0, target).loss

        def fraction(head, features, target):
            return head._compute_fraction_loss(features, 0, head._compute_quantiles(features))

        return jax.grad(regression, (0, 1))(*args), jax.grad(fraction, (0, 1))(*args)

    def get_updated_groups(grads):
        labels = jax.tree.leaves((label_parameter_groups(head), "torso"))
        pairs = zip(labels, jax.tree.leaves(grads), strict=True)
        return {label for label, grad in pairs if np.any(np.asarray(grad))}

    regression, fraction = jax.device_get(compute_gradients(head, FEATURES, target))
    assert get_updated_groups(regression) == {"main", "torso"}
    assert get_updated_groups(fraction) == {"fractions"}
    combined = compute_loss_and_grads(head, target)[1:]
    for a, b, total in zip(*map(jax.tree.leaves, (regression, fraction, combined)), strict=True):
        np.testing.assert_allclose(a + b, total, atol=1e-5)


@pytest.mark.parametrize("weighted", [True, False])
def test_fqf_weights_targets_by_width_unless_disabled(weighted):
    head = perturb_weights(make_head("fqf", weight_targets=weighted))
    z, target = jax.jit(lambda head, x: (head(x), head.compute_bootstrap(x, head(x), KEY)))(
        head, FEATURES
    )
    assert np.ptp(np.asarray(z.weights)) > 0.05
    np.testing.assert_allclose(target.weights, z.weights if weighted else 1 / 8)


def test_fqf_loss_is_finite_for_extreme_logits_and_large_returns():
    head = perturb_weights(make_head("fqf", num_quantiles=3, tail_means=False, scale_returns=False))
    head = eqx.tree_at(lambda head: head.proposal.bias, head, np.float32([100, -100, 0]))
    result, *grads = compute_loss_and_grads(head, make_atoms([9e3, 11e3], [0.5, 0.5]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result, grads)))
    assert result.metrics["smallest_width"] > 0.005


def test_fqf_accepts_single_fraction():
    head = make_head("fqf", num_quantiles=1, tail_means=False, scale_returns=False)
    assert compute_loss_and_grads(head, make_atoms([2], [1]))[0].loss == pytest.approx(1)


def test_implicit_head_samples_targets_and_predicts_on_grid():
    head = jax.device_put(
        perturb_weights(make_head("implicit", num_acting_quantiles=5, scale_returns=False))
    )
    sample = jax.jit(
        jax.vmap(lambda x, key: (head(x), head.compute_bootstrap(x, head(x), key)), (None, 0))
    )
    predicted, sampled = jax.device_get(sample(FEATURES, jax.random.split(KEY)))
    assert (predicted.values.shape, sampled.values.shape) == ((2, 2, 5), (2, 2, 8))
    assert not np.allclose(*sampled.values)


@pytest.mark.parametrize(("head", "expected"), [("scalar", [0.75]), ("quantile", [0, 1])])
def test_lambda_mask_is_constant_for_means_and_bernoulli_for_distributions(head, expected):
    decay = jnp.full((1, 1), 0.75)
    mask = np.asarray(
        jax.jit(lambda h: h.sample_lambda_mask(decay, (1, 4000), KEY))(make_head(head))
    )
    assert np.unique(mask).tolist() == expected
    assert mask.mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("head_norm", [False, True])
def test_head_norm_makes_activations_invariant_to_bias_shift(head_norm):
    hidden = make_head("categorical", head_norm=head_norm).readout.hidden
    shifted = eqx.tree_at(lambda layer: layer.dense.bias, hidden, hidden.dense.bias - 50)
    before, after = (layer(jnp.asarray(FEATURES)) for layer in (hidden, shifted))
    assert before.any()
    np.testing.assert_allclose(after, head_norm * before, atol=1e-4)
