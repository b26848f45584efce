"""A student's stage on several ranks: start them through `torchrun`, or be one of them.

The job lies in the workspace while it runs, which is where other nodes find it.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from ...artifacts.store.files import read_json, write_atomically
from ...artifacts.store.journal import Journal
from ...artifacts.store.workspace import Workspace, slug
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import DamagedError, InputError, StageError
from ...rl_core.base.monitor import Monitor, warnings_to
from ..watching import hooks
from ..workers.job import Job, Result
from ..workers.process import describe_failure

# The other ranks wait this long while rank 0 runs its validation episodes.
PATIENCE = timedelta(hours=6)


def job_file(workspace: Workspace, rendezvous: str) -> Path:
    return workspace.root / "rendezvous" / f"{slug(rendezvous)}.json"


def compute(job: Job, journal: Journal) -> Result:
    rendezvous, replies = job.stage.details["rendezvous"], Path(job.folder) / "ranks"
    file = job_file(job.home, rendezvous or Path(job.folder).stem)
    with job.home.lock(f"rendezvous-{file.stem}"):  # seeds take turns at one address
        replies.mkdir(exist_ok=True)
        for old in replies.glob("*"):
            old.unlink()
        write_atomically(file, json.dumps(asdict(job)).encode())
        if job.stage.details["nodes"] > 1:
            journal.notify(f"Waiting for `demoflow join {rendezvous} --node N` on each other node.")
        try:
            status, log = launch(file, node=0)
        finally:
            file.unlink(missing_ok=True)
    if status == 0:
        return Result(**read_json(replies / "result"))
    if failures := list(replies.glob("[0-9]*")):
        reply = read_json(min(failures, key=os.path.getmtime))  # the others followed from it
        errors = {error.__name__: error for error in (InputError, DamagedError)}
        raise errors.get(reply["error"], StageError)(reply["message"])
    raise StageError(f"A rank died, so the others were stopped. {cause_in(log)}")


def launch(file: Path, node: int) -> tuple[int, str]:
    """Run this node's ranks to their end. Gives torchrun's exit status, and what it printed."""
    stage = (job := Job.from_json(read_json(file))).stage
    settings = {"PYTHONSAFEPATH": "1", "PYTHONHASHSEED": "0"}
    settings |= {"OMP_NUM_THREADS": str(stage.runtime["threads"])}
    if (nodes := stage.details["nodes"]) > 1:
        host, _, port = str(stage.details["rendezvous"]).rpartition(":")
        place = [f"--nnodes={nodes}", f"--node-rank={node}"]
        place += [f"--master-addr={host}", f"--master-port={port}"]
    else:  # through files, as torch's TCP store listens on every interface and has no password
        place = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        place += [f"--rdzv-endpoint={Path(job.folder) / 'ranks' / 'launch'}"]
        settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        settings |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    ranks = f"--nproc-per-node={stage.runtime['world_size'] // nodes}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *place, ranks]
    with subprocess.Popen(
        [*torchrun, "-m", __name__, str(file)],
        stdin=subprocess.PIPE,  # the ranks stop when it closes
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | settings,
    ) as process:
        assert process.stderr
        try:
            log = process.stderr.read()
        except BaseException:
            process.terminate()
            raise
        return process.wait(), log


def cause_in(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if "Error" in line or "Signal" in line]
    causes = [line for line in lines if "ChildFailedError" not in line]
    return causes[-1].removeprefix("traceback : ")[:300] if causes else ""


def _be_a_rank(file: Path) -> None:
    # torchrun gives each rank a session of its own, so a kill of the stage's group misses them.
    exit_with_parent()
    job, rank = Job.from_json(read_json(file)), int(os.environ["RANK"])
    replies = Path(job.folder) / "ranks"
    try:
        import torch
        from torch import distributed
        from torch.distributed import FileStore  # pyright: ignore[reportPrivateImportUsage]

        from .student import store, train

        job.enter()
        if job.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        count, alone = job.stage.runtime["world_size"], job.stage.details["nodes"] == 1
        distributed.init_process_group(
            "nccl" if job.device == "cuda" else "gloo",
            timeout=PATIENCE,
            world_size=count,
            rank=rank,
            store=FileStore(str(replies / "group"), count) if alone else None,
        )
        monitor = Monitor() if rank else Journal(Path(job.folder), job.stage.checkpoint_seconds)
        with warnings_to(monitor):
            student = train(job, monitor)
            result = store(job, student) if rank == 0 else None
            hooks.end()  # raises if a read could not be recorded
            if result:
                write_atomically(replies / "result", json.dumps(asdict(result)).encode())
        distributed.barrier()
        distributed.destroy_process_group()
    except Exception as error:
        reply = describe_failure(error)
        if "gloo" in str(error) or "NCCL" in str(error):
            reply["message"] = f"Another rank died: rank {rank} lost its connection to it."
        with contextlib.suppress(OSError):
            write_atomically(replies / str(rank), json.dumps(reply).encode())
        os._exit(1)


def join(workspace: Workspace, rendezvous: str, node: int, seconds: float) -> None:
    """Be another node of the stage that waits, or is about to wait, at this rendezvous."""
    file, deadline = job_file(workspace, rendezvous), time.monotonic() + seconds
    while not file.exists():
        if time.monotonic() > deadline:
            raise StageError(f"No stage in {workspace.root} came to wait at {rendezvous}.")
        time.sleep(0.2)
    if not 0 < node < (nodes := read_json(file)["stage"]["details"]["nodes"]):
        raise InputError(f"--node must be from 1 to {nodes - 1}, as node 0 is the run itself.")
    status, log = launch(file, node)
    if status:
        raise StageError(f"The stage failed; the run on node 0 says why. {cause_in(log)}")


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
