"""Students that are told their task in words."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from sentences import ORDERED, STILL, demos, told

from demoflow.artifacts import load_policy, save_policy
from demoflow.rl_core import Episode, InputError, fit
from demoflow.rl_core.base.words import words_of

OWN = Path(__file__).parents[3] / "examples/own/smoothed.py"


def train(algo="bc", episodes=None, **settings):
    episodes = demos(ORDERED) if episodes is None else episodes
    settings = {"updates": 60, "batch_size": 32} | settings
    once = {"every": settings["updates"]}  # as it records its tapes again after each validation
    return fit(algo, episodes, progress=False, validation=once, **settings)


@pytest.fixture(scope="module")
def policy():
    return train(lr=3e-3)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("bc", {}),
        ("bc", {"history": 2, "horizon": 3, "execute": 2}),
        ("bc", {"encoder": f"{OWN}:Features"}),
        ("flow-matching", {"horizon": 2, "width": 32, "noise_scale": 0.0, "updates": 150}),
        ("dt", {"context": 2, "width": 16, "warmup_updates": 0}),
        ("iql", {}),
        ("td3bc", {"updates": 120, "alpha": 0.1}),
        ("cql", {"updates": 300, "lr": 1e-3, "actor_lr": 1e-3, "draws": 2, "hidden": [64, 64]}),
    ],
)
def test_every_student_tells_apart_the_same_words_in_another_order(algo, settings, tmp_path):
    save_policy(train(algo, **{"lr": 3e-3} | settings), tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy", trust=True)
    assert loaded.needs_tasks and set(loaded.instructions) == set(ORDERED)
    assert told(loaded, ORDERED) == pytest.approx(list(ORDERED.values()), abs=0.3)


@pytest.mark.parametrize("algo", ["distill", "cql", f"{OWN}:SmoothedCloning"])
@pytest.mark.filterwarnings("ignore:.*action")
def test_students_of_discrete_actions_read_a_text_part(algo):
    def discrete(episode):
        actions = (episode.actions[:, 0] > 0).astype(int)
        extras = {
            "logits": 4 * np.eye(2, dtype="f4")[actions],
            "values": np.ones(len(actions), "f4"),
        }
        return replace(episode, actions=actions, extras=extras)

    student = train(algo, list(map(discrete, demos(ORDERED, as_text=True))), lr=3e-3)
    assert not student.needs_tasks
    assert student.act({"x": STILL.repeat(2, 0), "mission": list(ORDERED)}).tolist() == [0, 1]
    with pytest.raises(InputError, match="reads its instruction from the observation"):
        student.act({"x": STILL, "mission": list(ORDERED)[:1]}, tasks=list(ORDERED)[1:])
    with pytest.raises(InputError, match=r"mission.* is missing"):
        student.act({"x": STILL})


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (None, "was not told which"),
        ([""], "it has no words"),
        (["?!"], "it has no words"),
        (["put the green ball by the blue box"], "no demo had the word 'green'"),
        (["put the red box by the blue ball"], "do not show what they mean together"),
        (["put the red ball"], "do not show what they mean together"),
        ([None], "row 0 should be a sentence"),
        (list(ORDERED), "2 sentences, for 1 observations"),
        (["a" * 10**6], "over 10,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_it_does_not_guess(policy, tasks, message):
    with pytest.raises(InputError, match=message):
        policy.act(STILL, tasks=tasks)


def test_case_punctuation_and_unicode_form_do_not_count(policy):
    spelled = "\ufeff Put the RED ball,\u00a0by the \uff42lue box!\n"
    assert told(policy, [spelled]) == told(policy, list(ORDERED)[:1])
    assert words_of("Ouvre la fene\u0302tre") == words_of("ouvre la FEN\u00caTRE")
    assert words_of("打开门。") == ("打", "开", "门")
    assert words_of("दरवाज़ा खोलो") == tuple(map("".join, map(words_of, ["दरवाज़ा", "खोलो"])))
    assert words_of("turn-by -1.5") == ("turn", "by", "-", "1.5")


def test_a_number_keeps_its_sign_its_point_and_its_unit():
    assert (
        words_of("to \u20131") == words_of("to - 1") == words_of("to \u22121") == ("to", "-", "1")
    )
    different = ["to 1", "to -1", "to .1", "to -.1", "to 1%", "to 1/2", "to 1 2", "to 1.2"]
    assert len(set(map(words_of, different))) == len(different)
    assert words_of("to 1.") == words_of("to...1") == words_of("to, 1") == ("to", "1")


def test_a_new_sentence_is_followed_only_where_the_demos_show_its_pattern():
    ways = {"left": -0.6, "back": -0.2, "on": 0.2, "right": 0.6}
    speeds = {"slowly": -0.6, "gently": -0.2, "briskly": 0.2, "fast": 0.6}
    every = {f"go {a} {b}": ways[a] + speeds[b] for a, b in product(ways, speeds)}
    new = {"go left fast": every.pop("go left fast")}
    student = train(episodes=demos(every, 3), updates=150, lr=3e-3)
    assert told(student, new) == pytest.approx([0], abs=0.2)

    few = {"open the door": 0.0, "close the drawer": 0.5, "close the door": 1.0}
    with pytest.raises(InputError, match="do not show what they mean together"):
        train(episodes=demos(few), updates=1).check_tasks(["open the drawer"])


def test_demos_that_kept_meeting_new_sentences_allow_more():
    sentences = {
        f"go to {a} then {b}": 0.0 for a, b in zip("abcdefghijk", "bcdefghijka", strict=True)
    }
    student = train(episodes=demos(sentences, 1), updates=1)
    assert len(student.instructions) == len(sentences)  # none is lost to the held-out split
    student.check_tasks(["go to a then c"])
    with pytest.raises(InputError, match="no demo had the word 'z'"):
        student.check_tasks(["go to a then z"])


def test_one_sentence_trains_the_weights_of_none_and_refuses_another(tmp_path):
    episodes = demos({"open the door": 0.5})
    one, none = (train(episodes=[replace(e, task=t) for e in episodes]) for t in ("Open it", None))
    torch.testing.assert_close(one.state_dict(), none.state_dict(), rtol=0, atol=0)
    save_policy(one, tmp_path / "policy")
    one = load_policy(tmp_path / "policy")
    assert one.act(STILL) == one.act(STILL, tasks=["open it."]) == none.act(STILL, tasks=["any"])
    with pytest.raises(InputError, match="did not train on that task"):
        one.act(STILL, tasks=["close it"])


def test_episodes_with_no_sentence_among_several_tasks_are_refused():
    first, *others = demos(ORDERED)
    with pytest.raises(InputError, match="1 of the demos' 16 episodes have no task sentence"):
        train(episodes=[replace(first, task=None), *others])


def test_a_new_instruction_ends_the_old_chunk():
    student, (low, high) = train(horizon=4, execute=4, lr=3e-3), ORDERED
    both = STILL.repeat(2, 0)
    student.act(both, tasks=[low, low])
    assert student.act(both, tasks=[high, low])[:, 0] == pytest.approx([0.5, -0.5], abs=0.2)
    assert student.act(both, tasks=[high, low])[:, 0] == pytest.approx([0.5, -0.5], abs=0.2)


def test_fine_tuning_learns_new_words_and_starts_as_the_init(policy):
    new = demos({"举起那个很重很重很重的杯子": 0.0})
    before = told(policy, ORDERED)
    assert told(train(episodes=new, init=policy, lr=1e-9), ORDERED) == pytest.approx(before, 1e-4)
    tuned = train(episodes=[*new, *demos(ORDERED)], init=policy, lr=3e-3)
    assert told(tuned, [*ORDERED, new[0].task]) == pytest.approx([-0.5, 0.5, 0], abs=0.15)
    assert told(policy, ORDERED) == before and len(policy.instructions) == 2


@pytest.mark.parametrize("algo", ["bc", "flow-matching"])
def test_an_init_that_was_never_told_gains_an_instruction(algo):
    settings = {"noise_scale": 0.0, "width": 16} if algo == "flow-matching" else {}
    init = train(algo, [replace(e, task="Do it") for e in demos(ORDERED)], updates=5, **settings)
    grown = train(algo, init=init, lr=1e-9, updates=1)
    assert told(grown, ORDERED) == pytest.approx([init.act(STILL)[0, 0]] * 2, abs=1e-4)
    if algo == "bc":
        assert told(train(init=init, lr=3e-3), ORDERED) == pytest.approx([-0.5, 0.5], abs=0.15)


def mixed_quality():
    """The best episodes of "small" earn less than the worst of "large"."""
    return [
        Episode(
            np.zeros((3, 2), "f4"), np.full((2, 1), action, "f4"), np.full(2, reward), task=task
        )
        for task, rewards in {"small": (0.0, 1.0), "large": (2.0, 3.0)}.items()
        for action, reward in list(zip((-0.5, 0.5), rewards, strict=True)) * 4
    ]


def test_top_fraction_keeps_the_best_of_each_task():
    student = train(episodes=mixed_quality(), top_fraction=0.4, lr=3e-3)
    assert told(student, ["small", "large"]) == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_decision_transformer_aims_for_each_tasks_own_return(tmp_path):
    settings = {"context": 1, "width": 16, "best_return": False, "warmup_updates": 0}
    save_policy(train("dt", mixed_quality(), updates=1, **settings), tmp_path / "dt")
    student, by_task = load_policy(tmp_path / "dt"), {"small": 2.0, "large": 6.0}
    for task, target in by_task.items():
        aimed = load_policy(tmp_path / "dt", target_return=target)
        assert told(student, [task]) == told(aimed, [task])
    assert told(student, ["small"]) != told(aimed, ["small"])
