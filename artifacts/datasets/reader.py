"""Read a Zarr dataset of episodes. The layout is in docs/formats.md."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, overload

import numpy as np
import zarr

from ...rl_core.base.episode import (
    INTERVENTION,
    Episode,
    EpisodeTable,
    StackedFrames,
    checksum,
    stack_frames,
)
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.shrinking import is_large_image
from ...rl_core.base.spaces import Tree, TreePath, build_tree, space_from_json, text_paths
from ..store.files import (
    ALWAYS_HASHED_BYTES,
    hash_json,
    inside,
    read_json,
    total_bytes,
    unseal,
    verify_files,
)
from .attributes import ENDINGS, RECORDING, VERSION, Annotation, is_dataset, is_packet_data
from .encoded_part import EncodedPart
from .frame_cache import FrameCache, ImageColumn, RawImages
from .frames import Frames
from .implied import dataset_schema, implied_annotations
from .scratch_rows import ScratchRows
from .wording import part_label

MAX_CACHED_BYTES = 256 * 2**20  # of one column


def open_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Open a dataset for reading. Damage raises DamagedError, here or when it is read."""
    if (Path(path) / RECORDING).is_file():
        from .recording import Recording  # which imports this module

        return Recording(Path(path))
    return Dataset(Path(path))


class Dataset(Sequence[Episode]):
    """A sequence of episodes, with their `schema`, its two spaces, and a `provenance`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not is_dataset(path):
            raise InputError(f"{path} is not a demoflow dataset. `demoflow data import` makes one.")
        self._attributes = attributes = _read_attributes(path / "zarr.json")
        files = attributes["files"]
        self.stored_bytes = total_bytes(files)
        # Zarr reads a missing chunk as zeros. A chunk's content has its own checksum as well, so
        # a large dataset need not be hashed before it is read.
        verify_files(path, files, 0 if self.stored_bytes <= ALWAYS_HASHED_BYTES else math.inf)
        verify_files(path, {name: files[name] for name in files if name.endswith("zarr.json")})

        self.digest: str = attributes["digest"]
        self.provenance: dict[str, Any] = attributes["provenance"]
        self.observation_space = space_from_json(attributes["observation_space"])
        self.action_space = space_from_json(attributes["action_space"])
        if "schema" in attributes:
            self.schema = Schema.from_json(attributes["schema"])
        else:
            self.schema = dataset_schema(self.observation_space, self.action_space, attributes)
        self._episode_schema = None if self.schema.is_implied else self.schema
        self.extras: list[str] = attributes["extras"]
        self.has_rewards: bool = attributes["has_rewards"]
        self._parts = {tuple(part["path"]): part for part in attributes["observation_arrays"]}
        self.frame_stack: int = max(part["frame_stack"] for part in self._parts.values())
        actions = attributes.get("action_arrays", [{"path": [], "array": "actions"}])
        self._action_arrays = {tuple(part["path"]): part["array"] for part in actions}
        self._arrays: dict[str, Any] = {}
        self._step_offsets = self._read("episodes/step_offsets")
        self._observation_offsets = self._read("episodes/observation_offsets")
        self.lengths = np.diff(self._step_offsets)
        self.endings = np.array(ENDINGS)[self._read("episodes/endings")]
        self._texts = np.array(attributes.get("texts", []), object)
        self._text_paths = text_paths(self.observation_space)
        self._encoded = {
            part.path: EncodedPart(
                self._parts[part.path],
                part,
                f"{part_label('observations', part.path)} of {path}",
                self._observation_offsets,
                self._read,
            )
            for part in self.schema.observations
            if "encodings" in self._parts[part.path]
        }

    @cached_property
    def _annotations(self) -> list[Annotation]:
        if "annotations" not in self._attributes:
            extras = [self._extras(slice(*ends)) for ends in pairwise(self._step_offsets)]
            return list(implied_annotations(self.provenance, extras))
        distinct = [Annotation(**stored) for stored in self._attributes["annotations"]]
        return [distinct[index] for index in self._read("episodes/annotations")]

    @property
    def tasks(self) -> list[str | None]:
        """Each episode's sentence."""
        return [annotation.task for annotation in self._annotations]

    @property
    def successes(self) -> list[bool | None]:
        """Whether each episode succeeded."""
        return [annotation.success for annotation in self._annotations]

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self.episode(index)

    def episode(self, index: int, decode: bool = True) -> Episode:
        """Without `decode`, images that are stored encoded are Frames, and not arrays."""
        index = range(len(self))[index]
        steps = slice(*self._step_offsets[index : index + 2])
        one = slice(index, index + 1)

        observations, decoded_from = {path: self._observed(index, path) for path in self._parts}, {}
        for path, frames in observations.items():
            if decode and isinstance(frames, Frames):
                frames = replace(frames, clip=frames.clip.in_memory())
                observations[path] = images = np.asarray(frames)
                decoded_from[path] = checksum(images), frames

        has_seed = self._read("episodes/has_seed", one)[0]
        annotation, extras = self._annotations[index], self._extras(steps)
        if not annotation.has_intervention:
            extras.pop(INTERVENTION, None)
        return Episode(
            build_tree(self.observation_space, observations.__getitem__),
            self.actions(steps),
            self._read("rewards", steps) if self.has_rewards else None,
            self.endings[index].item(),
            int(self._read("episodes/seeds", one)[0]) if has_seed else None,
            extras,
            annotation.task,
            annotation.success,
            annotation.source,
            self._episode_schema,
            decoded_from,
        )

    def actions(self, steps: slice = slice(None)) -> Tree:
        """Those of all the episodes, end to end."""
        return build_tree(self.action_space, lambda at: self._read(self._action_arrays[at], steps))

    def returns(self) -> np.ndarray | None:
        """Each episode's return, or None if rewards were not recorded."""
        if not self.has_rewards:
            return None
        return np.add.reduceat(self._read("rewards"), self._step_offsets[:-1])

    def verify(self) -> None:
        """Hash every file."""
        verify_files(self.path, self._attributes["files"])

    def table(self, scratch: Path | None = None, frames: Path | None = None) -> EpisodeTable:
        """The columns that students train on. Large ones are unpacked in the `scratch` folder.

        Video and large images are decoded once a student asks for a size, into the cache `frames`.
        """
        parts = {part.path: part for part in self.schema.observations}

        def observations(path: TreePath) -> Tree:
            name, stack = self._parts[path]["array"], self._parts[path]["frame_stack"]
            if path in self._text_paths:
                return TextRows(self._texts, self._read(name))
            if path in self._encoded or (stack == 1 and is_large_image(parts[path].shape)):
                return self._image_column(parts[path], self._observation_offsets, scratch, frames)
            rows = 1 + 2**25 // max(1, self._read(name, slice(1)).nbytes)  # 32 MB at a time
            if isinstance(values := self._arrays[name], zarr.Array):
                starts = range(0, values.shape[0], rows)
                values = ScratchRows(
                    (self._read(name, slice(i, i + rows)) for i in starts), scratch
                )
            return StackedFrames(values, self._observation_offsets, stack) if stack > 1 else values

        return EpisodeTable(
            self.observation_space,
            self.action_space,
            build_tree(self.observation_space, observations),
            self._observation_offsets,
            self._step_offsets,
            self.actions(),
            self._read("rewards") if self.has_rewards else None,
            self._extras(),
            self.endings,
            self.schema,
            self.tasks,
            self.successes,
            [annotation.has_intervention for annotation in self._annotations],
        )

    def images(self, index: int, path: TreePath) -> Frames | RawImages:
        """One episode's of one camera, however they are stored. None is read yet."""
        if isinstance(rows := self._stored(index, path), Frames):
            return rows
        array = self._parts[path]["array"]

        def read(own: slice) -> np.ndarray:
            return self._read(array, slice(rows.start + own.start, rows.start + own.stop))

        return RawImages(hash_json([self.digest, array, index]), read, rows.stop - rows.start)

    def _image_column(
        self, part: Part, offsets: np.ndarray, scratch: Path | None, frames: Path | None
    ) -> ImageColumn:
        cache = FrameCache(frames, scratch) if frames or scratch else self._own_cache
        images = partial(self.images, path=part.path)
        return ImageColumn(images, offsets, part.shape, part.dtype, cache)

    @cached_property
    def _own_cache(self) -> FrameCache:
        """So that several calls of `fit` decode once."""
        return FrameCache(None)

    def _stored(self, index: int, path: TreePath) -> Frames | slice:
        """One part of one episode's observations: encoded, or as rows of the part's array."""
        if encoded := self._encoded.get(path):
            return encoded.stored(index)
        return slice(*self._observation_offsets[index : index + 2])

    def _observed(self, index: int, path: TreePath) -> np.ndarray | Frames:
        if isinstance(rows := self._stored(index, path), Frames):
            return rows
        part = self._parts[path]
        values, stack = self._read(part["array"], rows), part["frame_stack"]
        if path in self._text_paths:
            return self._texts[values].astype(str)
        return stack_frames(values, stack).copy() if stack > 1 else values

    def _extras(self, steps: slice = slice(None)) -> dict[str, np.ndarray]:
        return {name: self._read(f"extras/{name}", steps) for name in self.extras}

    def _read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        try:
            if name not in self._arrays:
                array = zarr.open_array(inside(self.path, name), mode="r")
                is_cached = array.nbytes <= MAX_CACHED_BYTES and not is_packet_data(name)
                self._arrays[name] = array[...] if is_cached else array
            values = self._arrays[name][rows]
        except (RuntimeError, ValueError) as error:
            self.verify()  # names the file
            raise DamagedError(f"{self.path / name} cannot be read: {error}") from error
        return values.copy() if isinstance(self._arrays[name], np.ndarray) else values


@dataclass(frozen=True)
class TextRows:
    """A column of strings, of which each distinct one is held once."""

    texts: np.ndarray
    codes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.texts[self.codes[rows]].astype(str)


def _read_attributes(file: Path) -> dict[str, Any]:
    match read_json(file):
        case {"zarr_format": 3, "node_type": "group", "attributes": sealed}:
            return unseal(sealed, file, "dataset", VERSION)
    raise DamagedError(f"{file} is damaged: it does not describe a group.")
