"""The expert stage."""

import json
from pathlib import Path

from safetensors.numpy import save

from ...artifacts.policies.storage import save_policy
from ...artifacts.store.files import hash_file, hash_json
from ...artifacts.store.journal import Journal
from ...rl_core.algorithms import expert_algorithm, learner_of
from ...rl_core.envs.independence import check_independence
from ...rl_core.training.online import TrainedExpert, train_expert
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings = job.stage.settings
    config = expert_algorithm(settings["expert"]["algo"]).config(**settings["expert"])
    score = settings["score"]
    check_independence(job.env.with_kwargs(config.env_kwargs))
    expert = train_expert(learner_of(config), config, job.env, job.seed, job.device, journal, score)
    digest = job.save(expert.policy)
    snapshots = _save_snapshots(expert, Path(job.folder) / "snapshots")

    failure, metrics = None, expert.metrics
    for measure, target in (("return", config.target_return), ("score", config.target_score)):
        if target is not None and (best := metrics[f"validation_{measure}"]) < target:
            failure = (
                f"The expert missed its target of {target:g}: its best score in "
                f"{metrics['env_steps']:,} steps was {best:.2f}, over "
                f"{metrics['validation_episodes']} episodes. Raise expert.max_steps, or lower "
                f"expert.target_{measure}."
            )
    return Result(digest, metrics, {"snapshots": snapshots}, failure)


def _save_snapshots(expert: TrainedExpert, folder: Path) -> str:
    """What demos of lower quality are made from. Gives its digest."""
    entries = []
    for snapshot in expert.snapshots:
        expert.policy.load_state_dict(snapshot["weights"])
        step, mean_return = snapshot["step"], snapshot["mean_return"]
        digest = save_policy(expert.policy, folder / str(step), None)
        entries.append({"step": step, "mean_return": mean_return, "digest": digest})
    index = {"best_return": expert.metrics["validation_return"], "snapshots": entries}
    (folder / "index.json").write_text(json.dumps(index, indent=1))
    history = folder / "played.safetensors"
    history.write_bytes(save(expert.history))
    return hash_json([index, hash_file(history)])
