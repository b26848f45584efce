"""A stage, and the key that its output is cached under."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..artifacts.store.content_hashes import hash_content
from ..artifacts.store.files import hash_json
from ..artifacts.store.outputs import Ref
from ..rl_core.usercode.sources import find_sources

LIBRARIES = ("torch", "numpy", "gymnasium")
KEY_LENGTH = 32


@dataclass(frozen=True)
class Stage:
    # What the key is made of, with the digests of the inputs.
    kind: str
    settings: dict[str, Any]  # resolved configs, by section: "env", "student", …
    seed: int | None
    runtime: dict[str, Any]  # device and threads
    code: dict[str, str]
    libraries: dict[str, str]

    # What it is not made of.
    name: str
    inputs: dict[str, str] = field(default_factory=dict)  # role -> the name of an earlier stage
    labels: dict[str, str] = field(default_factory=dict)  # section -> its name in the file
    details: dict[str, Any] = field(default_factory=dict)  # such as where a source file lies
    base: str = "."  # the folder that relative paths start from
    references: tuple[str, ...] = ()  # the code that it runs
    files: tuple[str, ...] = ()  # other files of the user's that it reads
    checkpoint_seconds: float = 60.0

    def identity(self, inputs: Mapping[str, Ref]) -> dict[str, Any]:
        paths = {*self.references, *self.files}
        return {
            "kind": self.kind,
            "settings": _without_folders(self.settings, paths),
            "seed": self.seed,
            "inputs": {role: r.side_digests.get(role, r.digest) for role, r in inputs.items()},
            "runtime": self.runtime,
            "code": self.code,
            "libraries": self.libraries,
        }

    def key(self, inputs: Mapping[str, Ref]) -> str:
        return hash_json(self.identity(inputs))[:KEY_LENGTH]

    @property
    def params(self) -> dict[str, Any]:
        """For MLflow. Its own settings have no prefix, so that all students share their names."""
        others = {name: value for name, value in self.settings.items() if name != self.kind}
        seed = {} if self.seed is None else {"seed": self.seed}
        return self.settings.get(self.kind, {}) | others | self.runtime | seed


def fingerprint(
    references: tuple[str, ...], files: tuple[str, ...], base: Path, notes: Path | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Hashes of the code and files that a stage runs, and the versions of its libraries."""
    sources = find_sources(list(references), base)
    hashes = {f"file {i}": hash_content(base / f, notes)[:16] for i, f in enumerate(files)}
    # The registry is in no key, so each key says what was taken from it.
    hashes |= {
        f"demoflow.rl_core{name}": "used"
        for name in references
        if name.startswith(".") and ".py:" not in name and name[1] != "."
    }
    libraries = sorted({*LIBRARIES, *sources.libraries})
    return sources.hashes() | hashes, {name: library_version(name) for name in libraries}


@cache
def library_version(module: str) -> str:
    try:
        return metadata.version(module)
    except metadata.PackageNotFoundError:  # its distribution has another name, or there is none
        names = _distributions().get(module, [])
        return " ".join(metadata.version(name) for name in sorted(set(names))) or "absent"


_distributions = cache(metadata.packages_distributions)


def _without_folders(value: Any, paths: set[str]) -> Any:
    """Where a file lies changes nothing: its content is in the key."""
    if isinstance(value, dict):
        return {key: _without_folders(item, paths) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, paths) for item in value]
    return Path(value).name if isinstance(value, str) and value in paths else value
