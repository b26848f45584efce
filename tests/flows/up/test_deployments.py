"""Deployments on a Prefect server that others use too."""

import socket
import subprocess
import sys
from datetime import timedelta

import pytest
from projects import TINY

from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.settings.schedule_config import ScheduleConfig
from demoflow.flows.up.deployments import Deployment, Owner, pause, serve_duplicates


@pytest.fixture
def client(project):
    from prefect import get_client

    with project.entered(), get_client(sync_client=True) as client:
        yield client


def serve(client, folder, name, cron="0 3 29 2 *", comment=""):
    """As an `up` in this folder does when it starts, or when the file is saved."""
    folder.mkdir(exist_ok=True)
    schedule = f'[schedule]\ncron = "{cron}"\n' if cron else ""
    (file := folder / f"{name}.toml").write_text(TINY + schedule + comment)
    deployment = Deployment(str(file))
    deployment.serve(client, Owner.of(Workspace(folder / ".demoflow"), has_own_server=False))
    return deployment


def test_two_workspaces_each_keep_their_own(client, tmp_path):
    first, second = (serve(client, tmp_path / folder, "shared") for folder in "ab")
    assert first.name == "shared" and second.name.startswith("shared@")
    pause(client, second.id)
    kept, paused = (client.read_deployment(each.id) for each in (first, second))
    assert (kept.paused, kept.parameters["experiment"]) == (False, first.source)
    assert (paused.paused, paused.parameters["experiment"]) == (True, second.source)

    client.delete_deployment(first.id)
    assert serve(client, tmp_path / "b", "shared").id == second.id
    assert not client.read_deployment(second.id).paused


def test_what_was_set_in_the_ui_outlasts_edits_and_restarts(client, tmp_path):
    from prefect.client.schemas.actions import DeploymentUpdate
    from prefect.client.schemas.schedules import IntervalSchedule

    def schedules():
        found = client.read_deployment_schedules(deployment.id)
        return {getattr(each.schedule, "cron", "added"): each.active for each in found}

    deployment = serve(client, tmp_path, "edited")
    (ours,) = client.read_deployment_schedules(deployment.id)
    client.update_deployment_schedule(deployment.id, ours.id, active=False)
    yearly = IntervalSchedule(interval=timedelta(days=365))
    client.create_deployment_schedules(deployment.id, [(yearly, True)])
    assert deployment.title == "edited (at 0 3 29 2 * UTC)"
    assert serve(client, tmp_path, "edited").title == "edited (its schedule is paused in Prefect)"
    client.pause_deployment(deployment.id)
    client.update_deployment(deployment.id, DeploymentUpdate(description="Ask Ana.", tags=["arm"]))

    pause(client, serve(client, tmp_path, "edited", comment="# a note").id)
    assert schedules() == {"0 3 29 2 *": False, "added": True}
    serve(client, tmp_path, "edited", cron="0 4 29 2 *")
    assert schedules() == {"0 4 29 2 *": False, "added": True}
    serve(client, tmp_path, "edited", cron=None)
    assert schedules() == {"added": True} and (now := client.read_deployment(deployment.id)).paused
    assert (now.description, now.tags) == ("Ask Ana.", ["arm"])


def test_a_duplicate_is_served_with_its_original_only(client, tmp_path):
    original, other = (serve(client, tmp_path, name) for name in ("original", "other"))
    found = client.read_deployment(original.id)
    copy = client.create_deployment(found.flow_id, "a copy", job_variables=found.job_variables)
    pause(client, copy)
    owner = Owner.of(Workspace(tmp_path / ".demoflow"), has_own_server=False)
    assert serve_duplicates(client, owner, [other]) == {} and client.read_deployment(copy).paused
    assert serve_duplicates(client, owner, [original]) == {copy: original}
    assert not client.read_deployment(copy).paused


def test_one_that_an_earlier_release_made_is_taken_over(client, tmp_path):
    from prefect.client.schemas.actions import DeploymentScheduleCreate
    from prefect.client.schemas.schedules import CronSchedule

    schedule = DeploymentScheduleCreate(schedule=CronSchedule(cron="0 3 29 2 *"))
    flow = client.create_flow_from_name("demoflow")
    old = client.create_deployment(flow, "older", schedules=[schedule], paused=True)
    assert serve(client, tmp_path, "older").id == old
    assert len((now := client.read_deployment(old)).schedules) == 1 and not now.paused


@pytest.mark.parametrize(
    "cron",
    [
        *("0 3 * * mon-sun", "0 22-2 * * *", "0 0 lw * *", "0 0 L * *", "0 0 * * 5#2"),
        *("0 0 * * 5l", "0 0 15w * *", "h * * * *", "0 0 ? * 7", "@daily", "@reboot"),
    ],
)
def test_a_cron_line_gets_prefects_own_verdict(cron):
    from prefect.client.schemas.schedules import CronSchedule

    def accepts(kind):
        try:
            return bool(kind(cron=cron))
        except ValueError:
            return False

    assert accepts(ScheduleConfig) == accepts(CronSchedule)


def test_checking_a_cron_line_imports_no_prefect():
    check = (
        "import sys; from demoflow.flows.settings.schedule_config import ScheduleConfig; "
        "ScheduleConfig(cron='0 22-2 * * *'); sys.exit('prefect' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_default_port_that_is_taken_is_left_for_another(monkeypatch, capsys):
    from demoflow.flows.servers import ports

    with socket.create_server(("127.0.0.1", 0)) as other_program:
        taken = other_program.getsockname()[1]
        monkeypatch.setitem(ports.PORTS, "mlflow", taken)
        with ports.listen("mlflow", "127.0.0.1", None) as listener:
            port = listener.getsockname()[1]
    assert port != taken and f"Port {taken} is taken, so {port} is" in capsys.readouterr().err
