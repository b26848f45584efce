"""The stages that an experiment is made of."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..rl_core.algorithms import EXPERTS, STUDENTS
from ..rl_core.config import StageConfig, StudentConfig
from ..rl_core.devices import resolve_device
from ..rl_core.errors import InputError, suggest
from ..tasks.stage import Stage, fingerprint
from .experiment import Experiment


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


class Chain:
    def __init__(self, experiment: Experiment, seed: int) -> None:
        self.experiment, self.seed = experiment, seed

    def stages(self) -> Iterator[Stage]:
        experiment = self.experiment
        expert_code = EXPERTS[experiment.expert.algo].learner
        yield self._stage("expert", "expert", experiment.expert, code=[expert_code])
        inputs = {"expert": "expert"}
        if any(level.checkpoint < 1 for level in experiment.demos.mix):
            inputs["snapshots"] = "expert"
        yield self._stage("demos", "demos", experiment.demos, inputs, [expert_code])
        for name, student in experiment.students.items():
            code = STUDENTS[student.algo].learner
            yield self._stage(name, "student", student, {"demos": "demos"}, [code])

        yield self._evaluation("random", None, [])
        yield self._evaluation("expert", experiment.expert, [expert_code])
        for name, student in experiment.students.items():
            yield self._evaluation(name, student, [STUDENTS[student.algo].learner])

    def _stage(
        self,
        name: str,
        kind: str,
        config: StageConfig,
        inputs: dict[str, str] | None = None,
        code: Sequence[str] = (),
    ) -> Stage:
        acting = getattr(config, "acting", ())
        elsewhere = {*StageConfig.model_fields, *acting}
        return self._build(
            name,
            kind,
            config,
            code,
            settings={kind: config.model_dump(mode="json", exclude=elsewhere)},
            seed=self.seed if config.seed is None else config.seed,
            inputs=inputs or {},
            labels={"student": f"students.{name}"},
            details={"acting": {name: getattr(config, name) for name in acting}},
        )

    def _evaluation(self, policy: str, config: StageConfig | None, code: Sequence[str]) -> Stage:
        acting = config.acting if isinstance(config, StudentConfig) else ()
        return self._build(
            f"evaluate:{policy}",
            "evaluation",
            config,
            code,
            settings={
                "evaluation": self.experiment.evaluation.model_dump(mode="json"),
                "acting": {name: getattr(config, name) for name in acting},
            },
            seed=None,
            inputs={"policy": policy} if config else {},
            labels={"acting": f"students.{policy}"},
            details={"policy": policy, "protocol": "default"},
        )

    def _build(
        self,
        name: str,
        kind: str,
        config: StageConfig | None,
        code: Sequence[str],
        settings: dict[str, Any],
        **rest: Any,
    ) -> Stage:
        experiment = self.experiment
        references = (f"..tasks.{kind}:compute", *code)
        hashes, libraries = fingerprint(references, (), experiment.base)
        return Stage(
            name=name,
            kind=kind,
            settings=settings | {"env": experiment.env.model_dump(mode="json")},
            runtime={
                "device": resolve_device(config.device or experiment.device) if config else "cpu",
                "threads": (config.threads or experiment.threads) if config else 1,
            },
            code=hashes,
            libraries=libraries,
            base=str(experiment.base),
            references=references,
            checkpoint_seconds=experiment.checkpoint_seconds,
            **rest,
        )
