"""The rows of a comparison: what the user named, with the scores that are stored for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import (
    Conditions,
    EstimateRecord,
    ScoreRecord,
    StoredVariant,
    Variant,
    read_results,
)
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError, suggest
from ..settings.documents import SUFFIXES


class Model(NamedTuple):
    score: ScoreRecord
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
    def scores(self) -> list[ScoreRecord]:
        return [model.score for model in self.models]

    @property
    def conditions(self) -> Conditions:
        return self.scores[0]["conditions"]

    def table(self, of: Literal["scores", "returns"] = "scores") -> np.ndarray:  # [seeds, episodes]
        return np.array([score[of] for score in self.scores])


@dataclass
class EstimatedEntry:
    """Likewise for policies with no env. All its estimates are from the same logs and settings."""

    name: str
    algo: str | None = None
    models: list[tuple[EstimateRecord, str | None]] = field(default_factory=list)  # with URIs
    ranked: bool = True

    @property
    def estimates(self) -> list[EstimateRecord]:
        return [estimate for estimate, _ in self.models]

    @property
    def conditions(self) -> list[object]:
        return estimate_conditions(self.estimates[0])


def estimate_conditions(estimate: EstimateRecord) -> list[object]:
    return [estimate["demos_digest"], estimate["settings"]]


def experiment_name(text: str) -> str:
    """An experiment's file stands for its name."""
    if Path(text).suffix.lower() in SUFFIXES and Path(text).expanduser().is_file():
        from ..settings.experiment import load_experiment

        return load_experiment(text).name
    return text


def find_entries(subjects: Sequence[str], workspace: Workspace) -> list[Entry | EstimatedEntry]:
    """Each subject is a model's URI, an experiment, or `EXPERIMENT/POLICY`."""
    named = {
        subject: experiment_name(subject).partition("/")
        for subject in subjects
        if not subject.startswith("models:")
    }
    several = len({experiment for experiment, _, _ in named.values()}) > 1
    entries: dict[tuple[str, str], Entry | EstimatedEntry] = {}
    for subject in subjects:
        if subject in named:
            experiment, _, policy = named[subject]
            variants = read_results(workspace, experiment)
            found = experiment_entries(variants, f"{experiment}/" * several, policy)
            if not found and policy:
                records = [record for variant in variants for record in variant["seeds"]]
                known = {s["policy"] for r in records for s in r["scores"] + r.get("estimates", [])}
                hint = suggest(policy, sorted(known))
                raise InputError(f"'{experiment}' has no scores for '{policy}'. {hint}".strip())
            if not found:
                raise InputError(
                    f"'{experiment}' has no scores: it has no env and no estimates, or its "
                    "evaluations failed."
                )
        else:
            from ...artifacts.tracking.registry import read_score

            record, uri = read_score(subject, workspace)
            found = [
                Entry(subject, [Model(record, uri)])
                if "conditions" in record
                else EstimatedEntry(subject, None, [(record, uri)])
            ]
        for entry in found:
            first = entries.setdefault((entry.name, hash_json(entry.conditions)), entry)
            first.ranked |= entry.ranked
    return list(entries.values())


def experiment_entries(
    variants: Sequence[StoredVariant], prefix: str = "", only: str = ""
) -> list[Entry | EstimatedEntry]:
    """A sweep's variants share a row wherever they share the policy and its evaluation."""
    return [*_scored(variants, prefix, only), *_estimated(variants, prefix, only)]


def _estimated(variants: Sequence[StoredVariant], prefix: str, only: str) -> list[EstimatedEntry]:
    entries: dict[tuple[str, str], EstimatedEntry] = {}
    for variant, record in ((v, record) for v in variants for record in v["seeds"]):
        algos = {stage["name"]: stage["algo"] for stage in record["stages"]}
        for estimate in record.get("estimates", ()):
            if only in ("", policy := estimate["policy"]):
                name = prefix + titled(variant, estimate["stage"], policy)
                row = name, hash_json(estimate_conditions(estimate))
                entry = entries.setdefault(row, EstimatedEntry(name, algos[policy]))
                if all(estimate["key"] != other["key"] for other in entry.estimates):
                    entry.models.append((estimate, estimate["model_uri"]))
    return list(entries.values())


def _scored(variants: Sequence[StoredVariant], prefix: str, only: str) -> list[Entry]:
    entries: dict[tuple[str, str], Entry] = {}
    for variant in variants:
        for record in variant["seeds"]:
            algos = {stage["name"]: stage["algo"] for stage in record["stages"]}
            for score in record["scores"]:
                if only not in ("", policy := score["policy"]):
                    continue
                name = prefix + titled(variant, score["stage"], policy)
                if (row := (name, hash_json(score["conditions"]))) not in entries:
                    ranked = bool(only) or policy != "random"
                    failed = _seeds_without(variant, score["stage"])
                    entries[row] = Entry(
                        name, [], ranked, policy, algos.get(policy), variant, failed
                    )
                # A pinned or shared stage is one result, however many seeds used it.
                if all(score["key"] != other["key"] for other in entries[row].scores):
                    entries[row].models.append(Model(score, score["model_uri"], record["seed"]))
    return list(entries.values())


def _seeds_without(variant: StoredVariant, evaluation: str) -> list[int]:
    return [
        record["seed"]
        for record in variant["seeds"]
        if all(score["stage"] != evaluation for score in record["scores"])
    ]


def titled(variant: Variant, stage: str, name: str) -> str:
    """The name, with the part of a sweep's grid that makes a difference to the stage."""
    label = variant["stage_labels"].get(stage, variant["label"])
    return f"{name} ({label})" if label else name
