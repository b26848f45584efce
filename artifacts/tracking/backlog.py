"""Calls that are made one at a time, in order, while their caller goes on."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Backlog:
    """Not a ThreadPoolExecutor, for whose call to a hung server Python would wait at exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._futures: list[Future] = []
        threading.Thread(target=self._work, name="mlflow", daemon=True).start()

    def add(self, call: Callable[[], T]) -> Future[T]:
        self._futures.append(future := Future[T]())
        self._calls.put((future, partial(copy_context().run, call)))
        return future

    def catch_up(self) -> None:
        """Waits for all of them, and raises what they raised."""
        for future in self._futures:
            future.result()
        self._futures.clear()

    def drop(self, seconds: float) -> bool:
        """Cancels those that have not begun. False if one is still under way after that time."""
        self._futures = [future for future in self._futures if not future.cancel()]
        return not wait(self._futures, seconds).not_done

    def close(self, last: Callable[[], object]) -> None:
        """`last` is called now, or else once the call that is under way has ended."""
        if self.drop(0):
            last()
        else:
            self.add(last)
        self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
