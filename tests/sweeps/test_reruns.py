"""End-to-end sweeps. The worker function runs in this process, to avoid restarting JAX."""

import csv
import errno
import io
import json
import shutil
import signal
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from extras import skip_without
from filelock import FileLock
from rich.console import Console

import ogive
from ogive.experiments.sweeps import display, launchers, running, worker
from ogive.experiments.sweeps.file import read_sweep
from ogive.experiments.sweeps.job import Record
from ogive.processes import cgroups
from ogive.processes.workers import Submission

RUN_DIRECTORY = Path("out/plant-Pay-v0/dqn/default/seed-0")


@pytest.fixture(autouse=True)
def concurrency_log(monkeypatch):
    """The number of concurrent runs after each run started."""

    class DeferredFuture(Future):
        """A future that runs its job when the sweep first polls it."""

        def done(self):
            self.set_result(worker.run_job(active.pop(self)))
            return True

    def start(job, threads):
        active[future := DeferredFuture()] = job
        concurrency_log.append(len(active))
        return Submission(future, Mock(), Mock())

    active, concurrency_log = {}, []
    monkeypatch.setattr(launchers, "_start_worker", start)
    monkeypatch.setattr(running, "POLL_SECONDS", 0)
    return concurrency_log


@pytest.fixture
def send_interrupt(monkeypatch, request):
    """A function that raises a signal as the first run starts, and returns the started runs."""

    def interrupt(number, on_stop):
        def start(job, threads):
            signal.raise_signal(number)
            future = Future()
            runs.append(Submission(future, lambda: on_stop(job, future), Mock()))
            return runs[-1]

        runs, before = [], signal.signal(number, signal.SIG_DFL)  # `nohup` may have it ignored
        request.addfinalizer(lambda: signal.signal(number, before))
        monkeypatch.setattr(launchers, "_start_worker", start)
        return runs

    return interrupt


def finish_after_delay(_, future):
    threading.Timer(0.1, future.set_result, [Record(variant="default")]).start()


