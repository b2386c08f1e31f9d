"""`ogive.forecast` on a task whose return distribution is known."""

import json

import gymnasium as gym
import jax
import numpy as np
import pytest
from export.helpers import open_session
from extras import require_extra
from gymnasium import spaces
from scipy import stats
from toy_tasks import Sides, make_small_agent

import ogive
from ogive.core.observations import ObservationLayout
from ogive.environments.options import EnvOptions
from ogive.environments.source import EnvSource
from ogive.evaluation.evaluate import make_runner
from ogive.evaluation.outcomes import Outcomes
from ogive.forecasting.conformal import compute_conformal_shifts
from ogive.forecasting.forecaster import collect_observed_outcomes
from ogive.forecasting.support import estimate_support
from ogive.networks.inputs import ObservationNormalizer
from ogive.networks.modules import replace_fields
from ogive.normalization.observations import Normalizer


class Stakes(gym.Env):
    """Truncates after four steps. Each reward is `base` plus the stake times N(1, 1)."""

    observation_space = spaces.Dict({"stake": spaces.Box(0, 9, (2,)), "mood": spaces.Discrete(3)})
    action_space = spaces.Discrete(2)

    def __init__(self, base=0.0):
        self.base = base

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.stake = 0, self.np_random.uniform(1, 3)
        return make_obs(self.stake), {}

    def step(self, action):
        self.time += 1
        reward = self.base + action * self.stake * self.np_random.normal(1)
        return make_obs(self.stake, self.time % 2), reward, False, self.time == 4, {}


def make_obs(stake, mood=0, constant=5):
    return {"stake": np.float32([stake, constant]), "mood": mood}


def constant_policy(observation):
    return 1


@pytest.fixture(scope="module")
def forecast():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ogive.forecasting.forecaster.MAX_UPDATES", 2048)
        return ogive.forecast(constant_policy, Stakes, episodes=1500, env_kwargs={"base": 100})


@pytest.mark.parametrize(("stake", "step"), [(1.3, 0), (2.7, 0), (2, 2), (2.7, 3)])
def test_forecast_matches_true_return_to_go(forecast, stake, step):
    steps_left = 4 - step
    exact = stats.norm(steps_left * (100 + stake), steps_left**0.5 * stake)
    z = forecast.return_distribution(make_obs(stake, step % 2), step=step)
    expected = [exact.mean(), exact.ppf(0.05), exact.mean() - 1.755 * exact.std()]
    assert [z.mean(), z.quantile(0.05), z.cvar(0.1)] == pytest.approx(expected, abs=exact.std() / 2)
    assert z.familiar is True


def test_forecast_without_step_marginalizes_over_steps(forecast):
    z = forecast.return_distribution([make_obs(2, mood=0), make_obs(2, mood=1)])
    assert z.quantile([0.25, 0.75]) == pytest.approx(np.array([[204, 408], [102, 306]]), abs=8)


def test_start_distribution_equals_episode_returns(forecast):
    evaluation = ogive.evaluate(constant_policy, Stakes, 1500, env_kwargs={"base": 100})
    assert forecast.start.values == pytest.approx(np.sort(evaluation.returns))


def test_forecast_is_calibrated_on_new_episodes(forecast):
    calibration = ogive.calibrate(forecast, Stakes, 500, policy=constant_policy)
    assert 0.85 < calibration.coverage(0.9) < 0.96 and not calibration.faults
    assert not set(calibration.realised) & set(forecast.start.values)
    shifted = ogive.calibrate(forecast, Stakes, 50, policy=constant_policy, env_kwargs={"base": 97})
    assert shifted.faults == ("too high",)


@pytest.mark.parametrize(
    ("observation", "step"),
    [(make_obs(5), 0), (make_obs(2, mood=2), 0), (make_obs(2, constant=6), None), (make_obs(2), 4)],
)
def test_out_of_support_state_warns_and_returns_pooled_distribution(forecast, observation, step):
    with pytest.warns(UserWarning, match="rare or unseen in the forecast's 1,500 episodes"):
        z = forecast.return_distribution(observation, step)
    assert z.familiar is False
    assert z.quantile(0.05) < 105 and z.quantile(0.95) > 400


