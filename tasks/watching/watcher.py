"""Decide which of a process's reads and writes can affect its stage's result, and record those."""

import glob
import os
import re
import shutil
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ...artifacts.policies.bundles import MAX_BUNDLED_BYTES, envs_references, stored_envs
from ...artifacts.store.reads import (
    ABSENT,
    Kind,
    Read,
    ReadLog,
    is_within,
    state_of,
    writes_to_input,
)
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...rl_core.usercode.libraries import is_installed, place_of
from ...rl_core.usercode.sources import Sources, find_sources
from ...rl_core.usercode.syntax import parse_source
from ..stage import LIBRARIES, Stage
from . import call_stack
from .call_stack import Reader, inside, module_of, owner_of
from .native_reads import native_files, native_readers, parts_of_model

KERNEL = re.compile(r"/(proc|sys|dev(?!/shm/))/")  # not files. People keep data in /dev/shm
# Set for each process by whatever starts it.
PER_PROCESS = re.compile(r"PYTHON\w+|\w+_NUM_THREADS|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
STORED = ("stages/", "hashes/", "frames/", "locks/", "trusted/", "mlartifacts/", "mlflow.")
# These raise no event of their own, but open a pipe to the process. A forked one is watched.
SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
# The readers whose reading counts, as messages call them.
WATCHED: dict[Reader, str] = {"user": "Your code", "env": "The env", "expert": "The expert"}

# What earlier stages have left in this process, which later ones inherit.
_INITIAL_PATH = set(map(os.path.realpath, sys.path))  # before the user's code could change it
_libraries: dict[str, Read] = {}  # as they were when imported
_variables_set: set[str] = set()
# An installed env may keep what it read, and read nothing again. By folder and id.
_read_by_env: dict[tuple[str, str], set[Read]] = {}


class Watcher:
    """One stage's, in one process. Paths come as the code gave them."""

    def __init__(self, stage: Stage, workspace: Workspace, partial: Path) -> None:
        self.stage, self.partial, self.log = stage, partial, ReadLog(partial)
        self.error: Exception | None = None  # met while recording
        self._workspace, self._hashes = str(workspace.root), workspace.hashes
        self._times: dict[tuple[str, str, bool], Any] = {}  # of each file, when it was recorded
        self._own: set[str] = set()  # the files that it wrote, and the folders that it made
        self._copying: set[tuple[CodeType, int]] = set()  # the lines that go through all variables
        self._listed = {name: self._state("folder", self._from_base(name)) for name in stage.files}

        idle = [] if stage.steps_env else envs_references(stage.settings)
        self._sources = self._find([r for r in stage.references if r not in idle])
        # The installed packages that its settings name as an env or an expert. A reference with
        # nothing after its colon only puts a library's version in the key.
        named = self._find([r for r in stage.references if not r.endswith(":")]).named
        self._packages = named - set(LIBRARIES)
        self._native_files = native_files(self._sources, stage)

        ids = {env["id"] for env in stored_envs(stage.settings)} or {""}
        self._read_by_envs = [_read_by_env.setdefault((stage.base, name), set()) for name in ids]
        for read in set[Read]().union(*self._read_by_envs):
            if read.kind != "unseen" or stage.steps_env:
                self.log.add("read", read)
        for name in _variables_set:
            self.log.add("written", name)
        self._record_assumed()
        if not (stage.files or stage.folders):
            self._record_native_readers()

    def opened(self, path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, int) and module_of(next(call_stack.stack())) in SPAWNERS:
            self.started("a new Python", ())
        if not flags & os.O_WRONLY and not (flags & os.O_RDWR and flags & (os.O_TRUNC | os.O_EXCL)):
            self.read("file", path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.wrote(path)
            if self.is_checkpoint(path):
                self._record_assumed()  # a checkpoint must know all that went into it
                self._check_listed()

    def read(self, kind: Kind, given: Any) -> None:
        if not (path := _absolute(given)):
            return
        if is_within(path, f"{self._workspace}/stages"):
            self._check_bundled(kind, path)
            return
        source = path.endswith(".py") and kind in ("file", "probe")
        if not (who := self._counted_reader(kind, path, source)):
            return
        if self._is_stored(path):
            if who == "user" and kind == "file":
                self.unseen("reads the workspace")
            return
        is_new = self._record("code" if source else kind, path, os.path.isabs(given))
        if is_new and kind == "probe":
            for part in parts_of_model(path):
                self._record("probe", part, os.path.isabs(given))

    def globbed(self, root: Any, pattern: Any) -> None:
        given = os.path.join(glob.escape(os.fsdecode(root)), os.fsdecode(pattern))
        if not os.path.isabs(given) and glob.has_magic(os.getcwd()):
            given = os.path.join(glob.escape(os.getcwd()), given)
        self.read("glob", given)

    def ran(self, path: str, source: bytes) -> None:
        if not self._is_stored(path):  # a bundle is part of an input
            self._record("code", path, False, parse_source(source).hash)

    def imported(self, name: str) -> None:
        if name not in _libraries:
            place = place_of(name)
            if place is None or not (is_installed(place) or place.suffix == ".so"):
                return
            if str(place.parent) in _INITIAL_PATH:
                read = Read("library", name, self._state("library", name))
            else:  # the user's code put its folder on the path
                state = self._state("folder", str(place))
                read = Read("folder", os.path.relpath(place, self.stage.base), state, str(place))
            _libraries[name] = read
        self.log.add("read", _libraries[name])

    def wrote(self, *given: Any, own: bool = True) -> None:
        for path in filter(None, map(_absolute, given)):
            if not self._is_stored(path):
                self.log.add("written", path)
                if own:
                    self._own.add(path)

    def made_folder(self, path: Any, mode: int, dir_fd: int) -> None:
        if dir_fd < 0:
            self.wrote(path, own=not os.path.isdir(path))

    def read_variable(self, name: str) -> None:
        frame = call_stack.variable_reader()
        if not frame or PER_PROCESS.fullmatch(name) or _line(frame) in self._copying:
            return
        installed = module_of(frame).partition(".")[0] in self._packages
        if installed or owner_of(frame.f_code.co_filename) == "user":
            read = self._add(Read("variable", name, self._state("variable", name)))
            if installed and inside("env"):  # also as it is imported
                self._note_env_read(read)

    def listed_variables(self) -> None:
        """Which of them matter cannot be known, and some differ in every shell."""
        if frame := call_stack.variable_reader():
            self._copying.add(_line(frame))
            settings = module_of(frame).startswith("pydantic_settings")
            if settings or owner_of(frame.f_code.co_filename) == "user":
                self.unseen("goes through all of os.environ, in place of reading variables by name")

    def set_variable(self, name: str) -> None:
        _variables_set.add(name)
        self.log.add("written", name)

    def started(self, program: Any, arguments: Any, *_: Any) -> None:
        """A program is taken to read the files that are listed for it, and those that it names."""
        name = os.path.basename(os.fsdecode(program))
        party = "env" if inside("env") else "expert" if inside("expert") else None
        if party not in self.stage.declared:
            hint = f", and {party}.files lists nothing" if party else ""
            self.unseen(f"runs {name}{hint}")
        elif self._responsible():
            self.log.add("caution", f"{name} is taken to read only what {party}.files lists.")
            words = [part for word in arguments for part in os.fsdecode(word).split()]
            for path in filter(os.path.isfile, [shutil.which(program) or "", *words]):
                self.read("probe", path)

    def unseen(self, what: str) -> None:
        """The code does something whose result the cache cannot check."""
        if who := self._responsible():
            self._add(Read("unseen", f"{who} {what}", self.stage.run))

    def _responsible(self) -> str | None:
        if call_stack.in_ignored_library() or (inside("env") and not self.stage.steps_env):
            return None
        return {**WATCHED, "thread": "A thread"}.get(call_stack.reader())

    def is_checkpoint(self, path: Any) -> bool:
        """Whether it is the file that makes a checkpoint count, as that is being written."""
        sealing = f"{self.partial}/checkpoint/.checkpoint.json"
        return (_absolute(path) or "").startswith(sealing)

    def _counted_reader(self, kind: Kind, path: str, source: bool) -> Reader | None:
        """None unless this reading may go into the stage's result."""
        at_home = is_within(path, self.stage.base)
        if owner_of(path) != "user" or (KERNEL.match(path) and not at_home):
            return None
        who = call_stack.reader()
        if who == "import":  # by Python's own loader: ours says which bytes it runs
            return who if source and next(call_stack.stack()).f_code.co_name == "get_data" else None
        if kind in ("listing", "probe") and call_stack.in_glob():
            return None
        if kind == "probe" and not self.stage.steps_env and inside("env"):
            return None  # such as a log, which so short a rollout may not write
        return who if who in WATCHED or (who == "thread" and at_home) else None

    def _record(self, kind: Kind, path: str, absolute: bool, state: str | None = None) -> bool:
        """False if it is the stage's own work, or was recorded already as it is now."""
        if self._own and not self._own.isdisjoint(map(str, (path, *Path(path).parents))):
            return False
        if state is None and kind not in ("glob", "folder"):
            times, key = _times(path), (kind, path, inside("expert"))
            if self._times.get(key) == times:
                return False
            self._times[key] = times
        base = glob.escape(self.stage.base) if kind == "glob" else self.stage.base
        state = state or self._state(kind, path)
        self._add(Read(kind, os.path.relpath(path, base), state, path if absolute else ""))
        return True

    def _add(self, read: Read) -> Read:
        self.log.add("read", read)
        if inside("expert"):
            self.log.add("by_expert", read)
        if call_stack.reader() == "env":
            self._note_env_read(read)
        return read

    def _record_assumed(self) -> None:
        """What it is taken to read, whether or not that is seen."""
        for name in (*self.stage.files, *self.stage.folders):
            self._record("folder", self._from_base(name), os.path.isabs(name))
        for name in self._native_files:
            self._record("probe", self._from_base(name), os.path.isabs(name))

    def _note_env_read(self, read: Read) -> None:
        for reads in self._read_by_envs:
            reads.add(read)

    def _record_native_readers(self) -> None:
        if native := native_readers(self._sources):
            what = f"Your code imports {native[0]}, and env.files and expert.files list nothing"
            read = self._add(Read("unseen", what, self.stage.run))
            function = self.stage.settings.get("expert", {}).get("source")
            if function and native_readers(self._find([function])):
                self.log.add("by_expert", read)

    def _check_listed(self) -> None:
        for name, state in self._listed.items():
            written = any(is_within(path, self._from_base(name)) for path in self._own)
            if written and self._state("folder", self._from_base(name)) != state:
                raise writes_to_input(name)

    def _check_bundled(self, kind: Kind, path: str) -> None:
        """A function expert runs from a copy, and must not miss what lies beside the original."""
        name = path.removeprefix(f"{self.partial}/policy/code/")
        if name == path or self._state(kind, path) != ABSENT or call_stack.reader() != "user":
            return
        for original in {str(module.root / name) for module in self._sources.modules}:
            if original not in self._own and self._state(kind, original) != ABSENT:
                raise InputError(
                    f"The expert looks for {os.path.relpath(original, self.stage.base)} beside its "
                    "own file, but it runs from a copy that holds only its imports and "
                    f"expert.files. List that there. A file of over {MAX_BUNDLED_BYTES // 2**20} "
                    "MiB is not copied: open it by its path from the experiment's folder."
                )

    def _find(self, references: list[str]) -> Sources:
        return find_sources(references, Path(self.stage.base), ours=False)

    def _state(self, kind: Kind, place: str) -> str:
        return state_of(kind, place, self._hashes)

    def _from_base(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.stage.base, name))

    def _is_stored(self, path: str) -> bool:
        """The user's own files may lie in the workspace's folder too."""
        root = self._workspace
        shared = is_within(self.stage.base, root)
        return path.startswith(tuple(f"{root}/{name}" for name in STORED) if shared else f"{root}/")


def _absolute(path: Any) -> str | None:
    """None for a file descriptor, and for bytecode."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    absolute = os.path.abspath(os.fsdecode(path))
    return None if "/__pycache__" in absolute else absolute


def _times(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _line(frame: FrameType) -> tuple[CodeType, int]:
    return frame.f_code, frame.f_lineno
