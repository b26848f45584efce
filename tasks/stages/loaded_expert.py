"""The expert stage when the user brings one: take it in, and score it like any other."""

import time
from pathlib import Path

import numpy as np

from ...artifacts.interop.models import is_foreign_model, read_model
from ...artifacts.loading import policy_folder
from ...artifacts.policies.description import read_description
from ...artifacts.policies.storage import adopt_policy, read_policy
from ...artifacts.store.journal import Journal
from ...rl_core.base import seeds
from ...rl_core.base.errors import StageError
from ...rl_core.base.expert_config import ExpertConfig
from ...rl_core.base.spaces import space_to_json
from ...rl_core.envs.independence import check_independence
from ...rl_core.envs.pool import EnvPool
from ...rl_core.experts.load_config import SCRIPTED
from ...rl_core.rollout.function_policy import FunctionPolicy
from ...rl_core.rollout.instructing import instructed
from ...rl_core.rollout.rollouts import evaluate
from ...rl_core.rollout.scripted_policy import ScriptedPolicy
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings, started = job.stage.settings["expert"], time.perf_counter()
    config = ExpertConfig(**{k: v for k, v in settings.items() if k in ExpertConfig.model_fields})
    score, validation = job.stage.settings.get("score", "return"), config.validation
    targets = {name: settings.get(f"target_{name}") for name in ("return", "score")}
    episodes = validation.episodes
    if any(target is not None for target in targets.values()):
        episodes = max(episodes, validation.confirm_episodes)
    env = job.env.with_kwargs(config.env_kwargs)
    check_independence(env)
    with EnvPool(env) as pool:
        digest = _take_in(job, pool)
        instructions = job.stage.settings.get("instructions", ())
        policy = instructed(pool, read_policy(job.result_path, job.device), instructions)
        outcomes = evaluate(
            pool,
            policy,
            seeds.VALIDATION[:episodes],
            progress=lambda done: journal.progress(done, episodes),
            score=score,
        )
        if "source" in settings:  # a function's digest also holds what it read as it ran
            digest = _take_in(job, pool)
    means = {"return": float(np.mean(outcomes.returns)), "score": float(np.mean(outcomes.scores))}
    failure = None
    for name, target in targets.items():
        if target is not None and means[name] < target:
            failure = (
                f"The expert missed its target of {target:g}: it scores {means[name]:.2f} over "
                f"{episodes} episodes. Load a better one, or lower expert.target_{name}."
            )
    metrics = {
        "env_steps": 0,
        "stop_reason": "loaded",
        "validation_return": means["return"],
        "validation_score": means["score"],
        "validation_episodes": episodes,
        "train_seconds": time.perf_counter() - started,
    }
    return Result(digest, metrics, failure=failure)


def _take_in(job: Job, pool: EnvPool) -> str:
    source = job.stage.details["source"]
    if source == SCRIPTED:
        return job.save(ScriptedPolicy.of(pool))
    if is_foreign_model(path := Path(source).expanduser()):
        model = read_model(path, (pool.own_space, pool.action_space))
        if model.observation_space == pool.observation_space:  # it takes no action mask
            model.schema = pool.schema
        return job.save(model)
    if "source" in job.stage.settings["expert"]:
        own_space = space_to_json(pool.own_space) if pool.config.action_mask else None
        policy = FunctionPolicy(pool.observation_space, pool.action_space, source, own_space)
        policy.schema = pool.schema
        return job.save(policy, job.stage.details["files"])
    with policy_folder(source, job.home) as folder:
        if read_description(folder)["digest"] != job.stage.settings["expert"]["model"]["digest"]:
            raise StageError(f"{source} changed while the experiment ran. Run again.")
        return adopt_policy(folder, job.result_path, job.env, job.home)
