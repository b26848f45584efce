"""Notices when the user's code changes its own variables: globals, closures, attributes, arrays."""

import gc
import io
import logging
import operator
import random
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

# These cannot change, or change without any effect on an action.
INERT = (
    *(str, bytes, int, float, complex, type(None), np.generic, np.ufunc, CodeType, re.Pattern),
    *(PurePath, io.IOBase, logging.Logger, ModuleSpec, SourceFileLoader),
)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SMALL = 2_000  # references, or 64-byte blocks, that can be compared after every call


class Variables:
    """All that can be reached from `roots`, short of other modules than `own` and their classes."""

    def __init__(self, roots: Sequence[Any], own: Collection[str]) -> None:
        torch = sys.modules.get("torch")
        self.generators: list[Any] = []
        self.holders: list[Any] = []
        self.has_iterator = False  # whose position cannot be seen
        pending, seen = list(roots), set()
        for item in pending:
            if isinstance(item, INERT) or id(item) in seen or _is_foreign(item, own):
                continue
            seen.add(id(item))
            if isinstance(item, GENERATORS) or (torch and isinstance(item, torch.Generator)):
                self.generators.append(item)
                continue
            if isinstance(item, Space):
                pending.append(item.np_random)  # made on first use
            self.has_iterator |= isinstance(item, Iterator)
            self.holders.append(item)
            if not (torch and isinstance(item, torch.Tensor)):
                pending += gc.get_referents(item)

    def seed(self, seed: Sequence[int]) -> None:
        """The generators that the code holds."""
        seeds = np.random.SeedSequence(seed).generate_state(len(self.generators)).tolist()
        for generator, own in zip(self.generators, seeds, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                getattr(generator, "manual_seed", generator.seed)(own)


class Watch:
    """Compares variables with what they were. Large ones take long, so they are compared less."""

    def __init__(self, variables: Variables) -> None:
        small, large, size = [], [], 0
        for own_size, holder in sorted(((_size(h), h) for h in variables.holders), key=_first):
            size += own_size
            (small if size <= SMALL else large).append(holder)
        self._small, self._large = _Snapshot(small), _Snapshot(large) if large else None
        self._calls, self._period = 0, size // 500

    def changed(self) -> str | None:
        """To be asked after every call. "now" if that call made a change, or else "lately"."""
        self._calls += 1
        if self._small.changed():
            return "now"
        early = self._calls <= 10
        if self._large and (early or self._calls % self._period == 0) and self._large.changed():
            return "now" if early else "lately"
        return None


class _Snapshot:
    def __init__(self, holders: list[Any]) -> None:
        self.holders, self.contents = holders, gc.get_referents(*holders)
        self.buffers = [(read, h, read(h)) for h in holders if (read := _reader(h))]

    def changed(self) -> bool:
        now = gc.get_referents(*self.holders)
        return (
            len(now) != len(self.contents)
            or not all(map(operator.is_, now, self.contents))
            or any(read(holder) != before for read, holder, before in self.buffers)
        )


_first = operator.itemgetter(0)


def _is_foreign(item: Any, own: Collection[str]) -> bool:
    if isinstance(item, ModuleType):
        return item.__name__ not in own
    if isinstance(item, type):
        return item.__module__ not in own
    is_namespace = type(item) is dict and "__spec__" in item
    return (is_namespace and item.get("__name__") not in own) or type(item).__module__ == "_abc"


def _reader(holder: Any) -> Callable[[Any], int] | None:
    """For what holds raw numbers: a function whose value changes when they do."""
    if isinstance(holder, bytearray) or (isinstance(holder, np.ndarray) and holder.flags.writeable):
        return lambda array: zlib.crc32(np.ascontiguousarray(array).data)
    torch = sys.modules.get("torch")
    if torch and isinstance(holder, torch.Tensor) and not torch.is_inference(holder):
        return lambda tensor: tensor._version
    return None


def _size(holder: Any) -> int:
    if isinstance(holder, np.ndarray):
        return 20 + holder.nbytes // 64 * holder.flags.writeable
    return len(gc.get_referents(holder))
