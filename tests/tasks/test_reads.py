"""An output counts only while all that its stage read is as it was."""

import os
import re
import shutil
import textwrap
import uuid

import pytest
from bare_runs import Killed, forecast
from remote_servers import Web, serving

from demoflow.artifacts import open_dataset
from demoflow.artifacts.store.reads import ABSENT, state_of
from demoflow.rl_core import StageError

ENV = """\
import functools, glob, importlib.util, os, pathlib, runpy, sqlite3, subprocess
import gymnasium as gym
import numpy as np

HERE = pathlib.Path(__file__).parent
{top}


class Paying(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, given=None):
        self.given = given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {{}}

    def step(self, action):
        return np.float32([1]), float({pay}) + action, True, False, {{}}
"""
EXPERIMENT = """\
checkpoint_seconds = 0
env = { id = "paying.py:Paying", allow_dependence = true }
demos = { steps = 6, num_envs = 2 }
evaluation = { episodes = 1 }
[expert]
algo = "load"
source = "teacher.py:act"
validation = { episodes = 1, confirm_episodes = 1 }
"""
STAGES = {"expert", "demos", "evaluate:random", "evaluate:expert"}
BY_PATH = """
spec = importlib.util.spec_from_file_location("rules", HERE / "rules.py")
rules = importlib.util.module_from_spec(spec)
spec.loader.exec_module(rules)
"""
SPAWNS = "import multiprocessing\nmultiprocessing.get_context('spawn').Process().start()"
KEPT = "@functools.cache\ndef kept():\n    return open('pay.txt').read()"


class Project:
    def __init__(self, folder, runner):
        self.folder, self.runner, self.file = folder, runner, folder / "trial.toml"
        self.write({"trial.toml": EXPERIMENT, "teacher.py": "def act(seen):\n    return 0\n"})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))

    def env(self, pay, top=""):
        self.write({"paying.py": ENV.format(top=top, pay=pay)})

    def pay(self, *overrides, **options):
        """What the expert is paid, in its score and in every one of its demos."""
        self.outputs = self.runner.run(self.file, *overrides, **options)
        paid = {episode.total_reward for episode in open_dataset(self.outputs["demos"].path)}
        (pay,) = paid | {self.outputs["evaluate:expert"].metrics["mean_return"]}
        return pay

    def bundled(self, stage):
        code = self.outputs[stage].path / "code"
        return {str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()}

    @property
    def unseen(self):
        return [read for output in self.outputs.values() for read in output.manifest["unseen"]]

    @property
    def cautions(self):
        return " ".join({text for output in self.outputs.values() for text in output.cautions})


@pytest.fixture
def project(tmp_path, runner):
    return Project(tmp_path / "project", runner)


@pytest.mark.parametrize(
    ("pay", "top", "before", "after", "reason"),
    [
        ("open('pay.txt').read()", "", {"pay.txt": "1"}, {"pay.txt": "2"}, "pay.txt"),
        # A worker runs many stages, and only the first of them would read these.
        ("PAY", "PAY = np.loadtxt(HERE / '../pay')", {"../pay": "1"}, {"../pay": "2"}, "/pay"),
        ("kept()", KEPT, {"pay.txt": "1"}, {"pay.txt": "2"}, "pay.txt"),
        ("rules.PAY", BY_PATH, {"rules.py": "PAY = 1"}, {"rules.py": "PAY = 2"}, "rules.py"),
        ("runpy.run_path('r.py')['P']", "", {"r.py": "P = 1"}, {"r.py": "P = 2"}, "r.py"),
        ("1 + os.path.exists('bonus')", "", {}, {"bonus": ""}, "bonus"),
        ("1 + os.access('bonus', os.R_OK)", "", {}, {"bonus": ""}, "bonus"),
        (
            "sum(n[0] != '.' for n in os.listdir('maps'))",
            "",
            {"maps/a": ""},
            {"maps/b": ""},
            "listing of maps/",
        ),
        ("len(list(HERE.glob('*.map')))", "", {"a.map": ""}, {"b.map": ""}, "*.map"),
        ("len(glob.glob('**/*.map', recursive=True))", "", {"a.map": ""}, {"x/b.map": ""}, "*.map"),
    ],
)
def test_what_an_env_reads_unlisted_counts(project, pay, top, before, after, reason):
    project.env(pay, top)
    project.write(before)
    assert project.pay() == 1 and not project.unseen
    project.write({"notes.md": "", "maps/.#a": ""})
    assert forecast(project.file) == {}
    project.write(after)
    reasons = forecast(project.file)
    assert set(reasons) == STAGES and reasons["evaluate:random"][0].endswith(f"{reason} changed")
    assert project.pay() == 2 and project.runner.computed == STAGES


