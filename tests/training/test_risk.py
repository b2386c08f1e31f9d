"""Risk-sensitive agents."""

import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
from export.helpers import open_session
from extras import require_extra
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from odd_envs import Counter
from toy_tasks import (
    ONLY_STATE,
    Bandit,
    Sides,
    Timed,
    have_same_weights,
    make_small_agent,
    train_and_log,
)

import ogive
import ogive.tasks
from ogive.environments.augmentations import AugmentationWrapper
from ogive.environments.options import ReturnOptions
from ogive.risk.budget import Budget

COIN = "ogive/Coin-v0"


def get_gamble_actions(agent, level=None, **predict_kwargs):
    """Return whether `agent` gambles, after each of the coin's rewards."""
    env, actions = agent.wrap(gym.make(COIN), level), {}
    for seed in range(9):
        env.reset(seed=seed)
        observation, reward, *_ = env.step(0)
        actions[reward] = agent.predict(observation, deterministic=True, **predict_kwargs)[0]
    return [actions[0], actions[10]]


def test_step_scope_never_gambles_and_risk_can_change_after_training(tmp_path):
    settings = {"gamma": 1, "risk": " CVaR:0.750", "risk_scope": "step"}
    make_small_agent("qrdqn", COIN, **settings).learn(2500).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive")
    assert agent.config.risk == "cvar:0.75"
    assert get_gamble_actions(agent) == [0, 0]
    assert get_gamble_actions(agent, risk="mean") == [1, 1]
    assert get_gamble_actions(ogive.load(tmp_path / "agent.ogive", risk="mean")) == [1, 1]
    assert set(ogive.evaluate(agent, COIN, 50).returns) == {0, 10}
    assert set(ogive.evaluate(agent, COIN, 50, risk="mean").returns) == {-2, 3, 8, 13}
    with pytest.warns(UserWarning, match="finer than the head's 16 quantiles"):
        assert get_gamble_actions(agent, risk="cvar:0.01") == [0, 0]


@pytest.mark.parametrize(
    ("algo", "steps"), [("qrdqn", 6000), pytest.param("dppo", 16_000, marks=pytest.mark.slow)]
)
def test_episode_scope_gambles_only_after_zero_reward(algo, steps, tmp_path, short_fits):
    settings = {"gamma": 1, "risk": "cvar:0.75", "risk_scope": "episode", "total_steps": steps}
    settings["forecast_share"] = 0.1
    agent = make_small_agent(algo, COIN, **settings).learn(steps - 513)
    agent.save(tmp_path / "agent.ogive")
    resumed = ogive.load(tmp_path / "agent.ogive", COIN).learn()
    assert have_same_weights(agent.learn(), resumed)
    assert agent._state.predictor.augmentations == resumed._state.predictor.augmentations

    agent.save(tmp_path / "policy.ogive", policy_only=True)
    deployed = ogive.load(tmp_path / "policy.ogive")
    assert get_gamble_actions(deployed) == [1, 0]
    assert 8 < deployed.wrap(gym.make(COIN)).reset()[0]["budget"][0] < 12
    start, _ = deployed.wrap(gym.make(COIN)).reset()
    assert deployed.return_distribution([start] * 2).values.shape[0] == 2
    vector = SyncVectorEnv([lambda: gym.make(COIN)] * 2)
    for env in (COIN, deployed.wrap(gym.make(COIN)), vector):
        assert set(ogive.evaluate(deployed, env, 50).returns) == {-2, 3, 10}
    assert ogive.calibrate(deployed, COIN, 400).mean().predicted == pytest.approx(5.25, abs=0.7)
    with pytest.raises(ogive.OgiveError, match=r"no budget.*agent\.wrap"):
        deployed.predict(1)
    with pytest.raises(ogive.OgiveError, match=r"Step agent.wrap\(env, risk='mean'\)"):
        get_gamble_actions(deployed, risk="mean")
    with pytest.raises(ogive.OgiveError, match="neither can change"):
        ogive.load(tmp_path / "policy.ogive", risk="cvar:0.5")


@pytest.mark.parametrize("scope", ["step", "episode"])
@pytest.mark.slow
def test_actor_maximizes_risk_measure_instead_of_mean(scope):
    def make_env():
        """The action is the fraction staked on a gamble; the rest earns a certain 0.5."""

        def sample_reward(stake, rng):
            return stake[0] * rng.choice([-1, 4]) + (1 - stake[0]) / 2

        return Bandit(sample_reward, spaces.Box(0, 1, (1,)))

    agent = make_small_agent(
        "d4pg", make_env, risk="cvar:0.3", risk_scope=scope, eval_interval=1000
    )
    assert train_and_log(agent, 2000)[-1]["eval/risk"] > 0.2
    with pytest.raises(ogive.OgiveError, match={"step": "Only Q-l", "episode": "wrap"}[scope]):
        agent.predict(ONLY_STATE, risk="mean")


def test_budget_is_appended_to_flat_observation_and_rewards_are_unchanged():
    budget = Budget(start=3, lowest=0, highest=8, returns=ReturnOptions(0.5, False), risk=None)
    env = AugmentationWrapper(Sides(scale=9), [budget])
    observation, _ = env.reset(seed=0)
    first, second = env.step(int(observation[0] > 0)), env.step(0)
    assert [observation[-1], first[0][-1], second[0][-1]] == [3, 6, -4]
    assert (first[1], second[1]) == (0, 9)
    assert all(map(env.observation_space.contains, (observation, first[0], second[0])))


