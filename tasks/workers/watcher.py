"""Note what a stage really reads and writes, through Python's audit hooks. See docs/cache.md."""

import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...artifacts.policies.bundles import MAX_BUNDLED_BYTES
from ...artifacts.store.reads import (
    ABSENT,
    Kind,
    Read,
    ReadLog,
    is_within,
    state_of,
    writes_to_input,
)
from ...rl_core.base.errors import InputError
from ...rl_core.usercode.libraries import is_installed, place_of
from ...rl_core.usercode.references import RUNS_SOURCE
from ...rl_core.usercode.syntax import parse_source
from .import_graph import ImportGraph
from .native_reads import parts_of_model
from .readers import in_env, in_expert, in_glob, owner_of, reader, stack

SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/share/", "/usr/lib/", "/System/")
# Set for each process by whatever starts it.
PER_PROCESS = re.compile(r"PYTHON\w+|\w+_NUM_THREADS|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
STORED = ("stages/", "hashes/", "locks/", "trusted/", "mlartifacts/", "mlflow.")
# These raise no event of their own, but open a pipe to the process. A forked one is watched.
SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
WRITING = os.O_WRONLY | os.O_RDWR


@dataclass(frozen=True)
class Watch:
    """What a process must know of the stage that it works for."""

    partial: str
    base: str
    workspace: str
    env: str  # its id
    plays: bool
    # What it is taken to read in any case. Paths are from `base`.
    libraries: tuple[str, ...] = ()
    unseen: tuple[tuple[Kind, str], ...] = ()
    listed: tuple[str, ...] = ()  # the files and folders in its key
    roots: tuple[str, ...] = ()  # the folders that the user's modules are imported from


class Watcher:
    """One for each process, as an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.watch: Watch | None = None
        self.fault: Exception | None = None
        self._graph = ImportGraph(
            lambda file: owner_of(file) == "user", lambda name: self._guarded(self._library, name)
        )
        self._path: set[str] = set()  # `sys.path`, before the user's code could change it
        self._busy = threading.local()
        self._libraries: dict[str, Read] = {}  # as they were when they were imported
        self._variables_set: set[str] = set()
        # An installed env may keep what it read for later stages, which then read nothing.
        self._envs_read: dict[tuple[str, str], set[Read]] = {}

    def install(self) -> None:
        """Call before importing what the user's code may import too."""
        if self._path:
            return
        self._path = set(map(os.path.realpath, sys.path))
        self._graph.install()

    def begin(self, watch: Watch) -> None:
        self.install()
        if not hasattr(self, "log"):
            self._hook()
        self.watch = None
        self.log = ReadLog(Path(watch.partial))
        self._notes = Path(watch.workspace) / "hashes"
        self._looked: dict[tuple[Kind, str, bool], Any] = {}  # with the file's times when it was
        self._own: set[str] = set()  # the files that it wrote, and the folders that it made
        self._copying: set[Any] = set()  # the lines that go through all variables
        self._listed = {name: self._state_of_listed(watch, name) for name in watch.listed}
        for name in self._variables_set:
            self.log.add("written", name)
        for read in self._envs_read.setdefault((watch.base, watch.env), set()):
            self.log.add("read", read)
        self.watch = watch
        self._guarded(self._look_at_unseen)
        self._graph.forget_reached()
        for name in watch.libraries:
            self._graph.reach(name)

    def end(self) -> None:
        self.watch = None
        fault, self.fault = self.fault, None
        if fault:
            raise fault

    def _hook(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            RUNS_SOURCE: self._ran,
            "os.listdir": lambda path: self._read("listing", path or "."),
            "os.scandir": lambda path: self._read("listing", path or "."),
            "glob.glob/2": lambda pattern, _, root, __: self._globbed(root or "", pattern),
            "pathlib.Path.glob": self._globbed,
            "pathlib.Path.rglob": lambda root, pattern: self._globbed(root, f"**/{pattern}"),
            "sqlite3.connect": lambda path: self._read("probe", path),
            "ctypes.dlopen": lambda path: self._read("probe", path),
            "os.mkdir": self._made,
            "os.remove": lambda path, folder: self._wrote(path if folder < 0 else None),
            "os.rename": lambda old, new, *_: (self._wrote(old), self._wrote(new))[0],
            "os.putenv": lambda name, _: self._set(os.fsdecode(name)),
            "subprocess.Popen": lambda program, *_: self._caution(f"runs {os.fsdecode(program)}"),
            "os.posix_spawn": lambda program, *_: self._caution(f"runs {os.fsdecode(program)}"),
            "os.system": lambda _: self._caution("runs a shell command"),
            "socket.connect": lambda *_: self._caution("talks to a server"),
        }

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                if event == "open" and self.watch and _is_users_bytecode(arguments[0]):
                    raise FileNotFoundError  # so that the source is run, which may be newer
                self._guarded(handlers[event], *arguments)
                if self.fault and event == "open" and self._is_checkpoint(arguments[0]):
                    raise self.fault  # rather than at the end of a long training

        # Python has no audit event for these two.
        def stat(path: Any, **options: Any) -> os.stat_result:
            self._guarded(self._read, "probe", path if options.get("dir_fd") is None else None)
            return plain_stat(path, **options)

        watcher, plain_stat, plain_environ = self, os.stat, type(os.environ)

        class Environ(plain_environ):
            def __getitem__(self, name: str) -> str:
                watcher._guarded(watcher._variable, name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                watcher._guarded(watcher._variable, None)
                return super().__iter__()

        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(stat)
        os.stat, os.environ.__class__ = stat, Environ
        sys.addaudithook(hear)

    def _guarded(self, note: Callable[..., None], *arguments: Any) -> None:
        """Noting opens files too. If it fails, the stage does, whatever the user's code catches."""
        if self.watch is None or getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            note(*arguments)
        except Exception as error:
            self.fault = error
        finally:
            self._busy.now = False

    def _opened(self, path: Any, mode: str | None, flags: int) -> None:
        assert self.watch
        if isinstance(path, int) and next(stack()).f_globals.get("__name__") in SPAWNERS:
            self._caution("starts a new Python")
        if not flags & WRITING or (flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL)):
            self._read("file", path)
        if flags & WRITING:
            self._wrote(path)
            if self._is_checkpoint(path):
                self._look_at_unseen()  # a checkpoint must know all that went into it
                self._check_listed(self.watch)

    def _is_checkpoint(self, path: Any) -> bool:
        sealing = self.watch and f"{self.watch.partial}/checkpoint/.checkpoint.json"
        return bool(sealing and (_absolute(path) or "").startswith(sealing))

    def _check_listed(self, watch: Watch) -> None:
        for name, state in self._listed.items():
            place = os.path.normpath(os.path.join(watch.base, name))
            written = any(is_within(path, place) for path in self._own)
            if written and self._state_of_listed(watch, name) != state:
                raise writes_to_input(name)

    def _state_of_listed(self, watch: Watch, name: str) -> str:
        return state_of("folder", os.path.join(watch.base, name), self._notes)

    def _read(self, kind: Kind, given: Any) -> None:
        assert self.watch
        path, workspace = _absolute(given), self.watch.workspace
        if not path or "/__pycache__" in path:
            return
        if is_within(path, f"{workspace}/stages"):
            self._check_bundled(self.watch, kind, path)
            return
        at_home = is_within(path, self.watch.base)
        if owner_of(path) != "user" or (path.startswith(SYSTEM) and not at_home):
            return
        who, source = reader(), path.endswith(".py") and kind in ("file", "probe")
        if who == "import":  # by Python's own loader: ours says which bytes it runs
            counts = source and next(stack()).f_code.co_name == "get_data"
        else:
            counts = who in ("user", "env") or (who == "thread" and at_home)
        if not counts or (kind in ("listing", "probe") and in_glob()):
            return
        if kind == "probe" and not self.watch.plays and in_env():
            return  # such as a log, which it may not play long enough to write
        if self._is_stored(path):
            if who == "user" and kind == "file":
                self._caution("reads the workspace")
            return
        read = self._note("code" if source else kind, path, os.path.isabs(given))
        if read and who == "env":
            self._envs_read[self.watch.base, self.watch.env].add(read)
        if read and kind == "probe":
            for part in parts_of_model(path):
                self._note("probe", part, os.path.isabs(given))

    def _check_bundled(self, watch: Watch, kind: Kind, path: str) -> None:
        """A function expert runs from a copy, and must not miss what lies beside the original."""
        name = path.removeprefix(f"{watch.partial}/policy/code/")
        if name == path or state_of(kind, path, self._notes) != ABSENT or reader() != "user":
            return
        for original in (os.path.join(root, name) for root in watch.roots):
            if original not in self._own and state_of(kind, original, self._notes) != ABSENT:
                raise InputError(
                    f"The expert looks for {os.path.relpath(original, watch.base)} beside its own "
                    "file, but it runs from a copy that holds only its imports and expert.files. "
                    f"List that there. A file of over {MAX_BUNDLED_BYTES // 2**20} MiB is not "
                    "copied: open it by its path from the experiment's folder."
                )

    def _note(self, kind: Kind, path: str, absolute: bool, state: str | None = None) -> Read | None:
        assert self.watch
        if self._own and not self._own.isdisjoint(map(str, (path, *Path(path).parents))):
            return None
        if state is None and kind not in ("glob", "folder"):
            times, look = _times(path), (kind, path, in_expert())
            if self._looked.get(look) == times:
                return None
            self._looked[look] = times
        base = glob.escape(self.watch.base) if kind == "glob" else self.watch.base
        state = state or state_of(kind, path, self._notes)
        return self._add(Read(kind, os.path.relpath(path, base), state, path if absolute else ""))

    def _add(self, read: Read) -> Read:
        self.log.add("read", read)
        if in_expert():
            self.log.add("by_expert", read)
        return read

    def _look_at_unseen(self) -> None:
        assert self.watch
        for kind, name in self.watch.unseen:
            self._note(kind, os.path.normpath(os.path.join(self.watch.base, name)), name[:1] == "/")

    def _ran(self, path: str, source: bytes) -> None:
        if not self._is_stored(path):  # a bundle is part of an input
            self._note("code", path, False, parse_source(source).hash)

    def _globbed(self, root: Any, pattern: Any) -> None:
        given = os.path.join(glob.escape(os.fsdecode(root)), os.fsdecode(pattern))
        if not os.path.isabs(given) and glob.has_magic(os.getcwd()):
            given = os.path.join(glob.escape(os.getcwd()), given)
        self._read("glob", given)

    def _made(self, path: Any, mode: int, folder: int) -> None:
        if folder < 0:
            self._wrote(path, own=not os.path.isdir(path))

    def _wrote(self, given: Any, own: bool = True) -> None:
        path = _absolute(given)
        if path and not self._is_stored(path) and "/__pycache__" not in path:
            self.log.add("written", path)
            self._own.update([path] * own)

    def _is_stored(self, path: str) -> bool:
        """The user's own files may lie in the workspace's folder too."""
        assert self.watch
        root = self.watch.workspace
        shared = is_within(self.watch.base, root)
        return path.startswith(tuple(f"{root}/{name}" for name in STORED) if shared else f"{root}/")

    def _set(self, variable: str) -> None:
        self._variables_set.add(variable)
        self.log.add("written", variable)

    def _variable(self, name: str | None) -> None:
        """With no name: the caller goes through all of them, as for a copy."""
        frames = (
            f for f in stack() if f.f_globals.get("__name__") not in ("os", "collections.abc")
        )
        caller = next(frames, None)
        if caller is None or owner_of(caller.f_code.co_filename) != "user":
            return
        line = caller.f_code, caller.f_lineno
        if name is None:
            self._copying.add(line)
        elif line not in self._copying and not PER_PROCESS.fullmatch(name):
            self._add(Read("variable", name, state_of("variable", name, None)))

    def _library(self, name: str) -> None:
        assert self.watch
        if name not in self._libraries:
            place = place_of(name)
            if place is None or not (is_installed(place) or place.suffix == ".so"):
                return
            read = Read("library", name, state_of("library", name, self._notes))
            if str(place.parent) not in self._path:  # the user's code put its folder there
                state = state_of("folder", str(place), self._notes)
                read = Read("folder", os.path.relpath(place, self.watch.base), state, str(place))
            self._libraries[name] = read
        self.log.add("read", self._libraries[name])

    def _caution(self, what: str) -> None:
        if (who := reader()) in ("user", "env"):
            self.log.add(
                "caution",
                f"{'Your code' if who == 'user' else 'The env'} {what}, and the cache cannot "
                "tell when that gives something else. When it does, use --refresh.",
            )


watcher = Watcher()


def _absolute(path: Any) -> str | None:
    """None for a file descriptor."""
    return (
        os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
    )


def _times(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _is_users_bytecode(path: Any) -> bool:
    cached = isinstance(path, str) and path.endswith(".pyc") and "/__pycache__/" in path
    return cached and sys._getframe(2).f_code.co_name == "get_data" and owner_of(path) == "user"
