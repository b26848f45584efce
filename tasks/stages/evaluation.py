"""An evaluation stage: score one policy."""

import json

from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import hash_json
from ...artifacts.store.journal import Journal
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.evaluation_config import EvaluationConfig
from ...rl_core.rollout.score_document import ScoreDocument
from ...rl_core.rollout.scoring import score
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings = job.stage.settings
    config = EvaluationConfig(**settings["evaluation"])
    with EnvPool(job.env) as pool:
        policy = (
            read_policy(job.input("policy").path, job.device, **settings["acting"])
            if "policy" in job.inputs
            else RandomPolicy(pool.observation_space, pool.action_space)
        )
        instructions, check = settings.get("instructions", ()), job.stage.details["check_env"]
        return store(job, score(pool, policy, config, journal, instructions, check_env=check))


def store(job: Job, result: ScoreDocument) -> Result:
    job.result_path.mkdir(exist_ok=True)
    (job.result_path / "score.json").write_text(json.dumps(result))
    metrics = {name: value for name, value in result.items() if not isinstance(value, list | dict)}
    for prefix, name in (("interval", "interval"), ("score", "score_interval")):
        metrics.pop(name, None)  # it is None after one episode
        metrics[f"{prefix}_low"], metrics[f"{prefix}_high"] = result[name] or (None, None)
    metrics |= {f"task.{name}": mean for name, mean in result.get("tasks", {}).items()}
    # With the policy's, so that two policies that score alike stay two results once combined.
    return Result(hash_json([result, [ref.digest for ref in job.inputs.values()]]), metrics)
