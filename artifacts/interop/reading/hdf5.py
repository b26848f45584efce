"""Open the members of an HDF5 file, refusing those whose data is absent or lies elsewhere."""

import itertools
import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....rl_core.base.episode import tree_leaves
from ....rl_core.base.errors import DamagedError
from ...datasets.stream import Stream, Values
from .arrays import load, stream
from .limits import MAX_DEPTH, MAX_PARTS, check_limit
from .source import Request


def open_file(path: Path, request: Request) -> h5py.File:
    return request.files.enter_context(h5py.File(path, "r"))


def member(group: h5py.Group, name: str) -> Any:
    """A group or a dataset."""
    link = group.get(name, getlink=True)
    if not isinstance(link, h5py.HardLink):
        what = "missing" if link is None else "a link, which could lead to another file"
        raise DamagedError(f"{group.name}/{name} is {what}.".lstrip("/"))
    return group[name]


def tree(node: Any, depth: int = 0) -> Any:
    """A group as nested dicts of its datasets. An empty group stays a group."""
    if not isinstance(node, h5py.Group) or not len(node):
        return node
    # Groups may hold themselves, or each other many times over.
    check_limit(str(node.name), depth, MAX_DEPTH, "levels")
    members = {name: tree(member(node, name), depth + 1) for name in map(str, node)}
    check_limit(str(node.name), len(list(tree_leaves(members))), 3 * MAX_PARTS, "arrays")
    return members


def is_numeric(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf"


def arrays_in(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Those of numbers, at any depth, by their paths."""
    found = {"/".join(map(str, path)): node for path, node in tree_leaves(tree(group))}
    return {name: node for name, node in found.items() if is_numeric(node) and node.shape}


def array(group: h5py.Group, name: str) -> Stream:
    if not is_numeric(dataset := member(group, name)):
        raise DamagedError(f"{dataset.name} is not an array of numbers.".lstrip("/"))
    return rows(dataset)


def rows(dataset: h5py.Dataset) -> Stream:
    array = stream(str(dataset.name).lstrip("/"), dataset, dataset.chunks)
    check_stored(dataset)
    return array


def values(dataset: h5py.Dataset, last: np.ndarray | None = None) -> Values:
    """Images as a stream, and the rest at once. `last` is a row to add."""
    stored, more = rows(dataset), [] if last is None else [last[None]]
    shape = (len(dataset) + len(more), *dataset.shape[1:])
    array = Stream(shape, dataset.dtype, lambda: itertools.chain(stored.blocks(), more))
    return array if dataset.ndim >= 4 else load(str(dataset.name), array)


def check_stored(dataset: h5py.Dataset) -> h5py.Dataset:
    name = str(dataset.name).lstrip("/")
    if dataset.is_virtual or dataset.external:
        raise DamagedError(f"{name} keeps its data in another file.")
    # HDF5 reads what was never written as zeros.
    if dataset.chunks:
        sizes = zip(dataset.shape, dataset.chunks, strict=True)
        written = dataset.id.get_num_chunks() >= math.prod(math.ceil(n / c) for n, c in sizes)
    else:
        written = dataset.id.get_storage_size() > 0 or not dataset.size
    if not written:
        raise DamagedError(f"{name} was not written to its end.")
    return dataset
