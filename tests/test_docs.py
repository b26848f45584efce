"""The manual's links lead somewhere, and its tutorial works."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.slow
def test_the_tutorial(project):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    _, env, experiment, *commands, use = blocks
    project.write("cart.py", env)
    project.write("cart.toml", experiment)
    for line in "".join(commands).splitlines():
        outcome = project.call(*shlex.split(line.removeprefix("$ demoflow")))
        assert outcome.status == 0, outcome.stderr
    assert "is now the champion, in place of models:/cart-bc/1" in outcome.stdout
    printed = subprocess.check_output([sys.executable, "-c", use], cwd=project.folder, text=True)
    assert float(printed.strip("[] \n")) < 0  # it pushes towards the origin
