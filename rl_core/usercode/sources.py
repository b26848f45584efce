"""Find the source files that a reference runs, without running them. Imports no torch.

A reference is `.experts.dqn:DQN` (ours), `my_env.py:MyEnv` or `package.module:name`.
"""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from ..base.errors import InputError
from .libraries import is_installed, place_of
from .memo import memoized, memoized_lookups
from .syntax import modules_in_strings, parse, tree_of

IMPORTED_FROM = Path(__file__).parents[2]  # as frames and modules name it, through any links
PROJECT = Path(__file__).resolve().parents[2]
LAYERS = ("flows", "tasks", "artifacts", "rl_core")
# These cannot change a result, so neither they nor what they import are in any key. The registry
# holds only names, and a stage is keyed by those that it uses.
UNKEYED = (
    "rl_core.algorithms",
    "tasks.stage",
    "tasks.watching.stage_setup",
    "tasks.watching.hooks",
)
_OUR_FOLDERS = tuple(
    f"{root / layer}{os.sep}" for root in (IMPORTED_FROM, PROJECT) for layer in LAYERS
)


@dataclass(frozen=True)
class Module:
    root: Path  # the folder that its name is counted from
    name: str

    @cached_property
    def file(self) -> Path | None:
        if not self.name:
            return None
        stem = os.path.join(self.root, *self.name.split("."))
        files = (f"{stem}/__init__.py", f"{stem}.py")
        return next((Path(file) for file in files if os.path.isfile(file)), None)

    @cached_property
    def ours(self) -> bool:
        return self.root == PROJECT and self.name.split(".")[0] in LAYERS


@dataclass
class Sources:
    modules: dict[Module, Path] = field(default_factory=dict)
    # Libraries, by their top-level names.
    named: set[str] = field(default_factory=set)  # by a reference
    imported: set[str] = field(default_factory=set)  # by the user's code

    @property
    def libraries(self) -> set[str]:
        return self.named | self.imported

    def of_user(self) -> dict[str, Path]:
        """By their paths from their roots."""
        files: dict[str, Path] = {}
        for module, file in self.modules.items():
            if module.ours:
                continue
            name = file.relative_to(module.root).as_posix()
            if files.setdefault(name, file) != file:
                raise InputError(f"{files[name]} and {file} have one module name. Rename one.")
        return files

    def outside(self) -> list[str]:
        """References to all but the user's own modules."""
        ours = (f"..{module.name}:" for module in self.modules if module.ours)
        return sorted({*ours, *(f"{name}:" for name in self.libraries)})

    def hashes(self) -> dict[str, str]:
        files = {f"demoflow.{m.name}": file for m, file in self.modules.items() if m.ours}
        return {name: parse(file).hash for name, file in (files | self.of_user()).items()}


def is_reference(text: str) -> bool:
    return ":" in text.removeprefix("models:/")


@memoized
def locate(reference: str, base: Path) -> Module | None:
    """The reference's module, or None if that is an installed library's."""
    target = reference.rpartition(":")[0]
    if target.endswith(".py"):
        file = (base / Path(target).expanduser()).resolve()
        if not file.is_file():
            raise InputError(f"{file} does not exist.")
        if "." in file.stem:
            raise InputError(f"{file.name} cannot be imported, as its name has a second dot.")
        root, names = file.parent, [file.stem]
        while (root / "__init__.py").is_file() and root != base.resolve():  # part of a package
            root, names = root.parent, [root.name, *names]
        return Module(root, ".".join(names))
    if target.startswith("."):
        return Module(PROJECT, importlib.util.resolve_name(target, "demoflow.rl_core")[9:])
    return _find(target, base.resolve())


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_FOLDERS)


def find_sources(references: list[str], base: Path, ours: bool = True) -> Sources:
    """The references' modules, and what they import other than installed libraries.

    Without `ours`, only the user's.
    """
    with memoized_lookups():
        return _follow(tuple(references), base, ours)


@memoized
def _follow(references: tuple[str, ...], base: Path, ours: bool) -> Sources:
    sources, pending, seen = Sources(), [], set[Module]()
    for reference in references:
        if module := locate(reference, base):
            pending.append(module)
        else:
            sources.named.add(reference.partition(":")[0].partition(".")[0])
    while pending:
        if (module := pending.pop()) in seen:
            continue
        seen.add(module)
        if module.ours:
            if ours and module.name not in (*LAYERS, *UNKEYED) and (file := module.file):
                sources.modules[module] = file
                pending += _our_imports(module, file, parse(file).hash)
            continue
        if "." in module.name:  # importing it runs its packages too
            pending.append(Module(module.root, module.name.rpartition(".")[0]))
        if file := module.file:
            sources.modules[module] = file
            pending += _relative_imports(module, file)
            modules, libraries = _absolute_imports(module, file, base)
            pending += modules
            sources.imported |= libraries
    return sources


@cache
def _our_imports(module: Module, file: Path, version: str) -> list[Module]:
    return [other for other in _relative_imports(module, file) if other.file]


def _relative_imports(module: Module, file: Path) -> Iterator[Module]:
    package = module.name.split(".")[: None if file.name == "__init__.py" else -1]
    for level, name, _ in parse(file).imports:
        if level:  # our layers sit side by side, one level below `demoflow`
            parents = package[: len(package) - level + 1]
            yield Module(module.root, ".".join([*parents, name]).strip("."))


@memoized
def _absolute_imports(module: Module, file: Path, base: Path) -> tuple[list[Module], set[str]]:
    """Those of a module of the user's: other modules, and libraries."""
    named = (Module(module.root, name) for name in modules_in_strings(file.read_bytes()))
    modules, libraries, base = [other for other in named if other.file], set[str](), base.resolve()
    for level, name, whole in parse(file).imports:
        top = name.partition(".")[0]
        if level or top in sys.stdlib_module_names:
            continue
        if top == "demoflow":  # a layer's `__init__` imports what it exports only on first use
            taken = name.removesuffix(".*")
            for export, home in _exports().items():
                if export == name or (whole and export.rpartition(".")[0] == taken):
                    modules.append(home)
        if found := _find(name, module.root) or _find(name, base):
            modules.append(found)
        else:
            libraries.add(top)
    return modules, libraries


@cache
def _exports() -> dict[str, Module]:
    """The module behind each name that `demoflow.rl_core` and `demoflow.artifacts` export."""
    return {
        f"demoflow.{layer}.{alias.name}": Module(PROJECT, f"{layer}.{node.module or alias.name}")
        for layer in ("rl_core", "artifacts")
        for node in ast.walk(tree_of((PROJECT / layer / "__init__.py").read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names
    }


@memoized
def _find(name: str, root: Path) -> Module | None:
    """Beside the importer, in demoflow, or in a project on the path that is not installed."""
    top = name.partition(".")[0]
    if top == "demoflow":
        return Module(PROJECT, name.removeprefix("demoflow").lstrip("."))
    if top in sys.stdlib_module_names or not top.isidentifier():
        return None
    if Module(root, top).file or Module(root, name).file:
        return Module(root, name)
    project = _project_with(top)
    return Module(project, name) if project else None


@memoized
def _project_with(top: str) -> Path | None:
    place = place_of(top)
    return None if place is None or is_installed(place) else place.parent
