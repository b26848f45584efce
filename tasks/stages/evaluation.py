"""An evaluation stage: score one policy."""

import json

from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import hash_json
from ...artifacts.store.journal import Journal
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.evaluation_config import EvaluationConfig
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
        result = score(pool, policy, config, journal)
    job.result_path.mkdir(exist_ok=True)
    (job.result_path / "score.json").write_text(json.dumps(result))
    metrics = {name: value for name, value in result.items() if not isinstance(value, list | dict)}
    for prefix, name in (("interval", "interval"), ("score", "score_interval")):
        metrics.pop(name, None)  # it is None after one episode
        metrics[f"{prefix}_low"], metrics[f"{prefix}_high"] = result[name] or (None, None)
    return Result(hash_json(result["returns"] + result["scores"]), metrics)
