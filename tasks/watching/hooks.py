"""Audit hooks that pass what this process opens, stats, imports and starts to a stage's Watcher.

An audit hook cannot be removed, so they are installed once, and do nothing between stages.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from ...artifacts.store.reads import Kind
from ...rl_core.usercode.references import RUNS_SOURCE
from .call_stack import owner_of
from .import_graph import ImportGraph
from .watcher import Watcher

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

_watcher: Watcher | None = None
_recording = threading.local()


@cache
def follow_imports() -> ImportGraph:
    """Call before importing what the user's code may import too."""
    graph = ImportGraph(lambda name: _dispatch(Watcher.imported, name))
    graph.install()
    return graph


def begin(watcher: Watcher) -> None:
    global _watcher
    graph = follow_imports()
    _install()  # only now, as the hooks would slow the import of torch
    _watcher = watcher
    graph.begin(watcher.stage.libraries)


def end() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    if watcher and watcher.error:
        raise watcher.error


@cache
def _install() -> None:
    sys.addaudithook(_on_event)
    # These raise no audit event.
    _wrap("stat", "probe")
    _wrap("access", "probe")
    _wrap("readlink", "link")
    os.environ.__class__ = os.environb.__class__ = _Environ  # pyright: ignore[reportAttributeAccessIssue]


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in HANDLERS or (watcher := _watcher) is None:
        return
    if event == "open" and _is_users_bytecode(arguments[0]):
        raise FileNotFoundError  # so that the source is run, which may be newer
    _dispatch(HANDLERS[event], *arguments)
    if watcher.error and event == "open" and watcher.is_checkpoint(arguments[0]):
        raise watcher.error  # rather than at the end of a long training


def _dispatch(handler: Callable[..., None], *arguments: Any) -> None:
    """Recording opens files too. Its failure fails the stage, whatever user code catches."""
    if (watcher := _watcher) is None or getattr(_recording, "now", False):
        return
    _recording.now = True
    try:
        handler(watcher, *arguments)
    except Exception as error:
        watcher.error = error
    finally:
        _recording.now = False


def _wrap(name: str, kind: Kind) -> None:
    original = getattr(os, name)

    def wrapped(path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            _dispatch(Watcher.read, kind, path)
        return original(path, *arguments, **options)

    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:
            supported.add(wrapped)
    setattr(os, name, wrapped)


class _Environ(type(os.environ)):
    def __getitem__(self, name: Any) -> Any:
        _dispatch(Watcher.read_variable, os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        _dispatch(Watcher.listed_variables)
        return super().__iter__()


def _is_users_bytecode(path: Any) -> bool:
    cached = isinstance(path, str) and path.endswith(".pyc") and "/__pycache__/" in path
    return cached and sys._getframe(2).f_code.co_name == "get_data" and owner_of(path) == "user"