def read_rows(path="out/results.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def test_each_run_has_directory_and_result_row(write_sweep, run_sweep, concurrency_log):
    overrides = {"env_kwargs": {"pay": -5}, "eval_interval": 0}
    write_sweep(seeds=[0, 1], variants={"default": None, "=1+1": overrides})
    assert "4 to start" in run_sweep("--dry-run") and not Path("out").exists()
    assert "2/2" in run_sweep("--jobs 3")
    assert max(concurrency_log) == 3

    table = read_rows()
    assert ",".join(table[0]) == "algo,env,variant,seed,steps,return,best_return,minutes"
    assert [(row["variant"], row["seed"], round(float(row["return"]))) for row in table] == [
        *[("'=1+1", "0", -5), ("'=1+1", "1", -5), ("default", "0", 1), ("default", "1", 1)]
    ]
    logged = [row["eval/mean_reward"] for row in read_rows(RUN_DIRECTORY / "progress.csv")]
    assert (table[2]["return"], table[2]["best_return"]) == (logged[-1], max(logged))
    assert table[0]["best_return"] == "" and table[2]["return"] != table[3]["return"]
    assert (
        json.loads((RUN_DIRECTORY / "../../=1+1/seed-1/sweep.json").read_text())["variant"]
        == "=1+1"
    )
    assert ogive.load(RUN_DIRECTORY).steps == 40


def test_score_uses_at_least_ten_episodes(write_sweep, run_sweep):
    write_sweep({"eval_episodes": 1})
    run_sweep()
    expected = ogive.evaluate(ogive.load(RUN_DIRECTORY), "plant:Pay-v0", 10, seed=0).mean()
    assert float(read_rows()[0]["return"]) == expected


def test_rerun_trains_only_remaining_runs(write_sweep, run_sweep, concurrency_log):
    write_sweep()
    run_sweep()
    first = read_files(RUN_DIRECTORY)
    write_sweep(
        {"checkpoint_seconds": 5, "gamma": ogive.load(RUN_DIRECTORY).config.gamma}, seeds=[0, 1]
    )
    assert "1 finished, 1 to start" in run_sweep()
    assert read_files(RUN_DIRECTORY) == first and len(concurrency_log) == 2

    write_sweep(steps=60)
    assert "1 resumed from fewer steps" in run_sweep()
    assert [(row["seed"], row["steps"]) for row in read_rows()] == [("0", "60"), ("1", "40")]
    assert (
        (RUN_DIRECTORY / "monitor.csv")
        .read_bytes()
        .startswith(first[RUN_DIRECTORY / "monitor.csv"])
    )
    assert ogive.load(RUN_DIRECTORY).steps == 60

    (RUN_DIRECTORY / "checkpoint.ogive").unlink()
    Path("out/results.csv").unlink()
    assert "1 finished" in run_sweep() and len(read_rows()) == 2
    write_sweep(steps=80)
    assert "no checkpoint.ogive" in run_sweep(status=2)


def test_conflicting_run_is_rejected_and_not_modified(write_sweep, run_sweep):
    write_sweep()
    run_sweep()
    before = read_files()
    for changes, message in [
        ({"settings": {"gamma": 0.5}}, "gamma was 0.99 and is now 0.5"),
        ({"settings": {"gamma": 0.5}, "seeds": [1]}, "seed-0: gamma was"),
        ({"settings": {"env_kwargs": {"pay": 2}}}, "env_kwargs was"),
        ({"variants": {"default!": None}}, "variant was 'default'"),
        ({"steps": 20}, "a run of 40 steps"),
    ]:
        write_sweep(**changes)
        assert message in run_sweep(status=2)
    write_sweep()
    assert "encoder was None" in run_sweep("--encoder plant:Pay", 2)
    assert read_files() == before

    write_sweep(seeds=[0, 1])
    other = shutil.copytree(RUN_DIRECTORY, RUN_DIRECTORY.with_name("seed-1"))
    assert "its seed is 0" in run_sweep(status=2)
    for path in set(other.iterdir()) - {other / "sweep.json"}:
        path.unlink()
    assert "no config.yaml" in run_sweep(status=2)
    (other / "sweep.json").rename(other / "notes.txt")
    assert "not a run's" in run_sweep(status=2)


def test_eval_episodes_persist_unless_set_in_file(write_sweep, run_sweep):
    write_sweep({"eval_episodes": 11})
    run_sweep()
    write_sweep({"eval_episodes": 12}, steps=60)
    assert "eval_episodes was 11" in run_sweep(status=2)
    write_sweep(steps=60)
    run_sweep()
    assert (ogive.load(RUN_DIRECTORY).steps, ogive.load(RUN_DIRECTORY).config.eval_episodes) == (
        60,
        11,
    )


def test_failed_run_stops_no_others_and_resumes(write_sweep, run_sweep):
    write_sweep(variants={"bad": {"env_kwargs": {"fault": "raises"}}, "default": None})
    Path("raises").touch()
    assert "bad/seed-0: RuntimeError: the pump broke" in run_sweep("--jobs 1", status=1)
    assert [row["variant"] for row in read_rows()] == ["default"]
    Path("raises").unlink()
    assert "1 finished, 1 to resume" in run_sweep()
    assert [row["variant"] for row in read_rows()] == ["bad", "default"]
    logged = read_rows(RUN_DIRECTORY / "../../bad/seed-0/progress.csv")
    assert [row["time/total_timesteps"] for row in logged] == ["10", "20", "30", "40"]


def test_run_killed_before_first_checkpoint_restarts(write_sweep, run_sweep):
    write_sweep()
    run_sweep()
    for name in ("checkpoint.ogive", "best.ogive", "progress.csv"):
        (RUN_DIRECTORY / name).unlink()
    (RUN_DIRECTORY / "sweep.json").write_text('{"variant": "default"}')
    write_sweep({"gamma": 0.5})
    assert "1 to start" in run_sweep()
    assert ogive.load(RUN_DIRECTORY).config.gamma == 0.5
    assert len((RUN_DIRECTORY / "monitor.csv").read_text().splitlines()) == 2 + 40


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"algos": ["dqn", "ddpg"]}, "", "ddpg on plant:Pay-v0, variant default: ddpg cannot"),
        ({"envs": ["plant:Pay-v0", "absent:Pay-v0"]}, "", "Cannot import 'absent'"),
        ({"grid": {"gamma": [0.5, 2]}}, "", "variant gamma=2: The setting gamma cannot be 2"),
        ({"variants": {"a": None, "b": {"env_kwargs": {"pie": 1}}}}, "", "argument 'pie'"),
        ({"variants": {"a": None, "b": {"buffer_size": 10**13}}}, "", "GB of memory"),
        ({}, "--jobs 0", "--jobs must be"),
        pytest.param({}, "--ray auto", "host:port", marks=skip_without("ray")),
    ],
)
def test_whole_file_is_validated_before_any_run(write_sweep, run_sweep, changes, options, message):
    write_sweep(**changes)
    assert message in run_sweep(options, status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_lets_runs_save_and_starts_no_more(write_sweep, run_sweep, send_interrupt, number):
    runs = send_interrupt(number, finish_after_delay)
    write_sweep(seeds=[0, 1])
    assert "Stopping. Run the same command" in run_sweep("--jobs 1", status=128 + number)
    (run,) = runs
    assert run.future.done() and not run.kill.called


def test_run_is_killed_after_grace_period(write_sweep, run_sweep, send_interrupt, monkeypatch):
    runs = send_interrupt(signal.SIGTERM, Mock())
    monkeypatch.setattr(running, "GRACE_SECONDS", 0)
    write_sweep()
    run_sweep(status=143)
    assert runs[0].kill.called


def test_closed_terminal_does_not_shorten_grace_period(monkeypatch):
    class ClosedStream(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, "Input/output error")

    run = Submission(future := Future(), lambda: finish_after_delay(None, future), Mock())
    monkeypatch.setattr(running.sys, "stderr", ClosedStream())
    running._stop_runs([run])
    assert future.done() and not run.kill.called


@pytest.mark.parametrize("killed", ["the sweep", "the run"])
def test_run_ending_during_shutdown_has_one_row(
    write_sweep, run_sweep, send_interrupt, monkeypatch, killed
):
    def finish_job(job, future):
        future.set_result(worker.run_job(job))
        remaining_rows.extend(
            read_rows()
        )  # the rows that would remain if the sweep were killed now

    remaining_rows = []
    send_interrupt(signal.SIGTERM, finish_job)
    if killed == "the run":
        monkeypatch.setattr(worker, "write_results", lambda _: None)
    write_sweep()
    run_sweep(status=143)
    assert [row["steps"] for row in read_rows()] == ["40"]
    assert remaining_rows == (read_rows() if killed == "the sweep" else [])


def test_copied_or_failed_extended_run_has_one_row(write_sweep, run_sweep):
    write_sweep({"env_kwargs": {"fault": "raises"}})
    run_sweep()
    shutil.copytree(RUN_DIRECTORY.parent, RUN_DIRECTORY.parent.with_name("default copy"))
    run_sweep()
    assert [row["steps"] for row in read_rows()] == ["40"]
    shutil.rmtree(RUN_DIRECTORY.parent.with_name("default copy"))
    write_sweep({"env_kwargs": {"fault": "raises"}}, steps=200)
    Path("raises").touch()
    run_sweep(status=1)
    assert [row["steps"] for row in read_rows()] == ["40"]


def test_log_resaved_by_spreadsheet_has_same_score(write_sweep, run_sweep):
    write_sweep()
    run_sweep()
    before, log = read_rows(), RUN_DIRECTORY / "progress.csv"
    saved = log.read_text().strip().replace(",", ";").replace(".", ",")
    log.write_text(saved, "utf-8-sig", newline="\r\n")
    (RUN_DIRECTORY / "sweep.json").write_text('{"variant": "default"}')
    run_sweep()
    assert read_rows() == before


@pytest.mark.parametrize(
    ("options", "expected_jobs"), [("", 2), ("--jobs 2", 2), ("--jobs 3", None)]
)
def test_concurrency_is_limited_by_memory(
    write_sweep, run_sweep, monkeypatch, options, expected_jobs
):
    """Each replay buffer reserves a gigabyte, which these runs never write to."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3.5e9))
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", Path("absent"))
    monkeypatch.setattr(launchers, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(running, "run_jobs", run_all := Mock(return_value={}))
    write_sweep({"buffer_size": 45_000_000}, seeds=[0, 1, 2, 3])
    output = run_sweep(options, status=0 if expected_jobs else 2)
    if expected_jobs:
        assert run_all.call_args.args[1].at_once == expected_jobs
    else:
        assert "Pass --jobs 2" in output and not Path("out").exists()


def test_gpu_sweep_is_validated_without_gpu(write_sweep, run_sweep):
    write_sweep({"device": "gpu"})
    assert "1 to start" in run_sweep("--dry-run")


def test_two_sweeps_cannot_share_output_directory(write_sweep, run_sweep):
    write_sweep()
    with FileLock("out/.sweep.lock"):
        assert "another sweep" in run_sweep(status=2)


def test_progress_display_reads_last_complete_log_row(write_sweep):
    write_sweep(variants={"[red]a": None, "b": None})
    jobs, frames, screen = read_sweep(Path("sweep.yaml")).jobs, [], io.StringIO()
    jobs[0].directory.mkdir(parents=True)
    log = "rollout/ep_rew_mean,time/total_timesteps\n" + ",1\n" * 5000 + "2.5,30\n9,3"
    (jobs[0].directory / "progress.csv").write_text(log)
    display.SweepProgress(2, frames.extend).show_progress(jobs)
    Console(file=screen, width=80).print(*frames)
    first, second, total = screen.getvalue().splitlines()
    assert "75% return 2.5" in first and " 0%" in second and "0/2 ended, 2 running" in total


def test_suggested_command_uses_invoked_program_name(write_sweep, run_sweep, monkeypatch):
    write_sweep()
    monkeypatch.setattr("ogive.cli.options.sys", SimpleNamespace(argv=[".venv/bin/ogive"]))
    assert "Next: .venv/bin/ogive report out --env=plant:Pay-v0" in run_sweep()
