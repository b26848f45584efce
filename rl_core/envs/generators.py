"""Gives each episode its own state of the global random generators, for code that draws from them.

So `np.random.rand()` in a user's env or expert depends on the episode's seed, and on nothing that
runs before or beside it.
"""

import importlib
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ..usercode.syntax import parse

T = TypeVar("T")

NUMPY: Any = np.random  # its stubs leave out the two functions that swap its generator


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class GlobalGenerators:
    """Use `seed` and `call` within a `with` block, which gives the caller's states back."""

    def __init__(self, files: Sequence[Path], stream: int = 0) -> None:
        # NumPy's is swapped whole, which is free. The others are copied, at up to 13 µs a call, so
        # only for code that imports them. A library's code has no `files`, and may use any.
        imports = {each.name.partition(".")[0] for file in files for each in parse(file).imports}
        self._generators = [
            _Generator(NUMPY.get_bit_generator, NUMPY.set_bit_generator, np.random.seed)
        ]
        if "random" in imports or not files:
            self._generators.append(_Generator(random.getstate, random.setstate, random.seed))
        if "torch" in (imports if files else sys.modules):
            torch = importlib.import_module("torch").default_generator
            self._generators.append(_Generator(torch.get_state, torch.set_state, torch.manual_seed))
        self._stream = stream  # keeps an expert's draws apart from the env's, with the same seed
        self._states: dict[int, list[Any]] = {}

    def __enter__(self) -> Self:
        self._outer = self._get()
        return self

    def __exit__(self, *_: object) -> None:
        self._set(self._outer)

    def seed(self, env: int, seed: int) -> None:
        NUMPY.set_bit_generator(
            self._states[env][0] if env in self._states else np.random.MT19937(0)
        )
        for generator in self._generators:
            generator.seed((seed + self._stream * 0x9E3779B1) % 2**32)
        self._states[env] = self._get()

    def call(self, env: int, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        self._set(self._states[env])
        result = function(*arguments, **keywords)
        if len(self._generators) > 1:
            self._states[env] = self._get()
        return result

    def _get(self) -> list[Any]:
        return [generator.get() for generator in self._generators]

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set(state)
