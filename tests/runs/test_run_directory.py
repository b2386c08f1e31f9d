import json
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from ogive.config.files import format_settings_yaml, read_settings
from ogive.config.resolve import resolve_settings
from ogive.config.versions import strip_version
from ogive.core.errors import OgiveError
from ogive.core.trajectory import Episode
from ogive.logging.checkpoint_lookup import find_checkpoint
from ogive.logging.run_directory import RunDirectory

SETTINGS = resolve_settings("ppo", {"env": "CartPole-v1", "gamma": 0.9})
CONFIG = format_settings_yaml(SETTINGS), SETTINGS.env


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "first try"


def create_files(path, *names):
    path.mkdir(parents=True)
    for name in names:
        (path / name).write_text("mine")


def log_steps(directory, steps):
    for step in steps:
        directory.log_metrics(step, {"loss": step / 2} | ({"eval": 1.0} if step % 3 == 0 else {}))
        directory.log_episodes([Episode(float(step), step, True)], seconds=float(step))


def read_records(file):
    content = file.read_bytes()
    while content:
        (size,) = struct.unpack_from("<Q", content)
        yield content[12 : 12 + size]
        content = content[16 + size :]


def read_scalars(path):
    files = sorted(path.glob("*tfevents*"))
    events = [Event.FromString(record) for file in files for record in read_records(file)]
    return [(e.step, value.tag, value.simple_value) for e in events for value in e.summary.value]


def read_log_files(path):
    episodes = (path / "monitor.csv").read_text().splitlines()[1:]
    return (path / "progress.csv").read_text(), episodes, read_scalars(path)


def test_find_checkpoint_accepts_directory_or_file(path):
    create_files(path, "checkpoint.ogive", "best.ogive", "saved")
    assert find_checkpoint(path) == path / "checkpoint.ogive"
    assert find_checkpoint(path, best=True) == path / "best.ogive"
    assert find_checkpoint(path / "saved") == path / "saved"
    with pytest.raises(OgiveError, match="--best takes a run directory"):
        find_checkpoint(path / "saved", best=True)
    with pytest.raises(OgiveError, match="no run directory or checkpoint"):
        find_checkpoint(path / "absent")


@pytest.mark.parametrize(
    ("names", "best", "hint"),
    [
        ([], False, "Give the directory that a run wrote"),
        (["config.yaml"], False, "not reached a first checkpoint"),
        (["config.yaml", "best.ogive"], False, "best agent so far"),
        (["config.yaml", "checkpoint.ogive"], True, "Leave out --best"),
    ],
)
def test_missing_checkpoint_error_has_hint(path, names, best, hint):
    create_files(path, *names)
    with pytest.raises(OgiveError, match=hint):
        find_checkpoint(path, best=best)


def test_missing_checkpoint_error_suggests_nested_run(path):
    create_files(path / "env/dqn/default/seed-0", "config.yaml")
    create_files(path / "env/dqn/default/seed-1", "checkpoint.ogive")
    with pytest.raises(OgiveError, match=r"such as '.*first try.env.dqn.default.seed-1'$"):
        find_checkpoint(path)


def test_nothing_is_written_before_directory_is_opened(path):
    directory = RunDirectory(path)
    directory.sync_log_offsets()
    assert not path.parent.exists()
    with directory.open_for_writing(*CONFIG):
        assert (
            resolve_settings("ppo", strip_version(read_settings(path / "config.yaml"))) == SETTINGS
        )


@pytest.mark.parametrize("name", ["checkpoint.ogive", "progress.csv", "thesis.tex"])
def test_new_run_rejects_nonempty_directory_and_suggests_resume_only_with_checkpoint(path, name):
    create_files(path, name)
    with pytest.raises(OgiveError, match="another --out") as caught:
        RunDirectory(path)
    assert (f"ogive resume '{path}'" in str(caught.value)) == (name == "checkpoint.ogive")
    assert [(file.name, file.read_text()) for file in path.iterdir()] == [(name, "mine")]


def test_file_at_directory_path_is_rejected(path):
    create_files(path, "notes")
    with pytest.raises(OgiveError, match="is a file"):
        RunDirectory(path / "notes")
    with pytest.raises(OgiveError, match="Cannot write"):
        RunDirectory(path / "notes" / "run").open_for_writing(*CONFIG).__enter__()


def test_log_offsets_require_existing_run(path):
    offsets = RunDirectory(path).sync_log_offsets()
    create_files(path, "progress.csv")
    with pytest.raises(OgiveError, match="no run to continue"):
        RunDirectory(path, offsets)


def test_second_of_two_new_runs_is_rejected(path):
    first, second = RunDirectory(path), RunDirectory(path)
    with first.open_for_writing(*CONFIG):
        log_steps(first, [1])
    before = read_log_files(path)
    with pytest.raises(OgiveError, match="another --out"), second.open_for_writing(*CONFIG):
        pass
    assert read_log_files(path) == before


def test_lock_is_held_until_owner_process_dies(path):
    script = """
import pathlib, sys
from ogive.logging.run_directory import RunDirectory
directory = RunDirectory(pathlib.Path(sys.argv[1]))
with directory.open_for_writing("gamma: 0.5", None):
    print(flush=True)
    sys.stdin.read()
"""
    offsets = RunDirectory(path).sync_log_offsets()
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        directory = RunDirectory(path, offsets)
        with pytest.raises(OgiveError, match="in use"), directory.open_for_writing(*CONFIG):
            pass
        assert read_settings(path / "config.yaml")["gamma"] == 0.5
        holder.kill()
    with directory.open_for_writing(*CONFIG):
        assert read_settings(path / "config.yaml")["gamma"] == 0.9


