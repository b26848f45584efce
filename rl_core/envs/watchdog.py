"""Ends a call into an env that never returns. A step only has to count itself."""

import signal
import threading
import time
from functools import cache
from typing import Self
from weakref import WeakSet

from ..base.monitor import warn

TIMEOUT_MESSAGE = "gave no answer for {:g} s{}. If it is only slow, raise env.timeout_seconds"
POLL_SECONDS = 0.1
GRACE_SECONDS = 5
SIGNAL = signal.SIGURG  # ignored by default, so it can harm no program that uses us


class EnvTimeout(BaseException):
    """No Exception, which the env's own retry loop might catch."""


class Watchdog:
    """Raises `EnvTimeout` in its `with` block once `calls` has stood still for `seconds`."""

    def __init__(self, env_id: str, seconds: float) -> None:
        self.env_id, self.seconds = env_id, seconds
        self.calls = self._seen_calls = self._polls = 0
        self._thread: int | None = None
        if threading.current_thread() is threading.main_thread():
            signal.signal(SIGNAL, _interrupt)
        with _lock:
            _watchdogs().add(self)

    def __enter__(self) -> Self:
        self.calls += 1
        self._thread = threading.get_ident()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread = None

    @property
    def is_due(self) -> bool:
        stuck = self._thread is not None and self.calls == self._seen_calls
        return stuck and self._polls * POLL_SECONDS >= self.seconds

    @property
    def in_main_thread(self) -> bool:
        return self._thread == threading.main_thread().ident

    def poll(self) -> None:
        # Polls are counted in place of time, which also passes while a process is suspended.
        self._polls = self._polls + 1 if self.calls == self._seen_calls else 0
        self._seen_calls = self.calls
        if not self.is_due:
            return
        if self.in_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)
        # Python handles signals only in the main thread, and not inside compiled code.
        if self._polls == round((self.seconds + GRACE_SECONDS) / POLL_SECONDS):
            warn(
                f"Env '{self.env_id}' has given no answer for {self.seconds:g} s, and cannot be "
                "interrupted. With env.subprocesses, it could be.",
                repeat=False,
            )


_lock = threading.RLock()


@cache
def _watchdogs() -> WeakSet[Watchdog]:
    threading.Thread(target=_poll_forever, name="env watchdog", daemon=True).start()
    return WeakSet()


def _living() -> list[Watchdog]:
    with _lock:
        return list(_watchdogs())


def _poll_forever() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        for watchdog in _living():
            watchdog.poll()


def _interrupt(*_: object) -> None:
    for watchdog in _living():
        if watchdog.is_due and watchdog.in_main_thread:
            watchdog.calls += 1  # so that it is interrupted once, and may clean up
            raise EnvTimeout
