"""What a worker process is given to compute a stage, and what it gives back."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...artifacts.policies.bundles import envs_references
from ...artifacts.store.content_hashes import hash_content
from ...artifacts.store.outputs import RESULT_NAMES, Output, Ref, open_output
from ...artifacts.store.reads import ABSENT, Read, RecordedReads, is_within
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.monitor import warn
from ...rl_core.envs.config import EnvConfig
from ...rl_core.rollout.tasks import Task
from ...rl_core.usercode.sources import find_sources
from ..stage import Stage
from ..watching.stage_setup import watch_stage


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
    def home(self) -> Workspace:
        return Workspace(Path(self.workspace))

    @property
    def env(self) -> EnvConfig:
        return EnvConfig(**self.stage.settings["env"], **self.stage.details["env"])

    @property
    def tasks(self) -> list[Task]:
        unkeyed = self.stage.details.get("tasks", {})
        return [
            Task(name, EnvConfig(**task["env"], **unkeyed[name]), tuple(task["instructions"]))
            for name, task in self.stage.settings.get("tasks", {}).items()
        ]

    @property
    def result_path(self) -> Path:
        return Path(self.folder) / RESULT_NAMES[self.stage.kind]

    @property
    def init_path(self) -> Path | None:
        """The policy that a student starts from."""
        if "init" in self.inputs:
            return self.input("init").path
        return Path(self.folder) / "init" if "init" in self.stage.settings else None

    def input(self, role: str) -> Output:
        return open_output(self.home, self.inputs[role])

    def datasets(self) -> list[tuple[str, str, Output, float | None]]:
        """A student's, in its key's order. Each one's role, name, output and share."""
        stage = self.stage
        return [
            (role, stage.inputs[role], self.input(role), stage.shares.get(role))
            for role in stage.datasets_by_content(self.inputs)
        ]

    def enter(self) -> None:
        """Set this process up for the job, whatever it did before."""
        import torch

        os.chdir(self.stage.base)
        self.home.share()
        watch_stage(self.stage, self.home, Path(self.folder))
        torch.set_num_threads(self.stage.runtime["threads"])
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # for users' code
            seed(self.stage.seed or 0)

    def save(self, policy: Any, files: Sequence[str] = ()) -> str:
        """Store a policy as the result. Returns its digest."""
        from ...artifacts.policies.storage import save_policy

        env = self.env.for_student() if "env" in self.stage.settings else None
        seen, base = RecordedReads.load(Path(self.folder)), self.stage.base
        inputs = [r for r in seen.reads if r.state != ABSENT and not seen.wrote(r, base)]
        function = policy.settings.get("function")
        digest = save_policy(
            policy,
            self.result_path,
            env,
            self.home,
            files,
            tasks=[replace(task, env=task.env.for_student()) for task in self.tasks],
            depends=self._dependencies(function, seen, files) if function else (),
            written=[r.name for r in seen.reads if r.kind == "folder" and seen.wrote(r, base)],
            scripts=[r.name for r in inputs if r.kind == "code" and not self._is_keyed(r)],
        )
        if envs_references(self.stage.settings):
            self._warn_of_unbundled([read for read in inputs if read not in seen.by_expert])
        return digest

    def _dependencies(self, function: str, seen: RecordedReads, files: Sequence[str]) -> list[str]:
        """Hashes and versions of what a function reads and imports, as it has no weights."""
        reads = seen.by_expert | {read for read in seen.reads if read.kind == "library"}
        if self.stage.assume_unchanged:  # else it holds the run's id, so later stages run again too
            reads -= seen.unseen
        unkeyed = (r for r in reads if not (seen.wrote(r, self.stage.base) or self._is_keyed(r)))
        return [
            *(hash_content(Path(name), self.home.hashes) for name in files),
            *sorted({f"{read.label} {read.state}" for read in unkeyed}),
            *sorted(find_sources([function], Path(self.stage.base)).hashes().values()),
            *self.stage.libraries.values(),
        ]

    def _is_keyed(self, read: Read) -> bool:
        return read.kind == "code" and read.state in self.stage.code.values()

    def _warn_of_unbundled(self, reads: list[Read]) -> None:
        named = [os.path.normpath(Path(self.stage.base, f)) for f in self.stage.files]
        named += [os.path.normpath(Path(self.stage.base, f)) for f in self.stage.folders]
        for read in reads:
            path = read.path(self.stage.base)
            near = read.kind == "file" and is_within(path, self.stage.base)
            if near and not any(is_within(path, place) for place in named):
                warn(
                    f"Your code reads {read.name}, of which its models hold no copy. If the env "
                    "needs it, list it in env.files: `evaluate` and `promote` refuse a model once "
                    "it has changed."
                )
                return


@dataclass(frozen=True)
class Result:
    digest: str
    metrics: dict[str, Any]
    side_digests: dict[str, str] = field(default_factory=dict)
    failure: str | None = None  # the work is whole and is kept, but nothing may build on it
