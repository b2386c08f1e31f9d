"""Schedules, replay ratios, warnings and stopping."""

import itertools
import weakref

import numpy as np
import pytest
from extras import mark_slow
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from odd_envs import Counter
from toy_tasks import (
    ONLY_STATE,
    Bandit,
    Sides,
    get_weights,
    have_same_weights,
    make_small_agent,
    train_and_log,
)

import ogive
from ogive.actors.exploration import OU_DECAY, TrainingProgress
from ogive.algorithms.dqn import Dqn
from ogive.builders.registry import make_builder
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec


def spy_on_updates(agent):
    """Record the step count and arguments of each compiled update call of an off-policy `agent`."""
    calls, learn = [], agent._state.trainer._learn
    agent._state.trainer._learn = lambda *args: calls.append((agent.steps, *args)) or learn(*args)
    return calls


def test_target_network_updates_at_interval_for_any_num_envs(skip_updates):
    agent = make_small_agent("dqn", target_update_interval=201, num_envs=5)
    calls = spy_on_updates(agent)
    agent.learn(4000)
    assert {float(call[3].polyak) for call in calls} == {0, 1}
    gaps = np.diff([call[0] for call in calls if call[3].polyak == 1])
    assert gaps.mean() == pytest.approx(201, abs=4)
    assert np.abs(gaps - 201).max() <= 70


def test_polyak_averaging_applies_at_every_update(skip_updates):
    agent = make_small_agent("ddpg", polyak=0.01, gradient_steps=3, train_freq=6)
    calls = spy_on_updates(agent)
    agent.learn(400)
    updates = len(calls[0][2].reward)
    assert [call[3].polyak for call in calls] == pytest.approx([1 - 0.99**updates] * len(calls))


@pytest.mark.parametrize("num_envs", [1, 8])
def test_num_envs_does_not_change_replay_ratio(num_envs, skip_updates):
    last = train_and_log(make_small_agent("dqn", num_envs=num_envs, train_freq=4), 1024)[-1]
    assert last["train/n_updates"] == pytest.approx((1024 - 256) / 4, abs=16)


def test_annealing_and_many_gradient_steps_compile_once(monkeypatch, skip_updates):
    traces, learn = [], Dqn.update
    monkeypatch.setattr(Dqn, "update", lambda *args: traces.append(1) or learn(*args))
    agent = make_small_agent(
        "dqn", gradient_steps=1000, train_freq=64, priority="sampling", batch_size=8
    )
    rows = train_and_log(agent, 512)
    assert len({row.get("train/learning_rate") for row in rows}) > 3
    assert rows[-1]["train/n_updates"] > 2900
    assert len(traces) == 1


