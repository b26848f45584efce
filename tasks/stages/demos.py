"""A recorded dataset's stage: roll out the expert, or a student."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import hash_json, read_json
from ...artifacts.store.journal import Journal
from ...artifacts.store.outputs import Output
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.policy import Policy
from ...rl_core.envs.independence import check_independence
from ...rl_core.envs.making import env_details, frame_stack
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.adapter import schema_of_view
from ...rl_core.rollout.demos import Recorder, nearest_snapshot
from ...rl_core.rollout.demos_config import DemosConfig, Level
from ...rl_core.rollout.replaying import Replayer
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings, processes = job.stage.settings, job.stage.details["processes"]
    config = DemosConfig(**{k: v for k, v in settings["demos"].items() if v is not None})
    env = job.env.with_kwargs(settings.get("expert_env_kwargs", config.env_kwargs))
    if config.env_kwargs:  # otherwise it is the env that the expert or an evaluation checks
        check_independence(env)
    if processes and processes > 1 and not env.allow_dependence:
        env = env.model_copy(update={"subprocesses": processes})
    provenance = settings | {
        "seed": job.seed,
        "expert_digest": job.inputs["expert"].digest,
        "libraries": job.stage.libraries,
    }
    with EnvPool(env) as pool:
        recorder, details = _recorder(job, pool, config), env_details(pool.env)
        writer = DatasetWriter(
            job.result_path,
            schema=schema_of_view(pool, env.student_keys),
            frame_stack=frame_stack(env),
            provenance=provenance | ({"env_details": details} if details else {}),
        )
        resumed = _resume(journal, recorder, writer)
        if not resumed:  # chunks of a run that was killed before its first checkpoint
            shutil.rmtree(job.result_path, ignore_errors=True)

        def progress(steps: int) -> None:
            if total := recorder.total:
                journal.progress(min(recorder.recorded + steps, total), total)

        for episodes in recorder.batches(progress):
            while episodes:  # so that their frames are freed before the next batch
                writer.add(episodes.pop(0))
            progress(0)
            if journal.checkpoint_due():
                state = {"recorder": recorder.state_dict(), "writer": writer.state_dict()}
                journal.save_checkpoint(state)
            if processes is None:
                pool.use_spare_cores(recorder.total - recorder.recorded)
        writer.close()
    return Result(writer.digest, counts(open_dataset(job.result_path)) | resumed)


def _recorder(job: Job, pool: EnvPool, config: DemosConfig) -> Recorder | Replayer:
    settings, digest = job.stage.settings, job.inputs["expert"].digest
    source = f"policy {digest[:12]}"
    if config.replay:
        history = load_file(job.input("snapshots").folder / "snapshots" / "played.safetensors")
        limits = settings["demos"].get("steps"), config.episodes
        return Replayer(pool, history, config.num_envs, *limits, f"the training of {source}")
    seed = job.seed
    if settings.get("own_seeds"):  # a further dataset must not repeat another's episodes
        seed = int(hash_json([seed, digest, settings["demos"], settings.get("acting")])[:15], 16)
    load = partial(_load_policy, job, config.sample)
    return Recorder(pool, load, config, seed, source, settings.get("instructions", ()))


def _load_policy(job: Job, sample: bool, level: Level) -> Policy:
    """A student keeps its own acting settings, but for those that the level sets."""
    acting = job.stage.settings.get("acting", {}) | {"sample": level.samples(sample)}
    if level.temperature:
        acting["sampling_temperature"] = level.temperature
    return read_policy(_checkpoint(job.input("expert"), level.checkpoint), job.device, **acting)


def _checkpoint(expert: Output, checkpoint: float) -> Path:
    if checkpoint == 1:
        return expert.path
    index = read_json(expert.folder / "snapshots" / "index.json")
    returns = [snapshot["mean_return"] for snapshot in index["snapshots"]]
    chosen = index["snapshots"][nearest_snapshot(returns, index["best_return"], checkpoint)]
    return expert.folder / "snapshots" / str(chosen["step"])


def _resume(
    journal: Journal, recorder: Recorder | Replayer, writer: DatasetWriter
) -> dict[str, Any]:
    if (state := journal.load_checkpoint()) is None:
        return {}
    try:
        writer.load_state_dict(state["writer"])
    except DamagedError as error:
        journal.start_again(error)
        return {}
    recorder.load_state_dict(state["recorder"])
    return {"resumed_from": recorder.recorded}
