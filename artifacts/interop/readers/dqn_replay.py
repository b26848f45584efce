"""DQN Replay: Dopamine's circular buffers, each a handful of gzipped `.npy` files."""

import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from ....rl_core.base.episode import Episode, stack_frames
from ....rl_core.base.errors import DamagedError
from ..formats import replay_folder
from ..reading.arrays import NpyArray, one_per_row, row_bytes, row_count
from ..reading.limits import MAX_EPISODE_BYTES, check_limit
from ..reading.source import Request, Source

STACK = 4  # so three rows of zeros precede each episode
STEP_LIMIT = 27_000  # Dopamine sets `terminal` there too
# How the Decision Transformer's Atari data was drawn.
EPISODES_PER_DRAW = 10
ROWS_DRAWN_FROM = 100_000


def read(path: Path, request: Request) -> Source:
    folder = replay_folder(path) or path
    names = (re.fullmatch(r"\$store\$_\w+_ckpt\.(\d+)\.gz", file.name) for file in folder.iterdir())
    numbers = sorted({int(name[1]) for name in names if name})
    if not numbers:
        raise DamagedError("It holds no numbered buffer.")
    buffers = [Buffer(folder, number) for number in numbers]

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
        return (episode for buffer in buffers for episode in buffer.episodes(None))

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
        Box(0, 255, (STACK, *buffers[0].frame_shape), np.uint8),
        actions=lambda: (b.column("action", b.rows)[b.fresh(b.rows)] for b in buffers),
        frame_stack=STACK,
        facts=facts | ({"seed": request.seed} if request.options.steps else {}),
    )


class Buffer:
    """Rows are counted from the oldest."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number = folder, number
        added = int(self._whole("add_count").item())
        self._stale = self._whole("invalid_range").astype(np.int64).reshape(-1)
        with self._open("$store$_observation") as frames:
            self.capacity, self.frame_shape = row_count(frames.name, frames), frames.shape[1:]
            if frames.dtype != np.uint8 or len(self.frame_shape) != 2 or not self.capacity:
                raise DamagedError(
                    f"{frames.name} holds {frames.dtype} {frames.shape}, not frames."
                )
        if added < 0:
            raise DamagedError(f"The add_count of buffer {number} is {added}.")
        self.rows = min(added, self.capacity)
        self.oldest = added % self.capacity if added > self.capacity else 0

    def column(self, name: str, rows: int) -> np.ndarray:
        values = one_per_row(name, self._whole(f"$store$_{name}"))
        if len(values) != self.capacity:
            raise DamagedError(
                f"Buffer {self.number} has {self.capacity:,} frames but {len(values):,} {name}s."
            )
        return values[self._places(0, rows)]

    def fresh(self, rows: int) -> np.ndarray:
        return ~np.isin(self._places(0, rows), self._stale)

    def episodes(self, first_rows: int | None) -> Iterator[Episode]:
        """Whole ones only: those at the buffer's two edges go on in its neighbours."""
        rows = min(self.rows, first_rows or self.rows)
        actions, rewards = self.column("action", rows), self.column("reward", rows)
        ends, fresh = np.flatnonzero(self.column("terminal", rows)) + 1, self.fresh(rows)
        with self._open("$store$_observation") as stored:
            for padding, stop in itertools.pairwise([0, *ends.tolist()]):
                start = padding + STACK - 1
                if start < stop and not fresh[start:stop].all():
                    continue
                where = (
                    f"The episode at row {self._places(padding, padding + 1)[0]:,} of {stored.name}"
                )
                check_limit(where, (stop - padding) * row_bytes(stored), MAX_EPISODE_BYTES, "bytes")
                frames = self._frames(stored, padding, stop)
                if start >= stop or frames[: STACK - 1].any():
                    # A run's last buffer is saved as if unfilled, yet starts in mid-episode too.
                    if padding == 0 or not fresh[max(0, padding - 1) : start].all():
                        continue
                    raise DamagedError(f"{where} does not start with {STACK - 1} rows of zeros.")
                yield Episode(
                    stack_frames(frames[STACK - 1 :], STACK),
                    actions[start:stop],
                    rewards[start:stop],
                    "truncated" if stop - start == STEP_LIMIT else "terminated",
                )
            if first_rows is None:
                stored.read_to_end()

    def _places(self, start: int, stop: int) -> np.ndarray:
        return (self.oldest + np.arange(start, stop)) % self.capacity

    def _frames(self, stored: NpyArray, start: int, stop: int) -> np.ndarray:
        first = (self.oldest + start) % self.capacity
        if (over := first + stop - start - self.capacity) <= 0:
            return stored[first : first + stop - start]
        before = stored[first : self.capacity]
        stored.read_to_end()
        return np.concatenate([before, stored[0:over]])

    def _whole(self, name: str) -> np.ndarray:
        with self._open(name) as array:
            values = array.whole()
            array.read_to_end()
        return values

    @contextmanager
    def _open(self, name: str) -> Iterator[NpyArray]:
        path = self.folder / f"{name}_ckpt.{self.number}.gz"
        if not path.is_file():
            raise DamagedError(f"{path.name} is missing.")
        with path.open("rb") as raw, gzip.open(raw) as file:
            # gzip ends with the unpacked size, which shows a cut without unpacking 7 GB.
            raw.seek(max(0, path.stat().st_size - 4))
            stated = int.from_bytes(raw.read(4), "little")
            raw.seek(0)
            try:
                array = NpyArray(path.name, file)
                if stated != array.file_bytes % 2**32:
                    raise DamagedError(f"{path.name} is cut short.")
                yield array
            except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
                raise DamagedError(f"{path.name} is cut short or damaged: {error}.") from error
