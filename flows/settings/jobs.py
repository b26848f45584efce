"""How many stages may be computed at once."""

import contextlib
import os
from pathlib import Path

from ...rl_core.base.errors import InputError

MAX_JOBS = 256


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        limit = "at least 1" if jobs < 1 else f"at most {MAX_JOBS}"
        raise InputError(f"--jobs must be {limit}, not {jobs}.")


def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota // period)
    return cores or 1
