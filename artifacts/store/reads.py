"""What a stage was seen to read besides its inputs, and whether that is still as it was."""

import contextlib
import glob
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from ...rl_core.base.errors import InputError, StageError
from ...rl_core.usercode.libraries import distribution_version, place_of
from ...rl_core.usercode.syntax import parse_source
from .content_hashes import LITTER, hash_content
from .files import hash_json

Kind: TypeAlias = Literal[
    "file",  # it was opened
    "code",  # a Python file, which counts as its syntax
    "probe",  # it was asked about or named, so native code may have opened it
    "folder",  # all that is in it
    "listing",  # the names in a folder
    "glob",  # the names that match a pattern
    "link",  # where a symbolic link leads
    "library",
    "variable",  # of the environment
    "unseen",  # a server, say. Its name says what the code does, and its state is the run's id
]
ABSENT = "absent"


class Read(NamedTuple):
    kind: Kind
    name: str  # for a path, from the experiment's folder
    state: str
    origin: str = ""  # the absolute path, if that is what the code gave

    @property
    def is_path(self) -> bool:
        return self.kind not in ("library", "variable", "unseen")

    @property
    def label(self) -> str:
        """For messages."""
        if not self.is_path:
            return f"the {self.kind} {self.name}"
        path = self.origin if self.origin and self.name.startswith("..") else self.name
        return f"the listing of {path}/" if self.kind == "listing" else path

    @property
    def reason(self) -> str:
        """Why a stage is computed again, when this is not as it was."""
        return self.name if self.kind == "unseen" else f"{self.label} changed"

    def path(self, base: str) -> str:
        return os.path.normpath(
            os.path.join(glob.escape(base) if self.kind == "glob" else base, self.name)
        )


def state_of(kind: Kind, place: str, hash_cache: Path | None) -> str:
    """`place` is an absolute path or pattern, or the name of a library or variable."""
    try:
        return _state(kind, place, hash_cache)[:16]
    except (OSError, ValueError, InputError):  # whatever the stage met in trying to read it
        return ABSENT


def _state(kind: Kind, place: str, hash_cache: Path | None) -> str:
    if kind == "variable":
        return hash_json(os.environ[place]) if place in os.environ else ABSENT
    if kind == "library":
        found = place_of(place)
        if found is None:
            return ABSENT
        return hash_json([distribution_version(place), hash_content(found, hash_cache)])
    if kind == "link":
        return hash_json(os.readlink(place))
    if kind == "listing":
        return hash_json(sorted(name for name in os.listdir(place) if not LITTER.fullmatch(name)))
    if kind == "glob":
        matches = glob.glob(place, recursive=True, include_hidden=True)
        # Without the pattern's plain folders, which change when a project moves.
        depth = next((i for i, p in enumerate(place.split("/")) if glob.has_magic(p)), -1)
        stages = f"{hash_cache.parent}/stages/" if hash_cache else ()
        names = (match.split("/")[depth:] for match in matches if not match.startswith(stages))
        kept = sorted(parts for parts in names if not any(map(LITTER.fullmatch, parts)))
        return hash_json(kept) if kept else ABSENT
    if kind != "folder" and os.path.isdir(place):
        return "a folder"
    if kind == "code":
        with contextlib.suppress(SyntaxError, ValueError):
            return parse_source(Path(place).read_bytes()).hash
    return hash_content(Path(place), hash_cache)


class CurrentInputs:
    """How things are now, seen from one experiment's folder. Each is looked at only once."""

    def __init__(self, base: str, hash_cache: Path | None) -> None:
        self.base = base
        self._state = cache(lambda kind, place: state_of(kind, place, hash_cache))

    def changed(self, reads: Iterable[Read]) -> list[Read]:
        return [read for read in reads if not self._holds(read)]

    def _holds(self, read: Read) -> bool:
        state = self._state(read.kind, read.path(self.base) if read.is_path else read.name)
        # In a project that has moved, an absolute path may have moved with it, or may not.
        at_origin = self._state(read.kind, read.origin) if read.origin else ABSENT
        if state == ABSENT and read.name.startswith(".."):
            return at_origin == read.state
        return state == read.state and at_origin in (read.state, ABSENT)


@dataclass
class RecordedReads:
    """What all the processes of a stage have noted, in every try."""

    reads: list[Read] = field(default_factory=list)  # one for each state that a thing was read in
    unseen: set[Read] = field(default_factory=set)
    by_expert: set[Read] = field(default_factory=set)  # those that a function expert made
    written: set[str] = field(default_factory=set)  # absolute paths, and variables' names
    cautions: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, partial: Path) -> "RecordedReads":
        seen = cls()
        for file in sorted(partial.glob("reads/*")):
            for line in file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # cut short by a kill, before the reading
                    match json.loads(line):
                        case {"read": ["unseen", *_] as read}:
                            seen.unseen.add(Read(*read))
                        case {"read": read}:
                            seen.reads.append(Read(*read))
                        case {"by_expert": read}:
                            seen.by_expert.add(Read(*read))
                        case {"written": place}:
                            seen.written.add(place)
                        case {"caution": message}:
                            seen.cautions.append(message)
        seen.reads, seen.cautions = sorted(set(seen.reads)), sorted(set(seen.cautions))
        return seen

    def wrote(self, read: Read, base: str) -> bool:
        """Whether the stage itself wrote to what it read."""
        place = read.path(base)
        match read.kind:
            case "folder":
                return any(is_within(path, place) for path in self.written)
            case "listing":
                return any(os.path.dirname(path) == place for path in self.written)
            case "glob":
                return any(fnmatchcase(path, place.replace("**/", "*")) for path in self.written)
            case "library":
                return any(f"-packages/{read.name}/" in path for path in self.written)
        return (read.name if read.kind == "variable" else place) in self.written


class ReadLog:
    """One process's log, in the stage's partial folder, where it outlives a kill."""

    def __init__(self, partial: Path) -> None:
        self.file = partial / "reads" / uuid.uuid4().hex
        self.file.parent.mkdir(exist_ok=True)
        self._lines: set[str] = set()

    def add(
        self, what: Literal["read", "by_expert", "written", "caution"], value: Read | str
    ) -> None:
        if (line := json.dumps({what: value})) not in self._lines:
            with self.file.open("a") as file:
                file.write(line + "\n")
            self._lines.add(line)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def writes_to_input(name: str) -> StageError:
    return StageError(
        f"It writes to {name}, which counts as an input since the settings name it, so the result "
        "was not kept. Name a folder for your code to write in, in place of a file, and list "
        "neither in `files`."
    )
