"""Open the members of an HDF5 file, refusing those whose data is absent or lies elsewhere."""

import itertools
import math
from pathlib import Path

import h5py
import numpy as np

from ....rl_core.base.errors import DamagedError
from ...datasets.stream import Stream, Values
from .arrays import blocks
from .limits import MAX_DEPTH, MAX_EPISODE_BYTES, check_limit, check_shape
from .source import Request


def open_file(path: Path, request: Request) -> h5py.File:
    return request.files.enter_context(h5py.File(path, "r"))


def member(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset:
    link = group.get(name, getlink=True)
    if not isinstance(link, h5py.HardLink):
        what = "missing" if link is None else "a link, which could lead to another file"
        raise DamagedError(f"{_full_name(group, name)} is {what}.")
    found = group[name]
    if not isinstance(found, h5py.Group | h5py.Dataset):
        raise DamagedError(f"{_full_name(group, name)} is not data.")
    return found


def group(parent: h5py.Group, name: str) -> h5py.Group:
    if not isinstance(found := member(parent, name), h5py.Group):
        raise DamagedError(f"{_full_name(parent, name)} is not a group.")
    return found


def arrays_in(parent: h5py.Group, depth: int = 0) -> dict[str, h5py.Dataset]:
    """Those of numbers, at any depth, by their paths."""
    check_limit(str(parent.name), depth, MAX_DEPTH, "levels")
    found = {}
    for name in map(str, parent):
        if isinstance(part := member(parent, name), h5py.Group):
            found |= {f"{name}/{key}": inner for key, inner in arrays_in(part, depth + 1).items()}
        elif part.shape and part.dtype.kind in "biuf":
            found[name] = part
    return found


def rows_of(dataset: h5py.Dataset, last: np.ndarray | None = None) -> Values:
    """Images as a stream, and the rest at once. `last` is a row to add."""
    checked(dataset)
    more = [] if last is None else [last[None]]
    if dataset.ndim < 4:
        check_limit(str(dataset.name), dataset.nbytes, MAX_EPISODE_BYTES, "bytes")
        return np.concatenate([dataset[()], *more])
    shape = (len(dataset) + len(more), *dataset.shape[1:])
    return Stream(shape, dataset.dtype, lambda: itertools.chain(blocks(dataset), more))


def array(group: h5py.Group, name: str) -> h5py.Dataset:
    found = member(group, name)
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biuf":
        raise DamagedError(f"{_full_name(group, name)} is not an array of numbers.")
    return checked(found)


def checked(dataset: h5py.Dataset) -> h5py.Dataset:
    name, shape = str(dataset.name).lstrip("/"), dataset.shape
    check_shape(name, shape)
    if dataset.is_virtual or dataset.external:
        raise DamagedError(f"{name} keeps its data in another file.")
    # HDF5 reads what was never written as zeros.
    if chunks := dataset.chunks:
        band = chunks[0] * math.prod(map(max, shape[1:], chunks[1:])) * dataset.dtype.itemsize
        check_limit(f"A chunk of {name}", band, MAX_EPISODE_BYTES, "bytes")
        wanted = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        written = dataset.id.get_num_chunks() >= wanted
    else:
        written = dataset.id.get_storage_size() > 0 or 0 in shape
    if not written:
        raise DamagedError(f"{name} was not written to its end.")
    return dataset


def _full_name(group: h5py.Group, name: str) -> str:
    return f"{group.name}/{name}".lstrip("/")
