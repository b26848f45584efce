"""Students that start from another, through the whole flow."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from projects import computed, score, stage
from safetensors.torch import load_file

from demoflow.artifacts import load_policy

SHIFT = Path(__file__).parents[3] / "examples" / "shift"
ENCODER = """

def encoder(space):
    from pathlib import Path
    from torch import nn

    return nn.Linear(2, int(Path(__file__).with_name("width.txt").read_text()))
"""
CHAIN = """
[env]
id = "shift/arm.py:Arm"
files = ["shift/width.txt"]
observe = "seen"
expert_observe = ["joints", "target"]

[expert]
algo = "load"
source = "shift/arm.py:expert"

[demos]
episodes = 4

[datasets.noisy]
episodes = 2
mix = [{ noise = 0.5 }]

[students.first]
algo = "iql"
encoder = "shift/arm.py:encoder"
hidden = [8]
updates = 10

[students.second]
algo = "iql"
init = "first"
datasets = { demos = 0.5, noisy = 0.5 }
updates = 2
lr = 1e-12
tau = 0

[evaluation]
episodes = 2
"""


def test_a_value_student_goes_on_with_its_inits_code_and_critics(project):
    shutil.copytree(SHIFT, project.folder / "shift")
    project.write("shift/arm.py", (SHIFT / "arm.py").read_text() + ENCODER)
    project.write("shift/width.txt", "4")
    project.write("tiny.toml", CHAIN)
    result = project.run()
    first, second = (Path(stage(result, name)["path"]) for name in ("first", "second"))
    critics = [load_file(path.parent / "critics.safetensors") for path in (first, second)]
    torch.testing.assert_close(*critics)
    assert not computed(project.run())

    from_model = ("--set", f"students.second.init={score(result, 'first')['model_uri']}")
    # Now only the init brings the encoder, and the file that it reads.
    project.write("tiny.toml", re.sub(r"(files|encoder) = .*", "", CHAIN))
    third = Path(stage(project.run(*from_model), "second")["path"])
    weights = [load_policy(path, trust=True).state_dict() for path in (first, third)]
    torch.testing.assert_close(*weights)
    assert not computed(project.run(*from_model))


@pytest.mark.slow
def test_after_a_shift_fine_tuning_beats_the_old_student_and_a_new_one(project):
    shutil.copytree(SHIFT, project.folder / "shift")
    result = project.run("--seeds", "1,2,3", experiment="shift/shift.toml")
    success = {(s["policy"], s["seed"]): s["mean_score"] for s in result["scores"]}
    for seed in (1, 2, 3):
        assert success["finetuned", seed] > 0.3 + max(
            success["old", seed], success["scratch", seed]
        )
