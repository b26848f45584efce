"""The demos stage: record the expert."""

from pathlib import Path
from typing import Any

from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.policies.storage import read_policy
from ...artifacts.store.files import read_json
from ...artifacts.store.journal import Journal
from ...artifacts.store.outputs import Output
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.policy import Policy
from ...rl_core.envs.making import env_details, frame_stack
from ...rl_core.envs.pool import EnvPool
from ...rl_core.play.demos import Recorder, nearest_snapshot
from ...rl_core.play.demos_config import DemosConfig, Level
from ...rl_core.play.views import student_view
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings, expert = job.stage.settings, job.input("expert")
    config = DemosConfig(**settings["demos"])
    env = job.env.with_kwargs(config.env_kwargs)

    def teacher(level: Level) -> Policy:
        sample = config.sample if level.sample is None else level.sample
        return read_policy(_checkpoint(expert, level.checkpoint), job.device, sample=sample)

    provenance = settings | {
        "seed": job.seed,
        "expert_digest": expert.ref.digest,
        "libraries": job.stage.libraries,
    }
    with EnvPool(env) as pool:
        recorder, details = Recorder(pool, teacher, config, job.seed), env_details(pool.env)
        writer = DatasetWriter(
            job.result_path,
            student_view(pool, pool.observation_space),
            pool.action_space,
            frame_stack=frame_stack(env),
            provenance=provenance | ({"env_details": details} if details else {}),
        )
        resumed = _resume(journal, recorder, writer)
        for wave in recorder.waves():
            for episode in wave:
                writer.add(episode)
            journal.progress(min(sum(recorder.steps), config.steps), config.steps)
            if journal.checkpoint_due():
                state = {"recorder": recorder.state_dict(), "writer": writer.state_dict()}
                journal.save_checkpoint(state)
        writer.close()
    return Result(writer.digest, counts(open_dataset(job.result_path)) | resumed)


def _checkpoint(expert: Output, checkpoint: float) -> Path:
    if checkpoint == 1:
        return expert.path
    index = read_json(expert.folder / "snapshots" / "index.json")
    returns = [snapshot["mean_return"] for snapshot in index["snapshots"]]
    chosen = index["snapshots"][nearest_snapshot(returns, index["best_return"], checkpoint)]
    return expert.folder / "snapshots" / str(chosen["step"])


def _resume(journal: Journal, recorder: Recorder, writer: DatasetWriter) -> dict[str, Any]:
    if (state := journal.load_checkpoint()) is None:
        return {}
    try:
        writer.load_state_dict(state["writer"])
    except DamagedError as error:
        journal.start_again(error)
        return {}
    recorder.load_state_dict(state["recorder"])
    return {"resumed_from": sum(recorder.steps)}
