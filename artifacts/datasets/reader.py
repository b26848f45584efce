"""Read a Zarr dataset of episodes. The layout is in docs/formats.md."""

import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
import zarr

from ...rl_core.base.episode import (
    INTERVENTION,
    Episode,
    EpisodeTable,
    StackedFrames,
    stack_frames,
)
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import Tree, build_tree, space_from_json
from ..store.files import ALWAYS_HASHED_BYTES, inside, read_json, total_bytes, unseal, verify_files
from .attributes import (
    ENDINGS,
    SUCCESSES,
    VERSION,
    ActionArray,
    Attributes,
    ObservationArray,
    is_dataset,
)
from .implied import dataset_schema, episode_sources
from .scratch_rows import ScratchRows

MAX_CACHED_BYTES = 256 * 2**20  # of one column


def open_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Open a dataset for reading. Damage raises DamagedError, here or when it is read."""
    return Dataset(Path(path))


class Dataset(Sequence[Episode]):
    """A sequence of episodes, with their `schema`, its two spaces, and a `provenance`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_dataset(path):
            raise InputError(
                f"{path} is not a demoflow dataset." if path.exists() else f"{path} does not exist."
            )
        root = read_json(path / "zarr.json")
        if not isinstance(root, dict) or (root.get("zarr_format"), root.get("node_type")) != (
            3,
            "group",
        ):
            raise DamagedError(f"{path / 'zarr.json'} is damaged: it does not describe a group.")
        sealed = root.get("attributes")
        self._attributes = cast(Attributes, unseal(sealed, path / "zarr.json", "dataset", VERSION))
        files = self._attributes["files"]
        self.stored_bytes = total_bytes(files)
        # Zarr reads a missing chunk as zeros. A chunk's content has its own checksum as well, so
        # a large dataset need not be hashed before it is read.
        verify_files(path, files, 0 if self.stored_bytes <= ALWAYS_HASHED_BYTES else math.inf)
        verify_files(path, {name: files[name] for name in files if name.endswith("zarr.json")})

        self.digest: str = self._attributes["digest"]
        self.provenance: dict[str, Any] = self._attributes["provenance"]
        self.observation_space = space_from_json(self._attributes["observation_space"])
        self.action_space = space_from_json(self._attributes["action_space"])
        if "schema" in self._attributes:
            self.schema = Schema.from_json(self._attributes["schema"])
        else:
            self.schema = dataset_schema(
                self.observation_space, self.action_space, self._attributes
            )
        self._is_implied = self.schema.is_implied
        self.extras: list[str] = self._attributes["extras"]
        self.has_rewards: bool = self._attributes["has_rewards"]
        self._parts = {tuple(p["path"]): p for p in self._attributes["observation_arrays"]}
        self.frame_stack = max(part["frame_stack"] for part in self._parts.values())
        actions = self._attributes.get("action_arrays", [ActionArray(path=[], array="actions")])
        self._action_arrays = {tuple(part["path"]): part["array"] for part in actions}
        self._arrays: dict[str, Any] = {}
        self._step_offsets = self._read("episodes/step_offsets")
        self._observation_offsets = self._read("episodes/observation_offsets")
        self.lengths = np.diff(self._step_offsets)
        self.endings = np.array(ENDINGS)[self._read("episodes/endings")]

    @cached_property
    def tasks(self) -> list[str | None]:
        """Each episode's sentence."""
        if "tasks" in self._attributes:
            return self._decoded("tasks", (None, *self._attributes["tasks"]))
        if "task_index" not in self.extras:
            return [None] * len(self)
        indices = self._read("extras/task_index")[self._step_offsets[:-1]]
        sources = episode_sources(self.provenance, len(self))
        return [s.get("tasks", {}).get(str(i)) for s, i in zip(sources, indices, strict=True)]

    @cached_property
    def successes(self) -> list[bool | None]:
        """Whether each episode succeeded."""
        if "schema" in self._attributes:
            return self._decoded("successes", SUCCESSES)
        if "success" not in self.extras:
            return [None] * len(self)
        steps = np.split(self._read("extras/success"), self._step_offsets[1:-1])
        return [bool(flags.any()) for flags in steps]

    @cached_property
    def sources(self) -> list[str | None]:
        """The file or the policy that each episode came from."""
        if "sources" in self._attributes:
            return self._decoded("sources", (None, *self._attributes["sources"]))
        return [source.get("name") for source in episode_sources(self.provenance, len(self))]

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        steps = slice(*self._step_offsets[index : index + 2])
        rows = slice(*self._observation_offsets[index : index + 2])
        one = slice(index, index + 1)

        def observations(part: ObservationArray) -> np.ndarray:
            values = self._read(part["array"], rows)
            return (
                stack_frames(values, stack).copy() if (stack := part["frame_stack"]) > 1 else values
            )

        has_seed = self._read("episodes/has_seed", one)[0]
        extras = {name: self._read(f"extras/{name}", steps) for name in self.extras}
        flagged = INTERVENTION in extras and "schema" in self._attributes
        if flagged and not self._read("episodes/has_intervention", one)[0]:
            del extras[INTERVENTION]
        episode = Episode(
            build_tree(self.observation_space, lambda place: observations(self._parts[place])),
            self._actions(steps),
            self._read("rewards", steps) if self.has_rewards else None,
            self.endings[index].item(),
            int(self._read("episodes/seeds", one)[0]) if has_seed else None,
            extras,
            self.tasks[index],
            self.successes[index],
            self.sources[index],
        )
        return episode if self._is_implied else episode.with_schema(self.schema)

    def returns(self) -> np.ndarray | None:
        """Each episode's return, or None if rewards were not recorded."""
        if not self.has_rewards:
            return None
        return np.add.reduceat(self._read("rewards"), self._step_offsets[:-1])

    def verify(self) -> None:
        """Hash every file."""
        verify_files(self.path, self._attributes["files"])

    def table(self, scratch: Path | None = None) -> EpisodeTable:
        """The columns that students train on. Large ones are unpacked in the `scratch` folder."""

        def observations(part: ObservationArray) -> Tree:
            name, stack = part["array"], part["frame_stack"]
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
            build_tree(self.observation_space, lambda place: observations(self._parts[place])),
            self._observation_offsets,
            self._step_offsets,
            self._actions(),
            self._read("rewards") if self.has_rewards else None,
            {name: self._read(f"extras/{name}") for name in self.extras},
            self.endings,
            self.schema,
            self.tasks,
        )

    def _decoded(self, name: str, values: Sequence[Any]) -> list[Any]:
        return [values[code] for code in self._read(f"episodes/{name}").tolist()]

    def _actions(self, rows: slice = slice(None)) -> Tree:
        return build_tree(self.action_space, lambda at: self._read(self._action_arrays[at], rows))

    def _read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        try:
            if name not in self._arrays:
                array = zarr.open_array(inside(self.path, name), mode="r")
                self._arrays[name] = array[...] if array.nbytes <= MAX_CACHED_BYTES else array
            values = self._arrays[name][rows]
        except (RuntimeError, ValueError) as error:
            self.verify()  # names the file
            raise DamagedError(f"{self.path / name} cannot be read: {error}") from error
        return values.copy() if isinstance(self._arrays[name], np.ndarray) else values
