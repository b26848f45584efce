"""A student's stage."""

import json
from pathlib import Path

from ...artifacts.datasets.reader import open_dataset
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.journal import Journal
from ...rl_core.algorithms import learner_of, student_algorithm
from ...rl_core.base.monitor import Monitor
from ...rl_core.training.offline import TrainedStudent, train_student
from ...rl_core.training.ranks import Ranks
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    student = train(job, journal)
    return Result(job.save(student.policy), student.metrics)


def train(job: Job, monitor: Monitor) -> TrainedStudent:
    settings = job.stage.settings["student"] | {"precision": job.stage.runtime["precision"]}
    config = student_algorithm(settings["algo"]).config(**settings)
    env = job.env if "env" in job.stage.settings else None
    dataset = open_dataset(job.input("demos").path)
    demos = dataset.table(scratch=Path(job.folder))
    expert = read_policy(job.input("expert").path, job.device) if config.needs_expert else None
    score = job.stage.settings.get("score", "return")
    student = train_student(
        learner_of(config), config, demos, job.seed, env, job.device, monitor, expert, score
    )
    if Ranks().leads:  # for the report
        held_out = {"episodes": student.held_out_episodes, "blocks": student.held_out_blocks}
        (Path(job.folder) / "held_out.json").write_text(json.dumps(held_out))
    return student
