"""Files that compiled code may open, which raises no audit event."""

import os
import re
from pathlib import Path

from ...rl_core.usercode.sources import Sources
from ...rl_core.usercode.syntax import file_names_in
from ..stage import LIBRARIES, Stage

NATIVE_READERS = {
    *("mujoco", "dm_control", "pybullet", "h5py", "tables", "netCDF4"),
    *("pyarrow", "polars", "duckdb", "onnxruntime", "safetensors"),
}
TEXT = (".py", ".txt", ".log", ".csv", ".json", ".jsonl", ".toml", ".yaml")  # opened by Python


def native_readers(sources: Sources) -> list[str]:
    """The libraries that the user's code imports, and that open files unseen."""
    found = NATIVE_READERS & sources.imported
    if "cv2" in sources.imported:  # mostly, it only draws and resizes
        texts = (file.read_bytes() for file in sources.of_user().values())
        found |= {"cv2" for text in texts if re.search(rb"imread|VideoCapture", text)}
    return sorted(found)


def native_files(sources: Sources, stage: Stage) -> list[str]:
    """The files that its code names, and the parts of each model that it names or lists."""
    named = _named_files(sources, stage.base)
    models = (os.path.join(stage.base, name) for name in (*stage.files, *named))
    parts = (part for model in models for part in parts_of_model(model))
    return named + [os.path.relpath(part, stage.base) for part in parts]


def _named_files(sources: Sources, base: str) -> list[str]:
    """The files that the user's code names, if it imports a library that may open them unseen."""
    if sources.imported <= set(LIBRARIES):
        return []
    paths = {
        os.path.join(folder, name)
        for file in sources.of_user().values()
        for name in file_names_in(file.read_bytes())
        for folder in ("", os.path.relpath(file.parent, base))
        if not name.endswith(TEXT)
    }
    return sorted(path for path in paths if os.path.isfile(os.path.join(base, path)))


def parts_of_model(path: str) -> list[str]:
    """The files that a MuJoCo or URDF model includes, with its meshes and textures."""
    folders, found = {os.path.dirname(path)}, [path]
    for file in found:  # which grows
        if not (file.endswith((".xml", ".mjcf", ".urdf")) and os.path.isfile(file)):
            continue
        text = os.fsdecode(Path(file).read_bytes())
        for _, name in re.findall(r"""\b(?:asset|mesh|texture)dir\s*=\s*(["'])(.*?)\1""", text):
            folders.add(os.path.join(os.path.dirname(path), name))
        for _, name in re.findall(r"""\bfile\w*\s*=\s*(["'])(.*?)\1""", text):
            places = {os.path.join(folder, name) for folder in (*folders, os.path.dirname(file))}
            found += sorted(set(filter(os.path.isfile, map(os.path.normpath, places))) - set(found))
    return found[1:]
