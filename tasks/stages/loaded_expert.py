"""The expert stage when the user brings one: take it in, and score it like any other."""

import time
from pathlib import Path

import numpy as np

from ...artifacts.interop.sb3.files import is_sb3
from ...artifacts.interop.sb3.model import read_sb3
from ...artifacts.loading import policy_folder
from ...artifacts.policies.description import read_description
from ...artifacts.policies.storage import adopt_policy, read_policy
from ...artifacts.store.journal import Journal
from ...rl_core.base import seeds
from ...rl_core.base.errors import StageError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.envs.pool import EnvPool
from ...rl_core.play.function_policy import FunctionPolicy
from ...rl_core.play.rollouts import evaluate
from ...rl_core.play.scoring import check_fit
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings, started = job.stage.settings["expert"], time.perf_counter()
    config = ExpertConfig(**{k: v for k, v in settings.items() if k in ExpertConfig.model_fields})
    episodes = max(config.validation.episodes, config.validation.confirm_episodes)
    with EnvPool(job.env.with_kwargs(config.env_kwargs)) as pool:
        digest = _take_in(job, pool)
        policy = read_policy(job.result_path, job.device)
        check_fit(policy, pool)
        outcomes = evaluate(
            pool,
            policy,
            seeds.VALIDATION[:episodes],
            progress=lambda done: journal.progress(done, episodes),
        )
    mean, failure = float(np.mean(outcomes.returns)), None
    if config.target_return is not None and mean < config.target_return:
        failure = (
            f"The expert missed its target of {config.target_return:g}: it scores {mean:.2f} over "
            f"{episodes} episodes. Load a better one, or lower expert.target_return."
        )
    metrics = {
        "env_steps": 0,
        "stop_reason": "loaded",
        "validation_return": mean,
        "validation_episodes": episodes,
        "train_seconds": time.perf_counter() - started,
    }
    return Result(digest, metrics, failure=failure)


def _take_in(job: Job, pool: EnvPool) -> str:
    source, spaces = job.stage.details["source"], (pool.observation_space, pool.action_space)
    if is_sb3(path := Path(source).expanduser()):
        return job.save(read_sb3(path, spaces))
    if "source" in job.stage.settings["expert"]:
        return job.save(FunctionPolicy(*spaces, source), job.stage.details["files"])
    with policy_folder(source, job.home) as folder:
        if read_description(folder)["digest"] != job.stage.settings["expert"]["model"]["digest"]:
            raise StageError(f"{source} changed while the experiment ran. Run again.")
        return adopt_policy(folder, job.result_path, job.env, job.home)
