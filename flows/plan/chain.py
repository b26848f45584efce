"""The stages that an experiment is made of."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...artifacts.interop.source_checks import reader_references
from ...artifacts.policies.bundles import env_files, env_references
from ...rl_core.algorithms import EXPERTS, POLICIES, STUDENTS
from ...rl_core.base.config import StageConfig
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import is_atari
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.play.evaluation_config import Protocol
from ...rl_core.training.devices import resolve_device, resolve_precision
from ...tasks.stage import Stage, fingerprint
from ..settings.experiment import Experiment
from .expert_source import expert_source

# Settings that say where a student runs. Those that change its result are in `Stage.runtime`.
PLACEMENT = ("precision", "world_size", "nodes", "rendezvous")


def build_chain(experiment: Experiment, seed: int) -> list[Stage]:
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
    if isinstance(config, LoadConfig):
        return list(POLICIES.values())
    ours = (EXPERTS if isinstance(config, ExpertConfig) else STUDENTS).get(config.algo)
    encoder = getattr(config, "encoder", None)
    return [ours.learner if ours else config.algo, *([encoder] if encoder else [])]


class Chain:
    def __init__(self, experiment: Experiment, seed: int) -> None:
        self.experiment, self.seed, self.env = experiment, seed, experiment.env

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

    def _expert(self, config: ExpertConfig) -> Stage:
        assert self.env
        env = self.env.for_expert()
        if not isinstance(config, LoadConfig):
            settings, code = {"expert": _own(config)}, code_of(config)
            return self._build("expert", "expert", "expert", config, env, settings, code)
        source = expert_source(config, self.experiment)
        used = ("algo", "target_return", "validation", "env_kwargs")
        settings = {"expert": {name: _own(config)[name] for name in used} | source.settings}
        return self._build(
            *("expert", "expert", "loaded_expert", config, env, settings),
            code=[*code_of(config), *source.code],
            files=source.files,
            seed=0,
            details={"source": config.source, "files": list(config.files)},
        )

    def _demos(self) -> Stage:
        config, inputs = self.experiment.demos, {"expert": "expert"}
        if any(level.checkpoint < 1 for level in config.mix):
            inputs["snapshots"] = "expert"
        settings = {"demos": _own(config, "source", "options")}
        code = code_of(self.experiment.expert)
        return self._build(
            "demos", "demos", "demos", config, self.env, settings, code, inputs=inputs
        )

    def _imported_demos(self) -> Stage:
        config, base = self.experiment.demos, self.experiment.base
        sources = [str(base / Path(source).expanduser()) for source in config.source]
        return self._build(
            *("demos", "demos", "imported_demos", None, self.env and self.env.for_student()),
            settings={"options": config.options.model_dump(mode="json")},
            code=reader_references([Path(source) for source in sources]),
            files=sources,
            seed=config.seed or 0,
            labels={"options": "demos.options"},
            details={"sources": sources},
        )

    def _student(self, name: str, config: StudentConfig) -> Stage:
        inputs, code, env = {"demos": "demos"}, code_of(config), self.env
        if config.needs_expert:
            inputs, code = inputs | {"expert": "expert"}, code + code_of(self.experiment.expert)
        elif env:
            env = env.for_student()
        ranks, device = getattr(config, "world_size", 1), self._runtime(config)["device"]
        details = {key: getattr(config, key) for key in ("nodes", "rendezvous") if ranks > 1}
        return self._build(
            *(name, "student", "ranked_student" if ranks > 1 else "student", config, env),
            settings={"student": _own(config, *config.acting, *PLACEMENT)},
            code=code,
            runtime={"precision": resolve_precision(config.precision, device), "world_size": ranks},
            inputs=inputs,
            labels={"student": f"students.{name}"},
            details=details | {"acting": _acting(config)},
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
        return self._build(
            *(name, "evaluation", "evaluation", config, env.with_kwargs(changes.env_kwargs)),
            settings={"evaluation": evaluation, "acting": _acting(config)},
            code=code_of(config),
            seed=None,
            inputs={"policy": policy} if config else {},
            labels={"acting": f"students.{policy}"},
            details={"policy": policy, "protocol": protocol},
        )

    def _runtime(self, config: StageConfig | None) -> dict[str, Any]:
        if config is None:
            return {"device": "cpu", "threads": 1}
        return {
            "device": resolve_device(config.device or self.experiment.device),
            "threads": config.threads or self.experiment.threads,
        }

    def _build(
        self,
        name: str,
        kind: str,
        task: str,  # the module in tasks/stages/ that computes it
        config: StageConfig | None,
        env: EnvConfig | None,
        settings: dict[str, Any],
        code: Sequence[str] = (),
        files: Sequence[str] = (),
        **rest: Any,
    ) -> Stage:
        experiment, details = self.experiment, rest.pop("details", {})
        references = (f"..tasks.stages.{task}:compute", *code)
        if env:
            settings = settings | {"env": env.model_dump(mode="json", exclude={"subprocesses"})}
            references += (*env_references(settings["env"]), *["ale_py:"] * is_atari(env))
            parts = config, getattr(config, "validation", None)
            envs = [env.with_kwargs(getattr(part, "env_kwargs", {})) for part in parts]
            files = (*files, *sorted({file for each in envs for file in env_files(each)}))
            details = details | {"subprocesses": env.subprocesses}
        notes = experiment.workspace.root / "hashes"
        hashes, libraries = fingerprint(references, tuple(files), experiment.base, notes)
        rest.setdefault("seed", self.seed if config is None or config.seed is None else config.seed)
        return Stage(
            name=name,
            kind=kind,
            settings=settings,
            runtime=self._runtime(config) | rest.pop("runtime", {}),
            code=hashes,
            libraries=libraries,
            details=details,
            base=str(experiment.base),
            references=references,
            files=tuple(files),
            checkpoint_seconds=experiment.checkpoint_seconds,
            **rest,
        )


def _own(config: StageConfig, *others: str) -> dict[str, Any]:
    """A config's settings, but for those that are keyed elsewhere or not at all."""
    return config.model_dump(mode="json", exclude={*StageConfig.model_fields, *others})


def _acting(config: StageConfig | None) -> dict[str, Any]:
    return {name: getattr(config, name) for name in getattr(config, "acting", ())}
