"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MOST_THREADS = 1024
MOST_THREADS_IN_C = 16  # as in thread_pool.h
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """The cores that the process may run on; or its CPU quota, rounded up, if that is less, as in a container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """The quota, in cores, of each Linux control group that the process is in, and of the groups above it.

    A container may see its own group as the root while its path still names the host's, so absent folders are normal.
    """
    for membership in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # cgroup v2
            root, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_text(root / folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdigit():  # no quota is "max" or -1
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
