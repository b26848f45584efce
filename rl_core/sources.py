"""Find the source files that a reference runs, without running them. Imports no torch.

A reference is `.dqn:DQN` (ours), `my_env.py:MyEnv` or `package.module:name`.
"""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from .errors import InputError

PROJECT = Path(__file__).resolve().parent.parent
LAYERS = ("flows", "tasks", "artifacts", "rl_core")


@dataclass(frozen=True)
class Module:
    root: Path  # the folder that its name is counted from
    name: str

    @property
    def file(self) -> Path | None:
        if not self.name:
            return None
        stem = self.root.joinpath(*self.name.split("."))
        files = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
        return next((file for file in files if file.is_file()), None)

    @property
    def ours(self) -> bool:
        return self.root == PROJECT and self.name.split(".")[0] in LAYERS


@dataclass
class Sources:
    modules: dict[Module, Path] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)  # top-level names that the user's code imports

    def of_user(self) -> dict[str, Path]:
        """By their paths from their roots."""
        return {
            file.relative_to(module.root).as_posix(): file
            for module, file in self.modules.items()
            if not module.ours
        }

    def hashes(self) -> dict[str, str]:
        ours = {f"demoflow.{m.name}": file for m, file in self.modules.items() if m.ours}
        return {name: _parse(file)[0] for name, file in (ours | self.of_user()).items()}


def is_reference(text: str) -> bool:
    return ":" in text and not text.startswith("models:/")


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


def find_sources(references: list[str], base: Path) -> Sources:
    """The references' modules, and what they import other than installed libraries."""
    sources, pending = Sources(), []
    for reference in references:
        if module := locate(reference, base):
            pending.append(module)
        else:
            sources.libraries.add(reference.partition(":")[0].partition(".")[0])
    while pending:
        module = pending.pop()
        if not module.ours and "." in module.name:  # importing it runs its packages too
            pending.append(Module(module.root, module.name.rpartition(".")[0]))
        if module in sources.modules or (file := module.file) is None:
            continue
        if module.ours and file.name == "__init__.py":
            continue
        sources.modules[module] = file
        package = module.name.split(".")[: None if file.name == "__init__.py" else -1]
        for level, name in _parse(file)[1]:
            if level:  # our layers sit side by side, one level below `demoflow`
                parents = package[: len(package) - level + 1]
                pending.append(Module(module.root, ".".join([*parents, name]).strip(".")))
            elif not module.ours:
                if found := _find(name, module.root) or _find(name, base.resolve()):
                    pending.append(found)
                elif (top := name.partition(".")[0]) not in sys.stdlib_module_names:
                    sources.libraries.add(top)
    return sources


def _find(name: str, root: Path) -> Module | None:
    """Beside the importer, in demoflow, or in a project on the path that is not installed."""
    top = name.partition(".")[0]
    if top == "demoflow":
        return Module(PROJECT, name.removeprefix("demoflow").lstrip("."))
    if top in sys.stdlib_module_names or not top.isidentifier():
        return None
    if Module(root, top).file or Module(root, name).file:
        return Module(root, name)
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return None
    place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).resolve()
    installed = {"site-packages", "dist-packages"} & set(place.parts)
    if installed or place.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    return Module(place.parent, name)


def _parse(file: Path) -> tuple[str, list[tuple[int, str]]]:
    try:
        return _parse_source(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}") from error


@lru_cache(maxsize=2048)
def _parse_source(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """A hash of the syntax, without comments and docstrings; and the imports, with their levels."""
    tree, imports = ast.parse(source, "the file"), []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):  # each imported name may be a module itself
            names = [node.module or ""]
            names += [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            imports += [(node.level, name) for name in names]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:16], imports


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Walks the statements below a node, dropping those that are a bare string."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if isinstance(block := getattr(node, name, None), list):
            block[:] = [
                s
                for s in block
                if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))
            ]
            for statement in block:
                yield statement
                yield from _statements(statement)