def test_tail_level_with_too_few_episodes_warns(forecast):
    for z in (forecast.start, forecast.return_distribution(make_obs(2), 0)):
        for measure in (z.cvar, z.quantile):
            with pytest.warns(UserWarning, match="Play 10,000 or more"):
                measure(0.001)
    with pytest.warns(UserWarning, match="finer than the forecast's 32 quantiles"):
        z.cvar(0.02)


def is_supported(space, observations, queries, steps=1):
    """Return which `queries` are in the support of `observations`, at `steps` per episode."""
    layout, (episode, time) = (
        ObservationLayout(space),
        np.divmod(np.arange(len(observations)), steps),
    )
    kept, inputs = (
        layout.read_batch(observations)[0],
        ObservationNormalizer(layout.leaves, normalize=True),
    )
    columns = {name: column[:, None] for name, column in kept.items()}
    _, statistics = Normalizer().update_statistics(
        inputs, columns, np.ones((len(observations), 1), bool)
    )
    inputs = replace_fields(inputs, statistics=jax.device_put(statistics))
    support = estimate_support(
        inputs, Outcomes(episode, time, kept, time, time), np.random.default_rng(0)
    )
    contains = jax.jit(jax.vmap(type(support).contains_observation, (None, None, 0)))
    return np.asarray(contains(support, inputs, layout.read_batch(queries)[0]))


def test_support_includes_new_samples_and_excludes_outliers(monkeypatch):
    rng, unbounded = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (1,))
    few = is_supported(spaces.Box(0, 1, (6,)), rng.random((100, 6)), rng.random((200, 6)), steps=5)
    assert few.mean() > 0.95
    skewed = np.float32(rng.lognormal(size=(5000, 1)))
    assert is_supported(unbounded, skewed, [[1], [8], [1e3], [1e9]]).tolist() == [
        True,
        True,
        False,
        False,
    ]
    states = np.repeat([0, 1, 2], [3000, 40, 4])
    assert is_supported(spaces.Discrete(4), states, [0, 1, 2, 3]).tolist() == [
        True,
        True,
        False,
        False,
    ]
    monkeypatch.setattr("ogive.forecasting.support.MAX_VALUES", 1)
    assert is_supported(spaces.Discrete(200), np.arange(2000) % 200, np.arange(200)).all()


def test_subsampling_retains_every_step_index(monkeypatch):
    monkeypatch.setattr("ogive.evaluation.outcomes.MAX_STORED_STEPS", 30)
    runner = make_runner(constant_policy, EnvSource(Stakes), 40, 0, None, EnvOptions())
    data, _ = collect_observed_outcomes(runner, 1, lambda _: None)
    assert np.bincount(data.time).tolist() == [40, 10, 10, 10]


def test_forecast_saves_loads_and_exports(forecast, command):
    forecast.save("stakes.ogive")
    loaded, steps = ogive.load("stakes.ogive"), [0, 1, 3]
    states = [make_obs(1.5), make_obs(2.5, 1), make_obs(8, 1)]
    with pytest.warns(UserWarning, match="For 1 of 3"):
        z, reloaded = (each.return_distribution(states, steps) for each in (forecast, loaded))
    assert reloaded.values.tolist() == z.values.tolist()
    assert (loaded.start.mean(), loaded.episodes) == (forecast.start.mean(), 1500)
    assert ogive.calibrate(loaded, Stakes, 20, policy=constant_policy).realised.min() > 90

    assert "holds a forecast" in command("eval stakes.ogive", 2)
    with pytest.raises(ogive.OgiveError, match="no other arguments"):
        ogive.load("stakes.ogive", Stakes)
    require_extra("onnx")
    assert "Input: step, int64" in command("export stakes.ogive --onnx stakes.onnx")
    session = open_session("stakes.onnx")
    feed = {f"observation.{key}": np.array([each[key] for each in states]) for key in states[0]}
    values, weights, familiar = session.run(None, feed | {"step": np.array(steps)})
    assert (values * weights).sum(axis=1) == pytest.approx(z.mean(), rel=1e-4)
    assert familiar.tolist() == [True, True, False]
    assert json.loads(session.get_modelmeta().custom_metadata_map["ogive"])["gamma"] == 1


