"""Tell a source's format from its first bytes and the names in it. Imports nothing heavy.

No reader is imported here, so that an import is keyed by its own reader and by no other.
"""

import re
import zipfile
from pathlib import Path

from ...rl_core.base.errors import DamagedError, InputError
from ..datasets.attributes import is_dataset
from ..store.content_hashes import files_in

KNOWN = (
    "demoflow reads its own datasets, tables (CSV, TSV, Parquet and .npz), LeRobot, robomimic, "
    "ALOHA, Minari, D4RL, d3rlpy, imitation and Stable Baselines .npz, diffusion-policy Zarr, "
    "DI-engine HDF5 and DQN Replay folders."
)
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (
    *PARQUET_SUFFIXES,
    ".npz",
    *(f".{kind}{packed}" for kind in ("csv", "tsv") for packed in ("", ".gz", ".bz2", ".zst")),
)
TEXT_SUFFIXES = (".txt", ".tab", ".dat", ".log")  # a table by itself, or if named like the shards
UNREAD_SUFFIXES = (".xlsx", ".xls", ".jsonl", ".feather", ".arrow")
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
EPISODE_ENDS = ("meta/episode_ends/.zarray", "meta/episode_ends/zarr.json")  # Zarr 2, and 3


def reader_of(format: str) -> str:
    """Each format has a module of its name in `readers`."""
    return f"..artifacts.interop.readers.{format.replace('-', '_')}:read"


def format_of(path: Path) -> str:
    if path.is_dir():
        return _folder_format(path)
    if not path.is_file():
        raise InputError(
            f"{path} is not a file or a folder." if path.exists() else f"{path} does not exist."
        )
    with path.open("rb") as file:
        start = file.read(2**16 + len(HDF5_MAGIC))
    # HDF5 allows a block of the user's before its own header.
    if any(start.startswith(HDF5_MAGIC, at) for at in (0, *(2**n for n in range(9, 17)))):
        return _hdf5_format(path)
    if start.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if start[:1] == b"\x80" or path.suffix in (".pkl", ".pickle"):
        raise InputError(
            f"{path} is a pickle, which can run code, so demoflow does not load it. For "
            "DI-engine, import the HDF5 file instead: `*_demos.hdf5`, which it writes with "
            "`data_type='hdf5'`."
        )
    suffixes = TABLE_SUFFIXES + TEXT_SUFFIXES
    if start.startswith(b"PAR1") or (start and path.name.lower().endswith(suffixes)):
        return "table"
    raise InputError(f"{path} is {'in no known format' if start else 'empty'}. {KNOWN}")


def minari_folder(path: Path) -> Path | None:
    for folder in (path / "data", path):
        marks = ("metadata.json", "main_data.hdf5", "0/part-0.arrow", "0/part-0.parquet")
        if any((folder / name).is_file() for name in marks):
            return folder
    return None


def replay_folder(path: Path) -> Path | None:
    folders = (path, path / "replay_logs")
    return next((folder for folder in folders if any(folder.glob("$store$_*_ckpt.*.gz"))), None)


def aloha_files(path: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"episode_(\d+)\.(hdf5|h5)", file.name) for file in path.iterdir())
    return dict(sorted((int(name[1]), path / name[0]) for name in names if name))


def _folder_format(path: Path) -> str:
    if is_dataset(path):
        return "demoflow"
    if any((path / name).is_file() for name in (*EPISODE_ENDS, "data/.zgroup", "data/zarr.json")):
        return "diffusion-policy"
    if (path / "meta/info.json").is_file():
        return "lerobot"
    if minari_folder(path):
        return "minari"
    if replay_folder(path):
        return "dqn-replay"
    if (path / "dataset_info.json").is_file() and (path / "state.json").is_file():
        return "imitation-arrow"
    if aloha_files(path):
        return "aloha"
    if inner := next(path.glob("*/meta/info.json"), None):
        raise InputError(
            f"{path} holds a LeRobot dataset. Give its own folder, {inner.parents[1]}."
        )
    if table_files(path):
        return "table"
    raise InputError(f"{path} is a folder in no known format. {KNOWN}")


def _zip_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise DamagedError(f"{path} is cut short or damaged: it has no zip index.") from None
    if any(name.endswith(EPISODE_ENDS) for name in names):
        return "diffusion-policy"
    if "obs.npy" in names and {"acts.npy", "indices.npy"} & set(names):
        return "imitation"
    if "obs.npy" in names and {"episode_starts.npy", "episode_returns.npy"} & set(names):
        return "stable-baselines"
    if names and all(name.endswith(".npy") for name in names):
        return "table"
    raise InputError(f"{path} is a zip file in no known format. {KNOWN}")


def _hdf5_format(path: Path) -> str:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            names = set(map(str, file))
    except PermissionError:
        raise
    except (OSError, RuntimeError) as error:
        raise DamagedError(f"{path} is cut short or damaged: {error}.") from error
    if "episode_0" in names:
        return "minari"
    if names & {"num_episodes", "actions_0"}:
        return "d3rlpy"
    if "obs" in names and names & {"next_obs", "done"}:
        return "di-engine"
    if "observations" in names and names & {"terminals", "timeouts"}:
        return "d4rl"
    if "data" in names:
        return "robomimic"
    if {"action", "observations"} <= names:
        return "aloha"
    listed = ", ".join(sorted(names)[:20]) or "nothing"
    raise InputError(f"{path} is an HDF5 file in no known format: it holds {listed}. {KNOWN}")


def table_files(path: Path) -> list[Path]:
    """The file itself, or a folder's shards, with the numbers in their names in order."""
    if path.is_file():
        return [path]
    # Not `_SUCCESS` or `.part-1.csv.swp`, though `_unit=7/` is a partition.
    names = [n for n in files_in(path) if not re.search(r"(^|/)(\.|_(?![^/]*=))", n)]
    shards = {name for name in names if name.lower().endswith(TABLE_SUFFIXES)}
    patterns = {_without_numbers(name) for name in shards}
    stems = {name.rsplit(".", 1)[0] for name in shards}
    # day3.txt or day4.xlsx beside day1.csv is read or refused, and never left out in silence.
    shards |= {
        name
        for name in names
        if name.lower().endswith(TEXT_SUFFIXES + UNREAD_SUFFIXES)
        and _without_numbers(name) in patterns
        and name.rsplit(".", 1)[0] not in stems
    }
    return [path / name for name in sorted(shards, key=_by_numbers)]


def _without_numbers(name: str) -> str:
    return re.sub(r"[0-9]+|\.[a-zA-Z][^/]*$", "", name)


def _by_numbers(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
