"""What this machine, or the container on it, has to give and has used."""

import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP, _OWN_GROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"


def cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups("cpu"):
        quota = _number(f"{group}/cpu.max", r"^(\d+)") or _number(
            f"{group}/cpu.cfs_quota_us", r"^(\d+)"
        )
        period = _number(f"{group}/cpu.max", r" (\d+)") or _number(
            f"{group}/cpu.cfs_period_us", r"^(\d+)"
        )
        counts += [math.ceil(quota / period)] if quota and period else []
    return min(counts)


def memory_bytes() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    files = (f"{g}/memory.{name}" for g in _groups("memory") for name in ("max", "limit_in_bytes"))
    return min(total, *(_number(path, r"^(\d+)") or total for path in files))


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups of either version, and all above them, whose limits hold too."""
    listed = re.findall(r"^\d+:(.*?):/(.*)$", _text(_OWN_GROUPS), re.MULTILINE)
    for controllers, path in [("", ""), (controller, ""), *listed]:
        if not controllers or controller in controllers.split(","):
            root = Path(_CGROUP, controller if controllers else "")
            yield from (root / each for each in (Path(path), *Path(path).parents))


def out_of_memory_kills() -> int | None:
    """Count the processes that the kernel has ever killed to free memory."""
    return _number("/proc/vmstat", r"oom_kill (\d+)")


def volunteer_for_out_of_memory_kill() -> None:
    _tell_kernel("/proc/self/oom_score_adj", "1000")


def reset_peak_memory() -> None:
    _tell_kernel("/proc/self/clear_refs", "5")


def peak_memory_bytes() -> int:
    if kibibytes := _number("/proc/self/status", r"VmHWM:\s*(\d+)"):
        return kibibytes * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS: bytes, never reset.


def _number(path: str, pattern: str) -> int | None:
    found = re.search(pattern, _text(path))
    return int(found[1]) if found else None


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _tell_kernel(path: str, value: str) -> None:
    with suppress(OSError):
        Path(path).write_text(value)
