"""The stages that an experiment is made of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...artifacts.interop.source_checks import reader_references
from ...artifacts.policies.bundles import env_files, env_folders, env_references
from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.config import StageConfig
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import UNKEYED, EnvConfig
from ...rl_core.envs.making import simulator_references
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.rollout.demos_config import DemosConfig
from ...rl_core.rollout.evaluation_config import Protocol
from ...rl_core.students.supervised_config import ParallelConfig
from ...rl_core.training.devices import resolve_device, resolve_precision
from ...rl_core.usercode.memo import memoized_lookups
from ...tasks.stage import NO_DETAILS, Compute, Details, Stage, fingerprint
from ..settings.experiment import Experiment
from .demo_sources import distinct_demo_paths
from .expert_source import expert_source
from .placement import benefits_from_gpu

# Settings that say where ranks run. Those that change the result are in `Stage.runtime`.
PLACEMENT = ("world_size", "nodes", "rendezvous")


@memoized_lookups()
def build_graph(experiment: Experiment, seed: int) -> list[Stage]:
    """One seed's stages, each after those that it needs."""
    return list(Chain(experiment, seed).stages())


def stages_to_refresh(chain: Sequence[Stage], names: Sequence[str]) -> set[str]:
    """`names` are stages' names, or kinds of stage."""
    choices = dict.fromkeys([stage.name for stage in chain] + [stage.kind for stage in chain])
    for name in names:
        if name not in choices:
            raise InputError(f"--refresh: there is no stage '{name}'. {suggest(name, choices)}")
    return {stage.name for stage in chain if stage.name in names or stage.kind in names}


def code_of(config: ExpertConfig | StudentConfig | None) -> list[str]:
    """References to what trains and runs a policy."""
    if config is None:
        return []
    ours = (EXPERTS if isinstance(config, ExpertConfig) else STUDENTS).get(config.algo)
    references = [ours.learner if ours else config.algo]
    if ours and isinstance(ours.settings, str):
        references.append(ours.settings)
    if isinstance(config, StudentConfig):
        references += config.code_references()
    return references


