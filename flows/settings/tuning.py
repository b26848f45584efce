"""The limits of a search."""

import importlib.util

from ...rl_core.base.errors import InputError, missing_extra
from .jobs import MAX_JOBS

MAX_TRIALS = 10_000


def check_tuning(trials: int, batch: int, search_seed: int) -> None:
    limits = [
        ("--trials", trials, 1, MAX_TRIALS),
        ("--batch", batch, 1, MAX_JOBS),
        ("--search-seed", search_seed, 0, 2**32 - 1),
    ]
    for flag, value, least, most in limits:
        if not least <= value <= most:
            raise InputError(f"{flag} must be from {least} to {most:,}, not {value}.")
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("`tune`", "tune")
