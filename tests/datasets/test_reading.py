"""Reading tables in common formats, and logs that Ogive recorded."""

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pytest
from export.helpers import make_time_limited_env
from gymnasium import spaces
from toy_tasks import Doors

import ogive

SHOP_CSV = """week,day,stock,sky,order,profit
1,0,2.5,sun,small,1.5
2,0,3,rain,large,-2
1,1,0,rain,large,4.25
2,1,1000,sun,small,0
2,2,7,sun,small,1
"""
COLUMN_NAMES = {
    "observation": ["stock", "sky"],
    "action": "order",
    "reward": "profit",
    "episode": "week",
}
HEADER, *ROWS = SHOP_CSV.splitlines()


@pytest.fixture
def read_csv_text(tmp_path):
    def write_and_read(text, **names):
        (file := tmp_path / "shop [1].csv").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        return ogive.read_logs(file, **COLUMN_NAMES | names)

    return write_and_read


def assert_matches_shop_table(logs):
    assert (logs.lengths.tolist(), logs.reward.tolist()) == ([2, 3], [1.5, 4.25, -2, 0, 1])
    assert logs.obs["observation['numbers']"][:, 0].tolist() == [2.5, 0, 3, 1000, 7]
    assert logs.obs["observation['categories']"][:, 0].tolist() == [1, 0, 0, 1, 1]
    assert (logs.action.tolist(), logs.action_space) == ([1, 0, 0, 1, 1], spaces.Discrete(2))


@pytest.mark.parametrize(
    "text",
    [
        SHOP_CSV,
        "\ufeff" + SHOP_CSV.replace("\n", "\r\n").rstrip(),
        SHOP_CSV.replace(",", ";").replace(".", ","),
        SHOP_CSV.replace(",", "\t"),
        SHOP_CSV.replace(",", " , "),
        "\n".join(
            ",".join(f'"{x.replace(".", ",")}"' for x in y.split(",")) for y in [HEADER, *ROWS]
        ),
        "Shop, by week\n\n" + SHOP_CSV.replace("\n2,1", "\n,,,,,\n\n2,1") + "\n\n",
        "sep=;\n" + SHOP_CSV.replace(",", ";"),
        SHOP_CSV.replace(HEADER, HEADER.upper()).replace("7,sun", "7,Sun"),
        SHOP_CSV.replace("\n", ",,\n"),
        SHOP_CSV.replace("\n1,", "\nAb,").replace("\n2,", "\naB,").replace("-2", "−2"),
    ],
)
def test_csv_dialects_parse_identically(read_csv_text, text):
    assert_matches_shop_table(read_csv_text(text))


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        (SHOP_CSV, {"reward": "proft"}, "no column 'proft'. Did you mean 'profit'"),
        (SHOP_CSV, {"action": None}, "Say which columns hold the action"),
        ("Title\n" + SHOP_CSV.replace("4.25", ""), {}, "row 5, has nothing for 'profit'"),
        (SHOP_CSV.replace("\n1,1,0", "\n\n1,1,NA"), {}, "row 5, has 'NA' for 'stock'"),
        (SHOP_CSV.replace("1000", "1O00"), {}, "row 5, has '1O00' for 'stock', which is not"),
        (
            SHOP_CSV.replace("1000", '"1,000"'),
            {},
            "'1,000' for 'stock', which may have a separator",
        ),
        (
            SHOP_CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
            {},
            "'1.000'.*separator",
        ),
        (SHOP_CSV.replace("day", "Stock"), {}, "two columns that are named 'stock'"),
        (SHOP_CSV.replace("day", "stock"), {}, "two columns that are named 'stock'"),
        (SHOP_CSV.replace("2,2,7", "2,1,7"), {"time": "day"}, "rows 5 and 6, have the same 'week'"),
        (SHOP_CSV, {"time": "sky"}, "not a number or an ISO date"),
        (SHOP_CSV.encode("utf-16"), {}, "UTF-8"),
        (SHOP_CSV.replace("sun", "été").encode("cp1252"), {}, "UTF-8"),
        (HEADER, {}, "has no rows"),
        (SHOP_CSV.replace("0,rain,large", "0,rain,#N/A"), {}, "row 4, has '#N/A' for 'order'"),
        (SHOP_CSV.replace("\n", ",ok\n").replace("4.25", "4,25"), {}, "more cells than the header"),
        ("", {}, "Cannot read"),
        (SHOP_CSV, {"action": ["order", "profit"]}, "text in 'order' and fractions"),
        (SHOP_CSV, {"action": "day", "action_space": spaces.Discrete(2)}, "lies outside"),
        (SHOP_CSV, {"action": "day", "action_space": spaces.Box(0, 1, (1,))}, "row 6 lies outside"),
        (SHOP_CSV, {"observation_space": spaces.Box(0, 1, (3,))}, "2 columns.*3 values"),
    ],
)
def test_invalid_table_error_names_cause_and_row(read_csv_text, text, names, message):
    with pytest.raises(ogive.OgiveError, match=message):
        read_csv_text(text, **names)


