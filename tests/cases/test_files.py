"""Logs that other programs have resaved, and file systems with limited fsync support."""

import csv
import errno
import io
import os
import stat

import pytest
from reports.helpers import build_report_from, get_scores, has_note, write_fake_run

from ogive.checkpoints.file import read_checkpoint, write_checkpoint
from ogive.config.files import format_settings_yaml
from ogive.config.resolve import resolve_settings
from ogive.core.errors import OgiveError
from ogive.core.trajectory import Episode
from ogive.logging.run_directory import RunDirectory

SETTINGS = resolve_settings("ppo", {"env": "CartPole-v1"})
CONFIG = format_settings_yaml(SETTINGS), SETTINGS.env
LOGS = ("progress.csv", "monitor.csv", "evaluations.csv")

CSV_DIALECTS = {
    "bom": {"encoding": "utf-8-sig"},
    "crlf": {"lineterminator": "\r\n"},
    "quotes": {"quoting": csv.QUOTE_ALL},
    "semicolons": {"delimiter": ";"},
    "tabs": {"delimiter": "\t"},
    "decimal commas": {"delimiter": ";", "mark": ","},
    "quoted decimal commas": {"mark": ","},
    "no last newline": {"ended": False},
    "sorted": {"descending": True},
    "empty rows and columns": {"padded": True},
    "all": {"encoding": "utf-8-sig", "delimiter": ";", "mark": ",", "ended": False, "padded": True},
}


def resave_csv(
    file, encoding="utf-8", mark=".", ended=True, descending=False, padded=False, **dialect
):
    rows = list(csv.reader(file.read_text().splitlines()))
    start = 1 + rows[0][0].startswith("#")
    body = [[cell.replace(".", mark) for cell in row] for row in rows[start:]]
    if descending:  # a stable sort: the order of rows with equal steps could not be restored
        body.sort(key=lambda row: -float(row[2 if start == 2 else 0]))
    rows = rows[:start] + body
    if padded:
        rows = [[*row, "", ""] for row in (*rows[: start + 1], [], *rows[start + 1 :])]
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    file.write_bytes((text.getvalue() if ended else text.getvalue().rstrip()).encode(encoding))


def log_steps(directory, steps):
    for step in steps:
        metrics = {"time/total_timesteps": step, "loss": step / 8, "rate": 1.5e-5}
        directory.log_metrics(step, metrics | ({f"new at {step}": -0.25} if step % 2 else {}))
        directory.log_episodes([Episode(step / 8, step, True)], seconds=step + 0.5)
        directory.log_evaluation(step, [step / 8, -1.5], [step, 20])


def write_partial_run(path, steps, lost=()):
    """Write a run and return its checkpoint marks after `steps`. Then log the `lost` steps."""
    with (directory := RunDirectory(path)).open_for_writing(*CONFIG):
        log_steps(directory, steps)
        marks = directory.sync_log_offsets()
        log_steps(directory, lost)
    return marks


def read_log_files(path):
    return {name: (path / name).read_bytes() for name in LOGS}


@pytest.mark.parametrize("lost", [[], [3]])
@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_resume_from_resaved_logs_writes_same_rows(tmp_path, dialect, lost):
    marks = write_partial_run(tmp_path, [1, 2], lost)
    original, resumed = read_log_files(tmp_path), []
    for resaved in (False, True):
        for name, content in original.items():
            (tmp_path / name).write_bytes(content)
            if resaved:
                resave_csv(tmp_path / name, **CSV_DIALECTS[dialect])
        with (directory := RunDirectory(tmp_path, marks)).open_for_writing(*CONFIG):
            log_steps(directory, [3, 4, 5])
        resumed.append(read_log_files(tmp_path))
    assert resumed[0] == resumed[1]
    assert [len(content.splitlines()) for content in resumed[1].values()] == [6, 7, 11]


def test_log_resaved_during_run_loses_no_row(tmp_path):
    write_partial_run(tmp_path / "undisturbed", [1, 2, 4])
    with (directory := RunDirectory(tmp_path / "run")).open_for_writing(*CONFIG):
        log_steps(directory, [1, 2])
        for name in LOGS:
            resave_csv(directory.path / name, **CSV_DIALECTS["all"])
        log_steps(directory, [4])
    for name, content in read_log_files(tmp_path / "undisturbed").items():
        assert (directory.path / name).read_bytes().split(b"}")[-1] == content.split(b"}")[-1]


