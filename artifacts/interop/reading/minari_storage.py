"""Minari's three ways to store an episode, each read as nested dicts of arrays.

An array is a Stream, so that its size can be checked before it is read, and it can be left out.
One that does not hold numbers is None.
"""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ....rl_core.base.episode import INTERVENTION
from ....rl_core.base.errors import DamagedError
from ....rl_core.base.spaces import MASK_KEY
from ...datasets.stream import Stream
from ...datasets.wording import damage
from ...store.files import read_json
from . import hdf5
from .arrays import row_count
from .arrow import is_numeric, to_numpy
from .limits import (
    MAX_DEPTH,
    MAX_EPISODE_BYTES,
    MAX_JSON_BYTES,
    MAX_PARTS,
    check_limit,
    check_shape,
)
from .source import SUCCESS_KEYS

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
INFOS = (MASK_KEY, INTERVENTION, *SUCCESS_KEYS)  # those that are read


class StoredEpisode(NamedTuple):
    columns: dict[str, Any]
    infos: dict[str, Any]
    metadata: dict[str, Any]


class Jpegs(Stream):
    """Frames that have lost detail, so that a replay cannot compare them."""


def read_metadata(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / "metadata.json").is_file():
        return None
    check_limit(path.name, path.stat().st_size, MAX_JSON_BYTES, "bytes")
    if not isinstance(metadata := read_json(path), dict):
        raise DamagedError(f"{path.name} is damaged: it is not a JSON object.")
    return metadata


class Hdf5Storage:
    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self.ids = sorted(
            int(name[8:]) for name in map(str, file) if re.fullmatch(r"episode_\d+", name)
        )

    def episode(self, index: int) -> StoredEpisode:
        group, parts = hdf5.group(self._file, f"episode_{index}"), 0

        def node(parent: h5py.Group, name: str, depth: int = 0) -> Any:
            nonlocal parts
            parts += 1  # groups may hold each other many times over
            check_limit("An episode", parts, 2 * MAX_PARTS, "parts or more")
            check_limit("An observation", depth, MAX_DEPTH, "levels")
            if isinstance(item := hdf5.member(parent, name), h5py.Group):
                return {key: node(item, key, depth + 1) for key in map(str, item)}
            return _hdf5_array(index, hdf5.checked(item))

        infos = hdf5.member(group, "infos") if "infos" in group else None
        stored = [name for name in INFOS if isinstance(infos, h5py.Group) and name in infos]
        metadata = {name: group.attrs.get(name) for name in ("task", "success", "source")}
        seed = group.attrs.get("seed")  # older versions wrote "None"
        return StoredEpisode(
            {name: node(group, name) for name in COLUMNS},
            {name: node(hdf5.group(group, "infos"), name) for name in stored},
            metadata | {"seed": int(seed) if isinstance(seed, np.integer) else None},
        )


def _hdf5_array(episode: int, dataset: h5py.Dataset) -> Stream | None:
    rows = row_count(str(dataset.name), dataset)
    ragged = h5py.check_vlen_dtype(dataset.dtype) == np.uint8
    # Frames that all came out the same length are a plain 2-D array of bytes.
    plain = dataset.dtype == np.uint8 and dataset.ndim == 2
    if rows and (ragged or (plain and re.match(rb"(?s)\xff\xd8\xff...JFIF", dataset[0].tobytes()))):
        return _jpegs(episode, rows, lambda row: dataset[row].tobytes())
    if dataset.dtype.kind not in "biuf":
        return None
    return Stream(dataset.shape, dataset.dtype, lambda: iter([dataset[()]]))


def _jpegs(episode: int, rows: int, encoded: Callable[[int], bytes]) -> Jpegs:
    def frame(row: int) -> np.ndarray:
        try:
            image = Image.open(io.BytesIO(encoded(row)), formats=["JPEG"])
            check_shape("the frames", (rows, image.height, image.width, len(image.getbands())))
            return np.asarray(image)[None]
        except (OSError, Image.DecompressionBombError) as error:
            raise damage(episode, row, "a JPEG frame is damaged") from error

    def frames() -> Iterator[np.ndarray]:
        for row in range(rows):
            if (found := frame(row)).shape[1:] != shape:
                raise damage(episode, row, f"the frame has shape {found.shape[1:]}, not {shape}")
            yield found

    shape = frame(0).shape[1:]
    return Jpegs((rows, *shape), np.dtype(np.uint8), frames)


class ArrowStorage:
    """Parquet too. Every column has a row for the last observation; the others' is padding."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.ids = sorted(int(f.name) for f in folder.iterdir() if re.fullmatch(r"\d+", f.name))

    def episode(self, index: int) -> StoredEpisode:
        folder = self._folder / str(index)
        files = [f for f in folder.iterdir() if re.fullmatch(r"part-\d+\.(arrow|parquet)", f.name)]
        if not files:
            raise damage(index, None, f"{index}/part-0.arrow or .parquet is missing")
        batches, size = [], 0
        for file in sorted(files, key=lambda file: int(file.stem[5:])):
            for batch in _batches(index, file):
                batch.validate(full=True)  # offsets are trusted from here on
                batches.append(batch)
                size += batch.nbytes
                check_limit(f"Episode {index}", size, MAX_EPISODE_BYTES, "bytes")
        table, columns = pa.Table.from_batches(batches), {}
        for name in COLUMNS:
            if name not in table.column_names:
                raise damage(index, None, f"{name} is missing")
            values = table[name] if name == "observations" else table[name][:-1]
            columns[name] = _arrow_node(index, values.combine_chunks())
        metadata = read_metadata(folder) or {}
        if (steps := metadata.get("total_steps", len(table) - 1)) != len(table) - 1:
            what = f"it should have {steps} steps, but its table holds {len(table) - 1}"
            raise damage(index, None, what)
        flat = table.flatten()
        stored = [name for name in INFOS if f"infos.{name}" in flat.column_names]
        infos = {n: _arrow_node(index, flat[f"infos.{n}"].combine_chunks()) for n in stored}
        return StoredEpisode(columns, infos, metadata)


def _batches(episode: int, file: Path) -> Iterator[Any]:
    with pa.OSFile(str(file)) as stream:
        if file.suffix == ".arrow":
            reader = pa.ipc.open_file(stream)
            yield from (reader.get_batch(i) for i in range(reader.num_record_batches))
            return
        parquet = pq.ParquetFile(stream)
        groups = (parquet.metadata.row_group(i) for i in range(parquet.num_row_groups))
        # Repeated values take no room in the file, so they are counted, at a byte each.
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        check_limit(f"Episode {episode}", values, MAX_EPISODE_BYTES, "values")
        yield from parquet.iter_batches(1024, use_threads=False)


def _arrow_node(episode: int, values: Any, depth: int = 0) -> Any:
    check_limit("An observation", depth, MAX_DEPTH, "levels")
    if pa.types.is_struct(kind := values.type):
        check_limit("An observation", kind.num_fields, MAX_PARTS, "parts")
        return {f.name: _arrow_node(episode, values.field(f.name), depth + 1) for f in kind}
    if pa.types.is_binary(kind) and len(values):
        return _jpegs(episode, len(values), lambda row: values[row].as_py() or b"")
    if not is_numeric(kind):
        return None
    if values.null_count:
        raise damage(episode, values.is_null().index(True).as_py(), "a value is missing")
    array = to_numpy(f"Episode {episode}", values)
    return Stream(array.shape, array.dtype, lambda: iter([array]))
