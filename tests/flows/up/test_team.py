"""The set-ups of docs/team.md that one `up` and its own databases do not reach."""

import contextlib
import json
import re

import httpx
import pytest
from own_servers import dask_cluster, own_servers, postgresql
from projects import Project, digests, finish
from served import Up

pytestmark = pytest.mark.slow

SECRET, LOGIN = "database-secret", "team:sesame"


@pytest.fixture
def team(tmp_path, prefect_server):
    """A project with no databases of its own."""
    (tmp_path / "empty").mkdir()
    return Project(tmp_path / "project", prefect_server, tmp_path / "empty")


def completed(up, deployment, **form):
    """The run's message, and its results as Markdown."""

    def submit():
        try:
            return up.submit(deployment, **form)
        except httpx.HTTPStatusError as error:  # Prefect's own server, while its SQLite is busy
            if error.response.status_code != 503:
                raise

    run_id = up.until(submit)
    state = up.final_state(run_id)
    assert state["name"] == "Completed", state["message"]
    wanted = {"flow_runs": {"id": {"any_": [run_id]}}, "artifacts": {"key": {"any_": ["results"]}}}
    (results,) = up.post("artifacts/filter", **wanted)
    return state["message"], results["data"]


def champion(up):
    url = f"{up.mlflow}/api/2.0/mlflow/registered-models/get"
    model = up.http.get(url, params={"name": "tiny-bc"}).raise_for_status().json()
    return [alias["version"] for alias in model["registered_model"].get("aliases", [])]


def promote_and_roll_back(up):
    message, _ = completed(up, "Promote", model="tiny-bc/1")
    assert "champion" in message and champion(up) == ["1"]
    completed(up, "Rollback", model="tiny-bc")
    assert champion(up) == []
    up.until(lambda: len(up.events()) == 2)
    kinds = [event["event"].removeprefix("demoflow.champion.") for event in up.events()]
    assert kinds == ["promoted", "rolled-back"]


def test_a_team_on_postgresql_and_dask(team, finished, tmp_path):
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(postgresql(SECRET, "prefect", "mlflow"))
        cluster = stack.enter_context(dask_cluster(tmp_path))
        up = Up(team, "tiny.toml", "--host", "127.0.0.2", "--cluster", cluster, login=LOGIN)
        up.env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = (
            f"postgresql+asyncpg://{database}/prefect"
        )
        up.env["MLFLOW_TRACKING_URI"] = f"postgresql+psycopg2://{database}/mlflow"
        stack.enter_context(contextlib.closing(up)).start()
        for url in (f"{up.prefect}/api/admin/version", up.mlflow):
            assert httpx.get(url, trust_env=False).status_code == 401

        _, results = completed(up, "tiny")
        report = re.search(r"\[the report\]\((.*?)\)", results)[1]
        page = up.http.get(up.prefect + report, follow_redirects=True)
        up.until(lambda: up.http.get(page.url).raise_for_status().status_code == 200)  # not 202
        assert "models:/tiny-bc/1" in up.http.get(page.url).text
        promote_and_roll_back(up)

        # A teammate, who has only the two URLs and their login.
        user, password = LOGIN.split(":")
        client = {"PREFECT_API_URL": f"{up.prefect}/api", "PREFECT_API_AUTH_STRING": LOGIN}
        client |= {"MLFLOW_TRACKING_URI": up.mlflow, "MLFLOW_TRACKING_USERNAME": user}
        client["MLFLOW_TRACKING_PASSWORD"] = password
        command = "run", "tiny.toml", "--cluster", cluster, "--refresh", "bc", "--json"
        outcome = finish(team.start(*command, own_server=True, env=client))
        assert outcome.status == 0 and "Warning" not in outcome.stderr, outcome.stderr
        assert digests(outcome.json) == digests(finished.first)
        shown = [results, up.runs(), up.post("logs/filter"), up.post("deployments/filter")]
        assert SECRET not in json.dumps(shown) + up.introduction
    assert not [*team.workspace.rglob("*.db")]


def test_links_on_the_users_own_prefect_follow_mlflow_to_another_port(warm):
    warm.call("evaluate", "models:/tiny-bc/1", "--episodes", 1)
    up = Up(warm, login=warm.server.auth)
    up.env |= {"PREFECT_API_URL": warm.server.url, "PREFECT_API_AUTH_STRING": warm.server.auth}
    with contextlib.closing(up):
        up.start()
        (page,) = up.post("artifacts/filter", sort="CREATED_DESC", limit=1)
        assert f"]({up.mlflow}/#/models/tiny-bc/versions/1" in page["data"]
        assert page["key"] == "results" and page["description"]


def test_up_uses_the_users_own_servers(team, tmp_path):
    with contextlib.ExitStack() as stack:
        servers = stack.enter_context(own_servers(tmp_path))
        up = Up(team, "tiny.toml", login=LOGIN)  # so that it expects no generated one
        up.env = servers
        stack.enter_context(contextlib.closing(up)).start()
        assert [f"{up.prefect}/api", up.mlflow] == list(servers.values())

        _, results = completed(up, "tiny")
        assert f"]({up.mlflow}/#/models/tiny-bc/versions/1" in results
        run_id = re.search(r"\[the report\]\(.*?/runs/(\w+)", results)[1]
        report = {"run_id": run_id, "path": "report.html"}
        assert "models:/tiny-bc/1" in up.http.get(f"{up.mlflow}/get-artifact", params=report).text
        promote_and_roll_back(up)
        message, _ = completed(up, "Evaluate", model="tiny-bc/1", episodes=2)
        assert "return" in message
    assert not [*team.workspace.rglob("*.db")]