def test_undoing_an_edit_brings_the_earlier_outputs_back(project):
    project.env("open('pay.txt').read()")
    for pay, computed in ((1, STAGES), (2, STAGES), (1, set()), (2, set())):
        project.write({"pay.txt": str(pay)})
        assert project.pay() == pay and project.runner.computed == computed


def test_where_a_link_leads_counts(project):
    project.env("(pathlib.Path('current').resolve() / 'pay').read_text()")
    project.write({"1/pay": "1", "2/pay": "2"})
    for pay in (1, 2):
        (project.folder / "current").unlink(missing_ok=True)
        (project.folder / "current").symlink_to(str(pay))
        assert project.pay() == pay


@pytest.mark.parametrize("pay", ["os.getenv('PAY', 1)", "os.path.expandvars('$PAY') != '2' or 2"])
def test_a_variable_of_the_environment_counts(project, monkeypatch, pay):
    project.env(pay)
    monkeypatch.setenv("OTHER", "a")
    assert project.pay() == 1
    monkeypatch.setenv("OTHER", "b")
    assert forecast(project.file) == {}
    monkeypatch.setenv("PAY", "2")
    assert project.pay() == 2


def test_what_an_env_reads_in_a_subprocess_counts(project):
    project.env("open('pay.txt').read()")
    project.write({"pay.txt": "1"})
    with pytest.raises(Killed):  # after the expert's stage, as each starts a Python of its own
        project.pay("env.subprocesses=1", "demos.steps=1", at_checkpoint=lambda stage: True)
    assert "expert" not in forecast(project.file)
    project.write({"pay.txt": "2"})
    assert forecast(project.file)["expert"] == ["pay.txt changed"]


def test_a_copy_of_a_project_is_judged_by_its_own_files(project, tmp_path):
    project.env("float((HERE / 'pay').read_text()) * float((HERE / '../rate').read_text())")
    project.write({"pay": "1", "../rate": "1"})
    project.pay()
    copy = shutil.copytree(project.folder, tmp_path / "elsewhere" / "copy")
    (copy / "../rate").write_text("1")
    assert forecast(copy / "trial.toml") == {}
    for name in ("pay", "../rate"):
        (copy / name).write_text("2")
        assert set(forecast(copy / "trial.toml")) == STAGES
        (copy / name).write_text("1")


def test_files_of_one_name_are_told_apart(project):
    project.env("open(self.given).read()")
    project.write({"easy/map.txt": "1", "hard/map.txt": "2"})
    listed = 'env.files=["easy/map.txt", "hard/map.txt"]'
    assert project.pay(listed, "env.kwargs.given=easy/map.txt") == 1
    assert project.pay(listed, "env.kwargs.given=hard/map.txt") == 2


@pytest.mark.parametrize(
    ("setting", "rerun"),
    [
        ("env.kwargs", STAGES),
        ("demos.env_kwargs", {"demos"}),
        ("evaluation.protocols.far.env_kwargs", {"evaluate:random:far", "evaluate:expert:far"}),
    ],
)
def test_a_folder_in_the_arguments_counts_though_no_reading_is_seen(project, setting, rerun):
    project.env("1")
    project.write({"levels/a": ""})
    project.pay(given := f"{setting}.given=levels")
    (project.folder / "levels" / ".#a").symlink_to("someone@somewhere.1234")
    assert forecast(project.file, given) == {}
    project.write({"levels/b": ""})
    assert set(forecast(project.file, given)) == rerun


@pytest.mark.parametrize("plays", [True, False])
def test_a_model_holds_the_folder_that_its_env_reads_and_not_the_one_that_it_writes(project, plays):
    project.env("open('logs/steps', 'a').write('.')")
    project.write({"levels/a": "", "logs/steps": ""})
    settings = ('env.kwargs.given=["levels", "logs"]', "students.bc.updates=2")
    settings += ("students.bc.validation.episodes=1",) * plays
    assert project.pay(*settings) == 1 and not project.unseen
    assert forecast(project.file, *settings) == {}
    project.write({"levels/b": ""})  # which changes no demo
    project.pay(*settings)
    assert project.bundled("bc") == {"paying.py", "levels/a", "levels/b"}


