"""Fill in each stage of an experiment's outline: the settings, code and files of its key."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...artifacts.curation.edits_config import Edits
from ...artifacts.interop.formats import format_of
from ...artifacts.interop.source_checks import reader_references
from ...artifacts.policies.bundles import env_files, env_folders, envs_references
from ...rl_core.algorithms import EXPERTS, STUDENTS
from ...rl_core.base.config import StageConfig
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.sentence_model import model_files
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import UNKEYED, EnvConfig
from ...rl_core.envs.making import simulator_references
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.finetuning.config import FinetuneConfig
from ...rl_core.no_effect import has_images
from ...rl_core.rollout.evaluation_config import Protocol
from ...rl_core.rollout.tasks import Task
from ...rl_core.students.supervised_config import ParallelConfig
from ...rl_core.training.devices import is_large, resolve_device, resolve_precision
from ...tasks.stage import ComputeSettings, Stage, fingerprint
from ..settings.dataset_config import EDITS, Demos
from ..settings.experiment import Experiment
from ..settings.outline import Outline, upstream
from .facts import Facts

EACH_SEED = -1  # stands for each of the experiment's `seeds`
TEXT_LIBRARIES = ("sentence_transformers:", "transformers:")
ON_ONE_CORE = ComputeSettings(device="cpu", threads=1, precision="float32", world_size=1)


class StageBuilder:
    def __init__(self, experiment: Experiment, facts: Facts) -> None:
        self.experiment, self.facts, self.env = experiment, facts, experiment.env
        self.outline, self.policies = experiment.outline, experiment.policies
        self.tasks = experiment.student_tasks
        self.score = {"score": experiment.evaluation.score}  # for the stages that validate

    def build(self, outline: Outline) -> Stage:
        build = {
            "expert": self.loaded_expert if self.facts.expert else self.trained_expert,
            "demos": self.dataset,
            "student": self.student,
            "evaluation": self.evaluation,
            "estimate": self.estimate,
        }
        return build[outline.kind](outline)

    def trained_expert(self, outline: Outline) -> Stage:
        config = self.experiment.expert
        assert config
        settings = {"expert": _own(config, "subprocesses")} | self.score
        return self.stage(outline, "expert", settings, self._expert_env(config), config.env_kwargs)

    def loaded_expert(self, outline: Outline) -> Stage:
        config, source = self.experiment.expert, self.facts.expert
        assert isinstance(config, LoadConfig) and source
        used = ("algo", "target_return", "target_score", "validation", "env_kwargs")
        own = {name: _own(config)[name] for name in used} | source.settings
        stage = self.stage(
            outline,
            "loaded_expert",
            {"expert": own} | self.score,
            self._expert_env(config),
            config.env_kwargs,
            code=[source.place] if "source" in source.settings else [],  # a function
            files=source.files,
            details={"source": source.place, "files": list(config.files)},
        )
        return replace(stage, seed=0)

    def dataset(self, outline: Outline) -> Stage:
        config = self.experiment.all_datasets[outline.name]
        if config.from_:
            edits = config.model_dump(mode="json", include=set(Edits.model_fields))
            stage = self.stage(outline, "curated_demos", {"edits": edits}, env=None)
            return replace(stage, seed=0, steps_env=False)
        return self._imported(outline, config) if config.source else self._recorded(outline, config)

    def _imported(self, outline: Outline, config: Demos) -> Stage:
        paths = self.facts.sources[outline.name]
        sources = [str(path) for path in paths]
        env = self.tasks[0].env if self.tasks else self.env  # it gives the data its spaces
        stage = self.stage(
            outline,
            "imported_demos",
            {"options": config.options.model_dump(mode="json")},
            env and env.for_student(),
            code=reader_references(paths),
            files=sources,
            details={"sources": sources},
        )
        return replace(stage, seed=config.seed or 0, steps_env=False)

    def _recorded(self, outline: Outline, config: Demos) -> Stage:
        assert self.env
        demos = _own(
            config, "source", "policy", "where_from", "options", "processes", "from_", *EDITS
        )
        settings: dict[str, Any] = {"demos": demos}
        if config.episodes:
            demos["steps"] = None
        policy, env, env_kwargs = self.policies[config.policy], self.env, config.env_kwargs
        if isinstance(policy, StudentConfig):  # it sees and acts as in its evaluation
            env, settings["acting"] = env.for_student(), _acting(policy)
            samples = settings["acting"].pop("sample", False)
            demos["sample"] = config.sample if "sample" in config.model_fields_set else samples
        elif config.replay:
            env_kwargs = settings["expert_env_kwargs"] = _own(policy)["env_kwargs"]
            if "steps" not in config.model_fields_set:  # all of the expert's training
                demos["steps"] = None
        # So that two recordings share no episodes. The expert's `demos` keep the seed's own.
        if not config.replay and (outline.name, config.policy) != ("demos", "expert"):
            settings["own_seeds"] = True
        details = {"processes": config.processes}
        return self.stage(outline, "demos", settings, env, env_kwargs, details=details)

    def student(self, outline: Outline) -> Stage:
        config, env, code, world_size = self.experiment.students[outline.name], self.env, [], 1
        details: dict[str, Any] = {"acting": _acting(config)}
        keyed_elsewhere = ["datasets", "init", "trust", "precision", "text_encoder", *config.acting]
        if isinstance(config, ParallelConfig):
            keyed_elsewhere += ["world_size", "nodes", "rendezvous"]
            world_size = config.world_size
            details |= {"nodes": config.nodes, "rendezvous": config.rendezvous}
        settings: dict[str, Any] = {"student": _own(config, *keyed_elsewhere)}
        validates = bool(config.validation.episodes) or config.validation.stop_return is not None
        if validates:
            settings |= self.score
        module = "ranked_student" if world_size > 1 else "student"
        if isinstance(config, FinetuneConfig):  # how it acts decides what it learns from
            module, settings["student"] = "finetuned_student", settings["student"] | _acting(config)
        if init := self.facts.inits.get(outline.name):
            settings["init"] = {"digest": init.settings["model"]["digest"]}
            details |= {"source": init.place, "train": _compute_in(module)}
            module, code = "stored_init", [details["train"]]
        tasks = self.tasks
        if config.needs_expert:  # so its envs show the expert's view too
            references, acting = self.asked_experts()
            code += references
            settings |= {"expert_acting": acting} if acting else {}
            tasks = [replace(task, env=self.experiment.tasks[task.name].env) for task in tasks]
        elif env:
            env = env.for_student()
        files = []
        if config.text_encoder:  # the model's content is in the key, and not its name
            folder = self.facts.text_encoders[outline.name]
            files = [str(file) for file in model_files(folder)]
            details["text_encoder"] = {"name": config.text_encoder, "folder": str(folder)}
        env_kwargs = config.validation.env_kwargs
        stage = self.stage(
            outline,
            module,
            settings,
            env,
            env_kwargs,
            tasks=tasks,
            code=code,
            files=files,
            details=details,
        )
        precision = resolve_precision(config.precision, stage.runtime["device"])
        return replace(
            stage,
            runtime=stage.runtime | {"precision": precision, "world_size": world_size},
            shares=_shares(config, outline),
            steps_env=validates or config.needs_expert,
        )

    def asked_experts(self) -> tuple[list[str], dict[str, Any]]:
        """For a student that asks the expert: its code, and how it acts if it is a stored model."""
        loaded = self.facts.expert
        acting = loaded.settings["model"]["acting"] if loaded and loaded.description else {}
        return self._policy_code("expert"), acting

    def evaluation(self, outline: Outline) -> Stage:
        assert self.env
        evaluation, details = self.evaluation_settings(outline)
        name, protocols = details["policy"], self.experiment.evaluation.protocols
        settings = {"evaluation": evaluation, "acting": _acting(self.policies.get(name))}
        view = self.env.for_expert() if name == "expert" else self.env.for_student()
        env = view.with_kwargs(protocols.get(details["protocol"], Protocol()).env_kwargs)
        return self.stage(outline, "evaluation", settings, env, details=details)

    def evaluation_settings(self, outline: Outline) -> tuple[dict[str, Any], dict[str, Any]]:
        """Under its protocol; and its details."""
        name, _, protocol = outline.name.removeprefix("evaluate:").partition(":")
        config = self.experiment.evaluation
        evaluation = config.model_dump(mode="json", exclude={"protocols", "reference"})
        evaluation["episodes"] = config.protocols.get(protocol, config).episodes or config.episodes
        return evaluation, {"policy": name, "protocol": protocol or "default", "check_env": True}

    def estimate(self, outline: Outline) -> Stage:
        name = outline.inputs["policy"]
        estimate = self.experiment.estimate.model_dump(mode="json", exclude={"enabled", "dataset"})
        settings = {"estimate": estimate, "acting": _acting(self.policies[name])}
        stage = self.stage(outline, "estimate", settings, env=None, details={"policy": name})
        return replace(stage, runtime=ON_ONE_CORE, steps_env=False)

    def stage(
        self,
        outline: Outline,
        module: str,  # in tasks/stages/
        settings: dict[str, Any],
        env: EnvConfig | None,
        env_kwargs: Mapping[str, Any] | None = None,  # changes to the env that it also runs with
        *,
        tasks: Sequence[Task] = (),  # in place of an env
        code: Sequence[str] = (),  # beside its module's, its policy's and its env's
        files: Sequence[str] = (),
        details: dict[str, Any] | None = None,
    ) -> Stage:
        """Adds what follows from its table, its policy and its env, and hashes code and files."""
        experiment, loaded, details = self.experiment, self.facts.expert, details or {}
        own = self.policies.get(outline.name) or experiment.all_datasets.get(outline.name)
        references, runtime = [_compute_in(module)], ON_ONE_CORE
        if policy := outline.policy:
            references += self._policy_code(policy)
            runtime = self._runtime(own or self.policies[policy], policy)
        references += code
        files, folders, declared = [*files], [], []
        if loaded and loaded.description and "expert" in outline.inputs.values():
            settings["expert_acting"] = loaded.settings["model"]["acting"]
        if env:
            settings["env"], details["env"] = _keyed_and_not(env)
        for task in tasks:
            keyed, details.setdefault("tasks", {})[task.name] = _keyed_and_not(task.env)
            stored = {"env": keyed, "instructions": list(task.instructions)}
            settings.setdefault("tasks", {})[task.name] = stored
        envs = [env] if env else [task.env for task in tasks]
        references += envs_references(settings)
        references += sorted({name for each in envs for name in simulator_references(each)})
        envs += [each.with_kwargs(env_kwargs or {}) for each in envs]
        files += sorted({name for each in envs for name in env_files(each)})
        folders += sorted({name for each in envs for name in env_folders(each)})
        if any(each.files for each in envs):
            declared.append("env")
        experts = [experiment.expert, *(task.expert for task in experiment.tasks.values())]
        if any(isinstance(expert, LoadConfig) and expert.files for expert in experts):
            declared.append("expert")
        hashes, libraries = fingerprint(
            tuple(references), tuple(files), experiment.base, experiment.workspace.hashes
        )
        return Stage(
            **outline._asdict(),
            settings=settings,
            seed=_seed(own),
            runtime=runtime,
            code=hashes,
            libraries=libraries,
            shares={},
            details=details,
            base=str(experiment.base),
            references=tuple(references),
            files=tuple(files),
            folders=tuple(folders),
            steps_env=True,
            checkpoint_seconds=experiment.checkpoint_seconds,
            declared=tuple(declared),
            assume_unchanged=experiment.assume_unchanged,
        )

    def _policy_code(self, name: str) -> list[str]:
        """References to what trains and runs a policy. One with an `init` is of that one's kind."""
        if name == "expert" and self.facts.expert:
            return list(self.facts.expert.code)
        config = self.policies[name]
        ours = (EXPERTS if name == "expert" else STUDENTS).get(config.algo)
        references = [ours.learner if ours else config.algo]
        if ours and isinstance(ours.settings, str):
            references.append(ours.settings)
        if isinstance(config, StudentConfig):
            references += config.code_references()
            references += TEXT_LIBRARIES if config.text_encoder else ()
        if name in self.facts.inits:
            references += self.facts.inits[name].code
        elif init := self.outline[name].inputs.get("init"):
            references += self._policy_code(init)
        return references

    def _runtime(self, config: StageConfig, policy: str) -> ComputeSettings:
        """A policy runs where it is trained, so `auto` goes by the policy that a stage runs."""
        asked = config.device or self.experiment.device
        device = resolve_device(asked, lambda: self._benefits_from_gpu(policy))
        threads = config.threads or self.experiment.threads
        return {**ON_ONE_CORE, "device": device, "threads": threads}

    def _benefits_from_gpu(self, name: str) -> bool:
        """Whether a policy sees images, or has a large network."""
        config, env = self.policies[name], self.facts.env
        if isinstance(config, ExpertConfig):
            assert env
            is_trained = not isinstance(config, LoadConfig)
            return has_images(env.expert.observation_space) or (is_trained and is_large(config))
        if (init := self.outline[name].inputs.get("init")) and self._benefits_from_gpu(init):
            return True
        if env:
            images = has_images(env.student.observation_space)
        else:  # sources are not read before their stage runs: only a table is known to hold none
            names = (
                each for dataset in config.datasets for each in upstream(self.outline, dataset)
            )
            paths = [path for each in names for path in self.facts.sources.get(each, ())]
            images = any(format_of(path) != "table" for path in paths)
        return images or is_large(config) or bool(config.code_references())

    def _expert_env(self, config: ExpertConfig) -> EnvConfig:
        assert self.env
        own = config.model_dump(include={"subprocesses"}, exclude_none=True)
        return self.env.for_expert().model_copy(update=own)