class Chain:
    def __init__(self, experiment: Experiment, seed: int) -> None:
        self.experiment, self.seed, self.env = experiment, seed, experiment.env
        expert = experiment.expert
        self.source = expert_source(expert, experiment) if isinstance(expert, LoadConfig) else None

    def stages(self) -> Iterator[Stage]:
        experiment = self.experiment
        if experiment.expert:
            yield self._expert(experiment.expert)
        yield self._imported_demos() if experiment.demos.source else self._demos()
        for name, student in experiment.students.items():
            yield self._student(name, student)
        policies = {"random": None} | ({"expert": experiment.expert} if experiment.expert else {})
        protocols = {"default": Protocol(), **experiment.evaluation.protocols} if self.env else {}
        for protocol, changes in protocols.items():
            for policy, config in {**policies, **experiment.students}.items():
                yield self._evaluation(policy, config, protocol, changes)
        if not self.env and experiment.estimate.enabled:
            yield from (self._estimate(*student) for student in experiment.students.items())

    def _expert(self, config: ExpertConfig) -> Stage:
        assert self.env
        env = self.env.for_expert()
        if config.subprocesses is not None:
            env = env.model_copy(update={"subprocesses": config.subprocesses})
        if not isinstance(config, LoadConfig):
            return self._stage(
                name="expert",
                kind="expert",
                config=config,
                env=env,
                settings={"expert": _own(config, "subprocesses")} | self._score(),
                code=code_of(config),
                seed=self._seed(config),
            )
        source = self.source
        assert source
        used = ("algo", "target_return", "target_score", "validation", "env_kwargs")
        settings = {name: _own(config)[name] for name in used} | source.settings
        return self._stage(
            name="expert",
            kind="expert",
            module="loaded_expert",
            config=config,
            env=env,
            settings={"expert": settings} | self._score(),
            code=[*source.policy, *source.code],
            files=source.files,
            seed=0,
            details={**NO_DETAILS, "source": source.place, "files": list(config.files)},
        )

    def _demos(self) -> Stage:
        config, inputs = self.experiment.demos, {"expert": "expert"}
        if config.replay or any(level.checkpoint < 1 for level in config.mix):
            inputs["snapshots"] = "expert"
        unkeyed = ("source", "where_from", "options", "processes")
        settings: dict[str, Any] = {"demos": _own(config, *unkeyed)}
        if config.replay and (expert := self.experiment.expert):
            settings["expert_env_kwargs"] = _own(expert)["env_kwargs"]
            if "steps" not in config.model_fields_set:  # all that the expert played
                settings["demos"]["steps"] = None
        return self._stage(
            name="demos",
            kind="demos",
            config=config,
            env=self.env,
            settings=settings,
            code=self._code(self.experiment.expert),
            seed=self._seed(config),
            inputs=inputs,
            details={**NO_DETAILS, "processes": config.processes},
        )

    def _imported_demos(self) -> Stage:
        config, paths = self.experiment.demos, distinct_demo_paths(self.experiment)
        sources = [str(path) for path in paths]
        return self._stage(
            name="demos",
            kind="demos",
            module="imported_demos",
            config=None,
            env=self.env and self.env.for_student(),
            settings={"options": config.options.model_dump(mode="json")},
            code=reader_references(paths),
            files=sources,
            seed=config.seed or 0,
            labels={"options": "demos.options"},
            details={**NO_DETAILS, "sources": sources},
            plays=False,
        )

    def _student(self, name: str, config: StudentConfig) -> Stage:
        inputs, code, env = {"demos": "demos"}, code_of(config), self.env
        if config.needs_expert:
            inputs, code = inputs | {"expert": "expert"}, code + self._code(self.experiment.expert)
        elif env:
            env = env.for_student()
        details: Details = {**NO_DETAILS, "acting": _acting(config)}
        elsewhere, ranks = ("precision", *config.acting), 1
        if isinstance(config, ParallelConfig):
            elsewhere, ranks = (*elsewhere, *PLACEMENT), config.world_size
            details = {**details, "nodes": config.nodes, "rendezvous": config.rendezvous}
        plays = config.validation.episodes or config.validation.stop_return is not None
        runtime = self._runtime(config)
        precision = resolve_precision(config.precision, runtime["device"])
        return self._stage(
            name=name,
            kind="student",
            module="ranked_student" if ranks > 1 else "student",
            config=config,
            env=env,
            settings={"student": _own(config, *elsewhere)} | (self._score() if plays else {}),
            code=code,
            seed=self._seed(config),
            runtime={**runtime, "precision": precision, "world_size": ranks},
            inputs=inputs,
            labels={"student": f"students.{name}"},
            details=details,
            plays=bool(plays) or config.needs_expert,
        )

    def _evaluation(
        self,
        policy: str,
        config: ExpertConfig | StudentConfig | None,
        protocol: str,
        changes: Protocol,
    ) -> Stage:
        assert self.env
        env = self.env.for_expert() if policy == "expert" else self.env.for_student()
        evaluation = self.experiment.evaluation.model_dump(
            mode="json", exclude={"protocols", "reference"}
        )
        evaluation["episodes"] = changes.episodes or evaluation["episodes"]
        name = f"evaluate:{policy}" + ("" if protocol == "default" else f":{protocol}")
        return self._stage(
            name=name,
            kind="evaluation",
            config=config,
            env=env.with_kwargs(changes.env_kwargs),
            settings={"evaluation": evaluation, "acting": _acting(config)},
            code=self._code(config),
            seed=None,
            inputs={"policy": policy} if config else {},
            labels={"acting": f"students.{policy}"},
            details={**NO_DETAILS, "policy": policy, "protocol": protocol},
        )

    def _estimate(self, policy: str, config: StudentConfig) -> Stage:
        settings = self.experiment.estimate.model_dump(mode="json", exclude={"enabled"})
        return self._stage(
            name=f"estimate:{policy}",
            kind="estimate",
            config=None,
            env=None,
            settings={"estimate": settings, "acting": _acting(config)},
            code=code_of(config),
            seed=None,
            inputs={"policy": policy, "demos": "demos"},
            labels={"acting": f"students.{policy}"},
            details={**NO_DETAILS, "policy": policy},
            plays=False,
        )

    def _runtime(self, config: StageConfig | None) -> Compute:
        plain = Compute(device="cpu", threads=1, precision="float32", world_size=1)
        if config is None:
            return plain
        asked = config.device or self.experiment.device
        return {
            **plain,
            "device": resolve_device(asked, lambda: benefits_from_gpu(config, self.experiment)),
            "threads": config.threads or self.experiment.threads,
        }

    def _code(self, config: ExpertConfig | StudentConfig | None) -> list[str]:
        if isinstance(config, LoadConfig) and self.source:
            return list(self.source.policy)
        return code_of(config)

    def _seed(self, config: StageConfig) -> int:
        return self.seed if config.seed is None else config.seed

    def _score(self) -> dict[str, str]:
        """What validation goes by, for the stages that validate."""
        score = self.experiment.evaluation.score
        return {} if score == "return" else {"score": score}

    def _stage(
        self,
        *,
        name: str,
        kind: str,
        module: str | None = None,  # in tasks/stages/, if it is not named as the kind
        config: StageConfig | None,
        env: EnvConfig | None,
        settings: dict[str, Any],
        code: Sequence[str],
        seed: int | None,
        files: Sequence[str] = (),
        runtime: Compute | None = None,
        inputs: dict[str, str] | None = None,
        labels: dict[str, str] | None = None,
        details: Details = NO_DETAILS,
        plays: bool = True,
    ) -> Stage:
        experiment, folders = self.experiment, set[str]()
        references = (f"..tasks.stages.{module or kind}:compute", *code)
        if self.source and self.source.acting and "expert" in (inputs or {}).values():
            settings = settings | {"expert_acting": self.source.acting}
        if env:
            settings = settings | {"env": env.model_dump(mode="json", exclude=set(UNKEYED))}
            references += (*env_references(settings["env"]), *simulator_references(env))
            changes = {} if kind == "evaluation" else _env_changes(config)
            played = [env, *map(env.with_kwargs, (changes, settings.get("expert_env_kwargs", {})))]
            folders = {folder for each in played for folder in env_folders(each)}
            files = (*files, *sorted({file for each in played for file in env_files(each)}))
            details = {**details, "env": env.model_dump(include=set(UNKEYED))}
        notes, expert = experiment.workspace.hashes, experiment.expert
        declared = {
            "env": env and env.files,
            "expert": isinstance(expert, LoadConfig) and expert.files,
        }
        hashes, libraries = fingerprint(references, tuple(files), experiment.base, notes)
        return Stage(
            name=name,
            kind=kind,
            settings=settings,
            seed=seed,
            runtime=runtime or self._runtime(config),
            code=hashes,
            libraries=libraries,
            inputs=inputs or {},
            labels={"score": "evaluation.score"} | (labels or {}),
            details=details,
            base=str(experiment.base),
            references=references,
            files=tuple(files),
            folders=tuple(sorted(folders)),
            plays=plays,
            checkpoint_seconds=experiment.checkpoint_seconds,
            declared=tuple(name for name, listed in declared.items() if listed),
            assume_unchanged=experiment.assume_unchanged,
        )


def _env_changes(config: StageConfig | None) -> Mapping[str, Any]:
    """The changes to `env.kwargs` that a stage plays with."""
    if isinstance(config, StudentConfig):
        return config.validation.env_kwargs
    return config.env_kwargs if isinstance(config, ExpertConfig | DemosConfig) else {}


def _own(config: StageConfig, *others: str) -> dict[str, Any]:
    """A config's settings, but for those that are keyed elsewhere or not at all."""
    return config.model_dump(mode="json", exclude={*StageConfig.model_fields, *others})


def _acting(config: StageConfig | None) -> dict[str, Any]:
    if not isinstance(config, StudentConfig):
        return {}
    return config.model_dump(mode="json", include=set(config.acting))
