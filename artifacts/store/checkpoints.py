"""A stage's state on disk: JSON for its structure, safetensors for its arrays."""

import hashlib
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from ...rl_core.base.state import Block, State
from .files import FileEntry, FileList, read_sealed, verify_files, write_sealed

VERSION = 2  # written only with a tensor of a type that NumPy lacks, such as bfloat16


class Checkpoint:
    """`checkpoint.json` is replaced last, so a kill leaves the previous checkpoint whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: FileList = {}  # those of the present checkpoint

    def save(self, state: State) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, np.ndarray] = {}
        files: FileList = {}
        torch: Any = sys.modules.get("torch")
        version = 1

        def encode(value: Any, place: str) -> Any:
            nonlocal version
            if isinstance(value, Block):
                name = f"{hashlib.sha256(place.encode()).hexdigest()[:16]}-{value.version}.block"
                files[name] = self._files.get(name) or self._write(name, {"block": value.array})
                return {"block": name, "version": value.version}
            if torch and isinstance(value, torch.Tensor):
                key, tensor = str(len(arrays)), value.detach().cpu()
                dtype = str(tensor.dtype).removeprefix("torch.")
                if hasattr(np, dtype) or dtype == "bool":
                    arrays[key] = tensor.numpy()
                    return {"tensor": key}
                arrays[key], version = tensor.contiguous().reshape(-1).view(torch.uint8).numpy(), 2
                return {"bytes": key, "dtype": dtype, "shape": list(tensor.shape)}
            if isinstance(value, np.ndarray):
                arrays[key := str(len(arrays))] = value
                return {"array": key}
            if isinstance(value, dict):  # as pairs, since keys need not be strings
                return {"dict": [[k, encode(v, f"{place}/{k}")] for k, v in value.items()]}
            if isinstance(value, list | tuple):
                items = [encode(item, f"{place}/{i}") for i, item in enumerate(value)]
                return {"tuple": items} if isinstance(value, tuple) else items
            return value.item() if isinstance(value, np.generic) else value

        content = {"state": encode(state, ""), "arrays": f"{uuid.uuid4().hex}.safetensors"}
        files[content["arrays"]] = self._write(content["arrays"], arrays)
        write_sealed(
            self.folder / "checkpoint.json", "checkpoint", version, content | {"files": files}
        )
        self._files = files
        for path in self.folder.iterdir():
            if path.name not in files and path.name != "checkpoint.json":
                path.unlink()

    def load(self) -> State | None:
        """None if there is no checkpoint. Raises DamagedError if there is a damaged one."""
        if not (self.folder / "checkpoint.json").exists():
            return None
        content = read_sealed(self.folder / "checkpoint.json", "checkpoint", VERSION)
        verify_files(self.folder, content["files"])
        self._files = content["files"]
        arrays = load((self.folder / content["arrays"]).read_bytes())

        def decode(value: Any) -> Any:
            match value:
                case {"block": name, "version": version}:
                    return Block(load((self.folder / name).read_bytes())["block"], version)
                case {"tensor": key}:
                    import torch

                    return torch.tensor(arrays[key])
                case {"bytes": key, "dtype": dtype, "shape": shape}:
                    import torch

                    return torch.tensor(arrays[key]).view(getattr(torch, dtype)).reshape(shape)
                case {"array": key}:
                    return arrays[key].copy()
                case {"dict": pairs}:
                    return {key: decode(item) for key, item in pairs}
                case {"tuple": items}:
                    return tuple(map(decode, items))
                case list():
                    return list(map(decode, value))
            return value

        return decode(content["state"])

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._files = {}

    def _write(self, name: str, arrays: dict[str, np.ndarray]) -> FileEntry:
        data = save({key: np.asarray(array, order="C") for key, array in arrays.items()})
        (self.folder / name).write_bytes(data)
        return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
