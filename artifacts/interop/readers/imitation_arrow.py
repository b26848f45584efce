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
from ...datasets.wording import damage
from ...store.files import inside, read_json
from ..formats import PARQUET_SUFFIXES, table_files
from ..reading.arrays import one_per_row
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
            try:
                observations, actions = (to_numpy(name, row[name].values) for name in COLUMNS[:2])
                rewards = to_numpy("rews", row["rews"].values) if "rews" in row else None
            except DamagedError as error:
                raise damage(index, None, str(error).rstrip(".")) from error
            if len(observations) != len(actions) + 1:
                counts = f"{len(actions):,} actions but {len(observations):,} observations"
                raise damage(index, None, f"it has {counts}")
            finished = row["terminal"].as_py()
            yield Episode(
                observations,
                actions,
                None if rewards is None else one_per_row("rews", rewards),
                flagged_ending(index, len(actions), request) if finished else "unknown",
            )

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
