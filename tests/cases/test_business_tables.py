"""A table as a business saves it is read correctly, or refused with its row and cause."""

import csv
import io
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ogive
from ogive.tables import csv_file
from ogive.tables.cells import ColumnParser
from ogive.tables.table import Table

NAMES = {"observation": "stock", "action": "order", "reward": "profit", "episode": "week"}
HEADER = "week,stock,order,profit,note"
ROWS = ["1,5,0,1.5,a", "1,6,1,2.5,b", "2,7,0,3.5,c", "2,8,1,4.5,d"]
PROFITS = [1.5, 2.5, 3.5, 4.5]


@pytest.fixture
def read_text(tmp_path):
    def read(*lines, newline="\n", **names):
        (path := tmp_path / "shop.csv").write_bytes(newline.join([*lines, ""]).encode())
        return ogive.read_logs(path, **NAMES | names)

    return read


def add_notes(*notes):
    return [row[:-1] + note for row, note in zip(ROWS, notes, strict=True)]


def read_column(values, kind="either", **options):
    frame = pd.DataFrame({"x": values}) if isinstance(values, pd.Series) else None
    table = Table(pl.DataFrame({"x": values}) if frame is None else frame, ["x"])
    table.read_columns([cells := ColumnParser("x", kind, **options)])
    return cells.take_values()


def read_in_time_order(times, **options):
    """Return the indices of `times` in the order in which they are read, after a shuffle."""
    count = len(times)
    columns = {"week": [1] * count, "stock": range(count), "order": np.arange(count) % 2}
    frame = pl.DataFrame(columns | {"profit": range(count), "day": times})
    shuffled = frame[np.roll(np.arange(count)[::-1], 1)]
    return ogive.read_logs(shuffled, time="day", **NAMES, **options).reward.tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,0,3.5,9", "row 4 has too few cells: 4, where 5"),
        ('2,0,3.5,"9,1"', "row 4 has too few cells"),
        ("2,7,0,3,5,", "row 4 has more cells"),
        ("2,7,0,3,5,c", "row 4 has more cells"),
        ("Exported on Monday", "row 4 has too few cells"),
        ('2,7,0,3.5,"Big pizza', "row 4 has a cell that starts with a quote"),
    ],
)
def test_row_with_wrong_cell_count_is_refused(read_text, row, message):
    with pytest.raises(ogive.OgiveError, match=message):
        read_text(HEADER, *ROWS[:2], row, ROWS[3])


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, *add_notes("", "b", "", "")],
        [HEADER, *(row + "," for row in ROWS)],
        [HEADER + ",", *ROWS],
        [HEADER, *add_notes('12" pizza', "b", "c", "d")],
        [HEADER, *add_notes('12" pizza', "b", '14" pizza', "d")],
        [HEADER, *add_notes('"Big" pizza', ' "a, b"', 'say ""hi""', '"x ""y"", z"')],
        [HEADER, *add_notes('"two\nlines, here"', '12"', '"\n\n"', "d")],
        ['12" shop', HEADER.replace("note", '"long\nnote"'), *ROWS],
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_quotes_and_line_ends_lose_no_row(read_text, lines, newline):
    assert read_text(*lines, newline=newline).reward.tolist() == PROFITS


def test_ditto_marks_do_not_join_rows(read_text):
    with pytest.raises(ogive.OgiveError, match="row 3 has a cell that starts with a quote"):
        read_text(HEADER, *add_notes("a", '"', '"', "d"))


