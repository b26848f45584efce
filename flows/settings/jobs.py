"""How many stages may be computed at once."""

from ...rl_core.base.errors import InputError

MAX_JOBS = 256


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs must be at least 1 and at most {MAX_JOBS}, not {jobs}.")
