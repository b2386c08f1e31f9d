"""The `ogive report` command."""

from pathlib import Path

import pytest
from filelock import FileLock
from reports.helpers import MARKUP, read_table_rows, write_fake_run, write_fake_runs

from ogive.experiments.reports import charts
from ogive.logging.run_directory import LOCK


@pytest.fixture
def run_report(command):
    return lambda line, status=0: command(f"report {line}", status)


def test_outputs_agree_and_active_run_is_not_modified(run_report):
    write_fake_runs(Path("runs/a"), [-100, 2, 3, 4, 100])
    write_fake_runs(Path("runs/b"), [0, 1], "fqf", risk="cvar:0.5")
    running = write_fake_run(Path("runs/c"), 8, "iqn", logs=1)

    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}

    with FileLock(running / LOCK):
        before, out = get_mtimes(), run_report("runs --episodes 0 --out 'a b/page.html'")
        assert get_mtimes() == before
    heading, _, best = (line.split() for line in out.splitlines()[1:4])
    assert best[:5] == ["dqn", "risk=mean", "5", "400", "3"] and (heading[-1], best[-1]) == (
        "cvar:0.5",
        "2",
    )
    assert "Note: 1 unfinished run" in out and out.endswith("a b/page.html and a b/page.csv\n")
    assert "<b>3</b>" in Path("a b/page.html").read_text("utf-8")
    scores = {
        (row["agent"], row["measure"]): row for row in read_table_rows("a b/page.csv", "scores")
    }
    assert (
        float(scores["dqn risk=mean", "iqm"]["value"]) == 3
        and float(scores["dqn risk=mean", "iqm"]["low"]) < 0
    )
    assert float(scores["fqf risk=cvar:0.5", "cvar:0.5 iqm"]["value"]) == pytest.approx(-0.5)
    assert float(scores["dqn risk=mean", "cvar:0.5 iqm"]["value"]) == pytest.approx(2)
    assert scores["iqn risk=mean (unfinished)", "iqm"]["low"] == ""
    (probability,) = read_table_rows("a b/page.csv", "improvement")
    assert (probability["agent"], probability["versus"], float(probability["value"])) == (
        "dqn risk=mean",
        "fqf risk=cvar:0.5",
        0.8,
    )
    assert len(read_table_rows("a b/page.csv", "runs")) == 8


@pytest.fixture
def stub_charts(monkeypatch):
    """Stub out chart rendering, which dominates a small report's time."""
    monkeypatch.setattr(charts, "render_chart", lambda *_, **__: charts.Chart("", ""))


def test_undersampled_tail_is_noted_and_corrupt_tail_is_omitted(run_report, stub_charts):
    write_fake_run(Path("runs/careful"), 5, "fqf", risk="cvar:0.5")
    write_fake_run(Path("runs/thin"), 1, "iqn", risk="cvar:0.1")
    with (write_fake_run(Path("runs/plain"), 9) / "evaluations.csv").open("a") as file:
        file.write("400,-12")
    assert "it needs 100 distinct evaluation episodes" in run_report("runs --episodes 0")
    tails = [row for row in read_table_rows("report.csv", "scores") if "cvar" in row["measure"]]
    assert {row["measure"] for row in tails} == {"cvar:0.5 iqm"}
    assert [float(row["value"]) for row in tails] == pytest.approx([4, 0])


def test_user_text_is_escaped(run_report, stub_charts):
    write_fake_run(
        Path("=1+1\x1b[2J\udcff"), -5, env=" @SUM(A1)", variant=MARKUP, env_kwargs={"a": "[/b]"}
    )
    write_fake_run(
        Path("other"), 1, env=" @SUM(A1)", demonstrations="-2+3", env_kwargs={"a": "[/b]"}
    )
    out = run_report(".")
    assert MARKUP in out and '{"a": "[/b]"}' in out and "\x1b" not in out
    page = Path("report.html").read_text("utf-8")
    assert "&lt;img src=x" in page and "<img src=x" not in page
    row = read_table_rows("report.csv", "runs")[1]
    assert (row["folder"], row["value"]) == ("'=1+1\\x1b[2J\\udcff", "-5.0")
    assert row["environment"].startswith("' @SUM")
    assert "'-2+3" in [row["value"] for row in read_table_rows("report.csv", "settings")]


def test_run_without_scores_is_reported_and_report_overwrites_itself(run_report):
    write_fake_run(Path("new"), 1, logs=0)
    for _ in range(2):
        assert "no score yet" in run_report("new")
    assert "no score yet" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent", "no directory at absent"),
        ("run/config.yaml", "no directory at"),
        ("empty", "no run in empty"),
        ("run --out run/progress.html", "is in a run directory"),
        ("run --out run/sub/page.html", "is in a run directory"),
        ("run --out other/page.html", "is in a run directory"),
        ("run --out page.csv", "must be an .html file"),
        ("run --out mine.html", "would replace mine.csv"),
        ("run --episodes -1", "--episodes must be"),
        ("run --env absent:Env-v0", "Cannot import 'absent'"),
        ("run --encoder absent", "module:function"),
    ],
)
def test_invalid_arguments_write_nothing(run_report, line, message):
    write_fake_run(Path("run"), 1)
    write_fake_run(Path("other"), 1)
    Path("empty").mkdir()
    Path("mine.csv").write_text("my,data\n")
    before = set(Path().rglob("*"))
    assert message in run_report(line, status=2)
    assert set(Path().rglob("*")) == before and Path("mine.csv").read_text() == "my,data\n"
