"""Columns are matched by name, and values reach the simulator as they were logged."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pytest
from extras import skip_without
from gymnasium import spaces
from toy_tasks import make_small_agent, make_small_settings

import ogive
from ogive.checkpoints.migrations.format_2 import migrate_format_2
from ogive.datasets.conforming import conform_logs
from ogive.saved_agent import load_policy

UNIT = spaces.Box(0, 1, (1,))
STORES = [2, 0, 1]
TRADES = ["buy", "sell", "hold"]


class Simulator(gym.Env):
    """One-step episodes that append each action to `actions`."""

    def __init__(self, actions, action_space, observation_space=UNIT, mask=None):
        self.actions, self.info = actions, {} if mask is None else {"action_mask": np.array(mask)}
        self.action_space, self.observation_space = action_space, observation_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return self.observation_space.sample(), 0.0, True, False, self.info


def make_frame(row_count, **columns):
    defaults = {"episode": np.arange(row_count), "observation": 0.5, "reward": 0.0}
    return pl.DataFrame(defaults | columns)


def get_sent_actions(agent, *arguments, **keywords):
    actions = []
    ogive.evaluate(agent, Simulator(actions, *arguments, **keywords), episodes=2)
    return actions


def get_action_space(agent):
    return agent._state.predictor.env_spec.action_space


@pytest.mark.parametrize("names", [None, ["heat", "cool"], ["Cool_kW", "heat_kW"]])
def test_action_columns_match_dict_keys_by_name(names):
    columns = names or ["action.heat", "action.cool"]
    frame = make_frame(2, **{name: 0.9 if "heat" in name else 0.1 for name in columns})
    space = spaces.Dict({"heat": UNIT, "cool": UNIT})
    action = ogive.read_logs(frame, action=names, action_space=space).action
    assert (action["heat"][0], action["cool"][0]) == pytest.approx((0.9, 0.1))


def test_observation_columns_match_keys_and_indices_in_any_order():
    values = {f"observation.position.{index}": float(index) for index in reversed(range(12))}
    frame = make_frame(2, action=0, **values, **{"observation.gear": 1}).drop("observation")
    space = spaces.Dict({"position": spaces.Box(0, 20, (12,)), "gear": spaces.Discrete(2)})
    obs = ogive.read_logs(frame, observation_space=space).obs
    assert obs["observation['position']"][0].tolist() == list(range(12))
    assert ogive.read_logs(frame).obs["observation"][0].tolist() == [1, *range(12)]


def test_columns_that_no_name_or_order_assigns_are_refused():
    frame = make_frame(2, **{"action.warm": 0.9, "action.chill": 0.1})
    with pytest.raises(ogive.OgiveError, match=r"Rename them as action.cool, action.heat"):
        ogive.read_logs(frame, action_space=spaces.Dict({"heat": UNIT, "cool": UNIT}))
    with pytest.raises(ogive.OgiveError, match="action= with the columns in that order"):
        ogive.read_logs(frame, action_space=spaces.Box(0, 1, (2,)))
    with pytest.warns(UserWarning, match="action.chill, action.warm, in alphabetical order"):
        assert ogive.read_logs(frame).action[0] == pytest.approx([0.1, 0.9])


def test_simulator_dict_spaces_are_matched_by_name():
    frame = make_frame(2, heat=[8.5, 9.0], cool=[0.5, 1.0], stock=[1.0, 2], demand=[30.0, 40])
    logs = ogive.read_logs(frame, observation=["stock", "demand"], action=["heat", "cool"])
    agent = make_small_agent("d4pg", logs)
    observation_space = spaces.Dict(stock=spaces.Box(2, 2), demand=spaces.Box(30, 30))
    action_space = spaces.Dict({"heat": spaces.Box(0, 10), "cool": spaces.Box(0, 10)})
    sent = get_sent_actions(agent, action_space, observation_space)[0]
    expected = agent.predict({"stock": 2, "demand": 30}, deterministic=True)[0]
    assert [sent["heat"][0], sent["cool"][0]] == pytest.approx(expected)
    recorded = ogive.record(agent, Simulator([], action_space, observation_space), 1).to_frame()
    assert recorded[["stock", "demand"]].to_numpy().tolist() == [[2, 30]]


def make_trades():
    masks = {"action_mask.buy": 1, "action_mask.sell": [0, 1, 1], "action_mask.hold": 1}
    return make_frame(3, action=TRADES, **masks)


def test_mask_columns_match_labels():
    logs = ogive.read_logs(make_trades())
    assert dict(zip(sorted(TRADES), logs.obs["mask"][0], strict=True)) == {
        "buy": True,
        "hold": True,
        "sell": False,
    }
    agent = make_small_agent("qrdqn", logs)
    only = pl.DataFrame({f"action_mask.{x}": [x == y for y in TRADES] for x in TRADES})
    assert agent.predict(only.with_columns(observation=0.5))[0].tolist() == TRADES
    mask = {"sell": True, "buy": False, "hold": False}
    assert agent.predict([0.5], action_mask=mask)[0] == "sell"
    with pytest.raises(ogive.OgiveError, match="action_mask by label"):
        agent.predict([0.5], action_mask=[False, True, False])
    worded = make_trades().rename(lambda name: name.replace("action_mask.", "Action Mask "))
    reordered = ogive.read_logs(worded, labels={"action": TRADES})
    converted = conform_logs(reordered, logs.env_spec)
    np.testing.assert_array_equal(converted.obs["mask"], logs.obs["mask"])
    with pytest.raises(ogive.OgiveError, match=r"the actions need action_mask.buy"):
        ogive.read_logs(make_trades().rename({"action_mask.sell": "action_mask.sel"}))


def test_mask_columns_of_several_actions_match_column_and_number():
    masks = {"action_mask.order.50": 1, "action_mask.order.10": 1, "action_mask.order.20": 0}
    frame = make_frame(2, order=[10, 50], promo=[0, 1], **masks)
    logs = ogive.read_logs(frame, action=["promo", "order"])
    assert logs.obs["mask"][0].tolist() == [[True, True, False], [True, False, True]]


@pytest.fixture(scope="module")
def order_agent():
    """The best action is [10, 0], which pays 1 more than the store's number."""
    order, promo, store = np.tile([10, 20, 50], 60), np.tile([0, 1], 90), np.repeat(STORES, 60)
    reward = (1.0 + store) * (order == 10) * (promo == 0)
    frame = make_frame(180, observation=store, order=order, promo=promo, reward=reward)
    logs = ogive.read_logs(frame, action=["order", "promo"], labels={"observation": STORES})
    return make_small_agent("qrdqn", logs).learn(600)


