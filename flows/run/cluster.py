"""Send a flow's stages to an existing Dask cluster, whose workers share the workspace."""

import importlib.util
import logging
import os
import re
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from ...artifacts.tracking.mlflow_client import tracking_uri
from ...rl_core.base.errors import InputError, StageError, missing_extra
from ...rl_core.training.devices import Hardware, assuming

if TYPE_CHECKING:
    from ...tasks.runtime import Runtime
    from ..plan.graph import Graph

CONNECT_SECONDS = 10


def check_address(address: str | None) -> None:
    if address is None:
        return
    match = re.fullmatch(r"(?:(?:tcp|tls|ws|wss)://)?(?:[\w.-]+|\[[\w:]+\]):([0-9]{1,5})", address)
    if not match or int(match[1]) >= 2**16:
        raise InputError(
            f"--cluster takes a Dask scheduler's address, such as tcp://HOST:8786, not '{address}'."
        )
    if importlib.util.find_spec("prefect_dask") is None:
        raise missing_extra("--cluster", "cluster")


def assuming_gpu(address: str | None) -> AbstractContextManager[None]:
    """For checks made before the cluster is reached: it may have GPUs that this machine lacks."""
    check_address(address)
    return assuming(Hardware(cuda=True)) if address else nullcontext()


@contextmanager
def computing_on(address: str | None, runtime: "Runtime", graph: "Graph") -> Iterator[int]:
    """Call from inside a flow. Gives the number of stages that there is room for at once.

    Stages that are built within it are for the workers' devices, and not this machine's.
    `graph` is one that was built under `assuming_gpu`.
    """
    if not address:
        yield 1
        return
    wants_gpu = any(stage.runtime["device"] == "cuda" for stage in graph.stages)
    from prefect_dask.task_runners import DaskTaskRunner

    from ...tasks.remote import MLFLOW_VARIABLES
    from ...tasks.runtime import Origin

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    environment = {name: os.environ.get(name, "") for name in MLFLOW_VARIABLES}
    environment["MLFLOW_TRACKING_URI"] = tracking_uri(runtime.workspace)
    origin = Origin(f"cluster-{uuid.uuid4().hex}", environment)
    with ExitStack() as stack:
        runner = DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS})
        stack.enter_context(runner)
        stack.enter_context(runtime.workspace.lock(origin.name))
        try:
            client: Any = runner.client
        except (OSError, RuntimeError, TypeError) as error:  # TypeError: TLS is not set up
            cause = error.__cause__ or error
            raise StageError(
                f"The Dask scheduler at {address} cannot be reached: {str(cause).split(': ')[-1]}."
            ) from error
        workers = _probe_workers(client, origin.name, runtime, wants_gpu)
        if wants_gpu:
            stack.enter_context(assuming(common_hardware(workers)))

        def relay(event: tuple[float, list[Any]]) -> None:
            method, *arguments = event[1]
            getattr(runtime.listener, method)(*arguments)

        client.subscribe_topic(origin.name, relay)
        runtime.cluster, runtime.origin = runner, origin
        try:
            yield sum(client.nthreads().values()) or 1
        finally:
            runtime.cluster = runtime.origin = None


def common_hardware(workers: Mapping[str, Hardware]) -> Hardware:
    """The device is in a stage's key, which is made before Dask picks its worker."""
    with_gpu = [worker for worker, hardware in workers.items() if hardware.cuda]
    if with_gpu and (without := [worker for worker in workers if worker not in with_gpu]):
        raise InputError(
            f"device: the Dask worker {with_gpu[0]} has a GPU and {without[0]} has none, and any "
            "stage may go to either. Set device = 'cpu', or use workers that all have one."
        )
    return Hardware(bool(with_gpu), all(hardware.bfloat16 for hardware in workers.values()))


def _probe_workers(
    client: Any, lock: str, runtime: "Runtime", wants_gpu: bool
) -> dict[str, Hardware]:
    """Refuse any that is unfit. For a GPU, wait until there is one and each has answered."""
    from prefect.settings import get_current_settings

    def probe(*arguments: Any) -> Any:  # sent by value, so that a worker without demoflow says so
        return importlib.import_module("demoflow.tasks.remote").probe(*arguments)

    if not client.nthreads():
        runtime.listener.warning("The cluster has no workers. Waiting for one to join.")
        if wants_gpu:
            client.wait_for_workers(1)
    workspace, api = runtime.workspace, get_current_settings().api.url
    sqlite_host = socket.gethostname() if tracking_uri(workspace).startswith("sqlite") else None
    arguments = workspace.root, lock, api, sqlite_host, wants_gpu
    # As tasks: `Client.run` would import on a worker's event loop, and stop its heartbeat.
    futures = {
        worker: client.submit(
            probe, *arguments, workers=[worker], allow_other_workers=True, pure=False
        )
        for worker in client.nthreads()
    }
    found = {}
    for worker, future in futures.items():
        try:
            found[worker] = future.result(timeout=None if wants_gpu else CONNECT_SECONDS)
        except TimeoutError:  # busy with other work; a stage will say if it is unfit
            break
        except InputError as error:
            raise InputError(f"The Dask worker {worker} {error}.") from error
        except Exception as error:
            raise StageError(f"The Dask worker {worker} cannot run demoflow: {error}.") from error
    return found
