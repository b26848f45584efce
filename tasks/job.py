"""What a worker process is given to compute a stage, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..artifacts.outputs import RESULT_NAMES, Output, Ref, open_output
from ..artifacts.workspace import Workspace
from .stage import Stage


@dataclass(frozen=True)
class Job:
    stage: Stage
    inputs: dict[str, Ref]
    workspace: str
    folder: str  # the partial folder to fill

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        inputs = {role: Ref(**ref) for role, ref in data["inputs"].items()}
        return cls(Stage(**data["stage"]), inputs, data["workspace"], data["folder"])

    @property
    def seed(self) -> int:
        assert self.stage.seed is not None
        return self.stage.seed

    @property
    def device(self) -> str:
        return self.stage.runtime["device"]

    @property
    def result_path(self) -> Path:
        return Path(self.folder) / RESULT_NAMES[self.stage.kind]

    def input(self, role: str) -> Output:
        return open_output(Workspace(Path(self.workspace)), self.inputs[role])


@dataclass(frozen=True)
class Result:
    digest: str
    metrics: dict[str, Any]
    side_digests: dict[str, str] = field(default_factory=dict)
    failure: str | None = None  # the work is whole and is kept, but nothing may build on it
