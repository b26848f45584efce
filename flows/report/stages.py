"""An experiment's stages, as its report looks them up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...artifacts.datasets.reader import Dataset, open_dataset
from ...artifacts.loading import load_policy
from ...artifacts.store.outputs import Output, Slot
from ...artifacts.store.results import PolicyScore, SeedRecord, StageEntry, StoredVariant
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

    @property
    def gone(self) -> str:
        return f"The files of {self.caption} are gone or damaged. Run the experiment again."

    def output(self) -> Output | None:
        output = Slot(self.workspace, self.stage["kind"], self.stage["key"]).usable()
        return output if output and output.ref.digest == self.stage["digest"] else None

    def policy(self, trust: bool) -> Any:
        """Set to act as it did in its evaluation."""
        from ...artifacts.policies.storage import with_acting  # which imports torch

        if (output := self.output()) is None:
            raise DamagedError(self.gone)
        policy = load_policy(output.path, workspace=self.workspace.root, trust=trust)
        return with_acting(policy, **self.stage["acting"])

    def demos(self) -> Dataset | None:
        """This seed's. None if they are gone."""
        stage = next(stage for stage in self.record["stages"] if stage["kind"] == "demos")
        output = replace(self, stage=stage).output()
        return open_dataset(output.path) if output else None

    def demo_returns(self) -> np.ndarray | None:
        """None if the demos are gone, or have no rewards."""
        return None if (demos := self.demos()) is None else demos.returns()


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
                    if made.mean_score > first.mean_score:  # a DT asked for another return
                        groups[stage["name"]][stage["key"]] = made
    return {
        name: sorted(group.values(), key=lambda made: -made.mean_score)
        for name, group in groups.items()
    }
