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
    prefect, mlflow = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    variables = os.environ | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    commands = {
        prefect: ["prefect", "server", "start", "--analytics-off"],
        mlflow: ["mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///own.db"],
    }
    with contextlib.ExitStack() as stack:
        servers = []
        for url, (program, *arguments) in commands.items():
            address = ["--host", "127.0.0.1", "--port", url.rpartition(":")[2]]
            command = [Path(sys.executable).with_name(program), *arguments, *address]
            servers.append(subprocess.Popen(command, cwd=folder, env=variables, process_group=0))
            stack.callback(end_group, servers[-1])

        def answers(url):
            assert all(server.poll() is None for server in servers)
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False).is_success
            time.sleep(0.5)

        wait_for(lambda: answers(f"{prefect}/api/health") and answers(f"{mlflow}/health"), 600)
        yield {"PREFECT_API_URL": f"{prefect}/api", "MLFLOW_TRACKING_URI": mlflow}


def end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