def test_frames_and_parquet_match_csv_and_sort_by_time(tmp_path):
    frame = pl.read_csv(SHOP_CSV.encode())[[2, 4, 1, 0, 3]]
    frame.write_parquet(tmp_path / "shop.parquet")
    dated = frame.with_columns(day=pl.format("2026-03-0{}", pl.col("day") + 1))
    pandas = pd.DataFrame(frame.to_dict(as_series=False)).astype({"sky": "category"})
    days = pandas.assign(day=pandas["day"].astype("M8[s]"), unused=[np.ones(2)] * 5)
    for source in (frame, dated, pandas, days, tmp_path / "shop.parquet"):
        assert_matches_shop_table(ogive.read_logs(source, time="day", **COLUMN_NAMES))
    with pytest.raises(ogive.OgiveError, match="row 2, has nothing for 'sky'"):
        ogive.read_logs(pandas.assign(sky=["sun", None, "a", "b", "c"]), **COLUMN_NAMES)


@pytest.mark.parametrize(
    ("action", "space", "labels"),
    [
        ("day", spaces.Discrete(3), None),
        ("profit", spaces.Box(-2, 4.25, (1,)), None),
        (["week", "order"], spaces.MultiDiscrete([2, 2], start=[1, 0]), None),
        ("dose", spaces.Discrete(2), (0, 250)),
    ],
)
def test_action_space_is_inferred_from_columns(action, space, labels):
    frame = pl.read_csv(SHOP_CSV.encode()).with_columns(dose=250 * (pl.col("day") % 2))
    logs = ogive.read_logs(frame, **COLUMN_NAMES | {"action": action})
    assert (logs.action_space, logs.env_spec.columns.action[0].labels) == (space, labels)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.make("Pendulum-v1", max_episode_steps=4),
        Doors,
        lambda: make_time_limited_env(masked=True),
    ],
)
def test_recorded_logs_round_trip(env, suffix, tmp_path):
    space = env().action_space
    logs = ogive.record(lambda _: np.float32([0.1]) if space.shape else 1, env, episodes=3, seed=1)
    evaluation = ogive.evaluate(lambda _: np.float32([0.1]) if space.shape else 1, env, 3, seed=1)
    np.testing.assert_allclose(logs.returns, evaluation.returns)
    logs.save(file := tmp_path / f"logs{suffix}")
    loaded = ogive.read_logs(file, observation_space=logs.observation_space, action_space=space)
    pd.testing.assert_frame_equal(loaded.to_frame(), logs.to_frame(), check_dtype=False, atol=1e-6)
    assert len(loaded.to_frame()) == logs.steps


def test_formula_like_text_is_escaped_and_round_trips(read_csv_text, tmp_path):
    read_csv_text(SHOP_CSV.replace("small", "=1+1")).save(file := tmp_path / "again.csv")
    assert ",'=1+1," in file.read_text()
    loaded = ogive.read_logs(file, observation=["stock", "sky"], action="order")
    assert loaded.env_spec.columns.action[0].labels == ("=1+1", "large")


def test_given_space_fills_in_column_order_and_applies_to_final_observations(read_csv_text):
    text = "week;stock;sky;order;profit;truncated;next_stock;next_sky\n1;2,5;sun;1;0;true;0,5;fog\n"
    logs = read_csv_text(text, observation_space=spaces.Box(0, 9, (2,)))
    assert [x["observation"].tolist() for x in (logs.obs, logs.finals)] == [[[2.5, 1]], [[0.5, 0]]]


def test_logs_name_depends_on_actions(read_csv_text):
    assert (
        read_csv_text(SHOP_CSV).name
        == read_csv_text(SHOP_CSV).name
        != read_csv_text(SHOP_CSV.replace("7,sun,small", "7,sun,large")).name
    )
