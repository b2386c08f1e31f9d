"""Real worker processes: crashes, stop signals and Ray."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from extras import require_extra

import ogive
from ogive.experiments.sweeps import worker
from ogive.experiments.sweeps.file import read_sweep
from ogive.experiments.sweeps.job import Record, read_record
from ogive.processes import workers

RUN_DIRECTORY = Path("out/plant-Pay-v0/dqn/default/seed-0")
STALLING_SETTINGS = {"env_kwargs": {"fault": "stalls"}, "eval_interval": 0}
# The command with validation stubbed out, which avoids starting JAX.
UNVALIDATED_COMMAND = """
import ogive.experiments.sweeps.plan, ogive.cli.app
ogive.experiments.sweeps.plan.plan_sweep = lambda jobs, _: jobs
ogive.cli.app.main()
"""
CRASH_THEN_EXIT = """
import os
if os.path.exists("crashed"):
    os._exit(0)
os.mkdir("crashed")
print("last words")
os.kill(os.getpid(), 9)
"""
SPAWN_CHILD = """
import os, pathlib, subprocess
pathlib.Path("helper").write_text(f"{subprocess.Popen(['sleep', '600']).pid} {os.getpid()}")
os.rename("helper", "pids")
"""
SLOW_EXIT = f"""
import signal, sys, threading, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(os.mkdir("saved")))
threading.Thread(target=time.sleep, args=[600]).start()
{SPAWN_CHILD}
time.sleep(600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def have_processes_exited():
    """Return whether the worker and its simulator's child process have both exited."""
    for pid in Path("pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_worker_crash_is_reported_and_other_runs_continue(
    write_sweep, run_sweep, monkeypatch, tmp_path
):
    Path("sitecustomize.py").write_text(CRASH_THEN_EXIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    write_sweep(seeds=[0, 1])
    output = run_sweep("--jobs 1", status=1)
    assert "seed-0: Its worker did not finish: it was ended by signal 9" in output
    assert "seed-1: Its worker did not finish: it exited with status 0" in output
    assert output.count("lower --jobs") == 1
    assert "last words" in (RUN_DIRECTORY / "output.log").read_text()


def test_worker_saves_and_exits_when_sweep_is_killed(write_sweep):
    write_sweep(STALLING_SETTINGS, steps=10**5)
    Path("stalls").touch()
    with subprocess.Popen(
        [sys.executable, "-c", UNVALIDATED_COMMAND, "sweep", "sweep.yaml"]
    ) as process:
        try:
            wait_until(lambda: Path("pids").exists() or process.poll() is not None)
        finally:
            process.kill()
    wait_until(have_processes_exited)
    assert ogive.load(RUN_DIRECTORY).steps > 20


def test_worker_flushes_files_and_terminates_child_processes(write_sweep):
    simulator = f"{SPAWN_CHILD}\nos.log = open('log', 'w'); os.log.write('kept')"
    assert workers.submit(partial(exec, simulator, {})).future.result() is None
    assert Path("log").read_text() == "kept"
    wait_until(have_processes_exited)


def test_stopped_worker_saves_and_exits_despite_live_thread(write_sweep, monkeypatch):
    monkeypatch.setattr(workers, "GRACE_SECONDS", 0.5)
    run = workers.submit(partial(exec, SLOW_EXIT, {}))
    wait_until(Path("pids").exists)
    run.stop()
    assert isinstance(run.future.exception(60), ChildProcessError)
    assert Path("saved").exists()
    wait_until(have_processes_exited)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_during_import_exits_without_recording_failure(
    write_sweep, monkeypatch, request, number
):
    def swallow_signal(_):
        with suppress(SystemExit):
            signal.raise_signal(number)

    write_sweep()
    RUN_DIRECTORY.mkdir(parents=True)
    Record(variant="default").write_json(RUN_DIRECTORY)
    monkeypatch.setattr(worker, "_create_or_load_agent", swallow_signal)
    previous_handler = signal.signal(number, lambda *_: sys.exit())
    request.addfinalizer(lambda: signal.signal(number, previous_handler))
    with pytest.raises(SystemExit, match=str(128 + number)):
        worker.run_job(read_sweep(Path("sweep.yaml")).jobs[0])
    assert read_record(RUN_DIRECTORY).error is None


# As in the actors' test: only loopback exists, and all of Ray's processes end with the script.
NAMESPACES = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"
ISOLATED = [*NAMESPACES.split(), "sh", "-c", 'ip link set lo up && "$@"', "-"]
# Two runs start in parallel. The sweep is killed when one has ended and the other stalls.
RAY_SCRIPT = """
cd / && "$1" start --head --port=6379 --include-dashboard=false --num-cpus=2 --num-gpus=1 \
    --no-monitor --include-log-monitor=false \
    --object-store-memory=100000000 --temp-dir "$3" && cd "$HOME" || exit
"$2" -Pc "$4" sweep sweep.yaml --ray 127.0.0.1:6379 >printed &
until grep -q 1/2 printed && [ -e pids ]; do kill -0 $! || exit; sleep 0.2; done
kill -9 $!
flock out/*/dqn/slow/seed-0/.sweep.lock true
"""


@pytest.mark.slow
def test_ray_worker_saves_when_sweep_is_killed(write_sweep, tmp_path):
    require_extra("ray")
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray runs only in a network namespace, which needs `unshare` and `ip`")
    Path("ray_bootstrap_config.yaml").write_text("{}")  # this stops the metadata look-ups
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path),
        "RAY_AUTH_TOKEN": "for-this-test",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "TPU_VISIBLE_CHIPS": "",
    }
    write_sweep(steps=2000, variants={"default": {"eval_interval": 0}, "slow": STALLING_SETTINGS})
    Path("stalls").touch()
    with Path("plant.py").open("a") as file:
        file.write("import psutil; print(psutil.Process().parent().cmdline())\n")
        file.write("print('GPU', os.environ['CUDA_VISIBLE_DEVICES'])")
    # Ray's sockets need a shorter path than pytest gives.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory:
        ray = Path(sys.executable).with_name("ray")
        command = [
            *ISOLATED,
            "sh",
            "-c",
            RAY_SCRIPT,
            "-",
            ray,
            sys.executable,
            ray_directory,
            UNVALIDATED_COMMAND,
        ]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ray::" in (output := (RUN_DIRECTORY / "output.log").read_text()) and "GPU 0" in output
    assert 20 < ogive.load(RUN_DIRECTORY.parents[1] / "slow/seed-0").steps < 2000
    assert "dqn,plant:Pay-v0,default,0,2000,1.0" in Path("out/results.csv").read_text()
