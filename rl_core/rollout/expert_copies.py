"""Gives each episode an expert of its own, by running the expert's file again.

Memory can hide anywhere, compiled objects included. So episodes share an expert only if it says
`stateless = True`.
"""

import copy
import gc
import importlib
import importlib.util
import inspect
import itertools
import random
import resource
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Space

from ..base.errors import InputError, StageError
from ..base.machine import usable_memory
from ..base.monitor import warn
from ..envs.generators import GlobalGenerators
from ..usercode.references import is_user_file, load_module, load_reference
from ..usercode.sources import find_sources

SLOW_LOAD_SECONDS = 0.1

Expert = Callable[[Any, np.ndarray | None], Any]  # from an observation and its mask to an action


class Copy(NamedTuple):
    entry: Any  # the function, object or class
    modules: dict[str, ModuleType]  # the user's, which its imports must find
    generators: list[Any]  # the random generators that it holds


class ExpertCopies:
    def __init__(self, reference: str) -> None:
        self.reference, self._loading = reference, GlobalGenerators(())
        with self._seeded():
            entry, self._module = load_reference(reference), load_module(reference)
        if not callable(_acting_part(entry)):
            raise InputError(f"{reference} should be a function from an observation to an action.")
        self._entry, self._takes_mask = entry, _takes_mask(entry)
        self._specs = _own_specs(self._module)
        self.files = [Path(s.origin) for s in self._specs.values() if s.origin and s.has_location]
        self._shared = None
        if getattr(entry, "stateless", False) is True:
            self._shared = Copy(entry, {}, _generators_in([entry, self._module], self._specs))

    def for_episode(self, seed: int) -> Expert:
        entry, modules, generators = self._shared or self._load()
        _seed(generators, seed, 0)
        if inspect.isclass(entry):
            entry = cast(Any, entry())
            generators = list(dict.fromkeys([*generators, *_generators_in([entry], ())]))
            function = entry.act if hasattr(type(entry), "act") else entry
        else:
            function = _acting_part(entry)
        owner = entry.__self__ if inspect.ismethod(entry) else entry
        if callable(reset := getattr(owner, "reset", None)):
            reset()
        calls = itertools.count(1)

        def act(observation: Any, mask: np.ndarray | None) -> Any:
            _seed(generators, seed, next(calls))
            keywords = {"action_mask": mask} if self._takes_mask and mask is not None else {}
            if not modules:
                return function(observation, **keywords)
            with self._importing(modules):  # it may import as it acts
                return function(observation, **keywords)

        return act

    def _load(self) -> Copy:
        name, modules, started = self.reference.rpartition(":")[2], {}, time.process_time()
        if self._specs:
            with self._seeded(), self._importing(modules), warnings.catch_warnings(action="ignore"):
                entry = getattr(importlib.import_module(self._module.__name__), name)
        else:  # a library's module is not ours to run twice
            entry = copy.deepcopy(self._entry)
        if time.process_time() - started > SLOW_LOAD_SECONDS:
            gc.collect()  # modules hold cycles, so earlier episodes' copies are still there
            advice = (
                f"{self.reference} is loaded again for each episode, which {{}}. If it keeps no "
                f"memory between calls, write `{name}.stateless = True` in its file."
            )
            if _peak_bytes() > 0.8 * usable_memory():
                raise StageError(advice.format("fills this machine's memory"))
            warn(advice.format("is slow"), repeat=False)
        return Copy(entry, modules, _generators_in([entry, *modules.values()], self._specs))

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
        return copy.copy(self._specs.get(name))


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


def _takes_mask(entry: Any) -> bool:
    function = _acting_part(entry)
    if inspect.isclass(entry):
        function = getattr(entry, "act", None) or getattr(entry, "forward", entry.__call__)
    try:
        return "action_mask" in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # compiled, and without a signature
        return False


def _generators_in(roots: Sequence[Any], own_modules: Collection[str]) -> list[Any]:
    """The random generators that can be reached, short of other modules and their classes."""
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    found, pending, seen = [], list(roots), set()
    for item in pending:
        if id(item) in seen or _is_foreign(item, own_modules):
            continue
        seen.add(id(item))
        if isinstance(item, kinds):
            found.append(item)
        else:  # a space makes its generator on first use
            pending += [item.np_random] if isinstance(item, Space) else []
            pending += gc.get_referents(item)
    return found


def _is_foreign(item: Any, own_modules: Collection[str]) -> bool:
    if isinstance(item, ModuleType):
        return item.__name__ not in own_modules
    if isinstance(item, type):
        return item.__module__ not in own_modules
    if type(item) is dict and "__spec__" in item:  # a module's globals
        return item.get("__name__") not in own_modules
    return isinstance(item, str | bytes | int | float | ModuleSpec)


def _seed(generators: Sequence[Any], episode_seed: int, call: int) -> None:
    """Otherwise every copy would draw the same numbers, or numbers that never repeat."""
    if not generators:
        return
    seeds = np.random.SeedSequence([episode_seed, call]).generate_state(len(generators)).tolist()
    for generator, seed in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            getattr(generator, "manual_seed", generator.seed)(seed)


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
