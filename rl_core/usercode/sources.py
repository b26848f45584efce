"""Find the source files that a reference runs, without running them. Imports no torch.

A reference is `.experts.dqn:DQN` (ours), `my_env.py:MyEnv` or `package.module:name`.
"""

import ast
import hashlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from ..base.errors import InputError

PROJECT = Path(__file__).resolve().parents[2]
LAYERS = ("flows", "tasks", "artifacts", "rl_core")
REGISTRY = "rl_core.algorithms"  # only names: a stage is keyed by those that it uses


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
        files: dict[str, Path] = {}
        for module, file in self.modules.items():
            name = file.relative_to(module.root).as_posix()
            if not module.ours and files.setdefault(name, file) != file:
                raise InputError(f"{files[name]} and {file} have one module name. Rename one.")
        return files

    def hashes(self, ours: bool = True) -> dict[str, str]:
        files = {f"demoflow.{m.name}": file for m, file in self.modules.items() if m.ours and ours}
        files.pop(f"demoflow.{REGISTRY}", None)
        return {name: _parse(file)[0] for name, file in (files | self.of_user()).items()}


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
        if module.ours and file.name == "__init__.py" and "." not in module.name:
            continue
        sources.modules[module] = file
        imports = _parse(file)[1]
        package = module.name.split(".")[: None if file.name == "__init__.py" else -1]
        for name in () if module.ours else _named_in_strings(file.read_bytes()):
            if Module(module.root, name).file:
                pending.append(Module(module.root, name))
        for level, name in imports:
            if level:  # our layers sit side by side, one level below `demoflow`
                parents = package[: len(package) - level + 1]
                pending.append(Module(module.root, ".".join([*parents, name]).strip(".")))
            elif not module.ours:
                if home := _public_homes().get(name):
                    pending.append(home)
                elif found := _find(name, module.root) or _find(name, base.resolve()):
                    pending.append(found)
                elif (top := name.partition(".")[0]) not in sys.stdlib_module_names:
                    sources.libraries.add(top)
    return sources


@cache
def _public_homes() -> dict[str, Module]:
    """The module behind each name that `demoflow.rl_core` exports."""
    imports = _parse(PROJECT / "rl_core" / "__init__.py")[1]
    places = (name.rpartition(".") for level, name in imports if level)
    return {
        f"demoflow.rl_core.{name}": Module(PROJECT, f"rl_core.{home}") for home, _, name in places
    }


def _find(name: str, root: Path) -> Module | None:
    """Beside the importer, in demoflow, or in a project on the path that is not installed."""
    top = name.partition(".")[0]
    if top == "demoflow":
        return Module(PROJECT, name.removeprefix("demoflow").lstrip("."))
    if top in sys.stdlib_module_names or not top.isidentifier():
        return None
    if Module(root, top).file or Module(root, name).file:
        return Module(root, name)
    # Not from sys.modules, which may hold another experiment's module of this name.
    finders = (finder for finder in sys.meta_path if not hasattr(finder, "serves_user_code"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).resolve()
    return None if is_installed(place) else Module(place.parent, name)


def is_installed(place: Path) -> bool:
    in_library = {"site-packages", "dist-packages"} & set(place.parts)
    return bool(in_library) or place.is_relative_to(sysconfig.get_path("stdlib"))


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


@lru_cache(maxsize=2048)
def _named_in_strings(source: bytes) -> list[str]:
    """Modules named as in `entry_point="my.envs:Maze"` or `import_module("my.envs")`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)*:[\w/-]+", text[:200]):
                names.append(text.partition(":")[0])
            case ast.Call(function, [ast.Constant(str(text)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    names.append(text)
    return names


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
