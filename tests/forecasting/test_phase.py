"""The forecast phase: training ends by fitting a forecast to the frozen policy's rollouts."""

import copy
import itertools
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from export.helpers import open_session
from extras import mark_slow, skip_without
from toy_tasks import ONLY_STATE, Bandit, Doors, Sides, Timed, have_same_weights, make_small_agent

import ogive
from ogive.forecasting.fitting import EnsembleFitter
from ogive.forecasting.recorded_steps import STEP_COLUMNS, compute_outcomes
from ogive.training.schedule import TrainingSchedule

FIXTURES = Path(__file__).parents[1] / "fixtures"
WITH_FORECAST = {"forecast_share": 0.5, "eval_interval": 0}


class ActionCostEnv(Timed):
    """Two steps, each with a reward of N(0, 1) minus ten times the squared action."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        self.time += 1
        reward = self.np_random.normal() - 10 * float(action[0]) ** 2
        return ONLY_STATE - self.time, reward, self.time == 2, False, {}


def make_doors_agent(**overrides):
    return make_small_agent("qrdqn", Doors, gamma=0.8, **WITH_FORECAST | overrides)


@pytest.fixture(scope="module")
def trained():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ogive.forecasting.recorder.UPDATE_COUNT_RANGE", (256, 256))  # `short_fits`
        return make_doors_agent().learn(4096)


def test_returns_accumulate_per_stream_until_episode_end():
    rows = [  # two environments, step by step
        (0, 1.0, False, False, True, -1),
        (1, 10.0, False, True, True, 0),  # a time limit
        (0, 2.0, True, True, False, -1),  # a termination, at a step that is not retained
        (0, 4.0, False, False, True, 1),  # still running
        (1, 40.0, True, True, True, -1),
    ]
    steps = dict(zip(STEP_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))
    summaries = {"kept": {"x": np.array([0, 1, 3, 4])}, "finals": {"x": np.array([7, 8])}}
    data, truncations, episodes = compute_outcomes({"steps": steps} | summaries, 0.5)
    assert data.kept["x"].tolist() == [0, 3, 1, 4]
    assert data.realised.tolist() == [2, 4, 10, 40]
    assert data.bootstrap_weight.tolist() == [0, 0.5, 0.5, 0]
    assert truncations.kept["x"][truncations.of_step[1:3]].tolist() == [8, 7]
    assert (data.episode.tolist(), episodes) == ([0, 1, 2, 3], 3)


def test_long_episode_splits_at_decorrelation_span():
    ones = np.ones(25, bool)
    columns = 0 * ones, 1.0 * ones, ~ones, ~ones, ones, np.arange(25) - 24
    steps = dict(zip(STEP_COLUMNS, columns, strict=True))
    data, _, episodes = compute_outcomes({"steps": steps, "kept": {"x": ones}, "finals": {}}, 0.5)
    assert (np.bincount(data.episode).tolist(), episodes) == ([10, 10, 5], 2)


def test_each_learn_call_reserves_fraction_for_forecast_phase():
    first = TrainingSchedule(True).with_end(0, 1000)
    assert first.get_learning_end(0.1) == 900
    assert first.with_end(400, 2000).get_learning_end(0.1) == 1800
    assert first.with_end(1000, 2000).get_learning_end(0.1) == 1900
    assert first.with_end(950, 1000) == first


@pytest.mark.parametrize("algo", ["dppo", *mark_slow("ppo")])
def test_forecast_describes_evaluation_policy_without_exploration(algo, skip_updates):
    agent = make_small_agent(algo, ActionCostEnv, gamma=1, **WITH_FORECAST).learn(8192)
    z, truth = agent.return_distribution(ONLY_STATE), ogive.evaluate(agent, ActionCostEnv, 1000)
    assert ogive.evaluate(agent, ActionCostEnv, 200, deterministic=False).mean() < -4
    assert (agent.steps, z.source, z.episodes) == (8192, "forecast", 2048)
    assert z.mean() == pytest.approx(truth.mean(), abs=0.2)
    assert z.cvar(0.1) == pytest.approx(truth.cvar(0.1), abs=0.3)
    calibration = ogive.calibrate(agent, ActionCostEnv, 500)
    assert calibration.coverage(0.9) == pytest.approx(0.9, abs=0.04)
    assert "by its forecast, from 2,048 episodes" in str(calibration)


@pytest.mark.slow
def test_forecast_bootstraps_past_time_limit_with_untrained_critic():
    env = gym.wrappers.TransformAction(Doors(), lambda _: 1, Doors.action_space)
    agent = make_small_agent("qrdqn", env, gamma=0.8, learning_starts=10**6, **WITH_FORECAST).learn(
        4096
    )
    z = agent.return_distribution(ONLY_STATE)
    assert (z.mean(), z.std()) == pytest.approx((5, (1 / (1 - 0.8**2)) ** 0.5), abs=0.35)


def test_other_action_uses_critic_shifted_by_correction(trained):
    critic_predictor = trained._state.predictor.without_forecast()
    critic = critic_predictor.predict_distribution([ONLY_STATE] * 2, [0, 1], None)
    critic = critic.mean()
    greedy, other = (trained.return_distribution(ONLY_STATE, action) for action in (1, 0))
    both = trained.return_distribution([ONLY_STATE] * 2, [1, 0])
    assert greedy.values.tolist() == trained.return_distribution(ONLY_STATE).values.tolist()
    assert (greedy.source, other.source, *both.source) == ("forecast", "critic") * 2
    assert both.mean() == pytest.approx([greedy.mean(), other.mean()], rel=1e-5)
    assert greedy.mean() - other.mean() == pytest.approx(critic[1] - critic[0], abs=1e-4)
    assert greedy.mean() != pytest.approx(critic[1], abs=1e-4)


def test_unsupported_level_or_state_warns(trained, short_fits):
    z = trained.return_distribution(ONLY_STATE)
    with pytest.warns(UserWarning, match="Too few episodes"):
        z.cvar(0.01)
    agent = make_small_agent("qrdqn", Sides, **WITH_FORECAST).learn(1024)
    with pytest.warns(UserWarning, match="rare or unseen.*the critic's"):
        z = agent.return_distribution([50.0, 50.0])
    assert (z.source, z.familiar) == ("critic", False)


def test_forecast_is_discarded_when_policy_changes(trained, tmp_path):
    def get_source(agent):
        return agent.return_distribution(ONLY_STATE).source

    trained.save(path := tmp_path / "agent.ogive")
    loaded = ogive.load(path, Doors, log_interval=7)
    assert np.array_equal(*(a.return_distribution(ONLY_STATE).values for a in (trained, loaded)))
    assert get_source(loaded.learn()) == "forecast"
    with pytest.warns(UserWarning, match="ends without a forecast"):
        assert get_source(loaded.learn(64)) == "critic"
    assert "from the critic" in repr(loaded.return_distribution(ONLY_STATE))
    for change in ({"risk": "cvar:0.5"}, {"gamma": 0.5}, {"eval_deterministic": False}):
        assert get_source(ogive.load(path, **change)) == "critic"
    assert trained._state.predictor.with_risk("cvar:0.5").model.forecast is None


def test_forecast_phase_preserves_weights_and_resumes_exactly(trained, tmp_path, short_fits):
    agent = make_doors_agent(total_steps=4096).learn(2048)
    frozen = copy.deepcopy(agent)
    agent.learn(1000).save(tmp_path / "agent.ogive")
    assert have_same_weights(agent, frozen)
    assert agent.return_distribution(ONLY_STATE).source == "critic"
    assert have_same_weights(ogive.load(tmp_path / "agent.ogive", Doors).learn(), trained)


def test_best_checkpoint_with_frozen_weights_includes_forecast(tmp_path, short_fits):
    make_doors_agent(out=tmp_path, eval_interval=2048, eval_episodes=1, seed=1).learn(4096)
    best, last = (ogive.load(tmp_path / name) for name in ("best.ogive", "checkpoint.ogive"))
    assert best.return_distribution(ONLY_STATE).source == "forecast"
    assert have_same_weights(best, last)


def test_forecast_phase_is_skipped_with_too_few_episodes(skip_updates):
    agent = make_small_agent("qrdqn", lambda: gym.make("MountainCar-v0"), **WITH_FORECAST).learn(
        2048
    )
    assert agent._state.trainer.state.carry["stored_steps"] == 2048
    assert agent.return_distribution([-0.5, 0]).source == "critic"


@pytest.mark.slow
def test_actors_roll_out_frozen_policy():
    with make_doors_agent(num_actors=1, exploration_final_eps=1) as agent:
        z = agent.learn(4096).return_distribution(ONLY_STATE)
    assert z.mean() == pytest.approx(5, abs=0.4)


@pytest.mark.filterwarnings("error:.*rare or unseen")
@skip_without("onnx")
def test_onnx_export_uses_forecast(trained, tmp_path, command):
    trained.save(tmp_path / "agent.ogive")
    command("export agent.ogive --onnx agent.onnx")
    session = open_session(tmp_path / "agent.onnx")
    _, values, weights = session.run(None, {"observation": ONLY_STATE[None]})
    z = trained.return_distribution(ONLY_STATE)
    assert (*values[0], *weights[0]) == pytest.approx((*z.values, *z.weights), rel=1e-4)
    assert '"source": "forecast"' in session.get_modelmeta().custom_metadata_map["ogive"]


def test_recurring_extreme_return_stays_exact(short_fits):
    def sample_reward(action, rng):
        return max(rng.normal(), 0)

    agent = make_small_agent("qrdqn", lambda: Bandit(sample_reward), **WITH_FORECAST).learn(2048)
    assert agent.return_distribution(ONLY_STATE).cvar(0.25) == 0


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 1e9)])
@pytest.mark.slow
def test_forecast_is_robust_to_reward_scale_offset_and_outlier(scale, offset):
    steps = itertools.count()

    def sample_reward(action, rng):
        return offset + scale * (1e12 if next(steps) == 3000 else rng.normal())

    z = (
        make_small_agent("qrdqn", lambda: Bandit(sample_reward), **WITH_FORECAST)
        .learn(4096)
        .return_distribution(ONLY_STATE)
    )
    assert (z.quantile([0.16, 0.84]) - offset) / scale == pytest.approx([-1, 1], abs=0.2)


@pytest.mark.slow
def test_forecast_phase_survives_interrupted_fit_and_env_reset(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    make_doors_agent(total_steps=4096).learn(3000).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive", Doors, num_envs=4, seed=1, out=tmp_path / "run")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(EnsembleFitter, "fit_ensemble", raise_interrupt)
        agent.learn()
    z = ogive.load(tmp_path / "run", Doors).learn().return_distribution(ONLY_STATE)
    assert z.episodes > 400 and z.mean() == pytest.approx(5, abs=0.4)


def test_forecast_is_discarded_on_different_env(trained, tmp_path):
    trained.save(path := tmp_path / "agent.ogive")
    agents = (ogive.load(path, env) for env in (Doors(), Sides))
    sources = [agent.return_distribution(ONLY_STATE).source for agent in agents]
    assert sources == ["forecast", "critic"]


def test_missing_action_mask_falls_back_to_critic():
    agent = ogive.load(FIXTURES / "format-2/forecast")
    expected = json.loads((FIXTURES / "format-2/forecast/expected.json").read_text())
    predict = partial(agent.return_distribution, expected["observation"], expected["action"])
    assert (predict(action_mask=expected["action_mask"]).source, predict().source) == (
        "forecast",
        "critic",
    )


def test_paper_preset_disables_forecast_phase():
    assert ogive.Agent("dppo", "CartPole-v1", preset="paper").config.forecast_share == 0
