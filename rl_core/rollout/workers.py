"""Records waves of episodes on several cores.

A wave's episodes follow from its description alone. So further processes can play the waves that
are expected next, and the demos are the same with any number of them.
"""

import contextlib
import resource
import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, Self

from ..base.episode import Episode
from ..base.machine import usable_cores, usable_memory
from ..base.monitor import Monitor, warn, warnings_to
from ..envs.groups import START_SECONDS, Child, end_children, pipe_to_parent
from ..envs.pool import EnvPool

WORTH_SECONDS = 8  # of recording left. With less, it would be over before torch is imported
MAX_PROCESSES = 16  # one process writes all the demos, and cannot keep up with more
PATIENCE = 20  # with another process, in times as long as a wave has taken here

# Plays a wave, and tells how many steps it has taken so far. It and its waves can be pickled.
Player = Callable[[EnvPool, Any, Callable[[int], None]], Any]


class RolloutWorkers:
    """This process and its helpers take the waves in turn.

    With `processes` None, helpers start once they would pay, as cores and memory allow.
    """

    def __init__(
        self, pool: EnvPool, player: Player, processes: int | None = 1, threads: int = 1
    ) -> None:
        self.pool, self.player, self.processes, self.threads = pool, player, processes, threads
        self.helped = 0  # waves that helpers played
        self._orders: dict[Child, Any] = {}  # each helper's wave, or None
        self._may_start, self._last_seconds, self._longest_seconds = processes != 1, 0.0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for helper, wave in self._orders.items():
            if wave is not None:
                helper.process.kill()
        end_children(self._orders)

    def play(
        self, wave: Any, coming: Iterable[Any], left: int, progress: Callable[[int], None]
    ) -> list[Episode]:
        """`coming` are the `left` waves that are expected after this one."""
        if self._may_start and left > 0:
            self._start_helpers(left)
        ahead = list(islice(coming, len(self._orders) + 1)) if self._orders else []
        if helper := next((h for h, order in self._orders.items() if order == wave), None):
            if (episodes := self._collect(helper)) is not None:
                self._order(helper, ahead[len(self._orders) :])
                return episodes
        else:
            spare = [h for h, order in self._orders.items() if order not in ahead]
            unplayed = [w for w in ahead[: len(self._orders)] if w not in self._orders.values()]
            for helper, next_wave in zip(spare, unplayed, strict=False):
                self._order(helper, [next_wave])
        started = time.monotonic()
        episodes = self.player(self.pool, wave, progress)
        self._last_seconds = time.monotonic() - started
        self._longest_seconds = max(self._longest_seconds, self._last_seconds)
        return episodes

    def _start_helpers(self, left: int) -> None:
        if not (self.processes or left * self._last_seconds >= WORTH_SECONDS):
            return
        self._may_start, config = False, self.pool.config
        count = self.processes or min(_processes_that_fit(self.threads), MAX_PROCESSES)
        config = config.model_copy(update={"subprocesses": config.subprocesses // count})
        self._orders = {Child.start(__name__): None for _ in range(min(count - 1, left))}
        for helper in self._orders:
            with contextlib.suppress(ConnectionError):  # `_collect` will find it gone
                helper.pipe.send((config, self.player))

    def _order(self, helper: Child, waves: list[Any]) -> None:
        """The first of these, if there is one."""
        for wave in waves[:1]:
            self._orders[helper] = wave
            with contextlib.suppress(ConnectionError):
                helper.pipe.send(wave)

    def _collect(self, helper: Child) -> list[Episode] | None:
        """None if the helper failed. The wave is then played here, where a fault gets its name."""
        seconds = self.pool.config.timeout_seconds + PATIENCE * self._longest_seconds
        with contextlib.suppress(EOFError, OSError):
            helper.pipe.send(None)
            if helper.pipe.poll(min(START_SECONDS + seconds, 10**6)):
                episodes, warnings = helper.pipe.recv()
                for message in warnings:
                    warn(message)
                self._orders[helper], self.helped = None, self.helped + 1
                return episodes
        warn(
            "A recording process failed, so its episodes are played again without it.", repeat=False
        )
        del self._orders[helper]
        helper.process.kill()
        end_children([helper])
        return None


def _processes_that_fit(threads: int) -> int:
    """Each is taken to grow to twice this one's peak, and all may have half of the memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return max(1, min(usable_cores() // threads, usable_memory() // (4 * peak)))


class _Warnings(Monitor):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


def serve() -> None:
    """Plays each wave that it is sent, and answers None with the last one's episodes."""
    pipe, warnings, episodes = pipe_to_parent(), _Warnings(), []
    with contextlib.suppress(Exception), warnings_to(warnings):  # the parent meets any fault again
        config, player = pipe.recv()
        with EnvPool(config) as pool:
            while True:
                if (wave := pipe.recv()) is None:
                    pipe.send((episodes, warnings.messages))
                episodes = []  # freed before the next wave takes as much again
                if wave is not None:
                    episodes = player(pool, wave, lambda steps: None)
