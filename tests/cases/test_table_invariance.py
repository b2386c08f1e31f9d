"""Permuting a table's columns or episodes, or saving and reading it, changes no array."""

import gymnasium as gym
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from toy_tasks import have_same_weights, make_small_agent

import ogive


def make_table(seed):
    """Return a random table and its arguments for `read_logs`."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, 14) if seed % 5 else np.ones(30, int)
    episode, count = np.repeat(np.arange(len(lengths)), lengths), lengths.sum()
    is_last = np.append(np.diff(episode) > 0, True)
    observation = {f"observation.{x}": rng.normal(size=count).round(4) for x in range(11)}
    observation["observation.11"] = rng.choice(["sun", "rain", "-fog"], count)
    table = observation | {"reward": rng.normal(size=count).round(3)}
    arguments = {"one_step_episodes": True}
    if seed % 5:
        table["episode"], arguments = (
            7 * episode if seed % 2 else np.char.add("e", episode.astype(str)),
            {},
        )
    flags = is_last & (rng.random(count) < 0.5)
    table["terminated" if seed % 2 else "truncated"] = flags
    if seed % 4 < 2:
        table |= {f"next_{name}": rng.permutation(x) for name, x in observation.items()}
    if seed % 3 == 0:
        table |= {name: rng.random(count).round(3) for name in ("action.0", "action.1")}
    elif seed % 3 == 1:
        table |= {"order": rng.choice([10, 20, 50], count), "promo": rng.integers(2, size=count)}
        arguments["action"] = ["promo", "order"]
    else:
        table["action"], table["action_probability"] = rng.choice(["buy", "sell"], count), 0.5
        table |= {f"action_mask.{x}": rng.random(count) < 0.8 for x in ("sell", "hold", "buy")}
    return pl.DataFrame(table), episode, arguments


def permute_table(frame, episode, seed):
    """Shuffle the columns, and interleave the episodes while each keeps its rows' order."""
    rng = np.random.default_rng(seed)
    order = np.argsort(np.argsort(rng.permutation(episode), kind="stable"))
    return frame[order].select(rng.permutation(frame.columns).tolist())


def assert_same_logs(logs, expected):
    """Compare all that training and forecasts read."""
    assert logs.env_spec.schema == expected.env_spec.schema
    assert logs.env_spec.to_json() | {"columns": 0} == expected.env_spec.to_json() | {"columns": 0}
    names = "action", "reward", "lengths", "truncated", "has_final", "action_probability"
    trees = (
        [
            x.get_observation_pairs(slice(None)),
            x.episode_hashes,
            *(getattr(x, name) for name in names),
        ]
        for x in (logs, expected)
    )
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), *trees)


def assert_survives_saving(logs, directory):
    for suffix in ("csv", "parquet"):
        logs.save(file := directory / f"saved.{suffix}")
        assert_same_logs(ogive.read_logs(file), logs)
    frame = pl.read_csv(file := directory / "saved.csv", infer_schema=False)
    permute_table(frame, logs.episode_indices, seed=0).write_csv(file)
    assert_same_logs(ogive.read_logs(file), logs)


@pytest.mark.parametrize("seed", range(15))
def test_table_gives_the_same_arrays_in_any_order_and_format(seed, tmp_path):
    frame, episode, arguments = make_table(seed)
    expected, permuted = ogive.read_logs(frame, **arguments), permute_table(frame, episode, seed)
    permuted.write_csv(tmp_path / "table.csv")
    permuted.write_parquet(tmp_path / "table.parquet")
    pandas = pd.DataFrame(permuted.to_dict(as_series=False))
    for source in (permuted, pandas, tmp_path / "table.csv", tmp_path / "table.parquet"):
        assert_same_logs(ogive.read_logs(source, **arguments), expected)
    assert_survives_saving(expected, tmp_path)


@pytest.mark.parametrize("name", ["Taxi-v4", "Blackjack-v1", "CartPole-v1", "Pendulum-v1"])
def test_recorded_logs_give_the_same_arrays_after_saving(name, tmp_path):
    (env := gym.make(name, max_episode_steps=12)).action_space.seed(0)
    scale = 2 if name == "Pendulum-v1" else 1  # A rule may exceed the bounds.
    logs = ogive.record(lambda _: scale * env.action_space.sample(), env, 12)
    assert_survives_saving(logs, tmp_path)


def test_training_gives_the_same_weights(tmp_path):
    frame, episode, arguments = make_table(1)
    ogive.read_logs(permute_table(frame, episode, 1), **arguments).save(tmp_path / "logs.csv")
    sources = ogive.read_logs(frame, **arguments), tmp_path / "logs.csv"
    assert have_same_weights(*(make_small_agent("qrdqn", source).learn(32) for source in sources))
