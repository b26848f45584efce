"""Tell how a source is laid out from its first bytes and its file names. Imports nothing heavy."""

import zipfile
from pathlib import Path
from typing import Literal, TypeAlias

from ....rl_core.base.errors import DamagedError, InputError

# "hdf5" and "npz" each hold several tools' formats, which the names inside tell apart.
Layout: TypeAlias = Literal["demoflow", "minari", "diffusion-policy", "dqn-replay", "hdf5", "npz"]

KNOWN = (
    "demoflow reads its own datasets, Minari, D4RL, d3rlpy, imitation and Stable Baselines .npz, "
    "diffusion-policy Zarr, DI-engine HDF5 and DQN Replay."
)
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
EPISODE_ENDS = "meta/episode_ends/.zarray"


def layout_of(path: Path) -> Layout:
    if path.is_dir():
        return _folder_layout(path)
    if not path.is_file():
        raise InputError(
            f"{path} is not a file or a folder." if path.exists() else f"{path} does not exist."
        )
    with path.open("rb") as file:
        start = file.read(2**16 + len(HDF5_MAGIC))
    # HDF5 allows a block of the user's before its own header.
    if any(start.startswith(HDF5_MAGIC, at) for at in (0, *(2**n for n in range(9, 17)))):
        return "hdf5"
    if start.startswith(b"PK\x03\x04"):
        return _zip_layout(path)
    if start[:1] == b"\x80" or path.suffix in (".pkl", ".pickle"):
        raise InputError(
            f"{path} is a pickle, which can run code, so demoflow does not load it. For "
            "DI-engine, import the HDF5 file instead: `*_demos.hdf5`, which it writes with "
            "`data_type='hdf5'`."
        )
    if start.startswith(b"\x1f\x8b") and "_ckpt." in path.name:
        raise InputError(f"{path} is one file of DQN Replay. Give its folder.")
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


def _folder_layout(path: Path) -> Layout:
    root = path / "zarr.json"
    if (path / "episodes" / "step_offsets").is_dir() or (
        root.is_file() and b"demoflow-dataset" in root.read_bytes()
    ):
        return "demoflow"
    if (path / EPISODE_ENDS).is_file() or (path / "data" / ".zgroup").is_file():
        return "diffusion-policy"
    if minari_folder(path):
        return "minari"
    if replay_folder(path):
        return "dqn-replay"
    if (path / "dataset_info.json").is_file() and (path / "state.json").is_file():
        raise InputError(
            f"{path} was saved by Hugging Face datasets, which demoflow does not read. {KNOWN}"
        )
    raise InputError(f"{path} is a folder in no known format. {KNOWN}")


def _zip_layout(path: Path) -> Layout:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise DamagedError(
            f"{path} is cut short or damaged: its zip index is unreadable."
        ) from None
    if any(name.endswith(EPISODE_ENDS) for name in names):
        return "diffusion-policy"
    if "obs.npy" in names:
        return "npz"
    if "policy.pth" in names:
        raise InputError(
            f"{path} is a Stable-Baselines3 model, not data. Use it as `expert.source`, or with "
            "`demoflow evaluate`."
        )
    raise InputError(f"{path} is a zip file in no known format. {KNOWN}")
