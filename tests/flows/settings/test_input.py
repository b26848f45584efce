"""Wrong input gets one message before any work; files as people save them read like clean ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from projects import call

from demoflow.flows.plan.graph import load_graph
from demoflow.flows.settings.experiment import load_experiment
from demoflow.flows.settings.recipe_book import recipe_files
from demoflow.rl_core import InputError

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(outcome, message):
    assert (outcome.status, outcome.stdout) == (2, "")
    assert message in outcome.stderr and outcome.stderr.count("\n") == 1
    assert not Path(".demoflow").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("students.bc.lrr=1", "students.bc.lrr: unknown key. Did you mean 'lr'?"),
        ("expert.validation.evry=1", "expert.validation.evry: unknown key. Did you mean 'every'?"),
        ("evalution.episodes=1", "evalution: unknown key. Did you mean 'evaluation'?"),
        ("env.id=Cartpole-v1", "env.id: unknown env 'Cartpole-v1'. Did you mean 'CartPole-v1'?"),
        ("env.kwargs.colour=1", "colour"),
        ("env.files=['nope.txt']", "env.files: "),
        ("expert.algo=pop", "expert.algo: unknown algorithm 'pop'. Did you mean 'ppo'?"),
        ("expert.algo=sac", "expert.algo: 'sac' does not suit the discrete actions"),
        ("students.bc.loss=mes", "students.bc.loss: unknown value 'mes'. Did you mean 'mse'?"),
        ("students.bc.lr=-1", "students.bc.lr: should be greater than 0, not -1."),
        ("students.bc.lr=nan", "students.bc.lr: should be a finite number"),
        ("students.bc.updates=true", "students.bc.updates: should be a number, not true."),
        ("students.bd.lr=1", "there is no student 'bd'"),
        ("students.dt.heads=5", "heads (5) must divide width"),
        ("students.bc.hidden=[65536, 65536, 65536, 65536]", "students.bc.hidden: "),
        ("expert.max_steps=10", "must be at least steps_per_round"),
        ("evaluation.seed=2000000000", "higher seeds are kept for training"),
        ("name=../x", "no slash"),
        ("seeds=[1, 1]", "a seed is given twice"),
        ("lr", "--set takes KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_refused(change, message):
    assert_refused(call("run", "cartpole", "--set", change), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run cartpol", "Did you mean 'cartpole'?"),
        ("run missing.toml", "There is no experiment file missing.toml"),
        ("rum cartpole", "Did you mean 'run'?"),
        ("run cartpole --refresh exprt", "Did you mean 'expert'?"),
        ("run cartpole --jobs 0", "--jobs must be"),
        ("run cartpole --seeds a", "seeds[0]: "),
        ("run cartpole-dqn --set env.id=Pendulum-v1", "'dqn' does not suit the continuous"),
        ("run cartpole-dqn --set expert.replay_size=1e11", "expert.replay_size: "),
        ("recipes pendulm", "Did you mean 'pendulum'?"),
    ],
)
def test_a_wrong_command_is_refused(arguments, message):
    assert_refused(call(*arguments.split()), message)


TOML = """\
# café
[env]
id = "CartPole-v1"
[expert]
algo = "dqn"
max_steps = 100000
[demos]
steps = 10000
[students.bc]
lr = 0.003
"""
YAML = """\
env: {id: CartPole-v1}
expert:
  algo: DQN
  max_steps: 1e5
demos: {steps: 10_000}
students:
  bc:
    lr: 3e-3
evaluation:
"""
JSON = {
    "students": {"bc": {"lr": "3e-3"}},
    "demos": {"steps": "10_000"},
    "expert": {"max_steps": 1e5, "algo": "Dqn"},
    "env": {"id": "CartPole-v1"},
}


def expert_key_and_settings(name, data):
    Path(name).write_bytes(data)
    return call("plan", name, "--json").json["stages"][0]["key"], load_experiment(name).model_dump()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("x.toml", TOML.encode("utf-8-sig")),
        ("x.toml", TOML.replace("\n", "\r\n").encode()),
        ("x.toml", TOML.replace("\n", "\r\n").encode("utf-16")),
        ("x.toml", TOML.encode("cp1252")),
        ("x.toml", TOML.replace("0.003", '"0.003"').replace("dqn", "DQN").encode()),
        ("x.toml", TOML.replace(" = ", "\xa0=\xa0").encode()),
        ("x.yaml", YAML.encode()),
        ("x.yaml", (YAML.replace("lr: ", "lr:\xa0") + "name:\n").encode()),
        ("x.YML", YAML.encode("utf-16")),
        ("x.json", json.dumps(JSON).encode("utf-8-sig")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, data):
    clean = expert_key_and_settings("x.toml", TOML.encode())
    assert clean[1]["students"]["bc"]["lr"] == 0.003
    assert expert_key_and_settings(name, data) == clean


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.toml", TOML + "lr = 1\n", "x.toml: a key is given twice"),
        ("x.yaml", YAML + "demos: {}\n", "x.yaml: the key 'demos' is given twice"),
        ("x.json", '{"env": {"id": 1, "id": 2}}', "x.json: the key 'id' is given twice"),
        ("x.json", '{\n// ours\n"env": {}}', "double quotes: line 2 column 1"),
        ("x.yaml", YAML + "seeds: 010\n", "x.yaml: seeds (line 10): 010 could be octal"),
        ("x.yaml", YAML.replace("3e-3", "0,003"), "x.yaml: students.bc.lr: "),
        ("x.yaml", YAML + "name: !!python/name:os.system ''\n", "is not supported"),
        ("x.yaml", BOMB, "its aliases expand to more than"),
        ("x.json", "[" * 100_000, "nested deeper than 20"),
        ("x.toml", "#" * 300_000, "larger than the limit"),
        ("x.toml", "", "env.id: this key is required"),
        ("x.toml", TOML.replace("students.bc", 'students."../x"'), "a student's name is"),
        ("x.ini", TOML, "an experiment file ends in"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_refused(name, text, message):
    Path(name).write_text(text)
    assert_refused(call("run", name), message)


@pytest.mark.parametrize("name", recipe_files())
def test_a_printed_recipe_is_the_recipe(name):
    assert f"\n{name} " in "\n" + call("recipes").stdout
    Path(f"{name}.toml").write_text(call("recipes", name).stdout)
    assert load_experiment(f"{name}.toml").model_dump() == load_experiment(name).model_dump()
    if name.startswith("pusht"):
        with pytest.raises(InputError, match=r"206 human demos.* --set demos.source=https://"):
            load_graph(name)
    else:
        load_graph(name)


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("examples/reference-*.toml")), ids=lambda file: file.stem
)
def test_the_reference_settings_are_accepted(file):
    assert len(call("plan", file, "--json").json["stages"]) == 6


@pytest.mark.parametrize("name", ["bitflip-100", "pong-pixels"])
def test_the_long_examples_are_accepted(name):
    load_graph(ROOT / "examples" / f"{name}.toml")


def test_planning_imports_no_heavy_library():
    script = (
        "import sys; from demoflow.flows.cli import main; main(['plan', 'cartpole', '--json']);"
        "print([name for name in ('torch', 'prefect', 'mlflow', 'zarr') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1] == b"[]"


def test_the_settings_reference_is_up_to_date():
    made = subprocess.check_output([sys.executable, ROOT / "docs" / "make_config_reference.py"])
    assert made == (ROOT / "docs" / "config.md").read_bytes(), "run `make docs`"


def test_a_student_that_is_set_to_null_is_left_out():
    assert list(load_experiment("cartpole", ["students.dt=null"]).students) == ["bc"]
