"""A stored expert meets another env by name."""

import inspect

from probe_envs import Arm
from projects import score, stage

from demoflow.artifacts import open_dataset

EXPERIMENT = """
[env]
id = "arm.py:Arm"
[expert]
source = "expert.py:act"
[demos]
steps = 12
[evaluation]
episodes = 4
"""


def test_a_stored_expert_follows_reordered_joints_and_refuses_another_rate(project):
    imports = "import gymnasium as gym, numpy as np\nfrom gymnasium.spaces import *\n"
    project.write("arm.py", imports + inspect.getsource(Arm))
    project.write("expert.py", "def act(seen):\n    return int(seen['joints'][0] > 0)\n")
    project.write("tiny.toml", EXPERIMENT)
    stored = "--set", f"expert.source={stage(project.run(), 'expert')['path']}"

    order = 'env.kwargs={joints=["lift", "pan"], actions=["rest", "right", "left"]}'
    result = project.run(*stored, "--set", order)
    assert score(result, "expert")["returns"] == [3] * 4
    assert open_dataset(stage(result, "demos")["path"]).returns().tolist() == [3] * 4

    outcome = project.call("run", "tiny.toml", *stored, "--set", "env.kwargs.rate=50")
    assert outcome.status and "runs at 50 Hz, and the policy at 10 Hz" in outcome.stderr
