"""Each way in which a user's config can say what its batches hold."""

import numpy as np
import pytest

from demoflow.rl_core import InputError, fit

pytestmark = pytest.mark.filterwarnings("error:Field name", "ignore:The action space")

LEARNER = """
from typing import ClassVar
import torch
from demoflow.rl_core import MLPPolicy, Stateful, StudentConfig, Window

class Learner(Stateful):
    class Config(StudentConfig):
        {}

    def __init__(self, config, data):
        self.policy = MLPPolicy(data.observation_space, data.action_space)
        self.policy.precision = config.precision

    def update(self, batch):
        self.policy.steps = {{name: tuple(column.shape[1:]) for name, column in batch.items()}}
        return {{}}
"""
STEPS = np.arange(200.0)
DEMOS = {"observations": np.stack([STEPS, STEPS], 1), "actions": STEPS.astype(int) % 2}
DEMOS |= {"rewards": STEPS, "timeouts": STEPS % 20 == 19}
WINDOWS = '{"observations": Window(before=2), "actions": Window(0, 4)}'


@pytest.fixture
def trained(tmp_path):
    def train(body, **settings):
        file = tmp_path / f"learner_{abs(hash(body))}.py"
        file.write_text(LEARNER.format(body.replace("\n", "\n        ")))
        return fit(f"{file}:Learner", DEMOS, updates=1, progress=False, **settings)

    return train


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("window: int = 10", {}),
        ("window = 10", {}),
        ("window: ClassVar[int] = 10", {}),
        ("window: int = 3", {"window": 10}),
        ("window: int", {"window": 10}),
        ("window: int | None = None", {"window": 10}),
        ("context: int = 10\n@property\ndef window(self): return self.context", {}),
    ],
)
def test_a_window(trained, body, settings):
    steps = trained(f"needs = ('rewards',)\n{body}", **settings).steps
    assert steps == {"observations": (10, 2), "actions": (10,), "rewards": (10,), "weights": (10,)}


@pytest.mark.parametrize(
    "body",
    [
        "needs = ['rewards']",
        "needs: ClassVar[tuple[str, ...]] = ('rewards',)",
        "needs: tuple[str, ...] = ('rewards',)",
        "@property\ndef needs(self): return ('rewards',)",
    ],
)
def test_needs(trained, body):
    assert trained(body).steps["rewards"] == ()


@pytest.mark.parametrize(
    "body",
    [
        f"def column_windows(self, observation_space): return {WINDOWS}",
        f"def column_windows(self): return {WINDOWS}",
        f"@property\ndef column_windows(self): return {WINDOWS}",
        f"column_windows = {WINDOWS}",
        f"column_windows: ClassVar[dict] = {WINDOWS}",
        f"column_windows: dict[str, Window] = {WINDOWS}",
    ],
)
def test_a_window_for_each_column(trained, body):
    steps = trained(body).steps
    assert (steps["observations"], steps["actions"], steps["weights"]) == ((3, 2), (5,), (5,))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("window: int = 0", "window should be a number of steps, not 0"),
        ("window: int", "window should be a number of steps"),
        ("def window(self): return 10", "window should be a number of steps"),
        ("needs = ('rewards')", "needs should be a tuple"),
        ("column_windows = {'rewards': Window(1)}", "Add it to `needs`"),
        ("column_windows = {'action': Window(1)}", "Did you mean 'actions'"),
    ],
)
def test_what_would_be_ignored_is_refused(trained, body, message):
    with pytest.raises(InputError, match=message):
        trained(body)


def test_mixed_precision_is_only_for_those_who_ask(trained):
    assert trained("pass").precision == "float32"
    assert trained("pass", precision="bfloat16").precision == "bfloat16"
