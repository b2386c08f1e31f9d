"""Intervals rest on the distinct episodes, and chance repeats keep the full sample size."""

import gymnasium as gym
import numpy as np
import pytest
from toy_tasks import make_small_agent

import ogive
from ogive.distributions.distribution import Distribution
from ogive.evaluation.estimates import estimate_with_interval

pytestmark = pytest.mark.filterwarnings("ignore:Only 17 of")
PRICES = np.random.default_rng(0).lognormal(size=(17, 8))


class Weeks(gym.Env):
    """Replays a row of `prices`. Action 1 sells a unit, and the units sold are observed too."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, order="cyclic", prices=PRICES):
        self.order, self.prices, self.index = order, prices, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self.order == "reseeded" else seed)
        self.index = self.index + 1 if self.order == "cyclic" else self.np_random.integers(10**6)
        self.week, self.time, self.sold = self.prices[self.index % len(self.prices)], 0, 0
        return np.float32([self.week[0], 0]), {}

    def step(self, action):
        reward = float(self.week[self.time] * action)
        self.time, self.sold = self.time + 1, self.sold + action
        observation = np.float32([self.week[self.time], self.sold])
        return observation, reward, self.time + 1 == len(self.week), False, {}


class Compounding(Weeks):
    """Independent episodes with real-valued observations, which often repeat by chance."""

    def __init__(self, probability, length):
        self.probability, self.length = probability, length

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        losses = self.np_random.random(self.length) < self.probability
        self.week = np.cumprod(np.where(losses, 0.71, 1.13))
        self.time = self.sold = 0
        return np.float32([1, 0]), {}


def sell(observation):
    return 1


def sell_at_random(observation):
    return np.random.randint(2)


def test_cycled_weeks_give_interval_of_distinct_weeks():
    with pytest.warns(UserWarning, match="17 of the 340 episodes are distinct"):
        result = ogive.evaluate(sell, Weeks, 340)
    assert result.distinct_episodes == 17
    assert "17 of the 340 episodes are distinct" in repr(result)
    with pytest.warns(UserWarning, match="17 of the 340"):
        cvar = result.cvar(0.1)
    totals = PRICES[:, :-1].sum(axis=1)
    for actual, statistic in (
        (cvar, lambda z: z.cvar(0.1)),
        (result.risk("mean"), Distribution.mean),
    ):
        assert actual.as_dict() == pytest.approx(
            estimate_with_interval(statistic, totals).as_dict(), rel=0.05
        )


@pytest.mark.parametrize("policy", [sell, sell_at_random])
@pytest.mark.parametrize(
    ("order", "prices"),
    [
        ("cyclic", PRICES),
        ("cyclic", PRICES[:, :2]),
        ("random", PRICES),
        ("random", np.random.default_rng(0).poisson(20, (17, 30))),
        ("random", np.lib.stride_tricks.sliding_window_view(PRICES.ravel(), 12)[:17]),
    ],
    ids=["cyclic", "one-step", "random", "integers", "overlapping"],
)
def test_replayed_weeks_are_counted_under_any_order_and_policy(policy, order, prices):
    assert ogive.evaluate(policy, Weeks(order, prices), 150).distinct_episodes == 17


@pytest.mark.parametrize("env", [Weeks(prices=PRICES[:1]), Weeks("reseeded")])
def test_fixed_series_has_no_interval(env):
    result = ogive.evaluate(sell, env, 20)
    assert "Every episode is the same" in repr(result)
    assert not result.risk("mean").has_interval
    table = ogive.compare({"sell": sell, "hold": lambda _: 0}, env, 20)
    assert table.distinct_episodes == 1 and "Every episode is the same" in str(table)
    assert repr(table.difference("sell", "hold")) == f"{result.mean():.4g} (no interval)"


@pytest.mark.parametrize(
    "env",
    [
        "FrozenLake-v1",
        "Blackjack-v1",
        *(Compounding(0.5, length) for length in (2, 6, 11)),
        *(Compounding(probability, 20) for probability in (0.002, 0.05)),
    ],
)
def test_chance_repeats_keep_full_sample_size(env):
    result = ogive.evaluate(sell, env, 200)
    assert len(set(result.returns)) < 200 == result.distinct_episodes


def test_comparison_rests_on_distinct_weeks():
    table = ogive.compare({"hold": lambda _: 0, "sell": sell}, Weeks, 340)
    expected = estimate_with_interval(Distribution.mean, PRICES[:, :-1].sum(axis=1))
    assert table.difference("sell", "hold").as_dict() == pytest.approx(expected.as_dict(), rel=0.05)
    assert table.as_dict()["policies"]["sell"]["cvar:0.1"] is None
    assert "17 of the 340 episodes are distinct" in str(table)


def test_calibration_rests_on_distinct_weeks():
    agent = make_small_agent("qrdqn", Weeks)
    once, repeated = (ogive.calibrate(agent, Weeks, count) for count in (17, 170))
    assert repeated.distinct_episodes == 17
    assert "17 of the 170 episodes are distinct" in " ".join(repeated.notes)
    assert repeated.crps().as_dict() == pytest.approx(once.crps().as_dict(), rel=0.05)


def test_forecast_rests_on_distinct_weeks(monkeypatch, tmp_path):
    monkeypatch.setattr("ogive.forecasting.forecaster.MAX_UPDATES", 50)
    with pytest.warns(UserWarning, match="17 of the 170 episodes are distinct"):
        ogive.forecast(sell, Weeks, episodes=170).save(tmp_path / "forecast.ogive")
    forecast = ogive.load(tmp_path / "forecast.ogive")
    assert (forecast.episodes, forecast.distinct_episodes) == (170, 17)
    with pytest.warns(UserWarning, match="holds 1.7 of 17"):
        forecast.start.cvar(0.1)
    assert ogive.calibrate(forecast, Weeks, 170, policy=sell).distinct_episodes == 17
