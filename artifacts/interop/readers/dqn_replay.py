"""DQN Replay: Dopamine's circular buffers, each a handful of gzipped `.npy` files."""

import gzip
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from ....rl_core.base.episode import Episode, stack_frames
from ....rl_core.base.errors import DamagedError
from ...datasets.stream import Stream
from ..formats import replay_folder
from ..reading.arrays import Rows, one_per_row, row_bytes
from ..reading.limits import MAX_EPISODE_BYTES, check_limit
from ..reading.npz import npy_stream
from ..reading.source import Request, Source

STACK = 4  # so three rows of zeros precede each episode
STEP_LIMIT = 27_000  # Dopamine sets `terminal` there too
# How the Decision Transformer's Atari data was drawn.
EPISODES_PER_DRAW = 10
ROWS_DRAWN_FROM = 100_000


def read(path: Path, request: Request) -> Source:
    folder = replay_folder(path) or path
    names = (re.fullmatch(r"\$store\$_\w+_ckpt\.(\d+)\.gz", file.name) for file in folder.iterdir())
    buffers = [Buffer(folder, number) for number in sorted({int(n[1]) for n in names if n})]

    def drawn() -> Iterator[Episode]:
        generator = np.random.default_rng(request.seed)
        streams = [buffer.episodes(ROWS_DRAWN_FROM) for buffer in buffers]
        while streams:
            place, taken = int(generator.integers(len(streams))), 0
            for episode in itertools.islice(streams[place], EPISODES_PER_DRAW):
                taken += 1
                yield episode
            if taken < EPISODES_PER_DRAW:
                del streams[place]

    def everything() -> Iterator[Episode]:
        return (episode for buffer in buffers for episode in buffer.episodes(buffer.rows))

    facts = {
        "buffers": len(buffers),
        "sticky_actions": 0.25,
        "rom": "unknown; older than those that ale-py ships",
        "rewards": "clipped to ±1",
    }
    return Source(
        "dqn-replay",
        drawn if request.options.steps else everything,
        sum(buffer.rows for buffer in buffers),
        Box(0, 255, (STACK, *buffers[0].frames.shape[1:]), np.uint8),
        actions=lambda: (b.column("action", b.rows)[b.fresh(b.rows)] for b in buffers),
        frame_stack=STACK,
        facts=facts | ({"seed": request.seed} if request.options.steps else {}),
    )


class Buffer:
    """Rows are counted from the oldest."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number = folder, number
        with gzip.open(self._file("add_count")) as file:
            added = int(np.load(file, allow_pickle=False))
        self._stale = one_per_row("invalid_range", self._array("invalid_range"))
        self.frames = self._array("$store$_observation")
        self.capacity = len(self.frames)
        self.rows = min(added, self.capacity)
        self.oldest = added % self.capacity if added > self.capacity else 0

    def column(self, name: str, rows: int) -> np.ndarray:
        values = one_per_row(name, self._array(f"$store$_{name}"))
        if len(values) != self.capacity:
            raise DamagedError(
                f"Buffer {self.number} has {self.capacity:,} frames but {len(values):,} {name}s."
            )
        return values[self._places(rows)]

    def fresh(self, rows: int) -> np.ndarray:
        return ~np.isin(self._places(rows), self._stale)

    def episodes(self, first_rows: int) -> Iterator[Episode]:
        """Whole ones only: those at the buffer's two edges go on in its neighbours."""
        rows = min(self.rows, first_rows)
        actions, rewards = self.column("action", rows), self.column("reward", rows)
        ends, fresh = np.flatnonzero(self.column("terminal", rows)) + 1, self.fresh(rows)
        blocks = self._frames_from_oldest()
        stored = Rows(replace(self.frames, blocks=lambda: blocks))
        for padding, stop in itertools.pairwise([0, *ends.tolist()]):
            start, size = padding + STACK - 1, (stop - padding) * row_bytes(self.frames)
            where = f"The episode at row {padding:,} of buffer {self.number}"
            check_limit(where, size, MAX_EPISODE_BYTES, "bytes")
            frames = stored.take(stop - padding)
            if not fresh[start:stop].all():
                continue
            if start >= stop or frames[: STACK - 1].any():
                # A run's last buffer is saved as if unfilled, yet starts in mid-episode too.
                if padding == 0 or not fresh[padding - 1 : start].all():
                    continue
                raise DamagedError(f"{where} does not start with {STACK - 1} rows of zeros.")
            yield Episode(
                stack_frames(frames[STACK - 1 :], STACK),
                actions[start:stop],
                rewards[start:stop],
                "truncated" if stop - start == STEP_LIMIT else "terminated",
            )
        if rows == self.rows:
            for _ in blocks:  # the checksum is at the file's end
                pass

    def _places(self, rows: int) -> np.ndarray:
        return (self.oldest + np.arange(rows)) % self.capacity

    def _frames_from_oldest(self) -> Iterator[np.ndarray]:
        """The rows from `oldest` on, and then those before it."""
        for start, stop in ((self.oldest, self.capacity), (0, self.oldest)):
            row, blocks = 0, self.frames.blocks()
            while row < stop:
                block = next(blocks)
                if row + len(block) > start:  # an empty view would keep its block in memory
                    yield block[max(0, start - row) : stop - row]
                row += len(block)

    def _file(self, name: str) -> Path:
        if not (path := self.folder / f"{name}_ckpt.{self.number}.gz").is_file():
            raise DamagedError(f"{path.name} is missing.")
        return path

    def _array(self, name: str) -> Stream:
        path = self._file(name)
        with path.open("rb") as file:
            # gzip ends with the unpacked size, which shows a cut without unpacking 7 GB.
            file.seek(-4, os.SEEK_END)
            size = int.from_bytes(file.read(), "little")
        return npy_stream(path.name, lambda: gzip.open(path), size)
