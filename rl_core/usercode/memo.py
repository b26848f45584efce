"""Look at each source file once for one piece of work, though it may be edited before the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def memoized_lookups() -> Iterator[None]:
    """Within this block, `memoized` functions keep their answers."""
    outer = _answers.get()
    token = _answers.set({} if outer is None else outer)
    try:
        yield
    finally:
        _answers.reset(token)


def memoized(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def look(*arguments: P.args, **keywords: P.kwargs) -> T:
        if (answers := _answers.get()) is None:
            return function(*arguments, **keywords)
        if (key := (function, arguments, *keywords.items())) not in answers:
            answers[key] = function(*arguments, **keywords)
        return answers[key]

    return look
