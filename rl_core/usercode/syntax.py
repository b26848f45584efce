"""A Python file's imports, and a hash of its syntax tree that ignores formatting and comments."""

import ast
import gc
import hashlib
import re
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import InputError
from .memo import memoized

# They follow from the rest of the tree, or say only how it was spelled.
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}
# In Python 3.11.7, a parse that starts during another raises a SystemError (CPython issue 106905).
# That takes another thread, or a finalizer that a garbage collection runs.
_PARSING = threading.Lock()


class Import(NamedTuple):
    level: int  # the dots before it
    name: str
    whole: bool = False  # `import a.b`, which gives access to all that is in it


class Syntax(NamedTuple):
    hash: str  # the same in every version of Python, whatever the comments and docstrings
    imports: list[Import]


def tree_of(source: bytes) -> ast.Module:
    with _PARSING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, "the file")
        finally:
            if collecting:
                gc.enable()


@memoized
def parse(file: Path) -> Syntax:
    try:
        return parse_source(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}") from error


@lru_cache(maxsize=2048)
def parse_source(source: bytes) -> Syntax:
    tree, imports, tokens = tree_of(source), [], []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports += [Import(0, alias.name, whole=True) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):  # each imported name may be a module itself
            imports.append(Import(node.level, node.module or ""))
            names = (f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)
            imports += [Import(node.level, name, whole=True) for name in names]
    _serialize(tree, tokens)
    if b"__doc__" in source or b"getdoc" in source:  # so a docstring may be data, such as a map
        texts = (node.value for node in _statements(tree) if type(node) is ast.Expr)
        tokens += [ascii(text.value) for text in texts if type(text) is ast.Constant]
    return Syntax(hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:16], imports)


@lru_cache(maxsize=2048)
def modules_in_strings(source: bytes) -> list[str]:
    """Those named as in `entry_point="my.envs:Maze"` or `import_module("my.envs")`."""
    names = []
    for node in ast.walk(tree_of(source)):
        match node:
            case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)*:[\w/-]+", text[:200]):
                names.append(text.partition(":")[0])
            case ast.Call(function, [ast.Constant(str(text)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    names.append(text)
    return names


def file_names_in(source: bytes) -> set[str]:
    """The strings that read like a file's name, but for those under `if __name__ == …`."""
    tree = tree_of(source)
    tree.body = [s for s in tree.body if not _is_test_of(s, "__name__")]
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {t for t in texts if isinstance(t, str) and re.fullmatch(r"[^\n\0]{1,250}\.\w+", t)}


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """The statements below a node that can run."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if not (name == "body" and _is_test_of(node, "TYPE_CHECKING")):
            for statement in getattr(node, name, ()):
                yield statement
                yield from _statements(statement)


def _is_test_of(node: ast.AST, variable: str) -> bool:
    """Whether it is `if variable:` or `if variable == …:`."""
    match node:
        case ast.If(ast.Name(name) | ast.Compare(ast.Name(name), [ast.Eq()])):
            return name == variable
    return False


def _serialize(node: Any, tokens: list[str]) -> None:
    """Unlike `ast.dump`, this leaves out empty fields, which each version of Python adds to."""
    kind = type(node)
    if kind is list:
        tokens.append("[")
        for item in node:
            if not (type(item) is ast.Expr and type(item.value) is ast.Constant):  # a docstring
                _serialize(item, tokens)
        tokens.append("]")
    elif kind is ast.JoinedStr:
        tokens.append("f")
        _serialize(_joined(node.values), tokens)
    elif kind is ast.Constant:
        tokens.append(ascii(node.value))  # repr() depends on the version of Unicode
    elif isinstance(node, ast.AST):
        tokens.append(f"{kind.__name__}(")
        for name in kind._fields:
            value = getattr(node, name, None)
            if name not in _IGNORED_FIELDS and value not in (None, []):
                tokens.append(name)
                _serialize(value, tokens)
        tokens.append(")")
    else:
        tokens.append(ascii(node))


def _joined(values: list[Any]) -> list[Any]:
    """An f-string's parts. Versions of Python cut its plain text in different places."""
    parts: list[Any] = [""]
    for value in values:
        if type(value) is ast.Constant:
            parts[-1] += value.value
        else:
            parts += [value, ""]
    return parts