def test_predict_and_evaluate_give_the_logged_numbers(order_agent):
    assert order_agent.predict([2], deterministic=True)[0].tolist() == [10, 0]
    assert order_agent.return_distribution([2]).mean() == pytest.approx(3, abs=0.3)
    observed = spaces.Discrete(3)
    sent = get_sent_actions(order_agent, spaces.MultiDiscrete([51, 2]), observed)
    assert np.array(sent).tolist() == [[10, 0]] * 2
    space = spaces.Dict({"promo": spaces.Discrete(2), "order": spaces.Box(0, 99)})
    assert get_sent_actions(order_agent, space, observed)[0] == {"order": [10], "promo": 0}
    with pytest.raises(ogive.OgiveError, match=r"'order' has the labels \(10, 20, 50\)"):
        get_sent_actions(order_agent, spaces.MultiDiscrete([3, 2]))


@skip_without("onnx")
def test_onnx_gives_the_logged_numbers(order_agent, tmp_path):
    from export.helpers import open_session

    from ogive.export.writing import write_onnx

    order_agent.save(tmp_path / "agent.ogive")
    write_onnx(load_policy(tmp_path / "agent.ogive"), tmp_path / "agent.onnx")
    inputs = {"observation": np.int64([[0], [1], [2]])}
    action, values, _ = open_session(tmp_path / "agent.onnx").run(None, inputs)
    assert action.tolist() == [[10, 0]] * 3
    assert values.mean(axis=1) == pytest.approx([1, 2, 3], abs=0.3)


def test_simulator_mask_is_translated_to_the_logged_numbers():
    agent = make_small_agent("qrdqn", ogive.read_logs(make_frame(3, action=[10, 20, 50])))
    for number in (10, 20, 50):
        mask = np.isin(np.arange(60), [0, number])
        assert get_sent_actions(agent, spaces.Discrete(60), mask=mask) == [number] * 2


def test_text_actions_need_the_simulator_order():
    agent = make_small_agent("qrdqn", ogive.read_logs(make_frame(3, action=TRADES)))
    with pytest.raises(ogive.OgiveError, match=r"labels=\{'action'"):
        get_sent_actions(agent, spaces.Discrete(3))
    vector = gym.vector.SyncVectorEnv([partial(Simulator, [], spaces.Discrete(3))])
    with pytest.raises(ogive.OgiveError, match=r"labels=\{'action'"):
        ogive.evaluate(agent, vector)
    agent = make_small_agent("qrdqn", ogive.read_logs(make_trades(), labels={"action": TRADES}))
    assert agent.predict([0.5], action_mask=[0, 1, 0])[0] == "sell"
    assert get_sent_actions(agent, spaces.Discrete(3, start=1), mask=[0, 1, 0]) == [2, 2]


