"""Ends a call into an env that never returns."""

import signal
import threading
import time
from functools import cache

from ..base.monitor import warn

TIMEOUT_MESSAGE = "gave no answer for {:g} s{}. If it is only slow, raise env.timeout_seconds"
POLL_SECONDS = 0.1
GRACE_SECONDS = 5
SIGNAL = signal.SIGURG  # ignored by default, so it can harm no program that uses us

_active: dict[int | None, "Watchdog"] = {}  # by the thread that is in its block


class EnvTimeout(BaseException):
    """No Exception, which the env's own retry loop might catch."""


class Watchdog:
    """Raises `EnvTimeout` in a `with` block that has lasted for `seconds`."""

    def __init__(self, env_id: str, seconds: float) -> None:
        self.env_id, self.seconds = env_id, seconds
        # Polls are counted in place of time, which also passes while a process is suspended.
        self.polls_left = 0
        if threading.current_thread() is threading.main_thread():
            signal.signal(SIGNAL, _interrupt)
        _start_polling()

    def __enter__(self) -> None:
        self.restart()
        _active[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        _active.pop(threading.get_ident(), None)

    def restart(self) -> None:
        self.polls_left = int(self.seconds / POLL_SECONDS) + 1


@cache
def _start_polling() -> None:
    threading.Thread(target=_poll_forever, name="env watchdog", daemon=True).start()


def _poll_forever() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        for thread, watchdog in _active.copy().items():
            watchdog.polls_left -= 1
            # Python handles signals only in the main thread, and not inside compiled code.
            if watchdog.polls_left < 0 and thread and thread == threading.main_thread().ident:
                signal.pthread_kill(thread, SIGNAL)
            if watchdog.polls_left == -round(GRACE_SECONDS / POLL_SECONDS):
                warn(
                    f"Env '{watchdog.env_id}' has given no answer for {watchdog.seconds:g} s, and "
                    "cannot be interrupted. With env.subprocesses, it could be.",
                    repeat=False,
                )


def _interrupt(*_: object) -> None:
    watchdog = _active.get(threading.get_ident())
    if watchdog and watchdog.polls_left < 0:
        watchdog.restart()  # so that it is interrupted once, and may clean up
        raise EnvTimeout
