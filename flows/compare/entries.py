"""The rows of a comparison: what the user named, with the scores that are stored for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import StoredVariant, Variant, read_results, up_to_date
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError, suggest
from ..settings.documents import SUFFIXES


class Model(NamedTuple):
    record: Any  # a ScoreRecord, or with no env an EstimateRecord
    uri: str | None = None
    seed: int | None = None


@dataclass
class Entry:
    """One model; or one way of training, with a model for each of its seeds."""

    name: str
    models: list[Model] = field(default_factory=list)
    ranked: bool = True
    # Of a row from an experiment:
    policy: str | None = None
    algo: str | None = None
    variant: StoredVariant | None = None
    failed_seeds: list[int] = field(default_factory=list)

    @property
    def records(self) -> list[Any]:
        return [model.record for model in self.models]

    @property
    def is_estimated(self) -> bool:
        return "demos_digest" in self.records[0]

    @property
    def conditions(self) -> Any:
        return conditions_of(self.records[0])

    @property
    def mean(self) -> float:
        return float(self.table("value" if self.is_estimated else "scores").mean())

    def table(self, of: str = "scores") -> np.ndarray:  # [seeds, episodes]
        return np.array([score[of] for score in self.records])


def conditions_of(record: Any) -> Any:
    """What two scores, or two estimates, must share to be ranked against each other."""
    if "demos_digest" in record:
        return [record["demos_digest"], record["settings"], record.get("left_out")]
    return record["conditions"]


def experiment_name(text: str) -> str:
    """An experiment's file stands for its name."""
    if Path(text).suffix.lower() in SUFFIXES and Path(text).expanduser().is_file():
        from ..settings.experiment import load_experiment

        return load_experiment(text).name
    return text


def find_entries(subjects: Sequence[str], workspace: Workspace) -> list[Entry]:
    """Each subject is a model's URI, an experiment, or `EXPERIMENT/POLICY`."""
    named = {
        subject: experiment_name(subject).partition("/")
        for subject in subjects
        if not subject.startswith("models:")
    }
    several = len({experiment for experiment, _, _ in named.values()}) > 1
    entries: dict[tuple[str, str], Entry] = {}
    for subject in subjects:
        if subject in named:
            experiment, _, policy = named[subject]
            found = _named_entries(
                experiment, policy, f"{experiment}/" if several else "", workspace
            )
        else:
            from ...artifacts.tracking.registry import read_score

            record, uri = read_score(subject, workspace)
            found = [Entry(subject, [Model(up_to_date(record), uri)])]
        for entry in found:
            first = entries.setdefault((entry.name, hash_json(entry.conditions)), entry)
            first.ranked |= entry.ranked
    return list(entries.values())


def _named_entries(experiment: str, policy: str, prefix: str, workspace: Workspace) -> list[Entry]:
    everything = experiment_entries(read_results(workspace, experiment), prefix)
    if not everything:
        raise InputError(
            f"'{experiment}' has no scores: it has no env or estimates, or its evaluations failed."
        )
    if not policy:
        return everything
    if not (found := [replace(e, ranked=True) for e in everything if e.policy == policy]):
        hint = suggest(policy, sorted({str(entry.policy) for entry in everything}))
        raise InputError(f"'{experiment}' has no scores for '{policy}'. {hint}".strip())
    return found


def experiment_entries(variants: Sequence[StoredVariant], prefix: str = "") -> list[Entry]:
    """A sweep's variants share a row wherever they share the policy and its evaluation."""
    entries: dict[tuple[str, str], Entry] = {}
    for variant in variants:
        results = {seed["seed"]: [*seed["scores"], *seed["estimates"]] for seed in variant["seeds"]}
        algos = {s["name"]: s["algo"] for seed in variant["seeds"] for s in seed["stages"]}
        for seed, records in results.items():
            for record in records:
                policy, stage = record["policy"], record["stage"]
                name = prefix + titled(variant, stage, policy)
                if (row := (name, hash_json(conditions_of(record)))) not in entries:
                    failed = [s for s in results if all(r["stage"] != stage for r in results[s])]
                    ranked = policy != "random"
                    entries[row] = Entry(
                        name, [], ranked, policy, algos.get(policy), variant, failed
                    )
                # A pinned or shared stage is one result, however many seeds used it.
                if all(record["key"] != other["key"] for other in entries[row].records):
                    entries[row].models.append(Model(record, record["model_uri"], seed))
    return list(entries.values())


def titled(variant: Variant, stage: str, name: str) -> str:
    """The name, with the part of a sweep's grid that makes a difference to the stage."""
    label = variant["stage_labels"].get(stage, variant["label"])
    return f"{name} ({label})" if label else name
