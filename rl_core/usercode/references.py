"""Load what a reference names: `.experts.dqn:DQN`, `my_env.py:MyEnv` or `package.module:name`.

The user's modules are imported one by one from their source, and their folder is never put on
`sys.path`. So it shadows no library, and neither stale bytecode nor another model's module of the
same name can be run by mistake.
"""

import importlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..base.errors import DemoflowError, InputError, suggest
from .libraries import is_installed
from .sources import Module, find_sources, is_ours, is_reference, locate

RUNS_SOURCE = "demoflow.runs_source"  # an audit event, with a file's path and the bytes that run

_base: ContextVar[Path | None] = ContextVar("base", default=None)


@contextmanager
def starting_from(base: Path) -> Iterator[None]:
    """References start from this folder, and not from the current one."""
    token = _base.set(base)
    try:
        yield
    finally:
        _base.reset(token)


def load_reference(reference: str) -> Any:
    module, name = load_module(reference), reference.rpartition(":")[2]
    if not hasattr(module, name):
        names = [name for name in vars(module) if not name.startswith("_")]
        raise InputError(f"{reference.rpartition(':')[0]} has no '{name}'. {suggest(name, names)}")
    return getattr(module, name)


def load_module(reference: str) -> ModuleType:
    if not is_reference(reference):  # and so nobody was asked to trust it
        raise InputError(f"'{reference}' names no code. Write it as my_file.py:name.")
    target, base = reference.rpartition(":")[0], _base.get() or Path.cwd()
    if target.startswith(".") and not target.endswith(".py"):
        return importlib.import_module(target, "demoflow.rl_core")
    module = locate(reference, base)
    try:
        if module is None or module.ours:
            return importlib.import_module(target if module is None else f"demoflow.{module.name}")
        with _finder.lock:
            _finder.register(list(find_sources([reference], base, ours=False).modules))
            return importlib.import_module(module.name)
    except DemoflowError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {target} raised {error!r}{user_line(error)}.") from error


def is_user_file(file: str) -> bool:
    return file.endswith(".py") and not is_ours(file) and not is_installed(file)


def user_line(error: BaseException) -> str:
    """Where the error last passed through the user's own code, if it did."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def unload_user_code() -> None:
    """For a stage: the user's modules run anew, each as its file was when it was first needed."""
    with _finder.lock:
        _finder.frozen = {}
        for name, module in sys.modules.copy().items():
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if name != "__main__" and isinstance(file, str) and is_user_file(file):
                del sys.modules[name]
        _finder.unload()


class _SourceLoader(SourceFileLoader):
    source: bytes

    def get_code(self, fullname: str) -> CodeType:
        sys.audit(RUNS_SOURCE, self.path, self.source)
        return self.source_to_code(self.source, self.path)


class _Finder:
    finds_user_code = True

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._sources: dict[str, tuple[Path, bytes]] = {}  # a namespace package has its folder
        self.frozen: dict[Path, bytes] | None = None  # in a stage, edits do not reach its modules

    def unload(self) -> None:
        for name in self._sources:
            sys.modules.pop(name, None)
        self._sources = {}

    def register(self, modules: list[Module]) -> None:
        wanted: dict[str, tuple[Path, bytes]] = {}
        for module in modules:
            assert module.file
            parts = module.name.split(".")
            for depth in range(1, len(parts)):
                folder = module.root.joinpath(*parts[:depth])
                wanted.setdefault(".".join(parts[:depth]), (folder, b""))
            wanted[module.name] = (module.file, self._source(module.file))
        if any(not self._is_current(name, *source) for name, source in wanted.items()):
            for name in wanted:  # all of them, as each may hold parts of the others
                sys.modules.pop(name, None)
        self._sources |= wanted
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, source = self._sources[name]
        if file.is_dir():
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(file)]
            return spec
        loader = _SourceLoader(name, str(file))
        loader.source = source
        return importlib.util.spec_from_file_location(name, file, loader=loader)

    def _source(self, file: Path) -> bytes:
        if self.frozen is None:
            return file.read_bytes()
        if file not in self.frozen:
            self.frozen[file] = file.read_bytes()
        return self.frozen[file]

    def _is_current(self, name: str, file: Path, source: bytes) -> bool:
        loaded = getattr(sys.modules.get(name), "__file__", None)
        library = loaded and Path(loaded) != file and is_installed(loaded)
        if name in sys.stdlib_module_names or library:
            raise InputError(f"{file} has the name of a library's module. Rename it.")
        if name in self._sources:
            return self._sources[name] == (file, source)
        return loaded is None or Path(loaded).resolve() == file


_finder = _Finder()
