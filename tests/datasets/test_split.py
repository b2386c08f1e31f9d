"""Selecting, splitting and hashing episodes."""

import numpy as np
import polars as pl
import pytest

import ogive


@pytest.fixture(scope="module")
def logs():
    return ogive.record(lambda observation: int(observation[2] > 0), "CartPole-v1", episodes=10)


def test_select_episodes_keeps_returns_and_hashes(logs):
    selected = logs.select_episodes([7, 2, 2])
    assert selected.returns.tolist() == logs.returns[[7, 2, 2]].tolist()
    assert selected.episode_hashes.tolist() == logs.episode_hashes[[7, 2, 2]].tolist()
    assert len(set(logs.episode_hashes)) == 10


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_episode_hashes_survive_saving(logs, suffix, tmp_path):
    logs.save(file := tmp_path / f"logs{suffix}")
    assert ogive.read_logs(file).episode_hashes.tolist() == logs.episode_hashes.tolist()


def test_split_is_a_partition_that_ignores_episode_order(logs):
    train, test = logs.split_episodes(0.8)
    assert (train.episodes, test.episodes) == (8, 2)
    assert {*train.episode_hashes, *test.episode_hashes} == set(logs.episode_hashes)
    _, other = logs.select_episodes(slice(None, None, -1)).split_episodes(0.8)
    assert set(other.episode_hashes) == set(test.episode_hashes)
    with pytest.raises(ogive.OgiveError, match="between 0 and 1"):
        logs.split_episodes(80)


def test_action_probability_is_read_selected_and_checked():
    table = {"episode": [0, 0, 1], "observation": [0.5, 1, 2], "action": [0, 1, 0], "reward": 1.0}
    frame = pl.DataFrame(table | {"p": [0.2, 0.8, 0.3]})
    assert ogive.read_logs(frame).action_probability is None
    logs = ogive.read_logs(frame, action_probability="p")
    np.testing.assert_array_equal(logs.select_episodes([1, 0]).action_probability, [0.3, 0.2, 0.8])
    with pytest.raises(ogive.OgiveError, match="row 3, has 2 for 'observation'"):
        ogive.read_logs(frame, action_probability="observation")