def test_a_model_holds_the_code_that_its_env_runs_by_path_and_names_the_data_it_lacks(project):
    project.env("rules.PAY * float(open('rate').read())", BY_PATH)
    project.write({"rules.py": "PAY = 1", "rate": "1"})
    project.pay("students.bc.updates=2")
    assert project.bundled("bc") == {"paying.py", "rules.py"}
    assert "reads rate, of which its models hold no copy" in project.cautions


@pytest.mark.parametrize("stage", ["expert", "demos"], ids=["at its end", "at its checkpoint"])
def test_an_env_that_appends_to_a_file_of_its_arguments_is_told_the_way_out(project, stage):
    project.env("open(self.given, 'a').write('.') if self.given else 1")
    project.write({"steps.log": ""})
    with pytest.raises(StageError, match=r"It writes to steps\.log.*Name a folder"):
        project.pay(f"{stage}.env_kwargs.given=steps.log", at_checkpoint=pytest.fail)


def test_a_log_or_a_scratch_file_of_its_own_reruns_nothing(project):
    top = """
def pay():
    with open("steps.log", "a" if os.path.exists("steps.log") else "w") as log:
        log.write(".")
    pathlib.Path("scratch").write_text(str(os.getpid()))
    return len(open("scratch").read()) > 0
"""
    project.env("pay()", top)
    assert project.pay("students.bc.updates=2") == 1 and not project.unseen
    assert forecast(project.file, "students.bc.updates=2") == {}


CAT = "subprocess.check_output(['sh', 'pay.sh'])"
REWRITES = "PAY = open('pay').read().split()[0]\nprint(0, file=open('pay', 'a'), flush=True)"
LOGS = """
def pay():
    with sqlite3.connect("steps.db") as steps:
        steps.executescript("create table if not exists t(a); insert into t values (1)")
    return open("pay").read()
"""
ON_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
def pay():
    with ThreadPoolExecutor() as pool:
        return pool.submit(subprocess.check_output, ["sh", "pay.sh"]).result()