def test_training_error_propagates_and_releases_lock(path):
    directory = RunDirectory(path)
    with pytest.raises(OSError, match="simulator"), directory.open_for_writing(*CONFIG):
        raise OSError("simulator")
    with RunDirectory(path, directory.sync_log_offsets()).open_for_writing(*CONFIG):
        pass


def test_csv_header_grows_with_new_columns(path):
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        directory.log_metrics(10, {"time/total_timesteps": 10.0, "a": np.float32(0.5)})
        directory.log_metrics(20, {"b, c": 2.0})
        directory.log_metrics(30, {"b, c": np.float64(4), "a": 3.0})
    assert (path / "progress.csv").read_text().splitlines() == [
        'time/total_timesteps,a,"b, c"',
        "10,0.5,",
        "20,,2.0",
        "30,3.0,4.0",
    ]


def test_monitor_file_has_stable_baselines3_format(path):
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        directory.log_episodes([Episode(1 / 3, 7, True), Episode(-2, 9, False)], 1.25)
    metadata, *table = (path / "monitor.csv").read_text().splitlines()
    assert metadata[0] == "#"
    assert json.loads(metadata[1:])["env_id"] == "CartPole-v1"
    assert json.loads(metadata[1:])["t_start"] > 0
    assert table == ["r,l,t", "0.333333,7,1.25", "-2.0,9,1.25"]


def test_event_framing_matches_tensorboardx(path, tmp_path):
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        log_steps(directory, [2, 3])
    assert read_scalars(path) == [(2, "loss", 1.0), (3, "loss", 1.5), (3, "eval", 1.0)]
    (file,) = path.glob("*tfevents*")
    assert Event.FromString(next(read_records(file))).file_version == "brain.Event:2"
    oracle = RecordWriter(str(tmp_path / "oracle"))
    for record in read_records(file):
        oracle.write(record)
    oracle.close()
    assert file.read_bytes() == (tmp_path / "oracle").read_bytes()


def test_logging_starts_no_thread_or_process(path):
    before = set(threading.enumerate()), set(psutil.Process().children())
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        log_steps(directory, [1])
        assert set(threading.enumerate()) <= before[0]
        assert set(psutil.Process().children()) <= before[1]


@pytest.mark.parametrize("saved_at", [0, 2, 4])
def test_resumed_run_logs_match_uninterrupted_run(path, tmp_path, saved_at):
    uninterrupted = RunDirectory(tmp_path / "unbroken")
    with uninterrupted.open_for_writing(*CONFIG):
        log_steps(uninterrupted, range(1, 8))

    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        log_steps(directory, range(1, saved_at + 1))
        offsets = json.loads(json.dumps(directory.sync_log_offsets()))
        log_steps(directory, range(saved_at + 1, 6))
    for log in [*path.glob("*.csv"), *path.glob("*tfevents*")]:
        log.write_bytes(log.read_bytes() + b"6.0,")  # killed in the middle of a row
    for _ in range(2):
        directory = RunDirectory(path, offsets)
        with directory.open_for_writing(*CONFIG):
            log_steps(directory, range(saved_at + 1, 8))
    assert read_log_files(path) == read_log_files(uninterrupted.path)


def test_reopened_directory_appends_after_last_row(path):
    directory = RunDirectory(path)
    for step in (1, 2):
        with directory.open_for_writing(*CONFIG):
            log_steps(directory, [step])
    assert read_log_files(path) == (
        "loss,time/total_timesteps\n0.5,1\n1.0,2\n",
        ["r,l,t", "1.0,1,1.0", "2.0,2,2.0"],
        [(1, "loss", 0.5), (2, "loss", 1.0)],
    )


def test_checkpoint_copied_without_logs_resumes(path):
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        log_steps(directory, [1, 2])
        offsets = directory.sync_log_offsets()
    shutil.rmtree(path)
    create_files(path, "checkpoint.ogive")
    directory = RunDirectory(path, offsets)
    with directory.open_for_writing(*CONFIG):
        log_steps(directory, [4])
        offsets = directory.sync_log_offsets()
        log_steps(directory, [5])
    with RunDirectory(path, offsets).open_for_writing(*CONFIG):
        assert read_log_files(path) == (
            "loss,time/total_timesteps\n2.0,4\n",
            ["r,l,t", "4.0,4,4.0"],
            [(4, "loss", 2.0)],
        )


def test_run_directory_is_unaffected_by_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = RunDirectory(Path("run"))
    with directory.open_for_writing(*CONFIG):
        monkeypatch.chdir("run")
        log_steps(directory, [1])
    assert read_scalars(tmp_path / "run") == [(1, "loss", 0.5)]


@pytest.mark.parametrize("kept", [[], ["8,0.5,3"]])
def test_evaluations_are_truncated_to_saved_offsets(path, kept):
    directory = RunDirectory(path)
    with directory.open_for_writing(*CONFIG):
        if kept:
            directory.log_evaluation(8, [0.5], [3])
        offsets = directory.sync_log_offsets()
        directory.log_evaluation(16, [1, 2], [4, 5])
    with (directory := RunDirectory(path, offsets)).open_for_writing(*CONFIG):
        directory.log_evaluation(16, [7], [6])
    assert (path / "evaluations.csv").read_text().split() == ["steps,r,l", *kept, "16,7,6"]
