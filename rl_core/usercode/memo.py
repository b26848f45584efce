"""Memoize lookups of source files for one operation only, as they may be edited before the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


@contextmanager
def memoized_lookups() -> Iterator[None]:
    """Within this block, `memoized` functions cache their results."""
    outer = _results.get()
    token = _results.set({} if outer is None else outer)
    try:
        yield
    finally:
        _results.reset(token)


def memoized(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def lookup(*arguments: P.args, **keywords: P.kwargs) -> T:
        if (results := _results.get()) is None:
            return function(*arguments, **keywords)
        if (key := (function, arguments, *keywords.items())) not in results:
            results[key] = function(*arguments, **keywords)
        return results[key]

    return lookup
