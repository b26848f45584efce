"""The demos stage: record the expert."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file

from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import read_json
from ...artifacts.store.journal import Journal
from ...artifacts.store.outputs import Output
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.policy import Policy
from ...rl_core.envs.independence import check_independence
from ...rl_core.envs.making import env_details, frame_stack
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.adapter import view
from ...rl_core.rollout.demos import Recorder, nearest_snapshot
from ...rl_core.rollout.demos_config import DemosConfig, Level
from ...rl_core.rollout.replaying import Replayer
from ...rl_core.rollout.workers import RolloutWorkers
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings, expert = job.stage.settings, job.input("expert")
    config = DemosConfig(**{k: v for k, v in settings["demos"].items() if v is not None})
    env = job.env.with_kwargs(settings.get("expert_env_kwargs", config.env_kwargs))
    if config.env_kwargs:  # otherwise it is the env that the expert or an evaluation checks
        check_independence(env)
    provenance = settings | {
        "seed": job.seed,
        "expert_digest": expert.ref.digest,
        "libraries": job.stage.libraries,
    }
    with EnvPool(env) as pool:
        recorder, details = _recorder(job, pool, config), env_details(pool.env)
        writer = DatasetWriter(
            job.result_path,
            view(pool, pool.observation_space, env.student_keys),
            pool.action_space,
            frame_stack=frame_stack(env),
            provenance=provenance | ({"env_details": details} if details else {}),
        )
        resumed = _resume(journal, recorder, writer)
        if not resumed:  # chunks of a run that was killed before its first checkpoint
            shutil.rmtree(job.result_path, ignore_errors=True)
        # Other processes would not share a GPU's rounding, nor the past of a dependent env.
        alone = job.device != "cpu" or env.allow_dependence
        processes = 1 if alone else job.stage.details["processes"]
        with RolloutWorkers(
            pool, recorder.player, processes, job.stage.runtime["threads"]
        ) as workers:
            _record(recorder, workers, writer, journal)
        writer.close()
    return Result(writer.digest, counts(open_dataset(job.result_path)) | resumed)


def _record(
    recorder: Recorder | Replayer, workers: RolloutWorkers, writer: DatasetWriter, journal: Journal
) -> None:
    def progress(playing: int) -> None:
        journal.progress(min(recorder.recorded + playing, recorder.total), recorder.total)

    for wave in recorder.waves(workers, progress):
        for episode in wave:
            writer.add(episode)
        wave.clear()  # its frames need not stay while the next is played
        progress(0)
        if journal.checkpoint_due():
            state = {"recorder": recorder.state_dict(), "writer": writer.state_dict()}
            journal.save_checkpoint(state)


def _recorder(job: Job, pool: EnvPool, config: DemosConfig) -> Recorder | Replayer:
    if config.replay:
        played = load_file(job.input("snapshots").folder / "snapshots" / "played.safetensors")
        return Replayer(pool, played, job.stage.settings["demos"]["steps"], config.num_envs)
    return Recorder(pool, partial(_teacher, job, config.sample), config, job.seed)


def _teacher(job: Job, sample: bool, level: Level) -> Policy:
    """It may be called in another process, which must round as this one does."""
    torch.set_num_threads(job.stage.runtime["threads"])
    folder = _checkpoint(job.input("expert"), level.checkpoint)
    acting = {"sample": level.samples(sample), "sampling_temperature": level.temperature}
    return read_policy(folder, job.device, **acting)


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
