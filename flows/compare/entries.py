"""The rows of a comparison: what the user named, with the scores that are stored for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...artifacts.store.files import hash_json
from ...artifacts.store.results import StoredVariant, Variant, read_results, up_to_date
from ...artifacts.store.trials import Trials, read_trials, trials_of, trials_of_models
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import model_names_of, read_score
from ...artifacts.tracking.trials import find_tried_version
from ...rl_core.base.errors import InputError, suggest
from ..settings.documents import SUFFIXES


@dataclass
class Entry:
    """One model; or one way of training, with a model for each of its seeds."""

    name: str
    records: list[Any]  # each model's score or estimate, with its `seed` and `model_uri`
    ranked: bool = True
    # Of a row from an experiment:
    policy: str | None = None
    algo: str | None = None
    variant: StoredVariant | None = None
    failed_seeds: list[int] = field(default_factory=list)

    @property
    def is_estimated(self) -> bool:
        return "demos_digest" in self.records[0]

    @property
    def mean(self) -> float:
        return float(self.table("value" if self.is_estimated else "scores").mean())

    @property
    def tasks(self) -> list[str] | None:
        """Each episode's."""
        return self.records[0].get("episode_tasks")

    def table(self, of: str = "scores") -> np.ndarray:  # [seeds, episodes]
        return np.array([record[of] for record in self.records])


def conditions_of(record: Any) -> str:
    """A hash of what two scores, or two estimates, must share to be ranked against each other."""
    if "demos_digest" in record:
        return hash_json([record["demos_digest"], record["settings"], record.get("left_out")])
    return hash_json(record["conditions"])


def experiment_name(text: str) -> str:
    """An experiment's file stands for its name."""
    if Path(text).suffix.lower() in SUFFIXES and Path(text).expanduser().is_file():
        from ..settings.experiment import load_experiment

        return load_experiment(text).name
    return text


def find_evidence(
    subjects: Sequence[str], workspace: Workspace
) -> tuple[list[Entry], list[Trials]]:
    """Each subject is a model's URI, an experiment, or `EXPERIMENT/POLICY`."""
    subjects, stored = [experiment_name(subject) for subject in subjects], read_trials(workspace)
    experiments = {subject.partition("/")[0] for subject in subjects} - {"models:"}
    entries: dict[tuple[str, str], Entry] = {}
    tried: dict[str, str] = {}
    for subject in subjects:
        tried |= (own := _tried_policies(subject, stored, workspace) if stored else {})
        try:
            found = _entries_of(subject, workspace, qualified=len(experiments) > 1)
        except InputError:
            if not own:  # else it has no score, but real trials
                raise
            continue
        for entry in found:
            first = entries.setdefault((entry.name, conditions_of(entry.records[0])), entry)
            first.ranked |= entry.ranked
    trials = [t | {"model": tried[t["policy"]]} for t in stored if t["policy"] in tried]
    return list(entries.values()), cast(list[Trials], trials)


def _tried_policies(subject: str, stored: Sequence[Trials], workspace: Workspace) -> dict[str, str]:
    """With their URIs. A version that was deleted and put back has another than its trials name."""
    if subject.startswith("models:"):
        version = find_tried_version(subject, workspace)
        return {version["policy"]: version["model"]} if trials_of(version, stored) else {}
    experiment, _, policy = subject.partition("/")
    names = model_names(read_results(workspace, experiment), policy)
    return {each["policy"]: each["model"] for each in trials_of_models(names, stored)}


def model_names(variants: Sequence[StoredVariant], policy: str = "") -> list[str]:
    """In the registry, of an experiment's policies or of one."""
    stages = [
        stage for variant in variants for seed in variant["seeds"] for stage in seed["stages"]
    ]
    return model_names_of(stage["model_uri"] for stage in stages if policy in ("", stage["name"]))


def _entries_of(subject: str, workspace: Workspace, qualified: bool) -> list[Entry]:
    if subject.startswith("models:"):
        record, uri = read_score(subject, workspace)
        return [Entry(subject, [up_to_date(record) | {"seed": None, "model_uri": uri}])]
    experiment, _, policy = subject.partition("/")
    prefix = f"{experiment}/" if qualified else ""
    entries = experiment_entries(read_results(workspace, experiment), prefix)
    found = [replace(e, ranked=True) for e in entries if e.policy == policy] if policy else entries
    if not found:
        hint = suggest(policy, [str(entry.policy) for entry in entries])
        raise InputError(f"'{subject}' has no scores, estimates or trials. {hint}".strip())
    return found


def experiment_entries(variants: Sequence[StoredVariant], prefix: str = "") -> list[Entry]:
    """A sweep's variants share a row wherever they share the policy and its evaluation."""
    entries: dict[tuple[str, str], Entry] = {}
    for variant in variants:
        results = {seed["seed"]: [*seed["scores"], *seed["estimates"]] for seed in variant["seeds"]}
        algos = {s["name"]: s["algo"] for seed in variant["seeds"] for s in seed["stages"]}
        for records in results.values():
            for record in records:
                policy, stage = record["policy"], record["stage"]
                name = prefix + titled(variant, stage, policy)
                if (row := (name, conditions_of(record))) not in entries:
                    failed = [s for s in results if all(r["stage"] != stage for r in results[s])]
                    ranked, algo = policy != "random", algos.get(policy)
                    entries[row] = Entry(name, [], ranked, policy, algo, variant, failed)
                # A pinned or shared stage is one result, however many seeds used it.
                if all(record["key"] != other["key"] for other in entries[row].records):
                    entries[row].records.append(record)
    return list(entries.values())


def titled(variant: Variant, stage: str, name: str) -> str:
    """The name, with the part of a sweep's grid that makes a difference to the stage."""
    label = variant["stage_labels"].get(stage, variant["label"])
    return f"{name} ({label})" if label else name
