"""Stream episodes into a Zarr dataset. The layout is in docs/formats.md."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from gymnasium import Space

from ...rl_core.base.alignment import SchemaMismatch, align
from ...rl_core.base.episode import INTERVENTION, Episode, named_parts
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.monitor import warn
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.spaces import is_image, is_masked, space_to_json, text_paths
from ...rl_core.base.state import State
from ..store.files import (
    FileList,
    hash_json,
    list_files,
    room_for,
    seal,
    sync,
    sync_files,
    verify_files,
)
from .attributes import ENCODED, ENDINGS, Annotation
from .checks import step_columns, stored_parts
from .clip import Encoding
from .column import Column
from .encoded_part import EncodedPartWriter
from .frames import Frames
from .stream import Values, blocks_of
from .wording import damage, matched_by_position

GROUPS = ("episodes", "observations", "actions", "rewards", "extras", ENCODED)
INTERVENTIONS = f"extras/{INTERVENTION}"


class DatasetWriter:
    """Use as `with DatasetWriter(...) as writer: writer.add(episode)`.

    The folder must be new or empty. A bad episode raises DamagedError, naming it and the step; a
    `with` block that raises leaves nothing behind. With `frame_stack` n, each image observation
    must be the last n frames. Images that a dataset held encoded stay so, unless they were changed.

    Give the two spaces, a `schema`, or both. Names, a rate or a robot that it was not given are
    taken from the first episode whose dataset has them. Later episodes are aligned to those.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        schema: Schema | None = None,
        frame_stack: int = 1,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.provenance = Path(path), dict(provenance or {})
        if observation_space is None or action_space is None:
            if schema is None:
                raise InputError("DatasetWriter needs the two spaces, or a schema.")
            observation_space, action_space = schema.observation_space, schema.action_space
        self._spaces = space_to_json(observation_space), space_to_json(action_space)
        self._implied = Schema.of(observation_space, action_space)
        if schema and self._spaces != (
            space_to_json(schema.observation_space),
            space_to_json(schema.action_space),
        ):
            raise InputError("The schema has other spaces than those given. Give it alone.")
        self.schema = self._given = schema or self._implied
        self._observations = stored_parts("observations", observation_space, frame_stack)
        self._actions = stored_parts("actions", action_space)
        self._columns: dict[str, Column] = {}
        self._files: FileList = {}
        self._claimed, self._made_folder = False, not self.path.exists()
        self.episodes = self.steps = self._observed = 0
        self._encoded: dict[str, EncodedPartWriter] = {}  # by their parts' arrays
        self._texts: dict[str, int] = {}  # each distinct string's code
        self._annotations: dict[Annotation, int] = {}  # each one's index
        # Chained through the episodes.
        self._digest = hash_json(
            {"observation_space": self._spaces[0], "action_space": self._spaces[1]}
        )

    @property
    def digest(self) -> str:
        """Of the schema and the episodes, but for their sources, so no file's name counts."""
        if self.schema == self._implied:
            return self._digest
        return hash_json({"episodes": self._digest, "schema": self.schema.to_json()})

    def __enter__(self) -> Self:
        self._claim()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                with room_for(f"episode {self.episodes - 1}"):
                    self.close()
        finally:
            if not (self.path / "zarr.json").exists():
                self._discard()

    def add(self, episode: Episode) -> None:
        if episode.decoded_from:
            episode = replace(episode, observations=episode.encoded_observations())
        episode = self._aligned(episode)
        columns = step_columns(episode, self.episodes, self._observations, self._actions)
        if self.episodes:
            self._check_like_earlier(columns)
        with room_for(f"episode {self.episodes}"):
            self._write(episode, columns)

    def _write(self, episode: Episode, columns: dict[str, Values]) -> None:
        observed = len(columns[self._observations[0].array])
        columns |= self._episode_columns(episode, observed)
        self._claim()
        digest = hashlib.sha256(self._digest.encode())
        for name, values in sorted(columns.items()):
            if isinstance(values, Frames):
                self._encoded_part(name).add(values)
                digest.update(f"{name} {values.digest}".encode())
                continue
            if name in self._encoded:
                self._encoded[name].add_raw(1, len(values))
            if values.dtype.kind == "U":
                texts = np.asarray(values).tolist()
                digest.update(hash_json(texts).encode())
                codes = [self._texts.setdefault(text, len(self._texts)) for text in texts]
                values = np.array(codes, np.uint32)
            column = self._column(name, values)
            digest.update(f"{name} {column.buffer.dtype} {values.shape}".encode())
            for block in blocks_of(values):
                stored = np.ascontiguousarray(block, column.buffer.dtype)
                column.append(stored)
                digest.update(stored.reshape(-1).view(np.uint8).data)
        success = None if episode.success is None else bool(episode.success)
        task, source = episode.task or None, episode.source or None
        if task or success is not None:
            digest.update(hash_json([task, success]).encode())
        annotation = Annotation(task, success, source, INTERVENTIONS in columns)
        index = self._annotations.setdefault(annotation, len(self._annotations))
        row = np.array([index], np.uint32)
        self._column("episodes/annotations", row).append(row)
        if INTERVENTIONS in self._columns and INTERVENTIONS not in columns:
            self._columns[INTERVENTIONS].pad(len(episode))
        self._digest = digest.hexdigest()
        self.steps += len(episode)
        self._observed += observed
        self.episodes += 1

    def close(self) -> None:
        if not self.episodes:
            raise DamagedError("There is no episode to write.")
        # Chunks that a killed run wrote after its last checkpoint, and any old metadata.
        for path in (self.path / "zarr.json", *self._glob("c.*"), *self._glob("zarr.json")):
            if path.relative_to(self.path).as_posix() not in self._files:
                path.unlink(missing_ok=True)
        group = zarr.open_group(self.path, mode="a", zarr_format=3)
        for column in self._columns.values():
            column.finish(group)
        files = self._files | list_files(self.path, self._glob("zarr.json"))
        attributes = {
            "format": "demoflow-dataset",
            "version": self._version(),
            "observation_space": self._spaces[0],
            "action_space": self._spaces[1],
            "schema": self.schema.to_json(),
            "annotations": [annotation._asdict() for annotation in self._annotations],
            "observation_arrays": [
                {"path": p.path, "array": p.array, "frame_stack": p.frame_stack}
                | ({"encodings": self._encodings(p.array)} if p.array in self._encoded else {})
                for p in self._observations
            ],
            "extras": sorted(
                name.removeprefix("extras/") for name in self._columns if name.startswith("extras/")
            ),
            "has_rewards": "rewards" in self._columns,
            "digest": self.digest,
            "provenance": self.provenance,
            "files": dict(sorted(files.items())),
        }
        if self._actions[0].path:
            arrays = [{"path": part.path, "array": part.array} for part in self._actions]
            attributes["action_arrays"] = arrays
        if self._texts:
            attributes["texts"] = list(self._texts)
        sync_files(self.path, files)
        group.attrs.put(seal(attributes))
        sync(self.path / "zarr.json", self.path)

    def state_dict(self) -> State:
        columns = {
            name: {"length": c.length, "tail": c.buffer[: c.length % len(c.buffer)]}
            for name, c in self._columns.items()
        }
        return {
            "columns": columns,
            "files": self._files,
            "episodes": self.episodes,
            "steps": self.steps,
            "observed": self._observed,
            "encodings": {name: self._encodings(name) for name in self._encoded},
            "texts": list(self._texts),
            "digest": self._digest,
            "schema": self.schema.to_json(),
            "annotations": [list(annotation) for annotation in self._annotations],
        }

    def load_state_dict(self, state: State) -> None:
        """Go on in the folder that the saved writer was filling."""
        verify_files(self.path, state["files"])
        self._files, self._digest = state["files"], state["digest"]
        self.episodes, self.steps = state["episodes"], state["steps"]
        self.schema = Schema.from_json(state["schema"])
        self._annotations = {Annotation(*saved): i for i, saved in enumerate(state["annotations"])}
        self._observed = state["observed"]
        self._texts = {text: code for code, text in enumerate(state["texts"])}
        for name, encodings in state["encodings"].items():
            self._encoded[name] = EncodedPartWriter(name, self._column)
            self._encoded[name].encodings = list(map(Encoding.from_json, encodings))
        self._claimed = True
        for name, saved in state["columns"].items():
            column = self._columns[name] = Column(self.path, name, saved["tail"], self._files)
            column.length, column.buffer[: len(saved["tail"])] = saved["length"], saved["tail"]

    def _aligned(self, episode: Episode) -> Episode:
        own, before = episode.schema or self._implied, self.schema
        if own is before or own == before:
            return episode
        if episode.schema:
            schema = Schema(
                _filled(before.observations, self._implied.observations, own.observations),
                _filled(before.actions, self._implied.actions, own.actions),
                before.rate or own.rate,
                before.robot or own.robot,
            )
            owners = f"the dataset of episode {self.episodes}", "the one being written"
            try:
                episode = align(own, schema, owners).episode(episode)
            except SchemaMismatch as error:
                hint = "To relabel it, add `dataclasses.replace(episode, schema=None)` instead."
                raise SchemaMismatch(f"{error} {hint}") from None
            self.schema = schema
        taken = named_parts(self.schema) - named_parts(self._given)
        if taken - named_parts(own) or (self.episodes and taken - named_parts(before)):
            self.provenance["unnamed_sources"] = ["some sources"]
            warn(matched_by_position(self.provenance["unnamed_sources"]))
        return episode

    def _column(self, name: str, like: Values) -> Column:
        if name not in self._columns:
            self._columns[name] = Column(self.path, name, like, self._files)
            if name == INTERVENTIONS:  # the earlier episodes had none
                self._columns[name].pad(self.steps)
        return self._columns[name]

    def _encoded_part(self, array: str) -> EncodedPartWriter:
        if array not in self._encoded:
            self._encoded[array] = EncodedPartWriter(array, self._column)
            self._encoded[array].add_raw(self.episodes, self._observed)  # the earlier episodes
        return self._encoded[array]

    def _encodings(self, array: str) -> list[dict[str, Any]]:
        return [encoding.to_json() for encoding in self._encoded[array].encodings]

    def _version(self) -> int:
        space = self.schema.observation_space
        if self._encoded or text_paths(space):
            return 3
        return 2 if is_masked(space) or self._actions[0].path else 1

    def _claim(self) -> None:
        """The folder is no longer empty afterwards, so a second writer is refused too."""
        if self._claimed:
            return
        if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise InputError(f"{self.path} already exists. Give a new or empty folder.")
        (self.path / GROUPS[0]).mkdir(parents=True)
        self._claimed = True

    def _glob(self, pattern: str) -> list[Path]:
        """Whatever else has been put in the folder meanwhile is not ours."""
        return [path for group in GROUPS for path in (self.path / group).rglob(pattern)]

    def _discard(self) -> None:
        for group in GROUPS:
            shutil.rmtree(self.path / group, ignore_errors=True)
        if self._made_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def _episode_columns(self, episode: Episode, observations: int) -> dict[str, np.ndarray]:
        """One row of each. The offsets start with a 0."""
        start = [] if self.episodes else [0]
        observed = self._observed + observations
        return {
            "episodes/step_offsets": np.array([*start, self.steps + len(episode)], np.int64),
            "episodes/observation_offsets": np.array([*start, observed], np.int64),
            "episodes/endings": np.array([ENDINGS.index(episode.ending)], np.uint8),
            "episodes/seeds": np.array([episode.seed or 0], np.uint64),
            "episodes/has_seed": np.array([episode.seed is not None]),
        }

    def _check_like_earlier(self, columns: Mapping[str, Values]) -> None:
        """The first episode fixes the columns that have no space, with their shapes and types."""
        names = {n for n in (*columns, *self._columns) if n.startswith(("rewards", "extras/"))}
        for name in sorted(names):
            values, column = columns.get(name), self._columns.get(name)
            if name == INTERVENTIONS and (values is None or column is None):
                continue
            if values is None or column is None or values.shape[1:] != column.buffer.shape[1:]:
                raise damage(self.episodes, None, f"{name} is not as in the earlier episodes")
            if values.dtype != (dtype := column.buffer.dtype):
                values = np.asarray(values)
                with np.errstate(all="ignore"):
                    stored = values.astype(dtype)
                    lost = np.argwhere((stored != values) | (stored.astype(values.dtype) != values))
                if len(lost):
                    what = f"{name} holds a value that {dtype}, its type in episode 0, cannot hold"
                    raise damage(self.episodes, int(lost[0, 0]), what)


def _filled(
    parts: Sequence[Part], implied: Sequence[Part], others: Sequence[Part]
) -> tuple[Part, ...]:
    """Each part keeps its space, and takes what it lacks from the other one in its place."""

    def form(part: Part) -> tuple:
        return part.path, type(part.space), part.shape, is_image(part.space)

    filled = []
    for part, bare in zip(parts, implied, strict=True):
        other = next((other for other in others if form(other) == form(part)), part)
        known = {f: getattr(part, f) or getattr(other, f) for f in ("names", "categories", "unit")}
        filled.append(replace(other if part == bare else part, space=part.space, **known))
    return tuple(filled)
