"""One episode in each of Minari's three ways to store it.

Its columns are nested dicts of arrays, which are Streams where they can be: their size is then
checked before they are read, and they can be left out. One that holds no numbers or text is None.
"""

import json
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.episode import INTERVENTION
from ....rl_core.base.spaces import MASK_KEY, map_tree
from ...datasets.stream import Values
from ...datasets.wording import damage
from . import hdf5
from .arrow import is_numeric, is_string, to_numpy, to_strings
from .images import still_frames
from .limits import MAX_EPISODE_BYTES, check_limit, json_text
from .source import SUCCESS_KEYS

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
INFOS = (MASK_KEY, INTERVENTION, *SUCCESS_KEYS)  # those that are read
METADATA = ("seed", "task", "success", "source")
JPEG = re.compile(rb"\xff\xd8\xff...JFIF", re.DOTALL)
StoredEpisode = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]  # those three


def read_metadata(folder: Path) -> dict[str, Any]:
    file = folder / "metadata.json"
    return json.loads(json_text(file)) if file.is_file() else {}


def hdf5_episode(file: h5py.File, index: int) -> StoredEpisode:
    def array(node: Any) -> Values | None:
        if not isinstance(node, h5py.Dataset):
            return None
        rows = hdf5.rows(node)
        if h5py.check_string_dtype(node.dtype) and node.ndim == 1:
            return np.array(list(node.asstr("utf-8")[()]), str)
        ragged = h5py.check_vlen_dtype(node.dtype) == np.uint8
        # Frames that all came out the same length are a plain 2-D array of bytes.
        plain = node.dtype == np.uint8 and node.ndim == 2
        if len(rows) and (ragged or (plain and JPEG.match(node[0].tobytes()))):
            name = str(node.name)
            return still_frames(name, index, len(rows), lambda r: node[r].tobytes(), keep_grey=True)
        return rows if hdf5.is_numeric(node) else None

    group = hdf5.member(file, f"episode_{index}")
    columns = {name: hdf5.tree(hdf5.member(group, name)) for name in COLUMNS}
    infos = {n: hdf5.member(hdf5.member(group, "infos"), n) for n in INFOS if f"infos/{n}" in group}
    metadata = {name: np.asarray(group.attrs.get(name)).tolist() for name in METADATA}
    return map_tree(array, columns), map_tree(array, infos), metadata


def arrow_episode(folder: Path, index: int) -> StoredEpisode:
    """Parquet too. Every column has a row for the last observation; the others' is padding."""

    def tree(name: str, values: Any) -> Any:
        if pa.types.is_struct(kind := values.type):
            return {field.name: tree(field.name, values.field(field.name)) for field in kind}
        if is_string(kind):
            return to_strings(f"Episode {index}: {name}", values)
        if pa.types.is_binary(kind) and len(values):
            encoded = values.to_pylist()
            return still_frames(name, index, len(encoded), encoded.__getitem__, keep_grey=True)
        return to_numpy(f"Episode {index}: {name}", values) if is_numeric(kind) else None

    folder = folder / str(index)
    files = [f for f in folder.iterdir() if re.fullmatch(r"part-\d+\.(arrow|parquet)", f.name)]
    if not files:
        raise damage(index, None, f"{index}/part-0.arrow or .parquet is missing")
    files.sort(key=lambda file: int(file.stem.removeprefix("part-")))
    table = pa.concat_tables(_table(index, file) for file in files)
    table.validate(full=True)  # offsets are trusted from here on
    columns = {
        name: table[name] if name == "observations" else table[name][:-1] for name in COLUMNS
    }
    flat = table.flatten()
    infos = {name: flat[f"infos.{name}"] for name in INFOS if f"infos.{name}" in flat.column_names}
    return (
        {name: tree(name, values.combine_chunks()) for name, values in columns.items()},
        {name: tree(name, values.combine_chunks()) for name, values in infos.items()},
        read_metadata(folder),
    )


def _table(episode: int, file: Path) -> pa.Table:
    check_limit(f"Episode {episode}", file.stat().st_size, MAX_EPISODE_BYTES, "bytes")
    with pa.OSFile(str(file)) as opened:
        if file.suffix == ".arrow":
            return pa.ipc.open_file(opened).read_all()
        parquet = pq.ParquetFile(opened)
        groups = (parquet.metadata.row_group(i) for i in range(parquet.num_row_groups))
        # Repeated values take no room in the file, so they are counted, at a byte each.
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        check_limit(f"Episode {episode}", values, MAX_EPISODE_BYTES, "values")
        return parquet.read(use_threads=False)
