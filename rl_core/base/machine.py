"""How many cores, and how much memory, there are to use."""

import contextlib
import os
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota // period)
    return cores or 1


def usable_memory() -> int:
    """The machine's bytes, within its container's limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


@cache  # a second block would only push the heap past that limit
def keep_freed_memory() -> None:
    """glibc keeps twice the largest block freed so far, up to this size. With less, it hands a
    batch's activations back to the system, and faults them in again for the next.
    """
    bytes(31 * 2**20)
