"""How fast work is going, and how long it has left."""

import time
from collections import deque

WINDOW_SECONDS = 60.0  # long enough to take in validations, short enough to forget a warm-up
LEAST_SECONDS = 1.0


class Pace:
    """Goes by the progress that it has seen made, so what was done before a resume is no part."""

    def __init__(self, unit: str, may_stop_early: bool = False) -> None:
        self.unit, self.may_stop_early = unit, may_stop_early
        self._seen: deque[tuple[float, int]] = deque()  # when, and how much was done

    def note(self, done: int, total: int) -> str:
        """Such as "1,200 steps/s, 3 min left". Empty until there is something to go by."""
        if self.unit == "episodes":  # side by side, they end in bunches, which foretell nothing
            return ""
        now, seen = time.monotonic(), self._seen
        if seen and done < seen[-1][1]:  # it has gone back to a checkpoint
            seen.clear()
        if not seen or (done > seen[-1][1] and now - seen[-1][0] >= LEAST_SECONDS):
            seen.append((now, done))
        while len(seen) > 2 and now - seen[1][0] >= WINDOW_SECONDS:
            seen.popleft()
        if len(seen) < 2:
            return ""
        rate = (done - seen[0][1]) / (now - seen[0][0])
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        left = _duration(max(total - done, 0) / rate)
        if self.may_stop_early:
            left = f"up to {left}"
        return f"{speed} {self.unit}".strip() + f"/s, {left} left"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
