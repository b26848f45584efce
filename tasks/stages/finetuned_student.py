"""A student that improves its init by RL. It is apart, so that its code keys no other student."""

from ...artifacts.store.journal import Journal
from ...rl_core.finetuning.config import FinetuneConfig
from ...rl_core.finetuning.loop import finetune
from ...rl_core.rollout.tasks import Task
from ..workers.job import Job, Result
from .student import config_of, datasets_of, init_of, store


def compute(job: Job, journal: Journal) -> Result:
    config, init, score = config_of(job), init_of(job), job.stage.settings["score"]
    assert isinstance(config, FinetuneConfig) and init
    tasks = job.tasks or [Task("", job.env)]
    student = finetune(config, init, datasets_of(job), tasks, job.seed, job.device, journal, score)
    return store(job, student)
