"""A roll that is one of the `angles`, and that `relative_to` names, is learned alike anywhere."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from demoflow.artifacts import load_policy, save_policy
from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.rl_core import Episode, InputError, fit

ROLL = {"angles": "[0]", "relative_to": "[0:1]", "updates": 300, "lr": 1e-2, "progress": False}
ROLL |= {"validation": {"every": 300}}
BRIEF = ROLL | {"updates": 20, "validation": {"every": 20}}
STUDENTS = {
    "plain": {"algo": "bc", "hidden": [32]},
    "chunked": {"algo": "bc", "hidden": [32], "history": 2, "horizon": 4, "differences": True},
    "flow": {"algo": "flow-matching", "width": 32, "blocks": 1, "horizon": 4, "batch_size": 64},
}
TURNS = {"±π": -np.pi, "0 to 2π": 0}  # where each starts


def wrap(angles, start=-np.pi):
    return (angles - start) % (2 * np.pi) + start


def demos(centre, start):
    """The roll is commanded to turn by 0.05 at each step, in the direction that is observed."""
    generator, episodes = np.random.default_rng(0), []
    for direction in (1, -1) * 20:
        path = centre + generator.uniform(-0.2, 0.2) + 0.05 * direction * np.arange(-6, 7)
        rolls = wrap(path, start)[:, None]
        episodes.append(Episode(np.c_[rolls[:-1], np.full(12, direction)], rolls[1:], None))
    return episodes


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("student", STUDENTS)
def test_commands_at_the_end_of_the_turn_are_as_good_as_in_its_middle(student, turn, tmp_path):
    start, directions = TURNS[turn], np.tile([1, -1], 20)
    space = Box(start, start + 2 * np.pi, (1,), np.float64)

    def error(centre):
        trained = fit(
            episodes=demos(centre, start), action_space=space, **STUDENTS[student], **ROLL
        )
        save_policy(trained, tmp_path / str(centre))
        policy = load_policy(tmp_path / str(centre))
        rolls = first = wrap(centre + np.linspace(-0.2, 0.2, 40) - 0.2 * directions, start)
        policy.reset(None, range(40))
        for _ in range(8):
            rolls = policy.act(np.c_[rolls, directions])[:, 0]
        return np.abs(wrap(rolls - first) - 0.4 * directions).mean()

    at_the_end, in_the_middle = error(start), error(start + np.pi)
    assert at_the_end < 2 * in_the_middle + 1e-3 < 0.1


def test_a_roll_that_is_seen_to_wrap_need_not_be_named():
    with pytest.warns(UserWarning, match=r"Added to `angles` .*: \[0\]\."):
        policy = fit("bc", demos(np.pi, -np.pi), **ROLL | {"angles": ()})
    actions = policy.act([[3.12, 1], [-3.12, -1]])[:, 0]
    assert actions == pytest.approx(wrap(np.array([3.17, -3.17])), abs=0.01)


@pytest.mark.parametrize("named", [(), "[0]"])
def test_a_goal_that_wraps_is_learned_as_if_it_were_named(named):
    seen = wrap(np.pi + np.random.default_rng(0).uniform(-0.7, 0.7, (1000, 2)))
    actions = wrap(seen[:, :1] + 0.2 * wrap(seen[:, 1:] - seen[:, :1]))
    arrays = {"observations": seen, "actions": actions}
    with pytest.warns(UserWarning, match=r"Added to `angles` .*\[1\]"):
        found = fit("bc", arrays, **BRIEF | {"angles": named})
    told = fit("bc", arrays, **BRIEF | {"angles": "[0:2]"})
    assert found.act(seen) == pytest.approx(told.act(seen))


def test_angles_that_count_turns_are_not_wrapped():
    rolls = np.linspace(-20, 20, 500)[:, None]
    policy = fit("bc", {"observations": rolls, "actions": rolls + 0.1}, **BRIEF)
    assert policy.act([[15.0]]).item() == pytest.approx(15.1, abs=0.01)


def test_degrees_are_refused():
    rolls = np.degrees(wrap(np.linspace(2, 4, 100)))[:, None]
    with pytest.raises(InputError, match="angles must be in radians"):
        fit("bc", {"observations": rolls, "actions": rolls}, **ROLL)


def test_an_onnx_file_wraps_too(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = fit(episodes=demos(np.pi, -np.pi), **STUDENTS["chunked"], **ROLL)
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(None, {"observations": np.float32([[3.07, 1], [3.12, 1]])})
    assert actions[0, 0] == pytest.approx(3.17 - 2 * np.pi, abs=0.01)
