"""An experiment's stages, as its report looks them up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...artifacts.datasets.reader import Dataset, open_dataset
from ...artifacts.loading import load_policy
from ...artifacts.store.outputs import Output, Slot
from ...artifacts.store.results import (
    PolicyScore,
    SeedRecord,
    StageEntry,
    StoredVariant,
    datasets_of,
)
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DamagedError
from ..compare.entries import titled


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
    def score(self) -> PolicyScore | None:
        wanted = f"evaluate:{self.stage['name']}"
        return next((s for s in self.record["scores"] if s["stage"] == wanted), None)

    @property
    def mean_score(self) -> float:
        return self.score["mean_score"] if self.score else -np.inf

    @property
    def caption(self) -> str:
        return f"{self.title}, seed {self.record['seed']}"

    @cached_property
    def output(self) -> Output:
        output = Slot(self.workspace, self.stage["kind"], self.stage["key"]).usable()
        if output is None or output.ref.digest != self.stage["digest"]:
            raise DamagedError(
                f"The files of {self.caption} are gone or damaged. Run the experiment again."
            )
        return output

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
    groups: dict[str, dict[str, StoredStage]] = defaultdict(dict)
    for variant in variants:
        for record in variant["seeds"]:
            for stage in record["stages"]:
                if stage["kind"] not in ("evaluation", "estimate"):
                    made = StoredStage(stage, record, variant, workspace)
                    first = groups[stage["name"]].setdefault(stage["key"], made)
                    if made.mean_score > first.mean_score:  # a DT with another target
                        groups[stage["name"]][stage["key"]] = made
    return {
        name: sorted(group.values(), key=lambda made: -made.mean_score)
        for name, group in groups.items()
    }
