"""Callable policies, and paired comparison of several policies."""

import json
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from odd_envs import ConstantObservationEnv
from toy_tasks import Sides, make_small_agent

import ogive
from ogive.config.risk import Risk
from ogive.evaluation.comparison import Comparison
from ogive.evaluation.evaluate import Evaluation


class Market(gym.Env):
    """Two steps. Each reward is shared noise, plus the action times a noisy gain."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 2, (1,))

    def __init__(self, gain=0.25, use_globals=False, heard=None):
        self.gain, self.use_globals, self.heard = gain, use_globals, heard

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.array([0.1]), {}

    def step(self, action):
        if self.heard is not None:
            self.heard.append(action.item())
        shared_noise, noise = (np.random if self.use_globals else self.np_random).normal(size=2)
        self.time += 1
        return (
            np.array([0.1]),
            shared_noise + action[0] * (self.gain + noise / 4),
            self.time == 2,
            False,
            {},
        )


def wait(observation):
    return 0


def test_callable_policy_matches_plain_loop():
    heard, seen, answers = [], [], iter([0, 7, np.float32([0.3]), -1.0])
    env = lambda: Market(heard=heard)  # noqa: E731
    ogive.evaluate(lambda observation: seen.append(observation.item()) or next(answers), env, 2)
    assert (seen, heard) == ([0.1] * 4, [0, 7, float(np.float32(0.3)), -1])


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gym.make("CartPole-v1")])
def test_agent_episodes_match_across_policy_forms(env):
    class Foreign:
        def predict(self, observation, deterministic=False):
            return agent.predict(observation, deterministic=deterministic)

    agent = make_small_agent("dppo", "CartPole-v1")
    function = lambda observation: agent.predict(observation, deterministic=True)[0]  # noqa: E731
    table = ogive.compare({"agent": agent, "object": Foreign(), "function": function}, env, 13, 5)
    alone = ogive.evaluate(agent, env, 13, 5).returns.tolist()
    assert len(set(alone)) > 1
    assert [result.returns.tolist() for result in table.values()] == [alone] * 3


class CountingPolicy:
    def predict(self, observation, state=None, episode_start=None, action_masks=None):
        assert episode_start.tolist() == [state is None]
        return float(state or 0), (state or 0) + 1


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_predict_keeps_state_per_episode(mode):
    heard = []
    make = lambda: Market(heard=heard)  # noqa: E731
    ogive.evaluate(
        CountingPolicy(), SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make, 6
    )
    assert sorted(heard) == [0] * 6 + [1] * 6


def test_predict_receives_action_mask():
    class Legal:
        def predict(self, observation, action_masks):
            return np.flatnonzero(action_masks)[-1], None

    kwargs = {"max_episode_steps": 20}
    assert ogive.evaluate(Legal(), "Taxi-v4", 3, env_kwargs=kwargs).returns.tolist() == [-20] * 3


def test_policy_rng_is_seeded_and_isolated():
    def restless(observation):
        np.random.random()
        return 0

    def gambling(observation):
        return np.random.random() + random.random()

    before, env = np.random.get_state()[1].tolist(), partial(Market, use_globals=True)
    policies = {"wait": wait, "restless": restless, "once": gambling, "again": gambling}
    calm, busy, once, again = (
        r.returns.tolist() for r in ogive.compare(policies, env, 12).values()
    )
    assert calm == busy != once == again
    assert np.random.get_state()[1].tolist() == before


def test_workers_run_identical_episodes():
    env = lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), float)  # noqa: E731
    here, there = (ogive.compare({"a": wait}, env, 25, env_workers=n)["a"] for n in (0, 2))
    assert here.returns.tolist() == there.returns.tolist()


def test_policies_share_env_kwargs_and_conflicts_raise():
    agent, other = (
        make_small_agent("dppo", Sides, env_kwargs={"scale": scale}) for scale in (7, 8)
    )
    perfect = lambda observation: int(observation[0] > 0)  # noqa: E731
    assert ogive.compare({"rule": perfect, "agent": agent}, Sides, 10)["rule"].mean() == 7
    with pytest.raises(ogive.OgiveError, match=r"'a' has env_kwargs \{'scale': 7\} and 'b'"):
        ogive.compare({"a": agent, "b": other}, Sides)
    both = ogive.compare({"a": agent, "b": other}, Sides, 20, env_kwargs={"scale": 2})
    assert set(both["b"].returns) <= {0, 2}


def make_comparison(risk="cvar:0.1", **returns):
    results = {name: Evaluation(np.array(each, float), None) for name, each in returns.items()}
    return Comparison(results, Risk.parse(risk))


def test_paired_difference_cancels_common_noise():
    shared_noise = np.arange(100)
    table = make_comparison(low=shared_noise, high=shared_noise + 3, mirrored=-2 * shared_noise)
    for measure in ("mean", "cvar:0.1"):
        gain = table.difference("high", "low", measure)
        assert (gain.low, gain, gain.high) == pytest.approx((3, 3, 3))
    assert table.difference("low", "mirrored", "cvar:0.1") == pytest.approx(4.5 + 189)


@pytest.mark.parametrize(("measure", "worst"), [("mean", 100), ("cvar:0.2", 20)])
def test_interval_width_matches_difference_variance(measure, worst):
    rng = np.random.default_rng(0)
    shared_noise = rng.normal(size=(5000, 100))
    better = shared_noise + rng.normal(0.5, 0.5, shared_noise.shape)
    gains = (np.sort(better) - np.sort(shared_noise))[:, :worst].mean(axis=1)
    tables = [make_comparison(a=shared_noise[row], b=better[row]) for row in range(20)]
    found = [table.difference("b", "a", measure) for table in tables]
    assert found == pytest.approx(gains[:20])
    width = np.mean([each.high - each.low for each in found])
    # The pseudo-observation widens the interval of normal returns, for which none is needed.
    assert 1 < width / np.ptp(np.quantile(gains, [0.025, 0.975])) < 1.35
    assert width < 0.6 * np.hypot(
        *((x := r.risk(measure)).high - x.low for r in tables[0].values())
    )


def test_table_omits_statistics_with_too_few_episodes():
    table = make_comparison("cvar:0.5", rule=range(20), agent=range(1, 21))
    _, _, heading, rule, _, _, _, difference, _, note = str(table).splitlines()
    assert heading.split() == ["Policy", "mean", "cvar:0.5", "5%", "50%", "95%"]
    assert rule.startswith("rule    9.5 (") and rule.count("too few") == 2
    assert difference == "agent - rule  1 (1 to 1)  1 (1 to 1)"
    assert "Play 200 or more" in note
    assert "(" not in str(make_comparison(rule=[1, 2, 3]))
    with pytest.warns(UserWarning, match="Too few episodes"):
        table.difference("agent", "rule", "cvar:0.1")


def test_table_resolves_small_differences_and_notes_unpaired_episodes():
    assert "1000010 (1000006 to 1000013)" in str(make_comparison(rule=1e6 + np.arange(21)))
    for env, paired in ((Market, True), (SyncVectorEnv([Market] * 2), False)):
        table = str(ogive.compare({"a": wait}, env, 10))
        assert ("the same 10" in table, "met different ones" in table) == (paired, not paired)


def test_plot_labels_each_policy_distribution():
    ax = make_comparison(**{"_$\\x$": [1, 2, 3], "b": [4, 5, 9]}).plot()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["_$\\x$", "b"]
    assert [line.get_xdata()[-1] for line in ax.lines] == [3, 1, 2, 9, 4, 6]


class Sklearn:
    def predict(self, observation):
        return 1.0


@pytest.mark.parametrize(
    ("policies", "env", "message"),
    [
        ([wait], Market, "policies by name"),
        ({}, Market, "policies by name"),
        ({"a": "runs/a"}, Market, "must be an ogive.Agent, an object"),
        ({"a": Sklearn}, Market, "must be an ogive.Agent, an object"),
        ({"a": Sklearn()}, Market, r"must return \(action, state\)"),
        ({"a": lambda _: None}, Market, "answered None, and the action must hold finite"),
        ({"a": lambda _: ([1.0], None)}, Market, "give the object that it belongs to"),
        (
            {"a": lambda _: -1},
            lambda: ConstantObservationEnv(action_space=spaces.Box(0, 9, (1,), "u1")),
            "not fit",
        ),
        ({"a": lambda _: [1, 2]}, Market, r"has shape \(2,\)"),
        ({"a": lambda _: 2}, "CartPole-v1", r"answered 2, and the action lies outside Discrete"),
        ({"a": lambda _: [0, 1]}, "CartPole-v1", "2 actions for one observation"),
    ],
)
def test_invalid_arguments_raise(policies, env, message):
    with pytest.raises(ogive.OgiveError, match=message):
        ogive.compare(policies, env)


def test_unknown_policy_raises_key_error_with_suggestion():
    table = make_comparison(agent=[1])
    assert "agnet" not in table
    with pytest.raises(
        ogive.OgiveError, match=r"^No policy is named 'agnet'. Did you mean 'agent'"
    ):
        table["agnet"]


def test_command_compares_run_with_callable_policy(command, tmp_path):
    agent = make_small_agent("dppo", "CartPole-v1")
    agent.save("a=b.ogive")
    (tmp_path / "pole_rules.py").write_text("def lean(x):\n    print(x)\n    return int(x[2] > 0)")
    line = "compare a=b.ogive lean=pole_rules:lean --episodes 20 --seed 3"
    found = json.loads(command(f"{line} --json --plot out/both.png"))
    lean = ogive.evaluate(lambda x: int(x[2] > 0), "CartPole-v1", 20, 3)
    gain = lean.mean() - ogive.evaluate(agent, "CartPole-v1", 20, 3).mean()
    assert found["returns"]["lean"] == lean.returns.tolist()
    assert found["differences"]["lean - a=b.ogive"]["mean"]["value"] == pytest.approx(gain)
    assert found["policies"]["lean"]["5%"] is None
    assert (tmp_path / "out/both.png").read_bytes().startswith(b"\x89PNG")
    assert "Give --env" in command("compare pole_rules:lean", 2)
    assert "has no 'leen'" in command("compare pole_rules:leen --env CartPole-v1", 2)
    assert "given twice" in command("compare pole_rules:lean pole_rules:lean", 2)
