"""Failures that a user sees as one message, with no traceback."""

import difflib
from collections.abc import Iterable

from .redaction import redact


class DemoflowError(Exception):
    exit_status = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*redact(arguments))  # a message may quote whatever was typed


class InputError(DemoflowError):
    """What the user asked for is wrong. Asking again will not help."""

    exit_status = 2


class StageError(DemoflowError):
    """A stage could not produce its result."""


class DamagedError(DemoflowError):
    """Stored data is missing, inconsistent or not what was written."""


def suggest(given: object, choices: Iterable[object]) -> str:
    """The sentence that follows a refusal: the nearest choice, or else the choices."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    listed = ", ".join(names.values())
    typed = str(given).lower()

    def nearness(name: str) -> tuple[float, bool]:  # people seldom mistype the first letter
        return difflib.SequenceMatcher(None, name, typed).ratio(), name[:1] == typed[:1]

    if near := difflib.get_close_matches(typed, names, n=5, cutoff=0.5):
        return f"Did you mean '{names[max(near, key=nearness)]}'?"
    return f"The choices are: {listed}." if 0 < len(names) <= 30 else ""


def missing_extra(what: str, extra: str) -> InputError:
    """Not `pip install demoflow[…]`: demoflow is on no package index."""
    return InputError(
        f"{what} needs demoflow's `{extra}` extra. In demoflow's folder: pip install '.[{extra}]'"
    )
