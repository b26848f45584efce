"""Stream episodes into a Zarr dataset. The layout is in docs/formats.md."""

import hashlib
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from gymnasium import Space
from gymnasium.spaces import Box
from numcodecs import Zstd
from zarr.codecs import ZstdCodec

from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.spaces import (
    Leaf,
    SpaceCheck,
    TreePath,
    action_size,
    is_image,
    leaf_at,
    leaves,
    space_to_json,
)
from ...rl_core.base.state import State
from ..store.files import FileList, hash_json, list_files, seal, verify_files
from .reader import ENDINGS, VERSION

CHUNK_BYTES = 2**20
MAX_CHUNK_ROWS = 2**16
LEVEL = 3


class Column:
    """One array. Whole chunks go straight to disk; Zarr's metadata follows at the end."""

    def __init__(self, folder: Path, name: str, like: np.ndarray, files: FileList) -> None:
        self.folder, self.name, self.files = folder, name, files
        row_bytes = max(1, math.prod(like.shape[1:]) * like.dtype.itemsize)
        rows = min(MAX_CHUNK_ROWS, 2 ** int(math.log2(max(1, CHUNK_BYTES // row_bytes))))
        self.buffer = np.zeros((rows, *like.shape[1:]), like.dtype.newbyteorder("<"))
        self.length = 0

    def append(self, values: np.ndarray) -> None:
        size = len(self.buffer)
        while len(values):
            start = self.length % size
            count = min(len(values), size - start)
            self.buffer[start : start + count], values = values[:count], values[count:]
            self.length += count
            if self.length % size == 0:
                self._write_chunk()

    def finish(self, group: zarr.Group) -> None:
        if used := self.length % len(self.buffer):
            self.buffer[used:] = 0
            self._write_chunk()
        group.create_array(
            self.name,
            shape=(self.length, *self.buffer.shape[1:]),
            chunks=self.buffer.shape,
            dtype=self.buffer.dtype,
            compressors=ZstdCodec(level=LEVEL, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
        )

    def _write_chunk(self) -> None:
        index = (self.length - 1) // len(self.buffer)
        name = f"{self.name}/c.{index}" + ".0" * (self.buffer.ndim - 1)
        data = bytes(Zstd(level=LEVEL, checksum=True).encode(self.buffer.tobytes()))
        (self.folder / self.name).mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        self.files[name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


class DatasetWriter:
    """Use as `with DatasetWriter(...) as writer: writer.add(episode)`.

    A bad episode raises DamagedError, naming it and the step; a `with` block that raises leaves
    nothing behind. With `frame_stack` n, each image observation must be the last n frames.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Space,
        action_space: Space,
        *,
        frame_stack: int = 1,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        action_size(action_space)
        self.path, self.provenance = Path(path), dict(provenance or {})
        self.spaces = {
            "observation_space": space_to_json(observation_space),
            "action_space": space_to_json(action_space),
        }
        self._leaves = list(leaves(observation_space))
        self._arrays = [
            {
                "path": list(place),
                "array": name,
                "frame_stack": frame_stack if is_image(leaf) else 1,
            }
            for (place, leaf), name in zip(self._leaves, _array_names(self._leaves), strict=True)
        ]
        self._checks = [_observation_check(leaf) for _, leaf in self._leaves]
        self._action_check = SpaceCheck(next(leaves(action_space))[1])
        self._columns: dict[str, Column] = {}
        self._files: FileList = {}
        self.episodes = 0
        self.digest = hash_json(self.spaces)  # chained through the episodes

    def __enter__(self) -> Self:
        if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise InputError(f"{self.path} already exists.")
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.close()
        finally:
            if not (self.path / "zarr.json").exists():
                shutil.rmtree(self.path, ignore_errors=True)

    def add(self, episode: Episode) -> None:
        columns = self._checked(episode)
        if self._columns:
            shapes = {name: values.shape[1:] for name, values in columns.items()}
            earlier = {name: column.buffer.shape[1:] for name, column in self._columns.items()}
            if different := {name for name, _ in shapes.items() ^ earlier.items()}:
                raise self._refusal(None, f"{min(different)} is not as in the earlier episodes")
        digest = hashlib.sha256(self.digest.encode())
        for name, values in sorted(columns.items()):
            if name not in self._columns:
                self._columns[name] = Column(self.path, name, values, self._files)
            stored = np.ascontiguousarray(values, self._columns[name].buffer.dtype)
            self._columns[name].append(stored)
            digest.update(f"{name} {stored.dtype} {stored.shape}".encode())
            digest.update(stored.reshape(-1).view(np.uint8).data)
        self.digest = digest.hexdigest()
        self.episodes += 1

    def close(self) -> None:
        if not self.episodes:
            raise DamagedError("There is no episode to write.")
        # Chunks that a killed run wrote after its last checkpoint, and any old metadata.
        for path in self.path.rglob("*"):
            if path.is_file() and path.relative_to(self.path).as_posix() not in self._files:
                path.unlink()
        group = zarr.open_group(self.path, mode="a", zarr_format=3)
        for column in self._columns.values():
            column.finish(group)
        metadata = (path for path in self.path.glob("*/**/zarr.json"))
        attributes = {
            "format": "demoflow-dataset",
            "version": VERSION,
            **self.spaces,
            "observation_arrays": self._arrays,
            "extras": sorted(n.removeprefix("extras/") for n in self._columns if "extras/" in n),
            "has_rewards": "rewards" in self._columns,
            "digest": self.digest,
            "provenance": self.provenance,
            "files": dict(sorted((self._files | list_files(self.path, metadata)).items())),
        }
        group.attrs.put(seal(attributes))

    def state_dict(self) -> State:
        columns = {
            name: {"length": c.length, "tail": c.buffer[: c.length % len(c.buffer)]}
            for name, c in self._columns.items()
        }
        counts = {"episodes": self.episodes, "digest": self.digest}
        return {"columns": columns, "files": self._files, **counts}

    def load_state_dict(self, state: State) -> None:
        verify_files(self.path, state["files"])
        self._files, self.episodes, self.digest = state["files"], state["episodes"], state["digest"]
        for name, saved in state["columns"].items():
            column = self._columns[name] = Column(self.path, name, saved["tail"], self._files)
            column.length, column.buffer[: len(saved["tail"])] = saved["length"], saved["tail"]

    def _checked(self, episode: Episode) -> dict[str, np.ndarray]:
        """The episode's part of each column."""
        steps = len(episode)
        if steps == 0:
            raise self._refusal(None, "it has no steps")
        columns = {"actions": self._fit("the action", episode.actions, self._action_check)}
        counts = set()
        for (place, _), array, check in zip(self._leaves, self._arrays, self._checks, strict=True):
            name = "the observation" + "".join(f"[{key!r}]" for key in place)
            values = self._fit(name, leaf_at(episode.observations, place), check)
            counts.add(len(values))
            columns[array["array"]] = (
                self._newest_frames(values) if array["frame_stack"] > 1 else values
            )
        if len(counts) > 1 or not counts <= {steps, steps + 1}:
            found = " and ".join(map(str, sorted(counts)))
            raise self._refusal(None, f"it has {steps} actions but {found} observations")

        others = {f"extras/{name}": np.asarray(values) for name, values in episode.extras.items()}
        if episode.rewards is not None:
            others["rewards"] = np.asarray(episode.rewards, np.float64)
        for name, values in others.items():
            if not re.fullmatch(r"(extras/)?[A-Za-z]\w*", name) or values.dtype.kind not in "biuf":
                raise self._refusal(None, f"{name!r} must be a plain word that names numbers")
            if values.shape[:1] != (steps,) or (name == "rewards" and values.ndim != 1):
                raise self._refusal(
                    None, f"it has {steps} actions but {name} of shape {values.shape}"
                )
            if len(bad := np.argwhere(~np.isfinite(values))):
                raise self._refusal(int(bad[0, 0]), f"{name} holds NaN or infinity")

        first = self.episodes == 0  # offsets start with a 0
        for name, column, count in (
            ("step_offsets", "actions", steps),
            ("observation_offsets", self._arrays[0]["array"], counts.pop()),
        ):
            end = count + (0 if first else self._columns[column].length)
            columns[f"episodes/{name}"] = np.array([0, end] if first else [end], np.int64)
        columns["episodes/endings"] = np.array([ENDINGS.index(episode.ending)], np.uint8)
        columns["episodes/seeds"] = np.array([episode.seed or 0], np.uint64)
        columns["episodes/has_seed"] = np.array([episode.seed is not None])
        return columns | others

    def _fit(self, name: str, values: Any, check: SpaceCheck) -> np.ndarray:
        values = np.asarray(values)
        if problem := check.problem(values):
            raise self._refusal(problem[0], f"{name} {problem[1]}")
        return values.astype(check.dtype, copy=False)

    def _newest_frames(self, stacks: np.ndarray) -> np.ndarray:  # [T, n, ...] -> [T, ...]
        for step, stack in enumerate(stacks):
            if not (stack[:-1] == (stacks[step - 1, 1:] if step else stack[-1])).all():
                raise self._refusal(step, "the observation is not a stack of the last frames")
        return stacks[:, -1]

    def _refusal(self, step: int | None, what: str) -> DamagedError:
        where = f"Episode {self.episodes}" + ("" if step is None else f", step {step}")
        return DamagedError(f"{where}: {what}.")


def _observation_check(leaf: Leaf) -> SpaceCheck:
    """Recorded floats need only be finite: other tools' data often strays past its bounds."""
    if isinstance(leaf, Box) and np.dtype(leaf.dtype).kind == "f":
        leaf = Box(-np.inf, np.inf, leaf.shape, np.dtype(leaf.dtype).type)
    return SpaceCheck(leaf)


def _array_names(parts: list[tuple[TreePath, Leaf]]) -> list[str]:
    """Keys are the user's text, so they name arrays only if they are all plain and distinct."""
    if not parts[0][0]:
        return ["observations"]
    names = ["_".join(map(str, place)) for place, _ in parts]
    plain = all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name) for name in names)
    if not plain or len({name.lower() for name in names}) < len(names):
        names = [f"part{i}" for i in range(len(parts))]
    return [f"observations/{name}" for name in names]