def test_user_added_column_is_preserved(tmp_path):
    marks = write_partial_run(tmp_path, [1])
    (tmp_path / "evaluations.csv").write_text("l;r;steps;note\n1;0,125;1;slow, but safe\n20;-1,5;1")
    with (directory := RunDirectory(tmp_path, marks)).open_for_writing(*CONFIG):
        directory.log_evaluation(2, [3.5], [7])
    expected = 'l,r,steps,note\n1,0.125,1,"slow, but safe"\n20,-1.5,1,\n7,3.5,2,\n'
    assert (tmp_path / "evaluations.csv").read_text() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("steps,r,l\n1,0.5,1\n".encode("utf-16"), "has no header with steps, r, l.*UTF-8"),
        (b'"steps,r,l"\n"1,0.5,1"\n', "has no header"),
        (b'steps,r,l\n"1,000",0.5,1\n', "line 2, has 1,000 for steps.*thousands"),
        (b"steps;r;l\n1;0,5;1\n1;1.250;1\n", "line 3, has 1.250 for r.*thousands"),
        (b'steps,r,l\n1,"1,250.5",1\n', "line 2, has 1,250.5 for r.*thousands"),
        (b"steps,r,l\n1,#VALUE!,1\n1,2,1\n2,2,1\n", "line 2, has '#VALUE!' for r"),
        (b"steps,r,l\n1,0,5,1\n", "line 2, has more cells"),
    ],
)
def test_unreadable_log_is_reported_and_not_modified(tmp_path, content, cause):
    marks = write_partial_run(tmp_path, [1])
    (tmp_path / "evaluations.csv").write_bytes(content)
    with pytest.raises(OgiveError, match=rf"evaluations\.csv.*{cause}"):
        RunDirectory(tmp_path, marks).open_for_writing(*CONFIG).__enter__()
    assert (tmp_path / "evaluations.csv").read_bytes() == content


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_report_reads_same_rows_from_resaved_logs(tmp_path, dialect):
    directory = write_fake_run(tmp_path / "run", 10.5, "fqf", risk="cvar:0.5")
    for name in ("progress.csv", "evaluations.csv"):
        resave_csv(directory / name, **CSV_DIALECTS[dialect])
    report = build_report_from(tmp_path)
    (group,) = report.tasks[0].groups
    assert group.curves[0].values.tolist() == [2.625, 5.25, 7.875, 10.5]
    assert report.tasks[0].rows[0].figures["cvar:0.5 IQM"] == 9.5 and not has_note(
        report, "Damaged"
    )


@pytest.mark.parametrize(
    ("counted", "kept", "score"), [(3, -1, 7.875), (2, -3, 5.25), (3, -7, 5.25)]
)
def test_complete_row_without_newline_is_distinguished_from_truncated_row(
    tmp_path, counted, kept, score
):
    log = (
        write_fake_run(tmp_path / "run", 10.5, logs=3, saved={"logs": {"progress": counted}})
        / LOGS[0]
    )
    log.write_bytes(log.read_bytes()[:kept])
    assert get_scores(build_report_from(tmp_path).tasks[0]) == {"dqn (unfinished)": [score]}


def test_report_notes_unreadable_log(tmp_path):
    write_fake_run(tmp_path / "sound", 1)
    resave_csv(write_fake_run(tmp_path / "wide", 2, seed=1) / "progress.csv", "utf-16")
    resave_csv(write_fake_run(tmp_path / "tail", 3, seed=2) / "evaluations.csv", "utf-16")
    report = build_report_from(tmp_path)
    assert has_note(report, "Left out", "wide", "progress.csv", "UTF-8")
    assert has_note(report, "tail", "evaluations.csv", "UTF-8")


@pytest.mark.parametrize(
    ("refused", "code"),
    [(stat.S_ISDIR, errno.EINVAL), (stat.S_ISDIR, errno.EIO), (bool, errno.ENOSYS)],
)
def test_run_is_saved_where_fsync_is_unsupported(tmp_path, monkeypatch, refused, code):
    def fsync(descriptor):
        if refused(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    write_checkpoint(tmp_path / "checkpoint.ogive", {"logs": write_partial_run(tmp_path, [1, 2])})
    assert read_checkpoint(tmp_path / "checkpoint.ogive")["logs"]["progress"] == 2


def test_failed_fsync_keeps_existing_file(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "agent.ogive").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OgiveError, match="No space left"):
        write_checkpoint(file, {})
    assert file.read_text() == "earlier"