def test_epsilon_decays_to_final_value():
    overrides = {"learning_starts": 100, "exploration_steps": 1000, "exploration_final_eps": 0.1}
    spec = EnvironmentSpec(Bandit.observation_space, spaces.Discrete(2))
    exploration = make_builder(resolve_settings("dqn", overrides), spec).build_exploration(None, 0)
    actual = [
        exploration.compute_epsilon(TrainingProgress(steps, 1)) for steps in (99, 500, 1000, 10**9)
    ]
    assert actual == pytest.approx([1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize(
    ("kind", "correlation"), [("gaussian", 0), ("ornstein_uhlenbeck", OU_DECAY)]
)
def test_action_noise_has_expected_std_and_autocorrelation(kind, correlation):
    settings = resolve_settings(
        "ddpg", {"action_noise": kind, "noise_std": 0.3, "learning_starts": 0}
    )
    box = spaces.Box(-1, 1, (1,))
    builder = make_builder(settings, EnvironmentSpec(box, box))
    exploration, model = (
        builder.build_exploration(np.random.default_rng(0), 0),
        builder.build_model(),
    )
    noise = np.concatenate(
        [exploration.sample_noise(model, 3, TrainingProgress(0, 1)) for _ in range(2000)]
    )
    assert noise.std() == pytest.approx(0.3, rel=0.05)
    assert np.mean(noise[1:] * noise[:-1]) / noise.var() == pytest.approx(correlation, abs=0.03)


def test_learning_continues_past_total_steps():
    agent = make_small_agent("dppo", total_steps=1000).learn()
    before = get_weights(agent)
    rows = train_and_log(agent, 1000)
    assert agent.config.total_steps == 1000
    floor = agent.config.learning_rate * agent.config.final_rate_share
    assert rows[-1]["train/learning_rate"] == pytest.approx(floor)
    assert not np.array_equal(*(w["policy/output/bias"] for w in (before, get_weights(agent))))


def test_callback_can_stop_training():
    agent = make_small_agent("dppo").learn(100_000, lambda agent, metrics: agent.steps < 1000)
    assert 1000 <= agent.steps < 3000


def test_undiscounted_nonterminating_task_needs_horizon():
    def make_env():
        env = Counter(length=99)
        env.action_space = spaces.Discrete(2)  # with the time left, these are the toy spaces
        return TimeLimit(env, 3)

    with pytest.warns(UserWarning, match="time_limit='horizon'"):
        make_small_agent("qrdqn", make_env, gamma=1, time_limit="truncation").learn(256)
    agent = make_small_agent("qrdqn", make_env, gamma=1, time_limit="horizon").learn(1536)
    observation, _ = agent.wrap(make_env()).reset()
    assert agent.return_distribution(observation).mean() == pytest.approx(6, abs=0.1)
    assert ogive.evaluate(agent, make_env).mean() == 6
    with pytest.raises(ogive.OgiveError, match=r"agent\.wrap"):
        agent.predict(make_env().reset()[0])


def test_clipping_support_is_kept_with_warning():
    agent = make_small_agent("c51", lambda: Bandit(lambda *_: 5), v_min=-1, v_max=1)
    with pytest.warns(UserWarning, match="100% of the targets' mass lies outside"):
        last = train_and_log(agent, 600)[-1]
    assert (last["train/v_min"], last["train/v_max"]) == (-1, 1)
    assert last["train/clipped_mass"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("algo", ["dppo", "dqn", "d4pg"])
def test_nan_reward_stops_training_immediately(algo, tmp_path):
    steps = itertools.count(1)
    env = TransformReward(Sides(algo == "d4pg"), lambda r: np.nan if next(steps) == 500 else r)
    agent = make_small_agent(algo, env, out=tmp_path)
    with pytest.raises(ogive.OgiveError, match="step 500, the reward is nan"):
        agent.learn(2000)
    assert all(np.isfinite(array).all() for array in get_weights(agent).values())
    assert have_same_weights(agent, ogive.load(tmp_path))


def test_nonfinite_update_is_discarded(tmp_path):
    agent = make_small_agent("dqn", learning_rate=1e30, out=tmp_path, eval_interval=0)
    with pytest.raises(ogive.OgiveError, match="stopped being finite"):
        agent.learn(2000)
    for each in (agent, ogive.load(tmp_path)):
        assert all(np.isfinite(array).all() for array in get_weights(each).values())


@pytest.mark.parametrize("bound", [np.inf, *mark_slow(np.finfo(np.float32).max)])
def test_gaussian_policy_needs_no_action_bounds(bound):
    def make_env():
        return Bandit(lambda action, _: -abs(action[0] - 2), spaces.Box(-bound, bound, (1,)))

    action, _ = (
        make_small_agent("dppo", make_env).learn(8000).predict(ONLY_STATE, deterministic=True)
    )
    assert action == pytest.approx([2], abs=0.3)


@pytest.mark.parametrize("algo", ["dqn", "d4pg"])
def test_deleted_agent_frees_trainer_without_garbage_collection(algo):
    agent = make_small_agent(algo)
    trainer = weakref.ref(agent._state.trainer)
    del agent
    assert trainer() is None
