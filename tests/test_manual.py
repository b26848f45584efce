"""The manual's commands, experiment files and Python blocks run, at small budgets.

Blocks are taken from the pages, so a new one is run too. manual.py makes the inputs that they name.
"""

import contextlib
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from manual import PAGES, ROOT, at_small_budgets, blocks_of, make_inputs, numbers, pusht_at_a_url
from remote_servers import Web, serving
from served import Up

from demoflow.flows.cli.program import build_parser
from demoflow.flows.settings import experiment
from demoflow.flows.settings.documents import read_document
from demoflow.flows.settings.recipe_book import recipe_files

SHELL, OUTPUT = ("console", "sh"), ("", "text", "json")
# What cannot run here, by a pattern of the block's or the command's text.
BLOCKS_NOT_RUN = {
    r"\bHOST\b|node0": "it needs several hosts",
    r"CREATE DATABASE": "it needs a PostgreSQL server",
}
COMMANDS_NOT_RUN = {
    r"^(make|pip|python3 -m venv|\.) ": "it installs or tests: .ci/run does that",
    **({} if find_spec("gym_pusht") else {r"run pusht": "it needs the `pusht` extra"}),
}
# A TOML block shows a few tables. The rest of its file is this, or depends on what the block names.
CARTPOLE = {"env": {"id": "CartPole-v1"}, "students": {"bc": {}}}
REST_OF_THE_FILE = {
    r"\"camera\"": {"env": {"id": "lab.py:Lab"}, "students": {"bc": {}}},
    r"score = \"success\"": {"env": {"id": "reach.py:Reach"}, "students": {"bc": {}}},
    r"\[students\.flow\]": {},
    r"http://|\.csv|\.parquet|on_estimates": {"students": {"bc": {}}},
}
LAB = """
import gymnasium as gym

class Lab(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        space = self.observation_space
        self.observation_space = gym.spaces.Dict(camera=space, state=space)

    def observation(self, state):
        return {"camera": -state, "state": state}
"""
FILES = [*recipe_files().values(), *sorted(ROOT.glob("examples/**/*.toml"))]
FILES.remove(ROOT / "examples/robot/robot.toml")  # its own script runs it


def is_listed(text, reasons):
    return any(re.search(pattern, text) for pattern in reasons)


