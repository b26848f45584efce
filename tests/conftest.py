"""Real servers and workspaces for the tests, kept apart from the user's own."""

import compileall
import gc
import os
import tempfile
from pathlib import Path

import certifi
import pytest

# Before anything imports Prefect or MLflow, which read these once.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "MLFLOW_"))]:
    del os.environ[name]
os.environ.pop("DEMOFLOW_WORKSPACE", None)
_prefect_home = tempfile.TemporaryDirectory()
os.environ["PREFECT_HOME"] = _prefect_home.name
# Each of Prefect's clients would spend 25 ms on reading certificates. No test's server has one.
_certificate = Path(_prefect_home.name, "one.pem")
_certificate.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----")[:2]))
os.environ["PREFECT_API_SSL_CERT_FILE"] = str(_certificate)
# Idle threads would spin on the core that the other test process needs.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}

import shortcuts  # noqa: E402
from projects import Project  # noqa: E402

from demoflow.artifacts.store.workspace import Workspace, turn_telemetry_off  # noqa: E402
from demoflow.flows.servers.process import collect_garbage_less_often  # noqa: E402
from demoflow.rl_core.training.devices import hardware  # noqa: E402
from demoflow.tasks.prefect_adapter import drain  # noqa: E402

turn_telemetry_off()
collect_garbage_less_often()
# Under PYTHONDONTWRITEBYTECODE, every command and worker would compile the source again.
for package in ("flows", "tasks", "artifacts", "rl_core"):
    compileall.compile_dir(Path(__file__).parent.parent / package, quiet=2)


def pytest_collection_finish():
    shortcuts.for_every_test()
    gc.freeze()


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # what outlives a test is mostly modules, which each collection would search again


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # with it, MLflow tests itself at every query


pytest_fixture_setup = pytest_pyfunc_call


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not hardware().cuda:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    from demoflow.flows.servers.prefect_server import TemporaryServer

    server = TemporaryServer(Workspace(tmp_path_factory.mktemp("prefect")))
    server.wait()
    yield server
    drain()
    server.stop()


@pytest.fixture(scope="session")
def empty_workspace(tmp_path_factory):
    """One to copy, as making MLflow's tables takes seconds."""
    from demoflow.artifacts.tracking.mlflow_client import connect

    shortcuts.for_mlflow()
    empty = Workspace(tmp_path_factory.mktemp("empty"))
    connect(empty)
    return empty.root


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, prefect_server, empty_workspace):
    """Makes projects. They share one Prefect server, and start from a copy of an empty database."""
    return lambda name="project": Project(
        tmp_path_factory.mktemp(name), prefect_server, empty_workspace
    )


@pytest.fixture
def project(new_project):
    """A folder with `tiny.toml` in it, and an empty workspace."""
    return new_project()


@pytest.fixture(scope="session")
def finished(new_project):
    """A project whose experiment has run once, with the result as `first`. Only read it."""
    project = new_project()
    project.first = project.run()
    return project


@pytest.fixture
def warm(new_project, finished):
    """A copy of `finished` to change."""
    return new_project().copy_from(finished)


@pytest.fixture
def shared_data():
    if "DEMOFLOW_TEST_DATA" not in os.environ:
        pytest.skip("DEMOFLOW_TEST_DATA does not name a folder of other tools' files")
    return Path(os.environ["DEMOFLOW_TEST_DATA"])
