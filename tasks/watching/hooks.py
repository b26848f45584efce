"""Audit hooks that pass what this process opens, stats, imports and starts to a stage's Watcher."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...artifacts.store.reads import Kind
from ...rl_core.usercode.references import RUNS_SOURCE
from .call_stack import owner_of
from .import_graph import ImportGraph
from .watcher import ProcessState, WatchedStage, Watcher

# Python's audit events. Each handler gets the watcher, and then the event's arguments.
HANDLERS: dict[str, Callable[..., None]] = {
    "open": Watcher.opened,
    RUNS_SOURCE: Watcher.ran,
    "os.listdir": lambda watcher, path: watcher.read("listing", path or "."),
    "os.scandir": lambda watcher, path: watcher.read("listing", path or "."),
    "glob.glob/2": lambda watcher, pattern, _, root, __: watcher.globbed(root or "", pattern),
    "pathlib.Path.glob": Watcher.globbed,
    "pathlib.Path.rglob": lambda watcher, root, pattern: watcher.globbed(root, f"**/{pattern}"),
    "sqlite3.connect": lambda watcher, path: watcher.read("probe", path),
    "ctypes.dlopen": lambda watcher, path: watcher.read("probe", path),
    "os.mkdir": Watcher.made_folder,
    "os.remove": lambda watcher, path, dir_fd: watcher.wrote(path if dir_fd < 0 else None),
    "os.rename": lambda watcher, old, new, *_: watcher.wrote(old, new),
    "os.symlink": lambda watcher, _, link, __: watcher.wrote(link),
    "os.putenv": lambda watcher, name, _: watcher.set_variable(os.fsdecode(name)),
    "subprocess.Popen": Watcher.started,
    "os.posix_spawn": Watcher.started,
    "os.exec": Watcher.started,
    "os.system": lambda watcher, command: watcher.started("sh", [command]),
    "socket.connect": lambda watcher, *_: watcher.unseen("talks to a server"),
    "socket.sendto": lambda watcher, *_: watcher.unseen("talks to a server"),
}
# The functions of `os` that raise no audit event, and so are wrapped.
UNAUDITED: dict[str, Kind] = {"stat": "probe", "access": "probe", "readlink": "link"}


class Hooks:
    """One for each process, as an audit hook cannot be removed."""

    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        self._error: Exception | None = None
        self._process: ProcessState | None = None
        self._hooked, self._busy = False, threading.local()
        self._graph = ImportGraph(lambda name: self._dispatch(Watcher.imported, name))

    def follow_imports(self) -> ProcessState:
        """Call before importing what the user's code may import too."""
        if self._process is None:
            self._process = ProcessState(set(map(os.path.realpath, sys.path)))
            self._graph.install()
        return self._process

    def begin(self, stage: WatchedStage) -> Watcher:
        process, self._watcher = self.follow_imports(), None
        if not self._hooked:  # only now, as they would slow the import of torch
            self._hooked = True
            self._wrap_environ()
            for name, kind in UNAUDITED.items():
                self._wrap(name, kind)
            sys.addaudithook(self._on_event)
        self._watcher = watcher = Watcher(stage, process)
        self._graph.begin(stage.libraries)
        return watcher

    def end(self) -> None:
        error, self._watcher, self._error = self._error, None, None
        if error:
            raise error

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in HANDLERS or (watcher := self._watcher) is None:
            return
        if event == "open" and _is_users_bytecode(arguments[0]):
            raise FileNotFoundError  # so that the source is run, which may be newer
        self._dispatch(HANDLERS[event], *arguments)
        if self._error and event == "open" and watcher.is_checkpoint(arguments[0]):
            raise self._error  # rather than at the end of a long training

    def _dispatch(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Recording opens files too. Its failure fails the stage, whatever user code catches."""
        if (watcher := self._watcher) is None or getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            handler(watcher, *arguments)
        except Exception as error:
            self._error = error
        finally:
            self._busy.now = False

    def _wrap(self, name: str, kind: Kind) -> None:
        original = getattr(os, name)

        def wrapped(path: Any, *arguments: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._dispatch(Watcher.read, kind, path)
            return original(path, *arguments, **options)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(wrapped)
        setattr(os, name, wrapped)

    def _wrap_environ(self) -> None:
        dispatch = self._dispatch

        class Environ(type(os.environ)):
            def __getitem__(self, name: Any) -> Any:
                dispatch(Watcher.read_variable, os.fsdecode(name))
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                dispatch(Watcher.listed_variables)
                return super().__iter__()

        variables: list[Any] = [os.environ, os.environb]
        for mapping in variables:
            mapping.__class__ = Environ


hooks = Hooks()


def _is_users_bytecode(path: Any) -> bool:
    cached = isinstance(path, str) and path.endswith(".pyc") and "/__pycache__/" in path
    return cached and sys._getframe(2).f_code.co_name == "get_data" and owner_of(path) == "user"
