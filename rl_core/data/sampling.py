"""Which steps each batch holds. That depends on its update alone, so a resume draws the same."""

import math
from collections.abc import Sequence

import numpy as np

GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples spread evenly between whole numbers


def spread(steps: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the steps, evenly spaced."""
    return steps if len(steps) <= most else steps[np.linspace(0, len(steps) - 1, most).astype(int)]


class Epochs:
    """An endless run of steps: each once in a new shuffle, or else drawn by their `weights`."""

    def __init__(
        self, steps: np.ndarray, weights: np.ndarray | None, seed: int, stream: int
    ) -> None:
        self.steps, self.seed, self.stream = steps, seed, stream
        self.chances = None if weights is None else weights / weights.sum()
        self._epoch, self._order = -1, steps

    def take(self, start: int, count: int) -> np.ndarray:
        pieces = [self.steps[:0]]
        while count:
            epoch, position = divmod(start, len(self.steps))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, self._shuffled(epoch)
            pieces.append(self._order[position : position + count])
            start, count = start + len(pieces[-1]), count - len(pieces[-1])
        return np.concatenate(pieces)

    def _shuffled(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, 1, epoch, self.stream])
        if self.chances is None:
            return generator.permutation(self.steps)
        return generator.choice(self.steps, len(self.steps), p=self.chances)


def batch_steps(
    sources: Sequence[Epochs], shares: Sequence[float], updates: range, size: int
) -> np.ndarray:  # [updates, size]
    if len(sources) == 1:
        return sources[0].take(updates.start * size, len(updates) * size).reshape(-1, size)
    return np.stack([_shared_batch(sources, shares, update, size) for update in updates])


def _shared_batch(
    sources: Sequence[Epochs], shares: Sequence[float], update: int, size: int
) -> np.ndarray:
    """Each gets its share, rounded up or down so that the mean over updates is exact."""
    rounding = (0.5 + update * GOLDEN_RATIO) % 1
    edges = [0, *np.floor(np.cumsum(shares[:-1]) * size + rounding).astype(int), size]
    steps = [
        source.take(update * math.ceil(round(share * size, 9)), count)
        for source, share, count in zip(sources, shares, np.diff(edges), strict=True)
    ]
    # Shuffled, as ranks and DAgger take some of a batch's rows.
    return np.random.default_rng([sources[0].seed, 3, update]).permutation(np.concatenate(steps))