@pytest.mark.parametrize("seed", range(3))
def test_batch_boundaries_change_no_cell(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    labels = ["x" + "".join(rng.choice(list('ab,"\n'), 4)) + "x" for _ in range(40)]
    csv.writer(text := io.StringIO()).writerows([["n", "y", "x"], *([1, 2, x] for x in labels)])
    (path := tmp_path / "a.csv").write_text(text.getvalue(), newline="")
    monkeypatch.setattr(csv_file, "MAX_BATCH_CHARACTERS", 40)
    rows = Table(path, ["x"]).read_columns([cells := ColumnParser("x", "text")])
    codes, names = cells.take_values()
    assert [names[int(code)] for code in codes] == labels
    assert rows.tolist() == list(range(2, 42))


def test_total_row_and_rounded_ids_are_refused(read_text):
    with pytest.raises(ogive.OgiveError, match="last row, 6, is a 'Total' row"):
        read_text(HEADER, *ROWS, "Total,26,2,12,")
    with pytest.raises(ogive.OgiveError, match=r"row 2, has '1\.23457E\+15'.*rounded"):
        read_text(HEADER, *("1.23457E+15" + row[1:] for row in ROWS))


@pytest.mark.parametrize(
    "times",
    [
        "11.2023|12.2023|01.2024",
        "30012024|31012024|01022024",
        "28.02.2024|01.03.2024|02.03.2024",
        "01.03.2024|02.03.2024|03.03.2024",
        "2024/02/28|2024/03/01|2024/11/02",
        "2023-12|2024-01|2024-02",
        "2023-12-31|2024-01-01 00:00:01|2024-01-01T09:30",
        "20231231|20240101|20240102",
        "202311|202312|202401",
        "12/31/2023 11:00 PM|1/1/2024 12:05 AM|1/1/2024 1:00 PM",
        "31 Dec 2023|1 Feb 2024|2 Apr 2024",
        "Sunday, December 31st, 2023|Thursday, February 1st, 2024|Sunday, Sept 1, 2024",
        "Dec 2023|Feb 2024|April 2024",
        "2023-W52|2024-W01|2024-W10",
        "Q4 2023|Q1 2024|Q2 2024",
        "2024年1月31日|2024年2月1日|2024年10月1日",
        "9:30|10:00|13:15:30",
        "2024-03-01 10:00:00.000000001|2024-03-01 10:00:00.000000002|2024-03-01 10:00:01",
        "2024/03/01 10:00:00.000000001|2024/03/01 10:00:00.000000002|2024/03/01 10:00:01",
        "1709287200000000001|1709287200000000002|1709287200000000003",
        "2024-10-27T02:30:00+02:00|2024-10-27T02:10:00+01:00|2024-10-27T01:20:00Z",
        "27.10.2024 02:30 +0200|27.10.2024 02:10 +0100|27.10.2024 01:20 UTC",
        "-1|0.5|10",
        "1.1|1.2|1.3",
        "9|10|11",
        "1849-01-01|2150-01-01|9999-12-31",
        "31012024093000|01022024083000|01022024093000",
        "20240131T093000|20240201T083000|20240201T093000",
        "1.0|1.5|2.0",
        "1.25|1.50|2.00",
        "1.5|2.5|9.5",
        "-1.5|-1.1|1.1",
        "1,5|2,25|10",
    ],
)
def test_times_sort_chronologically(times):
    assert read_in_time_order(times.split("|")) == [0, 1, 2]


def test_typed_nanoseconds_stay_distinct():
    stamps = pl.Series([1709287200000000001 + index for index in range(3)])
    assert read_in_time_order(stamps) == [0, 1, 2]
    assert read_in_time_order(stamps.cast(pl.Datetime("ns"))) == [0, 1, 2]
    keys, _ = read_column(pd.Series(stamps.to_numpy().astype("M8[ns]")), "time")
    assert np.diff(keys).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("times", "time_format"),
    [
        (["01/02/2024", "02/02/2024", "01/03/2024"], "%d/%m/%Y"),
        (["01/02/2024", "01/03/2024", "02/02/2024"], "%m/%d/%Y"),
        (["01.02.24 10:00", "02.02.24 09:00", "01.03.24 08:00"], "%d.%m.%y %H:%M"),
        (["30.01", "31.01", "01.02"], "%d.%m"),
        ([30.01, 31.01, 1.02], "%d.%m"),
        ([30.09, 1.1, 1.11], "%d.%m"),
        ([11.2019, 12.2019, 1.202], "%m.%Y"),
        ([30012024, 31012024, 1022024], "%d%m%Y"),
        ([11.23, 12.23, 1.24], "%m.%y"),
        (["2024.9", "2024.10", "2024.11"], "%Y.%m"),
        (["1.02", "30.01", "31.01"], "number"),
        (["00:10", "12:00", "23:50"], "%H:%M"),
    ],
)
def test_ambiguous_times_need_time_format(times, time_format):
    with pytest.raises(ogive.OgiveError, match=r"row \d, has .* for 'x'.*time_format="):
        read_column(times, "time")
    assert read_in_time_order(times, time_format=time_format) == [0, 1, 2]


@pytest.mark.parametrize(
    ("times", "time_format", "message"),
    [
        (["30.12", "31.12", "02.01"], None, "no year"),
        ([30.12, 31.12, 2.01], None, "ambiguous"),
        (["2024-02-28", "2024-02-30"], None, "row 2, has '2024-02-30'"),
        (["13/01/2024", "01/13/2024"], None, "one format"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], None, "row 2.*no time zone"),
        (["01/02/2024", "1/3/24"], "%d/%m/%Y", "row 2.*does not match"),
        (["01/02/2024"], "dd/mm/yyyy", "does not match"),
    ],
)
def test_invalid_times_are_refused(times, time_format, message):
    with pytest.raises(ogive.OgiveError, match=message):
        read_column(times, "time", time_format=time_format)


