"""The programs that a team runs by itself, each on loopback: Dask, PostgreSQL, Prefect, MLflow."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from projects import wait_for
from troubles import FINDS_THE_ENV, ended_afterwards


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def dask_cluster(folder):
    """The address of a scheduler with two workers."""
    pytest.importorskip("prefect_dask")
    from distributed import Client

    about = folder / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *local, "--scheduler-file", about]
            process = subprocess.Popen(command, cwd=folder, env=os.environ | FINDS_THE_ENV)
            stack.enter_context(ended_afterwards(process))

        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder)
        wait_for(lambda: about.exists() and about.read_text().endswith("}"))
        address = json.loads(about.read_text())["address"]
        with Client(address, set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield address


@contextlib.contextmanager
def postgresql(password, *databases):
    """Gives `demoflow:PASSWORD@HOST:PORT`, the owner of these databases."""
    psycopg2 = pytest.importorskip("psycopg2")
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not (initdb := next(filter(None, found), None)):
        pytest.skip("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    programs, port = Path(initdb).resolve().parent, free_port()
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "--pgdata", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True)

        run("initdb", "-U", "demoflow", "--auth=scram-sha-256", "--pwfile=password", "-NE", "UTF8")
        settings = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off"
        run("pg_ctl", "start", "--log", "log", "--timeout", "300", "-o", settings)
        try:
            address = f"demoflow:{password}@127.0.0.1:{port}"
            with contextlib.closing(psycopg2.connect(f"postgresql://{address}/postgres")) as server:
                server.autocommit = True
                for name in databases:
                    server.cursor().execute(f"CREATE DATABASE {name}")
            yield address
        finally:
            run("pg_ctl", "stop", "--mode", "immediate")


@contextlib.contextmanager
def own_servers(folder):
    """`prefect server start` and `mlflow server`, as the variables that name them."""
    tracking = "--workers", "1", "--backend-store-uri", "sqlite:///own.db"
    with (
        own_server(folder, "api/health", "prefect", "server", "start", "--analytics-off") as api,
        own_server(folder, "health", "mlflow", "server", *tracking) as mlflow,
    ):
        yield {"PREFECT_API_URL": f"{api}/api", "MLFLOW_TRACKING_URI": mlflow}


@contextlib.contextmanager
def own_server(folder, health, program, *arguments):
    """Its URL. It runs none of our code, so one that loses its port or hangs is started again."""
    for _ in range(3):
        home, port = tempfile.mkdtemp(dir=folder), free_port()
        variables = os.environ | {
            "PREFECT_HOME": home,
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": f"{home}/ui",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        address = "--host", "127.0.0.1", "--port", str(port)
        command = [Path(sys.executable).with_name(program), *arguments, *address]
        server = subprocess.Popen(command, cwd=home, env=variables, process_group=0)
        try:
            if answers(server, f"http://127.0.0.1:{port}/{health}"):
                yield f"http://127.0.0.1:{port}"
                return
        finally:
            end_group(server)
    pytest.fail(f"{program}'s own server did not start")


def answers(server, url, seconds=150):
    deadline = time.monotonic() + seconds
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return True
        time.sleep(0.5)
    return False


def end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
