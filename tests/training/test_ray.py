"""Actors on a real Ray cluster, inside a network namespace that has only the loopback interface.

By default, a Ray head queries cloud metadata addresses, and listens on all interfaces.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import actor_scenarios
import pytest
from actor_scenarios import SCENARIOS
from extras import mark_slow, require_extra
from toy_tasks import make_small_agent

import ogive

# The processes have a namespace too, so that all of Ray's end with the script.
NAMESPACES = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"
ISOLATED = [*NAMESPACES.split(), "sh", "-c", 'ip link set lo up && "$@"', "-"]

# The head is started separately, so that Ogive has to join it as users' runs do.
SCRIPT = """
import subprocess, sys, tempfile
from pathlib import Path
import actor_scenarios

ray = Path(sys.executable).with_name("ray")
options = ["--port=6379", "--include-dashboard=false", "--num-cpus=1", "--temp-dir", sys.argv[1]]
options += ["--no-monitor", "--include-log-monitor=false"]
subprocess.run([ray, "get-auth-token", "--generate"], check=True, capture_output=True)
subprocess.run([ray, "start", "--head", "--object-store-memory=100000000", *options], check=True)
for name in sys.argv[2:]:
    directory = Path(tempfile.mkdtemp(dir=".")).resolve()
    getattr(actor_scenarios, name)(directory, ray_address="127.0.0.1:6379")
    print("passed", name)
"""


@pytest.mark.parametrize("scenarios", [SCENARIOS[:1], *mark_slow(SCENARIOS[1:])])
def test_actor_scenarios_pass_on_ray(scenarios, tmp_path):
    require_extra("ray")
    names = [scenario.__name__ for scenario in scenarios]
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray runs only in a network namespace, which needs `unshare` and `ip`")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # this stops the metadata look-ups
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(Path(actor_scenarios.__file__).parent),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "TPU_VISIBLE_CHIPS": "",
    }
    # Ray's sockets need a shorter path than pytest gives.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory:
        command = [*ISOLATED, sys.executable, "-c", SCRIPT, ray_directory, *names]
        with (tmp_path / "output").open("w") as output:
            subprocess.run(
                command, cwd=tmp_path, env=env, stdout=output, stderr=output, timeout=600
            )
    report = (tmp_path / "output").read_text()
    assert all(f"passed {name}" in report for name in names), report


def test_unreachable_cluster_error_names_address():
    require_extra("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ogive.OgiveError, match=f"Cannot join a Ray cluster at {address}"):
            make_small_agent("dqn", num_actors=1, ray_address=address).learn(100)