@pytest.mark.parametrize(
    ("algo", "settings", "reason"),
    [
        ("dqn", {"risk": "cvar:0.1"}, "scalar head learns a mean alone"),
        ("dppo", {"risk": "wang:-1"}, "leave it risk-neutral"),
        ("dppo", {"risk": "cvar:0.1", "risk_scope": "step"}, "leave it risk-neutral"),
        ("iqn", {"risk": "pow:-2", "risk_scope": "episode"}, "needs cvar or mean-cvar"),
        ("dppo", {"risk": "cvar:0.1", "gamma": 0}, "gamma above 0"),
        ("c51", {"risk": "cvar:2"}, "should be written cvar:α"),
    ],
)
def test_invalid_risk_settings_are_rejected_with_reason(algo, settings, reason):
    with pytest.raises(ogive.OgiveError, match=reason):
        ogive.Agent(algo, COIN, **settings)


@pytest.mark.slow
def test_budgets_cover_returns_past_time_limit(tmp_path):
    class EndlessEnv(Counter):
        def step(self, action):
            return np.ones(1, np.float32), 1.0 + action, False, False, {}

    def make_env():
        return gym.wrappers.TimeLimit(EndlessEnv(), 3)

    agent = make_small_agent("dppo", make_env, risk="cvar:0.2", gamma=0.9, time_limit="truncation")
    agent.learn(12_000).save(tmp_path / "policy.ogive", policy_only=True)
    assert ogive.evaluate(agent, make_env).mean() == 9
    # Three steps return at most 8.13, and the untruncated return is near 30.
    for each in (agent, ogive.load(tmp_path / "policy.ogive", make_env).learn(1)):
        assert 20 < each._state.predictor.augmentations[0].start < 33


def test_env_wrapped_before_training_uses_current_budget():
    agent = make_small_agent("qrdqn", COIN, gamma=1, risk="cvar:0.75")
    early = agent.wrap(gym.make(COIN))
    agent.learn(1024)
    envs = early, pickle.loads(pickle.dumps(early)), agent.wrap(gym.make(COIN))
    (start,) = {env.reset(seed=0)[0]["budget"].item() for env in envs}
    assert start != 0


class Stake(Timed):
    """Two steps, then truncation. Action 0 gives 1; action 1 gives 4, or -6 with chance 0.2."""

    def step(self, action):
        self.time += 1
        reward = (-6 if self.np_random.random() < 0.2 else 4) if action else 1
        return ONLY_STATE * self.time, reward, False, self.time == 2, {}


@pytest.mark.slow
def test_one_agent_serves_every_episode_risk_level(tmp_path, command):
    settings = {"risk": "cvar:0.1", "risk_scope": "episode", "forecast_share": 0.1}
    make_small_agent("qrdqn", Stake, **settings).learn(12_000).save("agent.ogive")
    agent = ogive.load("agent.ogive")
    assert (agent.config.gamma, agent.config.time_limit) == (1, "termination")
    assert set(ogive.evaluate(agent, Stake, 100).returns) == {2}
    assert ogive.evaluate(agent, Stake, 2000, risk="mean").mean() == pytest.approx(4, abs=0.4)
    starts = [agent.wrap(Stake(), risk).reset()[0] for risk in (None, "mean")]
    assert starts[0][-1] < 5 < starts[1][-1]
    averse, neutral = agent.return_distribution(starts).mean()
    assert averse == pytest.approx(2, abs=0.3) and neutral > 2.5

    require_extra("onnx")
    command("export agent.ogive --onnx mean.onnx --risk mean")
    metadata = json.loads(open_session("mean.onnx").get_modelmeta().custom_metadata_map["ogive"])
    assert (metadata["risk"], metadata["budget"]["start"]) == ("mean", pytest.approx(starts[1][-1]))
    points = {line.get_label(): line.get_xydata()[0] for line in agent.plot_frontier().lines}
    (averse,), (neutral,) = ([xy for k, xy in points.items() if n in k] for n in ("0.1", "mean"))
    assert averse[0] > neutral[0] + 3 and neutral[1] > averse[1] + 0.5


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("CartPole-v1", {}, (1, "horizon")),
        ("CartPole-v1", {"gamma": 0.9, "time_limit": "truncation"}, (0.9, "truncation")),
        (lambda: gym.make_vec("CartPole-v1", 2), {}, (1, "termination")),
        ("CartPole-v1", {"risk": "mean"}, (0.99, "truncation")),
    ],
)
def test_episode_scope_defaults_to_undiscounted_return_until_time_limit(env, settings, expected):
    agent = make_small_agent("dppo", env, **{"risk": "cvar:0.5"} | settings)
    assert (agent.config.gamma, agent.config.time_limit) == expected
    wrapped = agent.wrap(gym.make("CartPole-v1")).reset()[0]
    assert agent.predict(wrapped)[0] in (0, 1)


def test_frontier_requires_trained_agent_with_budget():
    agent = make_small_agent("qrdqn", COIN, risk="cvar:0.5", risk_scope="step")
    with pytest.raises(ogive.OgiveError, match="wrap takes a risk under risk_scope='episode'"):
        agent.wrap(gym.make(COIN), "mean")
    with pytest.raises(ogive.OgiveError, match="A frontier needs"):
        agent.plot_frontier()
    with pytest.raises(ogive.OgiveError, match="load it with env= and continue training"):
        make_small_agent("dppo", COIN, risk="cvar:0.5").wrap(gym.make(COIN), "mean")