class Reader:
    """Follows a page from top to bottom, in one folder."""

    def __init__(self, project, server, monkeypatch, stack):
        self.project, self.server, self.monkeypatch = project, server, monkeypatch
        self.stack = stack
        self.variables = {"observations": numbers(150, 3), "actions": numbers(150, 1)}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = str(free.getsockname()[1])

    def follow(self, block):
        if block.language in OUTPUT or is_listed(block.text, BLOCKS_NOT_RUN):
            return
        if block.language in SHELL:
            for words in block.commands:
                if not is_listed(line := " ".join(words), COMMANDS_NOT_RUN):
                    make_inputs(self.project, line)
                    error = block.error if words == block.commands[-1] else None
                    self.command([self.prepared(word) for word in words], error)
        else:
            make_inputs(self.project, block.text)
            getattr(self, block.language)(self.prepared(block.text))

    def prepared(self, text):
        """With every URL and port on loopback."""
        if "https://example.org" in text:
            checksum = pusht_at_a_url(self.project, self.server)
            text = text.replace("https://example.org", self.server.url).replace("…", checksum)
        assert not re.search(r"(?<!sqlite)://(?!127\.0\.0\.1:)", text), "serve this URL in the test"
        return re.sub(r"\b5001\b", self.port, text).replace("localhost:", "127.0.0.1:")

    def command(self, words, error=None):
        match words:
            case ["demoflow", *arguments] if error:
                outcome = self.project.call(*arguments)
                assert outcome.status and error.partition("…")[0] in outcome.stderr
            case ["demoflow", "up", *arguments]:
                with contextlib.closing(Up(self.project, *arguments)) as up:
                    up.start()
            case ["demoflow", *arguments, ">", file]:
                self.project.write(file, self.demoflow(arguments))
            case ["demoflow", *arguments]:
                self.demoflow(arguments)
            case ["python", script]:
                runpy.run_path(str(self.project.folder / script), run_name="__main__")
            case ["export", *variables]:
                for variable in variables:
                    self.monkeypatch.setenv(*variable.split("=", 1))
            case ["mlflow", "models", "serve", *_]:
                path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
                server = psutil.Popen(words, cwd=self.project.folder, env=os.environ | path)
                self.stack.callback(end, server)
            case ["curl", address, *_] if address.startswith(f"127.0.0.1:{self.port}/"):
                waiting = "--retry 300 --retry-delay 1 --retry-connrefused --noproxy * --fail -s"
                assert json.loads(subprocess.check_output([*words, *waiting.split()]))
            case _:
                pytest.fail(f"Run this here, or list it with its reason: {words}")

    def demoflow(self, arguments):
        fewer = {"--trials": "2", "--seeds": "0,1", "--jobs": "1"}
        pairs = zip(["", *arguments], arguments, strict=False)
        outcome = self.project.call(*(fewer.get(flag, word) for flag, word in pairs))
        assert outcome.status == 0, f"{arguments}: {outcome.stderr}"
        return outcome.stdout

    def toml(self, text):
        rests = (rest for pattern, rest in REST_OF_THE_FILE.items() if re.search(pattern, text))
        rest, shown = next(rests, CARTPOLE), tomllib.loads(text)
        if "env" in shown:
            shown["env"] = rest["env"] | shown["env"]
        self.project.write("block.json", json.dumps(rest | shown))
        self.demoflow(["run", "block.json"])

    def python(self, text):
        with self.project.entered():
            exec(text, self.variables)


def end(process):
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@pytest.fixture
def reader(project, monkeypatch):
    import mlflow

    shutil.copytree(ROOT / "examples", project.folder / "examples")
    shutil.copytree(ROOT / "examples" / "own", project.folder, dirs_exist_ok=True)
    project.write("lab.py", LAB)
    monkeypatch.setattr(experiment, "read_document", lambda f: at_small_budgets(read_document(f)))
    with serving(Web) as server, contextlib.ExitStack() as stack:
        stack.callback(mlflow.set_tracking_uri, None)  # which a block sets for the whole process
        yield Reader(project, server, monkeypatch, stack)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_block_parses_even_if_it_cannot_run_here(page):
    parsers = {
        "toml": tomllib.loads,
        "json": json.loads,
        "python": lambda t: compile(t, "", "exec"),
    }
    for block in blocks_of(page):
        if block.language in SHELL:
            for words in (words for words in block.commands if words[0] == "demoflow"):
                build_parser().parse_args(words[1 : words.index(">") if ">" in words else None])
        elif block.language in parsers:
            parsers[block.language](block.text)
        else:
            assert block.language in OUTPUT or is_listed(block.text, BLOCKS_NOT_RUN), block


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # test_docs.py follows the tutorial, and flows/serve/test_versions.py runs serving.md's example.
    [page for page in PAGES if page.name not in ("tutorial.md", "serving.md") and blocks_of(page)],
    ids=lambda page: page.name,
)
def test_a_page_can_be_followed(reader, page):
    for block in blocks_of(page):
        reader.follow(block)


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_recipe_or_an_example_runs(reader, file):
    project, settings = reader.project, tomllib.loads(file.read_text())
    if "pusht" in file.stem:
        pytest.importorskip("gym_pusht")
    shutil.copytree(file.parent, project.folder, dirs_exist_ok=True)
    if (project.folder / "make_log.py").exists():
        reader.command(["python", "make_log.py"])
    make_inputs(project, settings.get("demos", {}).get("source", ""))
    result = project.run(experiment=file.stem if "recipes" in file.parts else file.name)
    judged = {entry["policy"] for entry in result["scores"] or result["estimates"]}
    assert judged >= {*settings.get("students", ()), *settings.keys() & {"expert"}}