def _own(config: StageConfig, *others: str) -> dict[str, Any]:
    """A config's settings, but for those that are keyed elsewhere or not at all."""
    return config.model_dump(mode="json", exclude={*StageConfig.model_fields, *others})


def _keyed_and_not(env: EnvConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    return env.model_dump(mode="json", exclude=set(UNKEYED)), env.model_dump(include=set(UNKEYED))


def _compute_in(module: str) -> str:
    return f"..tasks.stages.{module}:compute"


def _seed(config: StageConfig | None) -> int | None:
    if config is None:  # an evaluation or an estimate
        return None
    return EACH_SEED if config.seed is None else config.seed


def _acting(config: StageConfig | None) -> dict[str, Any]:
    if not isinstance(config, StudentConfig):
        return {}
    return config.model_dump(mode="json", include=set(config.acting))


def _shares(config: StudentConfig, outline: Outline) -> dict[str, float]:
    """By role. They add up to 1, and are rounded so that 7 to 3 has the key of 0.7 to 0.3."""
    if not isinstance(shares := config.datasets, Mapping) or len(shares) == 1:
        return {}
    total = sum(sorted(shares.values()))
    return {
        role: float(f"{shares[name] / total:.12g}")
        for role, name in outline.inputs.items()
        if name in shares
    }