"""


@pytest.mark.parametrize(
    ("pay", "top", "reason"),
    [
        (CAT, "", "Your code runs sh, and env.files lists nothing"),
        ("pay()", ON_A_THREAD, "A thread runs sh"),
        ("open('pay').read()", SPAWNS, "runs a new Python"),
        ("urlopen(URL).read()", "from urllib.request import urlopen", "talks to a server"),
        ("dict(os.environ)['PAY']", "", "all of os.environ"),
        ("open('pay').read()", "import safetensors", "imports safetensors"),
        ("PAY", REWRITES, "uses pay, which changes as it runs"),
        ("pay()", LOGS, "uses steps.db, which changes as it runs"),
    ],
    ids=["program", "thread", "spawn", "server", "environ", "native", "rewritten", "native log"],
)
def test_what_cannot_be_seen_is_a_hit_only_when_assumed_unchanged(
    project, monkeypatch, pay, top, reason
):
    monkeypatch.setenv("no_proxy", "*")
    with serving(Web) as server:
        project.env(pay, f"URL = '{server.url}/pay'\n{top}")
        project.write({"pay.sh": "cat pay"})
        for paid in (1, 2):
            project.write({"pay": f"{paid}\n"})
            server.objects["pay"] = str(paid).encode()
            monkeypatch.setenv("PAY", str(paid))
            assert project.pay() == paid
    assert reason in " ".join(forecast(project.file)["evaluate:random"])
    assert project.pay("assume_unchanged=true") == 2 and not project.runner.computed


def test_a_program_counts_by_the_files_that_are_listed_and_those_that_it_names(project):
    project.env(CAT)
    project.write({"pay.sh": "cat pay", "pay": "1"})
    assert project.pay(listed := "env.files=pay") == 1
    assert forecast(project.file, listed) == {}
    assert "sh is taken to read only what env.files lists" in project.cautions
    project.write({"pay": "2"})
    assert project.pay(listed) == 2
    project.write({"pay.sh": "echo 3"})
    assert project.pay(listed) == 3


def test_a_student_that_does_not_play_the_env_is_a_hit_while_its_demos_are_the_same(project):
    project.env(CAT)
    project.write({"pay.sh": "echo 1"})
    for _ in range(2):
        project.pay("students.bc.updates=2")
    assert project.runner.computed == STAGES | {"evaluate:bc"}


def test_a_checkpoint_of_another_run_is_void_if_it_used_what_cannot_be_seen(project):
    project.env(CAT)
    project.write({"pay.sh": "echo 1"})
    with pytest.raises(Killed):
        project.pay(at_checkpoint=editing(project, {"pay.sh": "echo 2"}, kill_at=1))
    assert project.pay() == 2 and project.runner.restarted == {"demos"}


def test_a_function_that_opens_a_file_unseen_gives_demos_of_the_new_file(project):
    import numpy as np
    from safetensors.numpy import save_file

    project.env("1")
    teacher = (
        "from safetensors.numpy import load_file\nact = lambda _: int(load_file('w' * 2)['a'])"
    )
    project.write({"teacher.py": teacher})
    for action in (0, 1):
        save_file({"a": np.array(action)}, project.folder / "ww")
        assert project.pay() == 1 + action


def test_the_helper_programs_of_libraries_rerun_nothing(project):
    library = f"helped_{uuid.uuid4().hex[:8]}"
    project.write({project.runner.site / f"{library}.py": "import os\nos.system('true')"})
    project.env("1", f"import ctypes.util, {library}\nctypes.util.find_library('m')")
    assert project.pay() == 1 and not project.unseen
    assert forecast(project.file) == {}


def test_a_file_in_a_folder_of_the_system_counts(project):
    """A test may not write there, so it checks the states that a hit will be held to."""
    folders = "/etc", "/usr/share", "/usr/lib", "/run"
    absent = [f"{folder}/{uuid.uuid4().hex}" for folder in folders]
    project.env(f"bool(open('/etc/passwd').read()) + any(os.path.exists(p) for p in {absent})")
    assert project.pay() == 1 and forecast(project.file) == {}
    expected = {"/etc/passwd": state_of("file", "/etc/passwd", None)}
    assert project.outputs["evaluate:random"].own_reads == expected | dict.fromkeys(absent, ABSENT)


def test_a_file_that_native_code_opens_counts_if_the_code_names_it(project):
    import numpy as np
    from safetensors.numpy import save_file

    project.env("load_file('pay.weights')['pay'][0]", "from safetensors.numpy import load_file")
    for pay in (1, 2):
        save_file({"pay": np.array([pay])}, project.folder / "pay.weights")
        assert project.pay() == pay


@pytest.mark.parametrize("named", ["in its code", "in its arguments"])
def test_what_a_mujoco_model_includes_counts(project, named):
    project.env("os.path.exists('arm/arm.xml')" if named == "in its code" else "1")
    project.write(
        {
            "arm/arm.xml": "<compiler meshdir='../meshes'/><include file='parts/hand.xml'/>",
            "arm/parts/hand.xml": '<mesh file="palm.stl"/><include file="../arm.xml"/>',
            "meshes/palm.stl": "",
        }
    )
    settings = ["env.kwargs.given=arm/arm.xml"] * (named == "in its arguments")
    project.pay(*settings)
    project.write({"meshes/other.stl": ""})
    assert forecast(project.file, *settings) == {}
    project.write({"meshes/palm.stl": "solid"})
    assert forecast(project.file, *settings)["expert"] == ["meshes/palm.stl changed"]


def test_a_library_that_a_wrapper_of_gymnasiums_uses_counts(project):
    pytest.importorskip("cv2")
    picture = "self.observation_space = gym.spaces.Box(0, 255, (4, 4), np.uint8)"
    text = ENV.format(top="", pay=1).replace("self.given = given", picture)
    project.write({"paying.py": re.sub(r"np.float32\(...\)", "np.ones((4, 4), np.uint8)", text)})
    small = (
        "import gymnasium\nsmall = lambda env: gymnasium.wrappers.ResizeObservation(env, (2, 2))"
    )
    project.write({"small.py": small})
    project.pay("env.wrappers=['small.py:small']")
    for output in project.outputs.values():
        assert "cv2" in {read.name for read in output.manifest["reads"]}


@pytest.fixture
def libraries(runner):
    """`outer` imports `inner`, whose PAY is set by the function that this gives."""
    outer, inner = (f"{name}_{uuid.uuid4().hex[:8]}" for name in ("outer", "inner"))
    (runner.site / f"{outer}.py").write_text(f"from {inner} import PAY\n")
    (runner.site / inner).mkdir()
    (runner.site / f"{inner}-1.dist-info").mkdir()

    def install(pay, version="1"):
        (runner.site / inner / "__init__.py").write_text(f"PAY = {pay}\n")
        shutil.rmtree(runner.site / inner / "__pycache__", ignore_errors=True)
        about = f"Metadata-Version: 2.1\nName: {inner}\nVersion: {version}\n"
        (runner.site / f"{inner}-1.dist-info" / "METADATA").write_text(about)

    return outer, inner, install


def test_a_library_that_another_imports_counts_by_version_and_content(project, libraries):
    outer, inner, install = libraries
    project.env("PAY", f"from {outer} import PAY")
    install(1)
    assert project.pay() == 1
    install(1, version="2")
    assert forecast(project.file)["evaluate:random"] == [f"the library {inner} changed"]
    install(2)
    assert project.pay() == 2 and project.runner.computed == STAGES


def test_a_stage_counts_only_the_libraries_that_its_own_code_reaches(project, libraries):
    outer, _, install = libraries
    project.env("1")
    project.write({"teacher.py": f"from {outer} import PAY\ndef act(seen):\n    return PAY\n"})
    install(0)
    assert project.pay() == 1
    first = project.outputs["expert"].ref.digest
    install(1)
    assert project.pay() == 2 and project.runner.computed == STAGES - {"evaluate:random"}
    assert project.outputs["expert"].ref.digest != first
    reads = project.outputs["evaluate:random"].manifest["reads"]
    assert [read.name for read in reads] == ["gymnasium"]


def test_an_installed_envs_simulator_counts(project):
    pytest.importorskip("Box2D")
    changes = ("env.id=LunarLander-v3", "env.max_episode_steps=2")
    outputs = project.runner.run(project.file, *changes)
    for output in outputs.values():
        assert {"Box2D", "gymnasium"} <= {read.name for read in output.manifest["reads"]}
        assert not output.manifest["unseen"] and not output.own_reads


def test_what_an_installed_env_or_expert_reads_counts(project, monkeypatch):
    env, expert = (f"{name}_{uuid.uuid4().hex[:8]}" for name in ("env", "expert"))
    top = f"RATE = int(os.getenv('RATE', 1))\n{KEPT}"
    project.write(
        {
            project.runner.site / f"{env}.py": ENV.format(top=top, pay="RATE * int(kept())"),
            project.runner.site / f"{expert}.py": "act = lambda seen: int(open('choice').read())",
        }
    )
    settings = (f"env.id={env}:Paying", f"expert.source={expert}:act")
    project.write({"pay.txt": "1", "choice": "0"})
    assert project.pay(*settings) == 1
    project.write({"pay.txt": "2"})
    assert project.pay(*settings) == 2 and project.runner.computed == STAGES
    monkeypatch.setenv("RATE", "2")
    assert project.pay(*settings) == 4 and project.runner.computed == STAGES
    project.write({"choice": "1"})
    assert project.pay(*settings) == 5 and project.runner.computed == STAGES - {"evaluate:random"}


@pytest.mark.parametrize("listed", [True, False])
def test_a_function_experts_digest_holds_a_file_outside_its_folder(project, tmp_path, listed):
    choice, digests = tmp_path / "choice", set()
    project.env("1")
    project.write({"teacher.py": f"A = int(open({str(choice)!r}).read())\nact = lambda seen: A\n"})
    for action in (0, 1):
        choice.write_text(str(action))
        assert project.pay(*[f'expert.files=["{choice}"]'] * listed) == 1 + action
        digests.add(project.outputs["expert"].ref.digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("action", "after"),
    [
        ("open('a').read() > open('b').read()", {"a": "1", "b": "0"}),
        ("os.path.exists('c')", {"c": ""}),
        ("os.getenv('CHOICE', 0)", {}),
    ],
)
def test_a_function_experts_digest_holds_what_it_reads_as_it_plays(
    project, monkeypatch, action, after
):
    project.env("1")
    project.write(
        {"teacher.py": f"import os\nact = lambda seen: int({action})", "a": "0", "b": "1"}
    )
    assert project.pay() == 1
    first = project.outputs["expert"].ref.digest
    project.write(after)
    monkeypatch.setenv("CHOICE", "1")
    assert project.pay() == 2 and project.outputs["expert"].ref.digest != first


def test_a_function_expert_finds_what_lies_beside_it_or_is_told_to_list_it(project):
    teacher = """
    import pathlib
    def act(seen):
        choice = pathlib.Path(__file__).with_name("choice")
        return int(choice.read_text()) if choice.exists() else 0
    """
    project.env("1")
    project.write({"experts/teacher.py": teacher, "experts/choice": "1"})
    source = "expert.source=experts/teacher.py:act"
    with pytest.raises(StageError, match=r"looks for experts/choice beside.*expert\.files"):
        project.pay(source)
    assert project.pay(source, "expert.files=experts/choice") == 2


def editing(project, files, kill_at=None):
    """Edits at the demos' first checkpoint."""
    checkpoints = []

    def at_checkpoint(stage):
        checkpoints.append(stage.name)
        project.write(files)
        return len(checkpoints) == kill_at

    return at_checkpoint


