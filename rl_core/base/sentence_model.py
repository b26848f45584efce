"""A pretrained sentence model's files, and running it. Only running it imports torch."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError, missing_extra

# All that is read of a model. So no code and no pickle is downloaded, stored or loaded.
SUFFIXES = (".json", ".txt", ".safetensors", ".model")
OTHER_RUNTIMES = ("onnx", "openvino")
MODULES = ("Transformer", "StaticEmbedding", "Pooling", "Dense", "LayerNorm", "Normalize")


@dataclass(frozen=True)
class SentenceModel:
    folder: Path
    digest: str  # of its files, which are checked against it before each use

    @classmethod
    def find(cls, name: str) -> "SentenceModel":
        folder = find_model(name, Path.cwd())
        return cls(folder, _digest(folder))

    def embed(self, sentences: Sequence[str]) -> np.ndarray:  # [B, size], of unit length
        vectors = _load(self).encode(list(sentences), show_progress_bar=False).astype(np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

    def copy_to(self, folder: Path) -> None:
        for file in model_files(self.folder):
            copy = folder / file.relative_to(self.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        self.verify(folder)

    def verify(self, folder: Path) -> None:
        if _digest(folder) != self.digest:
            raise InputError(
                f"The sentence model in {self.folder} is gone, or is no longer the one that the "
                "policy was trained with. Put it back, or train again."
            )


def find_model(name: str, base: Path) -> Path:
    """A folder, or `NAME[@REVISION]` on the Hugging Face Hub. One that is cached is not updated."""
    folder = base / Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith((".", "/", "~")):
            raise InputError(f"text_encoder: there is no folder {folder}.")
        folder = _from_the_hub(name)
    _require_plain_weights(folder, name)
    return folder.resolve()


def model_files(folder: Path) -> list[Path]:
    def is_read(file: Path) -> bool:
        names = file.relative_to(folder).parts
        other = names[0] in OTHER_RUNTIMES or any(name.startswith(".") for name in names)
        return file.suffix in SUFFIXES and file.is_file() and not other

    return sorted(filter(is_read, folder.rglob("*")))


def _from_the_hub(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download, try_to_load_from_cache
    except ImportError as error:
        raise missing_extra("text_encoder", "text") from error
    repository, _, revision = name.partition("@")
    repository = repository if "/" in repository else f"sentence-transformers/{repository}"
    try:
        cached = try_to_load_from_cache(repository, "model.safetensors", revision=revision or None)
        folder = snapshot_download(
            repository,
            revision=revision or None,
            local_files_only=isinstance(cached, str),
            allow_patterns=[f"*{suffix}" for suffix in SUFFIXES],
            ignore_patterns=[f"{runtime}/*" for runtime in OTHER_RUNTIMES],
        )
    except Exception as error:  # an unknown name, or any failure of the download
        raise InputError(
            f"text_encoder: '{name}' is no folder, and the Hugging Face Hub did not give a model "
            f"of that name ({type(error).__name__}). Check the name and the connection."
        ) from error
    return Path(folder)


def _require_plain_weights(folder: Path, name: str) -> None:
    listing = folder / "modules.json"  # without it, sentence-transformers averages the tokens
    try:
        modules = json.loads(listing.read_bytes()) if listing.exists() else []
        kinds = {(folder / module["path"]): str(module["type"]) for module in modules}
    except (ValueError, LookupError, TypeError):
        raise InputError(f"text_encoder: {listing} is not a list of modules.") from None
    for place, kind in kinds.items():
        ours = kind.startswith("sentence_transformers.") and kind.rpartition(".")[2] in MODULES
        if not (ours and place.resolve().is_relative_to(folder.resolve())):
            raise InputError(f"text_encoder: '{name}' needs the code {kind}, which is never run.")
    weighted = [p for p, kind in kinds.items() if not kind.endswith(("Pooling", "Normalize"))]
    if not all(any(place.glob("*.safetensors")) for place in weighted or [folder]):
        raise InputError(
            f"text_encoder: '{name}' has no weights as safetensors, and pickles are never loaded. "
            "Save it again with sentence-transformers, and give that folder."
        )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in model_files(folder):
        with file.open("rb") as content:
            hashed = hashlib.file_digest(content, "sha256").digest()
        digest.update(file.relative_to(folder).as_posix().encode() + hashed)
    return digest.hexdigest()


@lru_cache(maxsize=2)
def _load(model: SentenceModel) -> Any:
    import torch

    model.verify(model.folder)
    _require_plain_weights(model.folder, str(model.folder))  # a stored policy may be anyone's
    try:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar
    except ImportError as error:
        raise missing_extra("A sentence model", "text") from error
    disable_progress_bar()
    try:
        # Building it draws weights, which must not change what a training draws next.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return SentenceTransformer(
                str(model.folder),
                device="cpu",
                local_files_only=True,
                trust_remote_code=False,
                model_kwargs={"use_safetensors": True},
            )
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"text_encoder: {model.folder} cannot be loaded: {cause}") from error
