"""User-supplied objects and values are passed through unchanged."""

import enum
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from odd_envs import ConstantObservationEnv
from toy_tasks import Sides, make_small_agent

import ogive
from ogive.core.observations import ObservationLayout


class Season(enum.IntEnum):
    WINTER = 4


@dataclass
class Tariff:
    peak: float


def test_env_kwargs_are_passed_unchanged_and_objects_required_on_load(tmp_path):
    def make_env(**kwargs):
        received.append(kwargs)
        return Sides()

    serializable = {"size": (3, [4]), "prices": Path("prices.csv")}
    objects, received = {"season": Season.WINTER, "tariff": Tariff(0.3)}, []
    make_small_agent(
        "dppo", make_env, env_kwargs=serializable | objects, out=tmp_path, eval_episodes=1
    ).learn(512)
    loaded = ogive.load(tmp_path)
    for call_without_objects in (
        lambda: ogive.load(tmp_path, make_env),
        lambda: ogive.evaluate(loaded, make_env),
    ):
        with pytest.raises(ogive.OgiveError, match=r"season was Season\.WINTER, tariff was Tariff"):
            call_without_objects()
    ogive.evaluate(loaded, make_env, 1, env_kwargs=objects)
    ogive.load(tmp_path, make_env, env_kwargs=objects).learn(512)
    for kwargs in received:
        assert kwargs == serializable | objects
        assert kwargs["season"] is Season.WINTER and kwargs["tariff"] is not objects["tariff"]


def test_close_releases_simulator_and_learn_reopens_it():
    class SingleInstanceEnv(Sides):
        def __init__(self):
            super().__init__()
            assert not instances, "no licence is free"
            instances.append(self)

        def close(self):
            instances.remove(self)

    instances = []
    with make_small_agent("dqn", SingleInstanceEnv, num_envs=1) as agent:
        assert len(instances) == 1
    assert not instances
    with agent:
        agent.learn(64)
    assert not instances
    assert len(ogive.evaluate(agent, SingleInstanceEnv, 3).returns) == 3
    assert not instances
    assert agent.learn(64).steps == 128


def test_mixed_dtype_dataframe_row_is_valid_observation():
    agent, table = (
        make_small_agent("dqn").learn(512),
        pd.DataFrame({"side": [-1.0, 1], "late": [False, True]}),
    )
    rows = [agent.return_distribution(row).mean() for _, row in table.iterrows()]
    assert rows == pytest.approx(agent.return_distribution([[-1, 0], [1, 1]]).mean())
    assert rows == pytest.approx(agent.return_distribution(table).mean())
    with pytest.raises(ogive.OgiveError, match="not numeric"):
        agent.predict(pd.Series([1.0, "1"]))


def test_scalar_is_accepted_for_single_element_box():
    agent = make_small_agent(
        "ddpg", lambda: ConstantObservationEnv(spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,)))
    )
    assert agent.predict(1, deterministic=True)[0] == agent.predict([1], deterministic=True)[0]
    assert (
        agent.return_distribution(1.0, 0.5).mean() == agent.return_distribution([1], [0.5]).mean()
    )


PAIR_LAYOUT = ObservationLayout(spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([(1, 2), (3, 4)], [1, 3]),
        ([(1, 2), (3, 4), (5, 6)], [1, 3, 5]),
        ([[1, 2], [3, 4], [5, 6]], [1, 3, 5]),
        ([(1, 2)], [1]),
        ((np.array([1, 3]), np.array([2, 4])), [1, 3]),
    ],
)
def test_list_of_tuple_observations_is_batch(given, expected):
    obs, single = PAIR_LAYOUT.read_batch(given)
    assert not single
    assert obs["observation[0]"].tolist() == expected


@pytest.mark.parametrize("given", [[[1, 2], [3, 4]], ((1, 2), (3, 4)), np.eye(2), (1, 2, 3)])
def test_ambiguous_or_oversized_tuples_are_rejected(given):
    with pytest.raises(ogive.OgiveError, match=r"list of tuples|2 parts"):
        PAIR_LAYOUT.read_batch(given)


def test_list_of_dicts_and_dataframe_are_batches():
    layout = ObservationLayout(spaces.Dict({"a": spaces.Box(0, 9, (1,)), "b": spaces.Discrete(3)}))
    rows = [{"a": 0.5, "b": 2}, {"a": 7, "b": 0}]
    for given in (rows, pd.DataFrame(rows)):
        obs, _ = layout.read_batch(given)
        assert [part.tolist() for part in obs.values()] == [[[0.5], [7]], [2, 0]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_sparse_rewards_do_not_collapse_state_values(seed):
    overrides = {"forecast_share": 0, "eval_interval": 0}
    agent = ogive.Agent("qrdqn", "FrozenLake8x8-v1", seed=seed, **overrides).learn(30_000)
    start_value, near_goal_value = agent.return_distribution(np.array([0, 55])).mean()
    assert near_goal_value > start_value + 0.2
