"""The expert stage."""

import json
from pathlib import Path

from ...artifacts.policies.storage import save_policy
from ...artifacts.store.files import hash_json
from ...artifacts.store.journal import Journal
from ...rl_core.algorithms import expert_algorithm, learner_of
from ...rl_core.training.online import train_expert
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings = job.stage.settings
    config = expert_algorithm(settings["expert"]["algo"]).config(**settings["expert"])
    expert = train_expert(learner_of(config), config, job.env, job.seed, job.device, journal)
    digest = job.save(expert.policy)

    best, folder = expert.metrics["validation_return"], Path(job.folder) / "snapshots"
    index = {"best_return": best, "snapshots": []}
    for snapshot in expert.snapshots:
        expert.policy.load_state_dict(snapshot.pop("weights"))
        saved = save_policy(expert.policy, folder / str(snapshot["step"]), None)
        index["snapshots"].append(snapshot | {"digest": saved})
    (folder / "index.json").write_text(json.dumps(index, indent=1))

    failure = None
    if config.target_return is not None and best < config.target_return:
        failure = (
            f"The expert missed its target of {config.target_return:g}: its best score in "
            f"{expert.metrics['env_steps']:,} steps was {best:.2f}, over "
            f"{expert.metrics['validation_episodes']} episodes. "
            "Raise expert.max_steps, or lower expert.target_return."
        )
    return Result(digest, expert.metrics, {"snapshots": hash_json(index)}, failure)
