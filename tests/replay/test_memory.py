import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from replay.helpers import make_replay

from ogive.core.errors import OgiveError
from ogive.core.spec import EnvironmentSpec
from ogive.processes import cgroups

ATARI = EnvironmentSpec(
    spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), stacked_frames=4
)


def test_million_atari_transitions_fit_in_7_5_gigabytes():
    # A fiftieth of them, so that the test runs on any machine.
    tracemalloc.start()
    try:
        make_replay(ATARI, streams=16, buffer_size=20_000, priority="sampling")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 84 * 84 * 1e6 < 50 * peak < 7.5e9


def test_buffer_larger_than_memory_raises():
    with pytest.raises(OgiveError, match=r"needs 7,077,000\.0 GB.*Set buffer_size"):
        make_replay(ATARI, buffer_size=10**12)


def test_memory_check_uses_container_limit(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    (tmp_path / "cgroup").write_text("0::/\n")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "cgroup")
    limit.write_text("7077000\n")
    with pytest.raises(OgiveError, match="below 1,000"):
        make_replay(ATARI, buffer_size=1001)
    limit.write_text("max\n")
    assert len(make_replay(ATARI, buffer_size=1001)) == 0