def test_text_observations_need_the_simulator_order():
    frame = make_frame(2, observation=["sun", "rain"], action=[0, 1])
    env = Simulator([], spaces.Discrete(2), spaces.Discrete(2))
    with pytest.raises(ogive.OgiveError, match=r"labels=\{'observation'"):
        ogive.evaluate(make_small_agent("qrdqn", ogive.read_logs(frame)), env)
    agent = make_small_agent(
        "qrdqn", ogive.read_logs(frame, labels={"observation": ["sun", "rain"]})
    )
    codes = ogive.record(lambda _: 0, env, 8).to_frame()["observation"]
    labels = ogive.record(agent, env, 8).to_frame()["observation"]
    assert labels.tolist() == [["sun", "rain"][code] for code in codes]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("algo", "make_env"),
    [
        ("qrdqn", partial(gym.make, "FrozenLake-v1")),
        ("qrdqn", partial(gym.make, "Blackjack-v1")),
        ("d4pg", partial(Simulator, [], spaces.Dict(heat=UNIT, cool=spaces.Box(-2, 0, (2,))))),
    ],
)
def test_saved_logs_keep_their_spaces(algo, make_env, suffix, tmp_path):
    (env := make_env()).action_space.seed(0)
    ogive.record(lambda _: env.action_space.sample(), env, 5).save(file := tmp_path / f"a{suffix}")
    logs = ogive.read_logs(file)
    assert (logs.observation_space, logs.action_space) == (env.observation_space, env.action_space)
    if suffix == ".csv":
        assert len(ogive.evaluate(make_small_agent(algo, logs), env, episodes=2).returns) == 2


def test_edited_file_is_not_misread_by_its_schema(tmp_path):
    ogive.record(lambda state: state % 4, "FrozenLake-v1", 20).save(file := tmp_path / "lake.csv")
    saved = pl.read_csv(file)
    saved.filter(pl.col("episode") > 9).write_csv(file)
    assert ogive.read_logs(file).observation_space == spaces.Discrete(16)
    for frame, action_space in [
        (make_frame(3, observation=[1, 2, 3], action=[0, 1, 0]), spaces.Discrete(2)),
        (saved.with_columns(action=4 + pl.col("episode") % 2), spaces.Discrete(2, start=4)),
        (saved.with_columns(**{"observation.1": 0.5}, action=0), spaces.Discrete(1)),
    ]:
        frame.write_csv(file)
        with pytest.warns(UserWarning, match="does not match the schema"):
            logs = ogive.read_logs(file)
        assert isinstance(logs.observation_space, spaces.Box) and logs.action_space == action_space
    Path(f"{file}.schema.json").write_text("{}")
    with pytest.raises(ogive.OgiveError, match=r"Cannot read the schema in .*lake.csv.schema"):
        ogive.read_logs(file)


def test_masked_action_that_was_never_logged_is_read(tmp_path):
    actions = iter([0, 1, 2])
    env = Simulator([], spaces.Discrete(4), mask=[1, 1, 1, 0])
    (recorded := ogive.record(lambda _: next(actions), env, 3)).save(tmp_path / "logs.csv")
    for source in (tmp_path / "logs.csv", recorded.to_frame()):
        logs = ogive.read_logs(source)
        assert logs.action_space == spaces.Discrete(4)
        assert logs.obs["mask"].tolist() == [[True, True, True, False]] * 3


def test_terminated_column_is_read_and_checked_against_ids():
    frame = make_frame(5, episode=[0, 0, 1, 1, 1], action=0, terminated=[0, 1, 0, 0, 0])
    for source in (frame, frame.drop("episode")):
        logs = ogive.read_logs(source)
        assert (logs.lengths.tolist(), logs.truncated.tolist()) == ([2, 3], [False, True])
    with pytest.raises(ogive.OgiveError, match="row 2 is terminated, but its episode goes on"):
        ogive.read_logs(frame.with_columns(episode=7))


@pytest.mark.parametrize("actions", [[-1.0, 0.0, 1.0], range(0, 1001, 50), range(70_000)])
def test_whole_actions_are_a_box_for_d4pg(actions):
    logs = ogive.read_logs(make_frame(len(actions), action=list(actions), episode=0))
    assert get_action_space(make_small_agent("d4pg", logs)) == spaces.Box(actions[0], actions[-1])


