"""What the forms take and refuse, and the pages and events of commands in a terminal."""

import re

import pytest
from projects import wait_for

from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.up.deployments import form_deployments
from demoflow.flows.up.form_actions import read_form, run_form
from demoflow.rl_core import InputError
from demoflow.tasks.runtime import Listener

LR, MODEL = "students.bc.lr", "tiny-bc/1"
REQUIRED = {
    "demoflow": {"experiment": "tiny.toml"},
    "demoflow-sweep": {"experiment": "tiny", "grid": f"{LR}=0.1,0.2"},
    "demoflow-tune": {"experiment": "tiny", "params": f"{LR}=0.1,0.2"},
}


def read(action, **fields):
    flow = f"demoflow-{action}".removesuffix("-run")
    return read_form(flow, REQUIRED.get(flow, {"model": MODEL}) | fields, {"tiny": "tiny.toml"})


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        ("seeds", "0-2", ("0", "1", "2")),
        ("seeds", "[7, 0 \N{EN DASH} 1]", ("7", "0", "1")),
        ("seeds", [3, 4], ("3", "4")),
        ("overrides", "--set a=1", ("a=1",)),
        (
            "overrides",
            "--set 'a=[1, 2]' --set=b=2 \\\r\n c = it's\n",
            ("a=[1, 2]", "b=2", "c = it's"),
        ),
        ("jobs", "", None),
    ],
)
def test_a_field_is_read_as_people_type_it(field, typed, meant):
    assert getattr(read("run", **{field: typed}), field) == meant


@pytest.mark.parametrize(
    ("action", "fields", "start"),
    [
        ("run", {"overrides": "students.bc.updatse=5"}, "Overrides: students.bc.updatse: "),
        ("run", {"overrides": f"{LR}=fast"}, f"Overrides: {LR}: "),
        ("run", {"overrides": "students.bcc.lr=1"}, "Overrides: students.bcc.lr: there is no st"),
        ("run", {"overrides": "lr 3e-4"}, "Overrides takes KEY=VALUE"),
        ("run", {"overrides": "--set 'a=1"}, "Overrides: No closing quotation"),
        ("run", {"seeds": "1, one"}, "Seeds: "),
        ("run", {"seeds": "2-0"}, "Seeds: "),
        ("run", {"seeds": "0-4000000000"}, "Seeds: "),
        ("run", {"refresh": "bcc"}, "Refresh: there is no stage 'bcc'"),
        ("run", {"jobs": 0}, "Jobs: "),
        ("sweep", {"experiment": "/etc/passwd"}, "Experiment: '/etc/passwd' is not served"),
        ("sweep", {"grid": " \n"}, "Grid: "),
        ("sweep", {"grid": "lr"}, "Grid takes KEY=A,B"),
        ("sweep", {"grid": f"{LR}=0.1,fast"}, f"Grid: {LR}: "),
        ("sweep", {"grid": "students.bcc.lr=1,2"}, "Grid: students.bcc.lr: there is no student"),
        ("sweep", {"overrides": "demos.stesp=5"}, "Overrides: demos.stesp: "),
        ("tune", {"params": f"{LR}=log:0:1"}, f"Params: {LR}: a log range must be above 0"),
        ("tune", {"trials": 0}, "Trials: "),
        ("tune", {"policy": "bcc"}, "Policy: "),
        ("evaluate", {"model": "../policy"}, "Model: should be like models:/"),
        ("evaluate", {"model": "tiny-bc/9"}, "Model: There is no model models:/tiny-bc/9"),
        ("evaluate", {"score": "best"}, "Score: "),
        ("evaluate", {"env": "CartPoel-v1"}, "Env: "),
        ("evaluate", {"tasks": "reach"}, "Tasks"),
        ("evaluate", {"env_kwargs": "gravity"}, "Env kwargs: "),
        ("evaluate", {"trust": True}, "trust: unknown"),
        ("evaluate", {"video": "/tmp/films"}, "video: unknown"),
        ("promote", {"model": None}, "Model: this field is required"),
        ("promote", {"confidence": 2}, "Confidence: "),
        ("promote", {"trust": True}, "trust: unknown"),
        ("rollback", {}, "Model: There is no model models:/tiny-bc@champion"),
    ],
)
def test_a_refusal_names_its_field(finished, action, fields, start):
    form = None
    with finished.entered(), pytest.raises(InputError) as refusal:
        form = read(action, **fields)
        run_form(form, Workspace(finished.workspace), Listener(), None)
    message = form.reword(str(refusal.value)) if form else str(refusal.value)
    assert message.startswith(start) and " --" not in message and "tiny.toml" not in message


def test_every_field_has_one_type_and_help():
    for form in form_deployments(["tiny"]):
        assert form.schema["properties"].keys() == form.form.model_fields.keys()
        for field in form.schema["properties"].values():
            assert field["type"] in ("string", "integer", "number") and field["description"]


@pytest.mark.slow
def test_commands_in_a_terminal_get_pages_and_events(warm):
    from prefect import get_client

    def post(path, **body):
        with warm.entered(), get_client(sync_client=True) as client:
            return client.request("POST", path, json=body).json()

    for arguments in (
        ["promote", f"models:/{MODEL}"],
        ["evaluate", f"models:/{MODEL}", "--episodes", 2],
        ["promote", "tiny-bc", "--rollback"],
        ["sweep", "tiny.toml", "--grid", "evaluation.num_envs=3,4"],
        ["run", "tiny.toml", "--set", "promotion.policies=dt"],
    ):
        printed = warm.call(*arguments)
        (run,) = post("/flow_runs/filter", sort="EXPECTED_START_TIME_DESC", limit=1)
        this_run = {"id": {"any_": [run["id"]]}}
        (page,) = post(
            "/artifacts/filter", flow_runs=this_run, artifacts={"key": {"any_": ["results"]}}
        )
        assert run["state"]["name"] == "Completed" and run["state"]["message"]
        words = set(re.findall(r"[\w.]+", page["data"].replace("\\", "")))
        assert printed.stdout and set(re.findall(r"[\w.]+", printed.stdout)) <= words
        if "promot" in " ".join(map(str, arguments)):
            related = {"related": {"id": [f"prefect.flow-run.{run['id']}"]}}
            ours = {"event": {"prefix": ["demoflow.champion."]}} | related
            (event,) = wait_for(lambda ours=ours: post("/events/filter", filter=ours)["events"])
            assert "champion" in run["state"]["message"]
            assert event["payload"]["url"].endswith(run["id"])
