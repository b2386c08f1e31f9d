"""The memory and CPU limits of this process's control groups, in cgroup v1 and v2.

Slurm and systemd set theirs on an ancestor of the process's group, and a container on the root.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT, MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def read_free_bytes() -> Iterator[int]:
    """Yield each memory limit minus its group's usage, excluding the reclaimable page cache."""
    for directory in _find_directories("memory"):
        used_bytes = 0
        with suppress(OSError, ValueError):
            stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            used_bytes = sum(
                int(stats.get(x, 0)) for x in ("anon", "shmem", "total_rss", "total_shmem")
            )
        for name in MEMORY_LIMIT_FILES:
            with suppress(OSError, ValueError):  # the file is absent, or holds "max"
                yield int((directory / name).read_text()) - used_bytes


def read_cpu_quotas() -> Iterator[int]:
    """Yield each CPU quota in cores, rounded up."""
    for directory in _find_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the file is absent, or holds "max"
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _find_directories(controller: str) -> Iterator[Path]:
    with suppress(OSError):  # not Linux
        for line in MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
                group = PurePosixPath(name.lstrip("/"))
                yield from (mount / ancestor for ancestor in (group, *group.parents))
