"""Off-policy evaluation gives the true value, or no value."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import binom, norm
from toy_tasks import make_small_agent

import ogive
from ogive.checkpoints.file import read_checkpoint
from ogive.checkpoints.migrations import migrate
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.holdout import record_split, select_unseen_episodes, split_holdout
from ogive.datasets.logs import Logs
from ogive.forecasting.forecast import Forecast
from ogive.forecasting.forecaster import Forecaster
from ogive.forecasting.off_policy import OffPolicyEvaluation


def make_logs(reward, lengths, action=None, observation=None, truncated=False, **others):
    """By default, the observation is one noise feature and the action one of two at random."""
    rng, lengths = np.random.default_rng(1), np.asarray(lengths)
    if observation is None:
        observation = rng.standard_normal((len(reward), 1))
    action = rng.integers(2, size=len(reward)) if action is None else action
    spec = EnvironmentSpec(
        spaces.Box(-np.inf, np.inf, observation.shape[1:])
        if observation.ndim == 2
        else spaces.Discrete(observation.max() + 1),
        spaces.Box(-9, 9, (1,)) if action.ndim == 2 else spaces.Discrete(action.max() + 1),
    )
    obs, _ = spec.observations.read_batch(observation.astype(spec.observation_space.dtype))
    truncated = np.broadcast_to(truncated, len(lengths))
    return Logs(spec, obs, action, 1.0 * reward, lengths, truncated, **others)


def evaluate(policy, logs, **options):
    """Return `ogive.forecast(policy, logs).start`, without fitting the ensemble."""
    return OffPolicyEvaluation(policy, logs, **options).start


def assert_estimates(estimate, expected, tolerance):
    assert estimate.low <= expected <= estimate.high
    assert estimate == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("probability", "policy"), [(0.001, "constant"), (0.01, "random"), (0.01, None), (0.05, None)]
)
def test_rare_loss_counts_in_mean_and_cvar(probability, policy):
    rng = np.random.default_rng(0)
    logs = make_logs(1 - 200 * (rng.random(50_000) < probability), [10] * 5000)
    policies = {"constant": lambda _: 1, "random": lambda _: rng.integers(2), None: None}
    start = evaluate(policies[policy], logs)
    losses = np.arange(11)
    expected = ogive.Distribution(10 - 200 * losses, binom.pmf(losses, 10, probability))
    assert_estimates(start.mean(), expected.mean(), 0.05 * expected.std())
    assert_estimates(start.cvar(0.1), expected.cvar(0.1), 0.4 * expected.std())


def test_geometric_lengths_give_their_mean():
    lengths = np.random.default_rng(0).geometric(0.2, 4000)
    start = evaluate(lambda _: 0, make_logs(np.ones(lengths.sum()), lengths))
    assert_estimates(start.mean(), 5, 0.2)


@pytest.mark.parametrize("policy", [None, lambda _: 1])
@pytest.mark.parametrize("logs_final_states", [False, True])
def test_random_truncation_is_unbiased_and_is_no_time_limit(policy, logs_final_states):
    """No episode is logged past step 6, where a time limit would make the mean 3.7."""
    rng = np.random.default_rng(0)
    full, limit = rng.geometric(0.2, 4000), rng.integers(1, 7, 4000)
    lengths, finals = np.minimum(full, limit), rng.standard_normal((4000, 1), np.float32)
    finals = {"observation": finals} if logs_final_states else None
    logs = make_logs(np.ones(lengths.sum()), lengths, truncated=limit < full, finals=finals)
    assert_estimates(evaluate(policy, logs).mean(), 5, 0.5)  # two standard errors


def test_time_limit_ends_the_return_among_censored_episodes():
    rng = np.random.default_rng(0)
    full, limit = rng.geometric(0.2, 4000), np.minimum(rng.geometric(0.1, 4000), 6)
    lengths = np.minimum(full, limit)
    logs = make_logs(np.ones(lengths.sum()), lengths, truncated=limit < full)
    assert_estimates(evaluate(None, logs).mean(), 5 * (1 - 0.8**6), 0.1)


def test_time_limit_that_few_episodes_reach_bounds_the_return():
    full = np.random.default_rng(0).geometric(0.1, 100)
    lengths = np.minimum(full, 20)
    start = evaluate(lambda _: 0, make_logs(-np.ones(lengths.sum()), lengths, truncated=full > 20))
    assert start.cvar(0.1) == pytest.approx(-20, abs=2)


@pytest.mark.filterwarnings("ignore:Too few episodes")
@pytest.mark.parametrize("policy", [None, lambda _: 1])
def test_cvar_interval_of_87_episodes_holds_the_truth(policy):
    expected, covered_count = 1400 - 300 * norm.pdf(norm.ppf(0.1)) / 0.1, 0
    for seed in range(10):
        reward = np.random.default_rng(seed).normal(200, 300 / 7**0.5, 87 * 7)
        cvar = evaluate(policy, make_logs(reward, [7] * 87)).cvar(0.1)
        covered_count += cvar.low < expected < cvar.high
    assert covered_count >= 9


def test_agent_trained_on_the_same_logs_is_evaluated_on_held_out_episodes(tmp_path):
    """Every action's true mean is 0, and the best of each state's four looks better in training."""
    rng = np.random.default_rng(0)
    state, action = rng.integers(30, size=2000), rng.integers(4, size=2000)
    logs = make_logs(rng.standard_normal(2000), [1] * 2000, action, state)
    make_small_agent("qrdqn", logs).learn(2000).save(tmp_path / "agent.ogive", policy_only=True)
    agent = ogive.load(tmp_path / "agent.ogive")
    assert logs.reward[agent.predict(state, deterministic=True)[0] == action].mean() > 0.15
    start = evaluate(agent, logs)
    assert start.episodes == 400
    assert_estimates(start.mean(), 0, 0.25)
    fresh = make_logs(rng.standard_normal(2000), [1] * 2000, action, state)
    assert evaluate(agent, fresh).episodes == 2000
    with pytest.raises(ogive.OgiveError, match="trained on 2,000 of these 2,000 episodes"):
        evaluate(make_small_agent("qrdqn", logs, holdout_fraction=0), logs)


@pytest.mark.parametrize(("crisis_size", "trained_count"), [(1, 1), (18, 15)])
def test_holdout_leaves_a_crisis_in_training(crisis_size, trained_count):
    reward = np.ones(4000)
    reward[2000 : 2000 + crisis_size] = -10_000
    is_trained, is_held_out = split_holdout(make_logs(reward, [1] * 4000), 0.2)
    assert np.sum(is_trained & (reward < 0)) == trained_count
    assert is_held_out.sum() == 800 and np.sum(is_trained & is_held_out) <= 1


def test_equal_episodes_in_fresh_logs_are_not_taken_for_training_data():
    first, second = (
        make_logs(rng.random(500) < 0.5, [1] * 500, observation=np.zeros(500, int))
        for rng in map(np.random.default_rng, (2, 3))
    )
    datasets = record_split(first, 0.2)
    assert select_unseen_episodes(second, datasets).episodes == 500
    assert (
        select_unseen_episodes(first.select_episodes(slice(None, None, -1)), datasets).episodes
        == 100
    )


def test_thirty_columns_with_confounding_are_matched_on_those_that_matter():
    """The logging policy favours action 1 where it pays most. Its true mean is 0."""
    rng = np.random.default_rng(0)
    observation = rng.standard_normal((5000, 30))
    context = observation[:, 7] + observation[:, 20]
    action = 1 * (rng.random(5000) < 0.5 + 0.35 * np.tanh(context))
    logs = make_logs(action * context + rng.standard_normal(5000), [1] * 5000, action, observation)
    start = evaluate(lambda _: 1, logs)
    assert_estimates(start.mean(), 0, 0.1)
    assert_estimates(start.cvar(0.1), -(3**0.5) * norm.pdf(norm.ppf(0.1)) / 0.1, 0.2)
    permuted = make_logs(logs.reward, logs.lengths, action, observation[:, rng.permutation(30)])
    assert np.array_equal(evaluate(lambda _: 1, permuted).values, start.values)
    with pytest.raises(ogive.OgiveError, match="do not cover"):
        evaluate(lambda _: 1, make_logs(logs.reward, logs.lengths, 1 * (context > 0), observation))


def test_policy_with_no_main_effects_is_matched_within_its_decision_regions():
    """The policy and the best action both follow a checkerboard, which no spline selects."""
    rng = np.random.default_rng(0)
    observation, action = rng.uniform(0, 40, (2000, 2)), rng.integers(2, size=2000)
    best = observation.astype(int).sum(axis=1) % 2
    logs = make_logs((action == best) + rng.standard_normal(2000), [1] * 2000, action, observation)
    assert_estimates(evaluate(lambda x: x.astype(int).sum() % 2, logs).mean(), 1, 0.1)


def test_logged_propensities_remove_hidden_confounding():
    rng = np.random.default_rng(0)
    hidden = rng.random(5000) < 0.5
    probability = np.where(hidden, 0.8, 0.2)
    action = 1 * (rng.random(5000) < probability)
    propensity = np.where(action, probability, 1 - probability)
    logs = make_logs(hidden * action, [1] * 5000, action, action_probability=propensity)
    assert_estimates(evaluate(lambda _: 1, logs).mean(), 0.5, 0.03)


def test_continuous_action_gets_its_own_mean_and_spread():
    rng = np.random.default_rng(0)
    action = rng.uniform(0, 2, (5000, 1)).astype(np.float32)
    logs = make_logs(action[:, 0] * rng.normal(1, 1, 5000), [1] * 5000, action)
    start = evaluate(lambda _: 1.5, logs)
    assert_estimates(start.mean(), 1.5, 0.15)
    assert_estimates(start.cvar(0.1), 1.5 - 1.5 * norm.pdf(norm.ppf(0.1)) / 0.1, 0.3)


def test_format_2_forecast_keeps_its_intervals(tmp_path, monkeypatch):
    """Its refits have the means 4, 5 and 6, which give 5 ± 4.303 · √(4/3)."""
    monkeypatch.setattr("ogive.forecasting.forecaster.MAX_UPDATES", 64)
    rng = np.random.default_rng(0)
    logs = make_logs(rng.standard_normal(200), [2] * 100, observation=rng.random((200, 2)))
    forecast = ogive.forecast(lambda _: 1, logs)
    forecast.save(tmp_path / "forecast.ogive")
    loaded = ogive.load(tmp_path / "forecast.ogive")
    assert loaded.start.mean().as_dict() == forecast.start.mean().as_dict()
    tree = read_checkpoint(tmp_path / "forecast.ogive")
    del tree["forecast"]["model_error"]
    tree["forecast"] |= {"totals": np.full(100, 5.0), "refits": np.repeat([[4.0], [5], [6]], 9, 1)}
    migrate(tree, 2)
    mean = Forecast(Forecaster.from_tree(tree)).start.mean()
    assert (mean.low, mean.high) == pytest.approx((0.0317, 9.9683), abs=1e-3)
