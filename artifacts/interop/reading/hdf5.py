"""Open the members of an HDF5 file, refusing those whose data is absent or lies elsewhere."""

import math
from pathlib import Path

import h5py

from ....rl_core.base.errors import DamagedError
from .limits import MAX_EPISODE_BYTES, check_limit, check_shape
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
