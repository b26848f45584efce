"""Give a flow what its command has resolved already, so that it is not resolved again.

It is no parameter, as Prefect stores and shows those, and a cluster pickles them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_resolved: ContextVar[Any] = ContextVar("resolved", default=None)


@contextmanager
def handing_over(resolved: Any) -> Iterator[None]:
    token = _resolved.set(resolved)
    try:
        yield
    finally:
        _resolved.reset(token)


def handed_over() -> Any:
    """None in a flow that Prefect started."""
    return _resolved.get()
