"""A student's stage."""

import hashlib
import json
from pathlib import Path

from safetensors.torch import load, save

from ...artifacts.datasets.reader import open_dataset
from ...artifacts.policies.bundles import stored_envs
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.journal import Journal
from ...rl_core.algorithms import learner_of, policy_kind, student_algorithm
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.policy import Policy
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.data.init import Init
from ...rl_core.data.mixture import Demos
from ...rl_core.training.offline import TrainedStudent, train_student
from ..stage import task_role
from ..workers.job import Job, Result

CRITICS = "critics.safetensors"  # beside the policy's folder


def compute(job: Job, journal: Journal) -> Result:
    return store(job, train(job, journal))


def train(job: Job, monitor: Monitor) -> TrainedStudent:
    config, init = config_of(job), init_of(job)
    env = job.env if "env" in job.stage.settings else None
    expert = _expert(job) if config.needs_expert else None
    score, learner_class = job.stage.settings.get("score", "return"), learner_of(config)
    return train_student(
        learner_class,
        config,
        datasets_of(job),
        job.seed,
        env,
        job.device,
        monitor,
        expert,
        score,
        init=init,
        tasks=job.tasks,
    )


def store(job: Job, student: TrainedStudent) -> Result:
    digests = [output.ref.digest for _, _, output, _ in job.datasets()]
    held_out = {d: {"blocks": spans} for d, spans in zip(digests, student.held_out, strict=True)}
    (Path(job.folder) / "held_out.json").write_text(json.dumps(held_out))  # for the report
    digest = job.save(student.policy)
    if not student.critics:
        return Result(digest, student.metrics)
    critics = save({name: tensor.cpu().clone() for name, tensor in student.critics.items()})
    (Path(job.folder) / CRITICS).write_bytes(critics)
    as_init = hashlib.sha256(digest.encode() + critics).hexdigest()
    return Result(digest, student.metrics, side_digests={"init": as_init})


def config_of(job: Job) -> StudentConfig:
    settings = job.stage.settings["student"] | {"precision": job.stage.runtime["precision"]}
    if model := job.stage.details.get("text_encoder"):
        settings["text_encoder"] = model["folder"]
    config = student_algorithm(settings["algo"]).config
    if not job.init_path:
        return config(**settings)
    # The stage holds every setting. Those at their defaults are left to the init.
    changed = config(**settings, init="init").model_dump(exclude_defaults=True)
    return config(**changed | {"algo": settings["algo"], "precision": settings["precision"]})


def datasets_of(job: Job) -> list[Demos]:
    return [
        Demos(open_dataset(output.path).table(Path(job.folder), job.home.frames), name, share)
        for _, name, output, share in job.datasets()
    ]


def _expert(job: Job) -> Policy | dict[str, Policy]:
    """Or each task's."""
    paths = {task.name: job.input(task_role(task.name)).path for task in job.tasks}
    experts = {name: read_policy(path, job.device) for name, path in paths.items()}
    return experts or read_policy(job.input("expert").path, job.device)


def init_of(job: Job) -> Init | None:
    if not job.init_path:
        return None
    policy, file = read_policy(job.init_path), job.init_path.parent / CRITICS
    critics = load(file.read_bytes()) if "init" in job.inputs and file.exists() else {}
    return Init(policy, policy_kind(policy), bool(stored_envs(job.stage.settings)), critics)
