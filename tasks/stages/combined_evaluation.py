"""A policy's evaluation over several tasks: combine each one's score."""

from ...artifacts.store.files import read_json
from ...artifacts.store.journal import Journal
from ...rl_core.rollout.scoring import combined_score
from ..stage import task_role
from ..workers.job import Job, Result
from .evaluation import store


def compute(job: Job, journal: Journal) -> Result:
    parts = {name: job.input(task_role(name)) for name in job.stage.settings["task_names"]}
    scores = {name: read_json(part.path / "score.json") for name, part in parts.items()}
    return store(job, combined_score(scores))
