"""Gives each episode an expert of its own, as it is when its file has just been run.

Most experts keep no memory, and some load a large model. So one copy serves all episodes until a
call changes it. From then on, the file is run anew for each.
"""

import copy
import importlib
import importlib.util
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from ..base.errors import InputError, StageError
from ..base.monitor import warn
from ..base.policy import Envs
from ..envs.generators import GlobalGenerators
from ..usercode.references import is_user_file, load_module, load_reference
from ..usercode.sources import find_sources
from .memory import Variables, Watch

SLOW_COPY_SECONDS = 0.1

_changed_modules: WeakSet[ModuleType] = WeakSet()  # as imported, and no longer as they were then


@dataclass
class Actor:
    """One episode's expert."""

    function: Callable[..., Any]
    variables: Variables
    modules: dict[str, ModuleType]
    shared: bool  # with other episodes


class ExpertCopies:
    def __init__(self, reference: str) -> None:
        self.reference, self._loading = reference, GlobalGenerators(())
        with self._seeded():
            self._entry, self._module = load_reference(reference), load_module(reference)
        if not callable(_acting_part(self._entry)):
            raise InputError(f"{reference} should be a function from an observation to an action.")
        self._takes_mask = _takes_mask(self._entry)  # first, as it fills in `__annotations__`
        self._specs = _own_specs(self._module)
        self.files = [Path(s.origin) for s in self._specs.values() if s.origin and s.has_location]
        self._code = cache(lambda name: self._specs[name].loader.get_code(name))  # type: ignore[union-attr]
        self._modules = {name: sys.modules[name] for name in self._specs if name in sys.modules}
        self._variables = Variables([self._entry, *self._modules.values()], self._specs)
        self._actors: dict[int, Actor] = {}
        self._calls: dict[int, int] = {}  # in each env's episode
        self._trusted = getattr(self._entry, "stateless", False) is True
        # A module that is imported only within a function cannot be watched until it is too late.
        self._imports_late = len(self._modules) < len(self._specs)
        has_reset = not inspect.isclass(self._entry) and _reset_of(self._entry)
        unfit = has_reset or self._variables.has_iterator or self._imports_late or not self._specs
        self._shares = self._trusted or not (unfit or self._module in _changed_modules)
        self._watch = Watch(self._variables) if self._shares and not self._trusted else None

    def forget(self, envs: Envs) -> None:
        for env in list(self._calls) if envs is None else envs:
            self._actors.pop(env, None)
            self._calls.pop(env, None)

    def act(self, env: int, seed: int | None, observation: Any, mask: Any) -> Any:
        self._calls[env] = calls = self._calls.get(env, 0) + 1
        actor = self._actors.get(env) or self._begin(env, seed)
        if seed is not None and actor.variables.generators:
            actor.variables.seed([seed, calls])
        keywords = {"action_mask": mask} if self._takes_mask and mask is not None else {}
        late = self._imports_late and not actor.shared
        with self._importing(actor.modules) if late else nullcontext():
            action = actor.function(observation, **keywords)
        self._look_for_change(env)
        return action

    def _begin(self, env: int, seed: int | None) -> Actor:
        entry, modules = (self._entry, self._modules) if self._shares else self._run_anew()
        variables = self._variables
        if not self._shares:
            variables = Variables([entry, *modules.values()], self._specs)
        if seed is not None and variables.generators:
            variables.seed([seed, 0])
        function: Any
        if inspect.isclass(entry):
            entry, generators = entry(), variables.generators
            variables = Variables([entry], ())
            variables.generators = generators + [
                found for found in variables.generators if found not in generators
            ]
            function = getattr(entry, "act") if hasattr(type(entry), "act") else entry  # noqa: B009
        else:
            function = _acting_part(entry)
        if reset := _reset_of(entry):
            reset()
        self._actors[env] = Actor(function, variables, modules, self._shares)
        return self._actors[env]

    def _look_for_change(self, env: int) -> None:
        """The episode that changes the shared copy keeps it. To the others, it was as new."""
        if not (self._watch and (when := self._watch.changed())):
            return
        others = [a for e, a in self._actors.items() if e != env]
        self._watch, self._shares, self._actors = None, False, {env: self._actors[env]}
        _changed_modules.add(self._module)
        if when == "lately" or (others and inspect.isclass(self._entry)):
            raise StageError(
                f"{self.reference} changed a variable that its episodes share. Make it a class, "
                "and keep all of its memory in attributes that `__init__` sets."
            )

    def _run_anew(self) -> tuple[Any, dict[str, ModuleType]]:
        if not self._specs:  # a library's module is not ours to run twice
            return copy.deepcopy(self._entry), {}
        modules, started = {}, time.process_time()
        with self._seeded(), self._importing(modules), warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(self._module.__name__)
        if time.process_time() - started > SLOW_COPY_SECONDS:
            warn(
                f"{self.reference} changes its variables as it acts, so its file is run anew for "
                "each episode, which is slow. If its actions do not depend on earlier calls, set "
                f"`{self.reference.rpartition(':')[2]}.stateless = True` in that file.",
                repeat=False,
            )
        return getattr(module, self.reference.rpartition(":")[2]), modules

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """What the file draws as it runs, such as weights, is the same in every copy."""
        with self._loading:
            self._loading.seed(0, 0)
            yield

    @contextmanager
    def _importing(self, modules: dict[str, ModuleType]) -> Iterator[None]:
        """The expert's own imports find these copies, and add to them."""
        outer = {name: sys.modules.pop(name) for name in self._specs if name in sys.modules}
        sys.modules.update(modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            modules.update({n: sys.modules.pop(n) for n in self._specs if n in sys.modules})
            sys.modules.update(outer)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Python's finder protocol."""
        spec = copy.copy(self._specs.get(name))
        if spec and spec.has_location:
            spec.loader = _Loader(self._code(name))  # type: ignore[assignment]
        return spec


@dataclass
class _Loader:
    code: Any

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self.code, vars(module))


def _own_specs(module: ModuleType) -> dict[str, ModuleSpec]:
    """The module, and those beside it that it imports, with their packages."""
    file = module.__file__ or ""
    if not is_user_file(file):
        return {}
    root = Path(file).parents[module.__name__.count(".") + hasattr(module, "__path__")]
    found = find_sources([f"{module.__name__}:"], root).modules
    names = [m.name.split(".") for m in found if m.root == root.resolve() and not m.ours]
    packages = {".".join(parts[: i + 1]) for parts in names for i in range(len(parts))}
    return {name: spec for name in sorted(packages) if (spec := importlib.util.find_spec(name))}


def _acting_part(entry: Any) -> Any:
    return entry if callable(entry) else getattr(entry, "act", None)


def _reset_of(entry: Any) -> Callable[[], Any] | None:
    """Its own, or for a bound method its object's."""
    reset = getattr(entry.__self__ if inspect.ismethod(entry) else entry, "reset", None)
    return reset if callable(reset) else None


def _takes_mask(entry: Any) -> bool:
    function = _acting_part(entry)
    if inspect.isclass(entry):
        function = getattr(entry, "act", None) or getattr(entry, "forward", entry.__call__)
    try:
        return "action_mask" in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # compiled, and without a signature
        return False
