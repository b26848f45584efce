"""An episode in progress, as a file of msgpack records that only grows."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from ...artifacts.datasets.frames import Frames, jpeg
from ...artifacts.datasets.stream import Stream
from ...rl_core.base.alignment import align
from ...rl_core.base.episode import INTERVENTION, Episode
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.spaces import Tree, build_tree, leaf_at
from .client import decode, pack, unpack
from .messages import Report

MAX_LOSSLESS_PIXELS = 256 * 256  # larger RGB images are a real camera's, and are kept as JPEG


class Spool:
    """It takes one row at a time in the `robot`'s layout, and keeps it in the `schema`'s."""

    def __init__(self, file: Path, robot: Schema, schema: Schema, model: str) -> None:
        self.file, self.schema = file, schema
        self._alignment = align(robot, schema, ("the robot", "the recording"))
        self._stream = file.open("xb")
        self._write(schema=schema.to_json(), model=model)

    def add_observation(self, observation: Tree, task: str | None) -> None:
        seen, rows = self._alignment.observations(observation), []
        for part in self.schema.observations:
            row = leaf_at(seen, part.path)
            rows.append(jpeg(row[0]) if _is_jpeg(part) else row)
        self._write(observation=rows, task=task)

    def add_action(self, action: Tree, report: Report) -> None:
        taken = self._alignment.actions(action)
        rows = [leaf_at(taken, part.path) for part in self.schema.actions]
        self._write(action=rows, intervention=report.intervention, reward=report.reward)

    def add_outcome(self, report: Report) -> None:
        self._write(success=report.success, ending=report.ending)
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk, which `_write` has raised already
            self._stream.close()

    def _write(self, **record: Any) -> None:
        self._stream.write(pack(record))
        self._stream.flush()


def read_spool(file: Path) -> tuple[Episode, Schema] | None:
    """None if it has no whole step. Images stay in the file until they are asked for."""
    about, steps, tasks, spans = {}, [], [], []
    for record, span in _records(file):
        if "action" in record:
            steps.append(record)
        elif "observation" in record:
            tasks.append(record["task"])
            spans.append(span)
        else:
            about |= record
    if not steps:
        return None
    schema = Schema.from_json(about["schema"])
    observations = {
        part.path: _column(part, SpooledRows(file, spans, index))
        for index, part in enumerate(schema.observations)
    }
    actions = {
        part.path: np.concatenate([step["action"][index] for step in steps])
        for index, part in enumerate(schema.actions)
    }
    rewards = [step["reward"] for step in steps]
    episode = Episode(
        build_tree(schema.observation_space, observations.__getitem__),
        build_tree(schema.action_space, actions.__getitem__),
        None if None in rewards else np.array(rewards),
        about.get("ending", "unknown"),
        extras={INTERVENTION: np.array([step["intervention"] for step in steps])},
        task=" ".join(dict.fromkeys(filter(None, tasks))) or None,
        success=about.get("success"),
        source=about["model"],
    )
    return episode, schema


@dataclass(frozen=True)
class SpooledRows(Sequence[Any]):
    """One part of each observation."""

    file: Path
    spans: list[tuple[int, int]]  # of their records in the file
    part: int

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, row: Any) -> Any:
        start, stop = self.spans[row]
        with self.file.open("rb") as stream:
            stream.seek(start)
            return unpack(stream.read(stop - start))["observation"][self.part]


def _records(file: Path) -> Iterator[tuple[dict[str, Any], tuple[int, int]]]:
    """With their places, up to one that a kill or a power cut left incomplete."""
    with file.open("rb") as stream, contextlib.suppress(ValueError):
        records, start = msgpack.Unpacker(stream, object_hook=decode), 0
        for record in records:
            if not isinstance(record, dict):
                return
            yield record, (start, start := records.tell())


def _column(part: Part, rows: SpooledRows) -> Frames | Stream | np.ndarray:
    if _is_jpeg(part):
        return Frames.of_jpegs(rows, part.shape)
    if part.kind in ("rgb", "depth"):
        return Stream((len(rows), *part.shape), part.dtype, rows.__iter__)
    return np.concatenate(list(rows))


def _is_jpeg(part: Part) -> bool:
    is_colour = part.kind == "rgb" and part.shape[2:] == (3,)
    return is_colour and math.prod(part.shape[:2]) > MAX_LOSSLESS_PIXELS
