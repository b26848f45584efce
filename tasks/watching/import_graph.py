"""Which libraries a stage's own code reaches, directly or through one another.

A worker imports a library once and keeps it for later stages, so `sys.modules` cannot tell. This
notes every import statement, also those that find their module loaded.
"""

import builtins
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from .call_stack import module_of, owner_of

# Keyed by their versions, with all that they import.
KEYED = {"demoflow", "torch", "numpy", *sys.stdlib_module_names}
# What these import by name is the stage's env, encoder or learner.
LOADERS = {"gymnasium.envs.registration", "demoflow.rl_core.usercode.references"}


class ImportGraph:
    def __init__(self, found: Callable[[str], None]) -> None:
        """`found` is told the top-level name of each module that is reached."""
        self._found = found
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._reached: set[str] = set()

    def install(self) -> None:
        statement, by_name = builtins.__import__, importlib.import_module

        def __import__(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            module = statement(name, globals, locals, fromlist, level)
            if not level and name.partition(".")[0] not in KEYED:
                self._note(sys._getframe().f_back, name)
            return module

        def import_module(name: str, package: str | None = None) -> ModuleType:
            module = by_name(name, package)
            if name.partition(".")[0] not in ("", *KEYED):
                self._note(sys._getframe().f_back, name)
            return module

        builtins.__import__, importlib.import_module = __import__, import_module

    def begin(self, libraries: Iterable[str]) -> None:
        """For a new stage, which reaches these in any case."""
        self._reached = set()
        for name in libraries:
            self._reach(name)

    def _reach(self, node: str) -> None:
        if node not in self._reached and node not in KEYED:
            self._reached.add(node)
            self._found(node.partition(".")[0])
            for other in list(self._imports[node]):
                self._reach(other)

    def _note(self, frame: FrameType | None, name: str) -> None:
        # A compiled module's imports are made under Python's own import machinery.
        while frame and frame.f_code.co_filename.startswith(("<frozen", __file__)):
            frame = frame.f_back
        if frame is None:
            return
        module = module_of(frame)
        importer = _node(module)
        if module in LOADERS or owner_of(frame.f_code.co_filename) == "user":
            self._reach(_node(name))
        elif importer == "gymnasium":  # it imports OpenCV, JAX and more for single wrappers
            if frame.f_code.co_name != "<module>":  # and this one is in use
                self._reach(_node(name))
        else:
            self._imports[importer].add(_node(name))
            if importer in self._reached:
                self._reach(_node(name))


def _node(module: str) -> str:
    """A library, or one family of Gymnasium's envs, as each has its own simulator."""
    return ".".join(module.split(".")[: 3 if module.startswith("gymnasium.envs.") else 1])
