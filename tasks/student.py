"""A student's stage."""

from ..artifacts.dataset import open_dataset
from ..artifacts.journal import Journal
from ..artifacts.policies import save_policy
from ..rl_core.algorithms import STUDENTS
from ..rl_core.config import EnvConfig
from ..rl_core.offline import train_student
from .job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings = job.stage.settings
    config = STUDENTS[settings["student"]["algo"]].config(**settings["student"])
    env = EnvConfig(**settings["env"]) if "env" in settings else None
    demos = open_dataset(job.input("demos").path).table()
    student = train_student(config, demos, job.seed, env, job.device, journal)
    digest = save_policy(student.policy, job.result_path, settings.get("env"))
    return Result(digest, student.metrics)
