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
    from ...tasks.remote import Survey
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


def before_asking(address: str | None) -> AbstractContextManager[None]:
    """For checks made before the cluster is reached: it may have GPUs that this machine lacks."""
    check_address(address)
    return assuming(Hardware(cuda=True)) if address else nullcontext()


@contextmanager
def computing_on(address: str | None, runtime: "Runtime", graph: "Graph") -> Iterator[int]:
    """Call from inside a flow. Gives the number of stages that there is room for at once.

    Stages that are built within it are for the workers' devices, and not this machine's.
    `graph` is one that was built `before_asking`.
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
        workers = _survey_workers(client, origin.name, runtime, patient=wants_gpu)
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


def _survey_workers(
    client: Any, lock: str, runtime: "Runtime", patient: bool
) -> dict[str, Hardware]:
    """Refuse any that is unfit. If `patient`, wait until there is one and each has answered."""
    from prefect.settings import get_current_settings

    def look(*arguments: Any) -> Any:  # sent by value, so that a worker without demoflow can say so
        return importlib.import_module("demoflow.tasks.remote").survey(*arguments)

    root, api = runtime.workspace.root, get_current_settings().api.url
    if not client.nthreads():
        runtime.listener.warning("The cluster has no workers. Waiting for one to join.")
        if patient:
            client.wait_for_workers(1)
    # As tasks: `Client.run` would import on a worker's event loop, and stop its heartbeat.
    surveys = {
        worker: client.submit(
            look, root, lock, api, patient, workers=[worker], allow_other_workers=True, pure=False
        )
        for worker in client.nthreads()
    }
    found: dict[str, Hardware] = {}
    for worker, survey in surveys.items():
        try:
            seen: Survey = survey.result(timeout=None if patient else CONNECT_SECONDS)
        except TimeoutError:  # busy with other work; a stage will say if it is unfit
            break
        except Exception as error:
            raise StageError(f"The Dask worker {worker} cannot run demoflow: {error}.") from error
        if not seen.shares_workspace:
            problem = f"does not share {root}. It needs it at that path, with working file locks"
        elif not seen.reaches_prefect:
            problem = f"cannot reach Prefect at {api}. Set PREFECT_API_URL to a server that it can"
        elif seen.machine != socket.gethostname() and tracking_uri(runtime.workspace).startswith(
            "sqlite"
        ):
            problem = (
                "is on another machine, and SQLite is not safe to share over a network. "
                "Set MLFLOW_TRACKING_URI to an MLflow server"
            )
        else:
            found[worker] = seen.hardware
            continue
        raise InputError(f"The Dask worker {worker} {problem}.")
    return found
