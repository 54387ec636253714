"""How many threads a call uses."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError


def resolve(threads: int | None) -> int:
    """The caller's choice, else the environment's, else every core that the process may use."""
    if threads is not None:
        if isinstance(threads, bool) or not isinstance(threads, int) or threads < 1:
            raise UsageError(f"threads must be a positive integer or None, not {threads!r}.")
        return threads
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(variable, "")).isdecimal() and int(text) > 0:
            return int(text)
    return usable_cores()


def usable_cores() -> int:
    return max(1, math.floor(min([len(allowed_cpus()), *_quotas()])))


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _quotas(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> Iterator[float]:
    """The limits, in cores, of the control groups that hold this process."""
    for line in _text(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / level for level in (group, *group.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_text(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