def test_forecast_command_applies_discount_and_never_overwrites_agent(
    command, monkeypatch, short_fits
):
    monkeypatch.setitem(
        gym.registry, "Stakes-v0", gym.envs.registration.EnvSpec("Stakes-v0", Stakes)
    )
    make_small_agent("dppo", "Stakes-v0", env_kwargs={"base": 1e6}).save("agent.ogive")
    assert "is no forecast" in command("forecast agent.ogive --out agent.ogive", 2)
    assert "--check takes" in command("forecast agent.ogive --check -1", 2)
    assert "agent.ogive" in command("forecast agent.ogive --out agent.ogive/f.ogive", 2)
    output = command("forecast agent.ogive --out f.ogive --gamma 0.5 --episodes 20 --check 10")
    assert "too few episodes for its tails" in output and "Calibration over 10" in output
    forecast = ogive.load("f.ogive")
    assert forecast.start.mean() == pytest.approx(1.875e6, abs=10)
    assert forecast.return_distribution(make_obs(2), 2).mean() == pytest.approx(1.5e6, rel=0.02)


def test_conformal_shifts_calibrate_quantiles_and_tail_means():
    returns, episode = np.linspace(0, 8, 8001), np.arange(8001)
    shifts = compute_conformal_shifts(np.ones((8001, 4)), np.full(8001, 2.0), returns, episode)
    # The inner levels, 3/8 and 5/8, lie at 3 and 5. Beyond each is 9/16 on average, over 1/4.
    assert 1 + 2 * shifts == pytest.approx([0.75, 3, 5, 7.25], abs=0.01)
    few = compute_conformal_shifts(np.ones((8001, 4)), np.full(8001, 2.0), returns, episode % 4)
    assert (1 + 2 * few)[1:3] == pytest.approx([2.875, 5.125], abs=0.01)


def test_conformal_shifts_cap_weight_of_long_episode():
    returns = np.append(np.linspace(0, 8, 801), np.full(800, -50))
    episode = np.minimum(np.arange(1601), 801)
    shifts = compute_conformal_shifts(np.zeros((1601, 4)), np.ones(1601), returns, episode)
    assert shifts[1:3] == pytest.approx([3, 5], abs=0.02)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda f: ogive.forecast(constant_policy, Stakes, episodes=9), "must be 10 to 100,000"),
        (lambda f: ogive.forecast(constant_policy, Stakes, gamma=2), "gamma must be"),
        (lambda f: f.return_distribution([1, 2]), "must be the policy's input"),
        (lambda f: f.return_distribution(make_obs(2), step=-1), "step must be"),
        (lambda f: f.return_distribution(make_obs(2), step=[[1], [1, 2]]), "step must be"),
        (lambda f: f.return_distribution(make_obs(2), step=[0, 1]), "each of the 1 observations"),
        (lambda f: ogive.calibrate(f, Stakes), "as policy="),
        (
            lambda f: ogive.calibrate(f, Sides, 10, policy=constant_policy, env_kwargs={}),
            "observation space",
        ),
        (lambda f: ogive.calibrate(constant_policy, Stakes), "make a forecast"),
        (lambda f: ogive.evaluate(f, Stakes), "A policy must be"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(forecast, invalid_call, message):
    with pytest.raises(ogive.OgiveError, match=message):
        invalid_call(forecast)
