"""What each student takes from its datasets' schemas and from its init."""

from collections.abc import Mapping

from ...artifacts.policies.description import Description, schema_in
from ...rl_core.base.alignment import align, merge_schemas
from ...rl_core.base.architecture import (
    FIXED,
    RESIDUAL_KINDS,
    Architecture,
    architecture_of,
    inherit_architecture,
)
from ...rl_core.base.errors import InputError
from ...rl_core.base.parsing import about
from ...rl_core.base.schema import Schema
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.finetuning.config import FinetuneConfig
from ..settings.experiment import Experiment
from .facts import Facts, has_function_expert

Students = Mapping[str, StudentConfig]  # as they will be trained
UNKNOWN = Architecture(None, {})  # until the init is loaded


def students_as_trained(
    experiment: Experiment, facts: Facts, imported: Mapping[str, Schema]
) -> Students:
    """Refuses what cannot be aligned or inherited, as far as is known with these imports.

    The results are for checks. A key has the settings as written, and the stage inherits again.
    """
    schemas, architectures = dict(imported), {"expert": UNKNOWN}  # by stage
    if facts.env:
        recorded = [name for name, data in experiment.all_datasets.items() if data.is_recorded]
        schemas |= dict.fromkeys(recorded, facts.env.student)
    if facts.expert and facts.expert.description:
        schemas["expert"], architectures["expert"] = _described(facts.expert.description)
    elif has_function_expert(experiment):
        architectures["expert"] = Architecture("function", {})
    elif facts.env and experiment.expert and not facts.expert:
        schemas["expert"] = facts.env.expert
        architectures["expert"] = architecture_of(experiment.expert)

    students = {}
    for name, stage in experiment.outline.items():
        if stage.kind != "student":
            continue
        config, stored = experiment.students[name], facts.inits.get(name)
        if stored and stored.description:
            schema, init = _described(stored.description)
        else:
            schema, init = schemas.get(config.init or ""), architectures.get(config.init or "")
        datasets = {f"the dataset '{d}'": schemas[d] for d in config.datasets if d in schemas}
        if schema:
            env = {"the env": facts.env.student} if facts.env else {}
            with about(f"{stage.table}.init"):
                for owner, source in (env | datasets).items():
                    align(source, schema, (owner, "the init"))
        elif datasets:
            with about(f"{stage.table}.datasets"):
                merged = merge_schemas(datasets)
            if len(datasets) == len(config.datasets) and not config.init:  # else not known yet
                schema = merged
        if schema:
            schemas[name] = schema
            with about(stage.table):
                config = config.for_schema(schema)
        try:
            students[name] = inherit_architecture(config, init or UNKNOWN, schema)
        except InputError as error:  # which starts with the setting's name
            raise InputError(f"{stage.table}.{error}") from error
        architectures[name] = init or architecture_of(config)
        if isinstance(config, FinetuneConfig):
            kind = (init or UNKNOWN).kind or ""
            if kind == "dt" or ":" in kind:
                raise InputError(f"{stage.table}.init: {config.refusal(kind)}")
            if kind in RESIDUAL_KINDS and config.actor_hidden is not None:
                raise InputError(
                    f"{stage.table}.actor_hidden: the residual comes with the init. Remove it."
                )
            architectures[name] = Architecture("residual", {})

    for stage in experiment.outline.values():
        if stage.kind == "estimate" and set(stage.inputs.values()) <= schemas.keys():
            logs, policy = stage.inputs["demos"], stage.inputs["policy"]
            with about("estimate.dataset"):
                align(schemas[logs], schemas[policy], (f"the dataset '{logs}'", f"'{policy}'"))
    return students


def without_restated_architectures(experiment: Experiment, students: Students) -> Experiment:
    """A setting that only repeats the init's changes no result, so it must change no key."""
    configs = dict(experiment.students)
    for name, config in configs.items():
        if students[name]._init_kind and config.starts_from:  # so they are known to agree
            # An empty `hidden` is not inherited, and so is the critics' own.
            kept = {key: value for key, value in config if key not in FIXED or value == ()}
            configs[name] = config.model_construct(config.model_fields_set & kept.keys(), **kept)
    return experiment.model_copy(update={"students": configs})


def with_inherited_acting(experiment: Experiment, facts: Facts) -> Experiment:
    """A fine-tuned policy samples as its init does, or the two could not be compared."""
    policies = experiment.policies
    for name in experiment.outline:
        if not isinstance(config := policies.get(name), FinetuneConfig):
            continue
        stored = facts.inits.get(name) or (facts.expert if config.init == "expert" else None)
        if stored and stored.description:
            acting = stored.description["acting"]
        else:
            acting = dict(policies.get(config.init or "", {}))
        if not config.model_fields_set.intersection(config.acting):
            inherited = {key: acting[key] for key in config.acting if acting.get(key)}
            policies[name] = config.with_values(**inherited)
    students = {name: policies[name] for name in experiment.students}
    return experiment.model_copy(update={"students": students})


def _described(description: Description) -> tuple[Schema, Architecture]:
    return schema_in(description), Architecture(description["kind"], description["settings"])
