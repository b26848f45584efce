"""Minari's three ways to store an episode, each read as nested dicts of columns."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from ....rl_core.base.errors import DamagedError
from ....rl_core.base.spaces import MASK_KEY
from . import hdf5
from .arrays import row_bytes, row_count
from .limits import (
    MAX_DEPTH,
    MAX_EPISODE_BYTES,
    MAX_JSON_BYTES,
    MAX_PARTS,
    check_limit,
    check_shape,
)
from .source import damage

STEP_COLUMNS = ("actions", "rewards", "terminations", "truncations")
JPEG_MAGIC = b"\xff\xd8\xff"


@dataclass(frozen=True)
class Column:
    """Not yet read, so that its size can be checked, and so that it can be left out."""

    rows: int
    size: int  # in bytes, once read
    read: Callable[[], np.ndarray]
    lossy: bool = False


@dataclass(frozen=True)
class StoredEpisode:
    columns: dict[str, Any]  # observations and STEP_COLUMNS; None for a part that is not numbers
    seed: int | None
    mask: Column | None  # `action_mask` among the infos


def read_json_file(path: Path) -> dict[str, Any]:
    check_limit(path.name, path.stat().st_size, MAX_JSON_BYTES, "bytes")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise DamagedError(f"{path.name} is damaged: it is not a JSON object.") from None


class Hdf5Storage:
    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self.ids = sorted(
            int(name[8:]) for name in map(str, file) if re.fullmatch(r"episode_\d+", name)
        )

    def episode(self, index: int) -> StoredEpisode:
        group, parts = hdf5.member(self._file, f"episode_{index}"), iter(range(2 * MAX_PARTS))

        def node(item: h5py.Group | h5py.Dataset, depth: int) -> Any:
            check_limit("An observation", depth, MAX_DEPTH, "levels")
            if next(parts, None) is None:
                check_limit("An observation", 2 * MAX_PARTS, MAX_PARTS, "parts or more")
            if isinstance(item, h5py.Group):
                return {str(key): node(hdf5.member(item, str(key)), depth + 1) for key in item}
            return _hdf5_column(index, hdf5.checked(item))

        assert isinstance(group, h5py.Group)
        names = ("observations", *STEP_COLUMNS)
        columns = {name: node(hdf5.member(group, name), 0) for name in names}
        seed = group.attrs.get("seed")  # older versions wrote "None"
        infos = hdf5.member(group, "infos") if "infos" in group else None
        mask = None
        if isinstance(infos, h5py.Group) and MASK_KEY in infos:
            mask = node(hdf5.member(infos, MASK_KEY), 0)
        return StoredEpisode(columns, int(seed) if isinstance(seed, np.integer) else None, mask)


def _hdf5_column(episode: int, dataset: h5py.Dataset) -> Column | None:
    rows = row_count(str(dataset.name), dataset)
    ragged = h5py.check_vlen_dtype(dataset.dtype) == np.uint8
    # Frames that all came out the same length are a plain 2-D array of bytes.
    if rows and (
        ragged or (dataset.dtype == np.uint8 and dataset.ndim == 2 and _is_jpeg(dataset[0]))
    ):
        return _jpeg_column(episode, rows, lambda row: dataset[row].tobytes())
    if dataset.dtype.kind not in "biuf":
        return None
    return Column(rows, rows * row_bytes(dataset), lambda: dataset[()])


def _is_jpeg(row: np.ndarray) -> bool:
    return row[:3].tobytes() == JPEG_MAGIC and row[6:10].tobytes() == b"JFIF"


def _jpeg_column(episode: int, rows: int, encoded: Callable[[int], bytes]) -> Column:
    def frame(row: int, like: tuple[int, ...] | None = None) -> tuple[tuple[int, ...], Any]:
        try:
            image = Image.open(io.BytesIO(encoded(row)), formats=["JPEG"])
            bands = len(image.getbands())
            shape = (image.height, image.width, *([bands] if bands > 1 else []))
            if like and shape != like:
                raise damage(episode, row, f"the frame has shape {shape}, and the first had {like}")
            return shape, like and np.asarray(image)
        except (OSError, Image.DecompressionBombError) as error:
            raise damage(episode, row, "a JPEG frame is damaged") from error

    shape = frame(0)[0]  # from its header alone
    check_shape("the frames", (rows, *shape))

    def read() -> np.ndarray:
        frames = np.empty((rows, *shape), np.uint8)
        for row in range(rows):
            frames[row] = frame(row, shape)[1]
        return frames

    return Column(rows, rows * int(np.prod(shape)), read, lossy=True)


class ArrowStorage:
    """Parquet too. Every column has a row for the last observation; the others' is padding."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.ids = sorted(int(f.name) for f in folder.iterdir() if re.fullmatch(r"\d+", f.name))

    def episode(self, index: int) -> StoredEpisode:
        import pyarrow as pa

        folder = self._folder / str(index)
        files = [f for f in folder.iterdir() if re.fullmatch(r"part-\d+\.(arrow|parquet)", f.name)]
        if not files:
            raise damage(index, None, f"{index}/part-0.arrow or .parquet is missing")
        files.sort(key=lambda file: int(file.stem[5:]))
        batches, size = [], 0
        for batch in (batch for file in files for batch in _batches(index, file)):
            batch.validate(full=True)  # offsets are trusted from here on
            batches.append(batch)
            check_limit(f"Episode {index}", size := size + batch.nbytes, MAX_EPISODE_BYTES, "bytes")
        table = pa.Table.from_batches(batches)
        columns = {}
        for name in ("observations", *STEP_COLUMNS):
            if name not in table.column_names:
                raise damage(index, None, f"{name} is missing")
            values = table[name] if name == "observations" else table[name][:-1]
            columns[name] = _arrow_node(index, values.combine_chunks(), 0)
        about = folder / "metadata.json"
        metadata = read_json_file(about) if about.is_file() else {}
        if (steps := metadata.get("total_steps", len(table) - 1)) != len(table) - 1:
            what = f"it should have {steps} steps, but its table holds {len(table) - 1}"
            raise damage(index, None, what)
        flat, name = table.flatten(), f"infos.{MASK_KEY}"
        masked = name in flat.column_names
        mask = _arrow_node(index, flat[name].combine_chunks(), 0) if masked else None
        return StoredEpisode(columns, metadata.get("seed"), mask)


def _batches(episode: int, file: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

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


def _arrow_node(episode: int, values: Any, depth: int) -> Any:
    import pyarrow as pa

    check_limit("An observation", depth, MAX_DEPTH, "levels")
    kind, rows = values.type, len(values)
    if pa.types.is_struct(kind):
        check_limit("An observation", kind.num_fields, MAX_PARTS, "parts")
        return {f.name: _arrow_node(episode, values.field(f.name), depth + 1) for f in kind}
    if pa.types.is_binary(kind) and rows:
        return _jpeg_column(episode, rows, lambda row: values[row].as_py() or b"")
    width = kind.list_size if pa.types.is_fixed_size_list(kind) else None
    flat = values if width is None else values.flatten()
    types = pa.types
    if not (
        types.is_integer(flat.type) or types.is_floating(flat.type) or types.is_boolean(flat.type)
    ):
        return None
    if values.null_count:
        raise damage(episode, values.is_null().index(True).as_py(), "a value is missing")
    shape = (rows,) if width is None else (rows, width)
    return Column(rows, flat.nbytes, lambda: flat.to_numpy(zero_copy_only=False).reshape(shape))