@pytest.mark.parametrize("settings", [(), ('env.files=["pay.txt"]',)], ids=["unlisted", "listed"])
def test_a_checkpoint_counts_only_for_the_files_that_went_into_it(project, settings):
    project.env("open('pay.txt').read()")
    project.write({"pay.txt": "1"})
    with pytest.raises(Killed):
        project.pay(*settings, at_checkpoint=editing(project, {"pay.txt": "100"}, kill_at=2))
    project.write({"pay.txt": "1"})
    assert "resumes from its checkpoint" not in forecast(project.file, *settings)["demos"]
    assert project.pay(*settings) == 1 and project.runner.restarted == {"demos"}


def test_an_edit_of_the_code_reaches_no_running_stage_so_undoing_it_resumes(project):
    project.env("1")
    edit = {"paying.py": ENV.format(top="", pay="100")}
    mix = "demos.mix=[{}, {sample = true}, {sample = false}]"
    with pytest.raises(Killed):
        project.pay(mix, at_checkpoint=editing(project, edit, kill_at=2))
    project.env("1")
    assert project.pay(mix) == 1 and project.outputs["demos"].metrics["resumed_from"] > 0


DRAWING = """
import random
import numpy as np
from demoflow.rl_core.students.bc import BC
from demoflow.rl_core.students.bc_config import BCConfig

def act(seen):
    return int(np.random.rand() + random.random() > 1)

class Shaken(BC):
    Config = BCConfig

    def update(self, batch):
        next(self.policy.parameters()).data += np.random.rand() + random.random()
        return super().update(batch)
"""


