"""An experiment's stages, as its report looks them up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...artifacts.datasets.reader import Dataset, open_dataset
from ...artifacts.loading import load_policy
from ...artifacts.store.outputs import Output, Slot
from ...artifacts.store.results import SeedRecord, StageEntry, StoredVariant, datasets_of
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DamagedError
from ..compare.entries import titled

GONE = "The files of {} are gone or damaged. Run the experiment again."


@dataclass(frozen=True)
class StoredStage:
    """One stage's result, with the seed and the variant that it was made for."""

    stage: StageEntry
    record: SeedRecord
    variant: StoredVariant
    workspace: Workspace

    @property
    def title(self) -> str:
        return titled(self.variant, self.stage["name"], self.stage["name"])

    @property
    def caption(self) -> str:
        return f"{self.title}, seed {self.record['seed']}"

    @property
    def score(self) -> Any:
        """Of its default evaluation. Empty if it has none."""
        wanted = f"evaluate:{self.stage['name']}"
        return next((s for s in self.record["scores"] if s["stage"] == wanted), {})

    @cached_property
    def intact_output(self) -> Output | None:
        output = Slot(self.workspace, self.stage["kind"], self.stage["key"]).usable()
        return output if output and output.ref.digest == self.stage["digest"] else None

    @property
    def output(self) -> Output:
        if self.intact_output is None:
            raise DamagedError(GONE.format(self.caption))
        return self.intact_output

    def policy(self, trust: bool) -> Any:
        """Set to act as it did in its evaluation."""
        from ...artifacts.policies.storage import with_acting  # which imports torch

        policy = load_policy(self.output.path, workspace=self.workspace.root, trust=trust)
        return with_acting(policy, **self.stage["acting"])

    def dataset(self) -> Dataset:
        return open_dataset(self.output.path)

    @property
    def datasets(self) -> "list[StoredStage]":
        """Those that a student trained on."""
        names = [edge["name"] for edge in datasets_of(self.stage["made_from"])]
        return [replace(self, stage=s) for s in self.record["stages"] if s["name"] in names]


def stages_by_name(
    variants: Sequence[StoredVariant], workspace: Workspace
) -> dict[str, list[StoredStage]]:
    """The highest score first, and each result once, though seeds and variants may share it."""
    found = [
        StoredStage(stage, record, variant, workspace)
        for variant in variants
        for record in variant["seeds"]
        for stage in record["stages"]
        if stage["kind"] not in ("evaluation", "estimate")
        # Of a task's own stages, only a trained expert has something of its own to show.
        and ("task" not in stage or stage["algo"] not in (None, "load"))
    ]
    groups: dict[str, dict[str, StoredStage]] = {made.stage["name"]: {} for made in found}
    for made in sorted(found, key=lambda made: -made.score.get("mean_score", -np.inf)):
        groups[made.stage["name"]].setdefault(made.stage["key"], made)
    return {name: list(group.values()) for name, group in groups.items()}
