"""The cores and the memory that this process may use."""

import ctypes
import math
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

HUGE_PAGE = 2 << 20
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both cgroup versions: any may set a limit."""
    for line in _words(MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield CGROUPS / (controller if controllers else "") / str(level).lstrip("/")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def available_memory() -> int:
    import psutil

    available = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2]))
            available = min(available, int(limit[0]) - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(available, 0)


def advise_pages(block: mmap.mmap, huge: bool) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # only advice, and some kernels are built without huge pages
            block.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between used ones, unless it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