def test_code_that_draws_from_global_generators_resumes_to_the_same_digests(project, tmp_path):
    project.env("np.random.rand()")
    project.write({"teacher.py": DRAWING})
    settings = ("students.own.algo=teacher.py:Shaken", "students.own.updates=3", "demos.steps=12")
    unbroken = project.runner.run(project.file, *settings, workspace=tmp_path / "unbroken")
    for name in ("demos", "own"):
        with pytest.raises(Killed):
            project.runner.run(project.file, *settings, at_checkpoint=lambda s, n=name: s.name == n)
    for name, output in project.runner.run(project.file, *settings).items():
        assert output.ref.digest == unbroken[name].ref.digest
        assert ("resumed_from" in output.metrics) == (name in ("demos", "own"))


def test_a_stage_whose_input_changes_as_it_runs_is_not_kept(project):
    project.env("open('pay.txt').read()")
    project.write({"pay.txt": "1"})
    with pytest.raises(StageError, match=r"pay\.txt changed while it ran"):
        project.pay(at_checkpoint=editing(project, {"pay.txt": "100"}))
    assert project.pay() == 100


def test_stale_bytecode_is_never_run(project):
    import py_compile

    project.env("rules.PAY", BY_PATH)
    project.write({"rules.py": "PAY = 1"})
    rules = project.folder / "rules.py"
    py_compile.compile(rules, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    when = rules.stat().st_mtime
    project.write({"rules.py": "PAY = 2"})
    os.utime(rules, (when, when))
    assert project.pay() == 2
