"""Gives each episode its own state of the global random generators, for code that draws from them.

So `np.random.rand()` in a user's env or expert depends on the episode's seed, and on nothing that
is played before or beside it.
"""

import random
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

T = TypeVar("T")

NUMPY: Any = np.random  # its stubs leave out the two functions that swap its generator


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class GlobalGenerators:
    """Use `seed` and `call` within a `with` block, which gives the caller's states back."""

    def __init__(self, files: Iterable[Path], stream: int = 0) -> None:
        # NumPy's is swapped whole, which is free. The others are copied, at some microseconds a
        # call, so that is done only for code whose files import them, or that has no files.
        text = b"\n".join(file.read_bytes() for file in files) or b"import random, torch"
        self._generators = [
            _Generator(NUMPY.get_bit_generator, NUMPY.set_bit_generator, np.random.seed)
        ]
        if re.search(rb"\bimport .*\brandom\b|\bfrom random ", text):
            self._generators.append(_Generator(random.getstate, random.setstate, random.seed))
        if re.search(rb"\b(import|from) .*\btorch\b", text) and "torch" in sys.modules:
            torch = sys.modules["torch"].default_generator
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
