"""The variants of an experiment that `--grid` asks for."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...artifacts.store.files import hash_json
from ...artifacts.store.outputs import Ref
from ...rl_core.base.errors import InputError
from ...rl_core.base.parsing import about
from ..settings.experiment import Experiment, ExperimentSource, load_experiment
from .graph import Graph, resolve

MAX_RUNS = 1000  # variants × seeds


@dataclass(frozen=True)
class Variant:
    choices: tuple[str, ...]  # each like "students.bc.lr=3e-4"
    graph: Graph


def load_variants(
    source: ExperimentSource,
    grid: Sequence[str],
    overrides: Sequence[str] = (),
    seeds: Sequence[int | str] | None = None,
    workspace: str | None = None,
    refresh: Sequence[str] = (),
) -> list[Variant]:
    """Every combination, the last axis changing fastest."""
    axes: dict[str, list[str]] = {}
    for axis in grid:
        key, _, text = (part.strip() for part in axis.partition("="))
        if not key or not (values := split_values(text)):
            raise InputError(f"--grid takes KEY=A,B, as in demos.steps=5,9, not '{axis[:200]}'.")
        if key in ("seeds", "name"):
            raise InputError(f"--grid cannot vary {key}. Use --seeds, or --set name=….")
        if key in axes:
            raise InputError(f"--grid {key} is given twice. List its values once, with commas.")
        axes[key] = [f"{key}={value}" for value in values]
    count = math.prod(map(len, axes.values()))

    experiments: dict[tuple[str, ...], Experiment] = {}
    labels: dict[str, str] = {}  # by a hash of the settings
    for choices in itertools.product(*axes.values()):
        label = ", ".join(choices)
        with about(f"With {label}"):
            experiment = load_experiment(source, [*overrides, *choices], seeds, workspace)
        if (runs := count * len(experiment.seeds)) > MAX_RUNS:
            raise InputError(
                f"This sweep has {runs:,} runs, counting seeds, and the limit is {MAX_RUNS:,}."
            )
        if (settings := hash_json(experiment.model_dump(mode="json"))) in labels:
            raise InputError(f"--grid: '{labels[settings]}' and '{label}' are the same settings.")
        experiments[choices], labels[settings] = experiment, label

    variants, others = [], list(experiments.values())
    for choices, experiment in experiments.items():
        with about(f"With {', '.join(choices)}"):
            variants.append(Variant(choices, resolve(experiment, refresh, others)))
    return variants


def split_values(text: str) -> list[str]:
    """Commas inside brackets or quotes belong to a value, as in `[64,64],[128]`.

    Empty if a bracket is left open or a value is missing.
    """
    values, depth = [""], 0
    for piece in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    return values if all(values) and not depth else []


def stage_labels(variants: Sequence[Variant]) -> list[dict[str, str]]:
    """For each variant's stages, the choices that all the variants with that stage have made."""
    keys = [_ancestries(variant.graph) for variant in variants]
    constant = set(variants[0].choices).intersection(*(other.choices for other in variants))
    common: dict[tuple[str, str], list[str]] = {}  # by a stage's name and key
    for variant, own in zip(variants, keys, strict=True):
        choices = [c for c in variant.choices if c not in constant or len(variants) == 1]
        for stage in own.items():
            common[stage] = [choice for choice in common.get(stage, choices) if choice in choices]
    return [{name: ", ".join(common[name, key]) for name, key in own.items()} for own in keys]


def _ancestries(graph: Graph) -> dict[str, str]:
    """By stage, a hash of all that its key will depend on."""
    refs: dict[str, Ref] = {}
    for stage in graph.stages:
        key = stage.key({role: refs[name] for role, name in stage.inputs.items()})
        refs[stage.name] = Ref(stage.kind, key, digest=key)
    return {name: ref.key for name, ref in refs.items()}