@pytest.mark.parametrize(
    "template",
    [
        "$ {:.2f}",
        "{:.2f} kr",
        "USD {:.2f}",
        "{:.2f} kg",
        "R$ {:.0f}",
        "₹{:.0f}",
        "{:.0f} EUR",
        "-£{:.2f}",
        "({:.2f})",
        "{:.2f}-",
        "{:.1f} °C",
        "{:.0f} km/h",
        "{:.0f}kg",
        "{:.1f}k",
        "{:.0f} %",
        "kr. {:.0f},-",
        "{:.0f} units",
    ],
)
def test_amounts_with_units_are_refused(template):
    with pytest.raises(ogive.OgiveError, match=r"row 1, has .* for 'x'.*currency, a unit"):
        read_column([template.format(5 + index) for index in range(200)])


@pytest.mark.parametrize(
    "labels",
    [
        ["00123", "0123", "123"],
        ["001", "250.01", "38.9"],
        ["36 months", "60 months"],
        [f"SKU {index}" for index in range(10, 40)],
        [f"{index}A" for index in range(10, 40)],
        ["18-25", "26-35", "65+"],
        ["v1.2", "v1.3"],
    ],
)
def test_labels_stay_labels(labels):
    codes, names = read_column(labels * 3)
    assert [names[int(code)] for code in codes] == labels * 3


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pl.Series(["80331", "10115"], dtype=pl.Categorical), ("10115", "80331")),
        (pl.Series(["2.0 L", "1.5 L"], dtype=pl.Enum(["1.5 L", "2.0 L"])), ("1.5 L", "2.0 L")),
        (pd.Series(["80331", "10115"], dtype="category"), ("10115", "80331")),
        (pd.Series([80331, 9000], dtype="category"), (9000, 80331)),
    ],
)
def test_categorical_columns_stay_labels(values, expected):
    codes, labels = read_column(values)
    assert (codes.tolist(), labels) == ([1, 0], expected)


def test_leading_zero_in_late_batch_makes_labels(read_text, monkeypatch):
    monkeypatch.setattr(csv_file, "MAX_BATCH_CHARACTERS", 12)
    logs = read_text(HEADER, *ROWS * 4, "3,05,0,1,e")
    assert logs.to_frame()["stock"].tolist() == [*"56" * 4, *"78" * 4, "05"]


def write_workbook(path, sheets):
    with pytest.importorskip("xlsxwriter").Workbook(
        path, {"default_date_format": "d/m/yy"}
    ) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)
    return path


def test_workbook_is_read_exactly(tmp_path):
    pytest.importorskip("fastexcel")
    days = [datetime(2024, 1, 31) + timedelta(index) for index in range(3)]
    rows = [[], ["Shop"], ["Week", "stock", "order", "profit", "day"]]
    rows += [[1, "007", 0, 1e-12, days[1]], [], [1, "07", 1, 1 / 3, days[0]]]
    path = write_workbook(tmp_path / "a.xlsx", {"About": [["A note"]], "Empty": [], "Data": rows})
    frame = ogive.read_logs(path, time="day", **NAMES).to_frame()
    assert (frame["stock"].tolist(), frame["reward"].tolist()) == (["07", "007"], [1 / 3, 1e-12])
    with pytest.raises(ogive.OgiveError, match="row 7, has nothing for 'profit'"):
        ogive.read_logs(write_workbook(path, {"Data": [*rows, [1, "07", 1]]}), **NAMES)
    with pytest.raises(ogive.OgiveError, match="sheets 'May' and 'June' both"):
        Table(write_workbook(path, {"May": rows, "June": rows}), ["profit"])
    path.write_text(HEADER)
    with pytest.raises(ogive.OgiveError, match=r"Cannot read .*a\.xlsx"):
        Table(path, ["profit"])


def test_new_run_imports_no_polars_and_fork_is_refused(tmp_path):
    program = """
import os, sys
from pathlib import Path
import ogive, ogive.cli.app
from ogive.logging.run_directory import RunDirectory
directory = RunDirectory(Path(sys.argv[1]))
for step in (1, 2):
    with directory.open_for_writing("", None):
        directory.log_metrics(step, {f"new {step}": 0.5})
assert "polars" not in sys.modules
from ogive.tables.run_log import read_run_log
assert len(read_run_log(directory.path / "progress.csv", ["time/total_timesteps"]).rows) == 2
if not os.fork():
    try:
        read_run_log(directory.path / "progress.csv", ["time/total_timesteps"])
    except ogive.OgiveError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    command = [sys.executable, "-c", program, tmp_path / "run"]
    assert "forked" in subprocess.check_output(command, text=True, timeout=120)


def test_unwritable_output_directory_is_refused_at_once(tmp_path):
    with pytest.raises(ogive.OgiveError, match="Cannot write"):
        ogive.Agent("ppo", "CartPole-v1", out=tmp_path / ("x" * 300))
