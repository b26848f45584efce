"""Memoize functions for one operation only, as what they read may change before the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Memo:
    """Functions decorated with `memoized` cache their results within a `scope`, and only there."""

    def __init__(self) -> None:
        self._results = ContextVar[dict[Hashable, Any] | None]("results", default=None)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._results.get()
        token = self._results.set({} if outer is None else outer)
        try:
            yield
        finally:
            self._results.reset(token)

    def memoized(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def lookup(*arguments: P.args, **keywords: P.kwargs) -> T:
            if (results := self._results.get()) is None:
                return function(*arguments, **keywords)
            if (key := (function, arguments, *keywords.items())) not in results:
                results[key] = function(*arguments, **keywords)
            return results[key]

        return lookup


_lookups = Memo()  # of source files
memoized_lookups, memoized = _lookups.scope, _lookups.memoized
