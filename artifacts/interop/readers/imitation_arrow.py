"""What imitation has saved since its version 0.4: a Hugging Face dataset, an episode in each row.

Its `infos` are jsonpickled, so they are never opened.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from ...store.files import inside, read_json
from ..formats import PARQUET_SUFFIXES, table_files
from ..reading.arrays import check_lengths, one_per_row
from ..reading.arrow import to_numpy
from ..reading.source import Request, Source, flagged_ending

COLUMNS = ("obs", "acts", "terminal")


def read(path: Path, request: Request) -> Source:
    if (path / "state.json").is_file():
        listed = read_json(path / "state.json")["_data_files"]
        files = [inside(path, entry["filename"]) for entry in listed]
    else:  # as the Hub holds it
        files = [file for file in table_files(path) if file.suffix in PARQUET_SUFFIXES]

    def episodes() -> Iterator[Episode]:
        for index, row in enumerate(row for file in files for row in _rows(file)):
            names = [name for name in ("obs", "acts", "rews") if name in row]
            part = {n: to_numpy(f"Episode {index}: {n}", row[n].values) for n in names}
            steps = len(part["acts"])
            check_lengths(index, {"obs": part["obs"]}, steps + 1)
            rewards = one_per_row("rews", part["rews"]) if "rews" in part else None
            ending = flagged_ending(index, steps, request) if row["terminal"].as_py() else "unknown"
            yield Episode(part["obs"], part["acts"], rewards, ending)

    return Source("imitation", episodes, None, single_flag=bool(request.step_limit))


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    if not file.is_file():
        raise DamagedError(f"{file.name} is missing.")
    with pa.memory_map(str(file)) as stream:
        is_arrow = file.suffix == ".arrow"
        batches = pa.ipc.open_stream(stream) if is_arrow else pq.ParquetFile(stream).iter_batches(8)
        for batch in batches:
            if not set(COLUMNS) <= set(names := batch.schema.names):
                raise InputError(
                    f"It is a Hugging Face dataset of {', '.join(names)}, and not imitation's. "
                    "Save it with `to_parquet`, and import that as a table."
                )
            batch.validate(full=True)
            yield from ({name: batch[name][row] for name in names} for row in range(len(batch)))
