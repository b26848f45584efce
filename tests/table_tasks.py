"""The manual's two tasks, in a folder of their own and at small budgets."""

import shutil
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/tasks"
SMALL = ("demos.episodes=4", "students.bc.updates=2", "evaluation.episodes=2")
SPOON = "tasks.spoon={env.kwargs.target='spoon', expert.source='table.py:to_spoon'}"


def copy_example(folder):
    """Gives the experiment's file."""
    for name in ("table.py", "table.toml"):
        shutil.copy(EXAMPLE / name, folder)
    return folder / "table.toml"
