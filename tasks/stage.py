"""A stage, and the key that its output is cached under."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ..artifacts.store.content_hashes import hash_content
from ..artifacts.store.files import hash_json
from ..artifacts.store.outputs import Identity, Ref
from ..rl_core.usercode.libraries import library_version
from ..rl_core.usercode.sources import find_sources

LIBRARIES = ("torch", "numpy", "gymnasium")
KEY_LENGTH = 32
MOST_TASKS_SHOWN = 5


class ComputeSettings(TypedDict):
    """How it is computed, as far as that changes its result."""

    device: str
    threads: int
    precision: str  # only students choose this and the next
    world_size: int


def dataset_role(index: int) -> str:
    return f"demos.{index}" if index else "demos"


def source_role(index: int) -> str:
    """Of a dataset that another is curated from."""
    return f"from.{index}"


def task_role(task: str) -> str:
    """Of one task's stage, among the inputs of a stage that takes every task's."""
    return f"task.{task}"


def is_task_role(role: str) -> bool:
    return role.startswith(task_role(""))


def without_task(name: str) -> str:
    """`demos` for the stage `demos/TASK`."""
    return name.partition("/")[0]


def shown_name(name: str, tasks: int) -> str:
    """In the terminal, the stages of many tasks are shown as one, such as `demos/*`."""
    return f"{without_task(name)}/*" if "/" in name and tasks > MOST_TASKS_SHOWN else name


def digest_as(role: str, ref: Ref) -> str:
    """Of the part of an output that this role reads, such as an expert's snapshots."""
    return ref.side_digests.get(role, ref.digest)


@dataclass(frozen=True)
class Stage:
    # What the key is made of, with the digests of the inputs.
    kind: str
    settings: dict[str, Any]  # resolved configs, by section: "env", "student", …
    seed: int | None
    runtime: ComputeSettings
    code: dict[str, str]
    libraries: dict[str, str]
    shares: dict[str, float]  # of each batch, by a dataset's role; empty if they are pooled

    # Not part of the key.
    name: str
    table: str  # of its own settings in the file, such as "students.bc"
    inputs: dict[str, str]  # role -> the name of an earlier stage
    details: dict[str, Any]  # what it must know that changes no result, such as a source's path
    base: str  # the folder that relative paths start from
    references: tuple[str, ...]  # the code that it runs
    files: tuple[str, ...]  # other files of the user's that it reads
    folders: tuple[str, ...]  # those that its env's arguments name, to read or to write in
    steps_env: bool
    checkpoint_seconds: float
    declared: tuple[str, ...]  # "env" and "expert", if their `files` list what they read
    assume_unchanged: bool
    task: str | None = None  # if it is one task's stage
    run: str = ""  # the id of the run that asks for it

    def identity(self, inputs: Mapping[str, Ref]) -> Identity:
        settings, datasets = self._portable(self.settings), self.datasets_by_content(inputs)
        digests = {role: digest_as(role, ref) for role, ref in inputs.items()}
        if len(datasets) == len(self.dataset_roles):  # `plan` may not know them all yet
            digests |= {dataset_role(i): inputs[role].digest for i, role in enumerate(datasets)}
        if self.shares:
            settings["shares"] = [self.shares[role] for role in datasets]
        return {
            "kind": self.kind,
            "settings": settings,
            "seed": self.seed,
            "inputs": digests,
            "runtime": self.runtime,
            "code": self.code,
            "libraries": self.libraries,
        }

    def key(self, inputs: Mapping[str, Ref]) -> str:
        return hash_json(self.identity(inputs))[:KEY_LENGTH]

    @property
    def dataset_roles(self) -> list[str]:
        return [role for role in self.inputs if role.partition(".")[0] == "demos"]

    def datasets_by_content(self, inputs: Mapping[str, Ref]) -> list[str]:
        """Their roles, in an order that neither their names nor their listing can change."""
        roles = [role for role in self.dataset_roles if role in inputs]
        return sorted(roles, key=lambda role: (inputs[role].digest, self.shares.get(role, 0)))

    @property
    def has_mlflow_run(self) -> bool:
        """Of each task's stages, only a trained expert has: the others would flood MLflow."""
        return not self.task or (self.kind == "expert" and "source" not in self.details)

    @property
    def params(self) -> dict[str, Any]:
        """For MLflow. Its own settings have no prefix, so that all students share their names."""
        others = {name: value for name, value in self.settings.items() if name != self.kind}
        for name in others.keys() & {"tasks", "sentences"}:  # the parent run has their settings
            others["tasks"] = list(others.pop(name))
        if model := self.details.get("text_encoder"):
            others["text_encoder"] = model["name"]
        seed = {} if self.seed is None else {"seed": self.seed}
        chosen = self.runtime if self.kind == "student" else ("device", "threads")
        runtime = {name: value for name, value in self.runtime.items() if name in chosen}
        return self.settings.get(self.kind, {}) | others | runtime | seed

    def _portable(self, value: Any) -> Any:
        """Settings that stay the same when the experiment's folder moves."""
        if isinstance(value, dict):
            return {key: self._portable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._portable(item) for item in value]
        if isinstance(value, str) and value in self.references:  # no two modules share a name
            return Path(value).name if ".py:" in value else value
        if isinstance(value, str) and value in self.files:
            return value.removeprefix(f"{self.base}/")
        return value


def fingerprint(
    references: tuple[str, ...], files: tuple[str, ...], base: Path, notes: Path | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Hashes of the code and files that a stage runs, and the versions of its libraries."""
    sources = find_sources(list(references), base)
    hashes = {f"file {i}": hash_content(base / f, notes)[:16] for i, f in enumerate(files)}
    # The registry is in no key, so each key says what was taken from it.
    hashes |= {f"demoflow.rl_core{r}": "used" for r in references if re.match(r"\.\w[\w.]*:", r)}
    libraries = sorted({*LIBRARIES, *sources.libraries})
    return sources.hashes() | hashes, {name: library_version(name) for name in libraries}