def test_command_line_gives_spaces_labels_and_episodes(command, skip_updates):
    frame = make_frame(30, action=range(30), observation=TRADES * 10)
    frame.drop("episode").write_csv("logs.csv")
    Path("small.yaml").write_text(json.dumps(make_small_settings("d4pg")))
    command(
        "train d4pg logs.csv --steps 1 --out run --config small.yaml --set window_length=10 "
        "--set 'action_space=Box(0, 1000)' --set 'labels={observation: [sell, hold, buy]}'"
    )
    env_spec = load_policy(Path("run", "checkpoint.ogive")).predictor.env_spec
    assert env_spec.action_space == spaces.Box(0, 1000)
    assert env_spec.columns.observation[0].labels == ("sell", "hold", "buy")


@pytest.mark.parametrize("text", ["Box(", "print(1)", "Box(0, 1, (99999, 99999))", "Box(5, 1)", 3])
def test_bad_space_is_refused(text):
    with pytest.raises(ogive.OgiveError, match="action_space takes a Gymnasium space"):
        ogive.read_logs(make_frame(2, action=0), action_space=text)


@pytest.mark.parametrize(("outlier", "is_whole"), [(9999, False), (9999, True), (-99, False)])
def test_outlying_action_is_refused_with_its_row(outlier, is_whole):
    actions = np.random.default_rng(0).uniform(0, 10, 10_000).round(0 if is_whole else 3)
    actions[1233] = outlier
    frame = make_frame(10_000, action=actions, episode=np.arange(10_000) % 7)
    with pytest.raises(ogive.OgiveError, match=f"row 1,234 has {outlier} for 'action'"):
        make_small_agent("d4pg", ogive.read_logs(frame))
    assert outlier in ogive.read_logs(frame, action_space="Box(-99, 9999)").action


def test_skewed_and_sparse_actions_are_no_outliers():
    rng = np.random.default_rng(0)
    for actions in (rng.lognormal(size=2000), rng.uniform(5, 9, 2000) * (rng.random(2000) < 0.01)):
        space = ogive.read_logs(make_frame(2000, action=actions)).action_space
        assert space.high == pytest.approx(actions.max())


def test_table_without_episode_column():
    frame = make_frame(7, observation=np.arange(7.0), action=0, reward=np.arange(7.0))
    frame = frame.drop("episode")
    with pytest.raises(ogive.OgiveError, match=r"one_step_episodes=True.*window_length="):
        ogive.read_logs(frame)
    logs = ogive.read_logs(frame, one_step_episodes=True)
    assert (sorted(logs.returns), logs.truncated.any()) == (list(range(7)), False)
    logs = ogive.read_logs(frame.reverse(), window_length=3, time="observation")
    assert (logs.returns.tolist(), logs.truncated.all()) == ([3, 12, 6], True)
    assert logs.finals["observation"][logs.has_final].ravel().tolist() == [3, 6]


@pytest.mark.parametrize("time_zone", [None, "Europe/Oslo"])
def test_predict_takes_the_training_frame_and_an_empty_one(time_zone):
    days = pd.date_range("2026-03-01", periods=4, tz=time_zone)
    columns = {"day": days, "open": ["true", "false"] * 2, "action": ["a", "b"] * 2, "reward": 0.0}
    pandas = pd.DataFrame(columns | {"episode": 0})
    polars = pl.DataFrame(pandas.assign(day=days.to_pydatetime()).to_dict("list"))
    agent = make_small_agent("qrdqn", ogive.read_logs(pandas, observation=["day", "open"]))
    logs = ogive.read_logs(pandas, observation=["day", "open"])
    expected = agent.predict(logs.to_space_batch(logs.obs), deterministic=True)[0].tolist()
    for frame in (pandas, polars):
        assert agent.predict(frame, deterministic=True)[0].tolist() == expected
        assert agent.predict(frame[:0])[0].shape == (0,)
    assert agent.return_distribution(pandas[:0]).mean().shape == (0,)


def test_missing_state_inside_an_episode_is_refused():
    agent, observation = make_small_agent("qrdqn", memory="gru"), np.ones(2)
    for method in (agent.predict, agent.return_distribution):
        with pytest.raises(ogive.OgiveError, match="state is None, but episode_start is False"):
            method(observation, state=None, episode_start=False)
    assert agent.predict(observation, episode_start=True)[1].shape[0] == 1


def test_format_2_columns_are_migrated():
    frame = make_frame(2, cash=1.5, sky=["sun", "rain"], action=["buy", "sell"])
    expected = ogive.read_logs(frame, observation=["cash", "sky"]).env_spec.columns.to_json()
    columns = {key: expected[key] for key in ("observation", "action")} | {"categories_first": True}
    migrate_format_2({"forecast": {"interface": {"columns": columns}}})
    assert columns == expected | {"inferred_spaces": ["observation"]}
