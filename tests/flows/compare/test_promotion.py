"""The champion changes only for a real gain."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from lottery import LOTTERY, always, champion, promote
from projects import TINY, score
from registered import files_of, flip_a_bit, publish, scored
from scipy import stats

from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.compare.promotion import Promoter
from demoflow.flows.compare.significance import paired_test
from demoflow.flows.settings.promotion_config import PromotionConfig
from demoflow.rl_core.base import seeds
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.nets.mlp_policy import MLPPolicy


@pytest.fixture(scope="module")
def crowned(new_project):
    project = new_project()
    project.first = publish(project, "bet", always("base"), LOTTERY)
    decision = project.call("promote", project.first, "--json").json
    assert decision["reason"].startswith("There was no champion.")
    return project


@pytest.fixture
def arena(new_project, crowned):
    """A registry whose champion is `base`."""
    project = new_project().copy_from(crowned)
    project.add = lambda name, env=LOTTERY: publish(project, "bet", always(name), env)
    project.promote = lambda *arguments: promote(project, *arguments)
    project.base = crowned.first
    return project


def test_only_a_sure_gain_that_meets_the_margin_is_promoted(arena):
    for name, why in [("lucky", "is not significant"), ("slight", "is below the margin of 1.5")]:
        decision = arena.promote(arena.add(name))
        assert not decision["promoted"] and why in decision["reason"]
        assert champion(arena) == decision["champion"] == arena.base

    better = arena.add("better")
    decision = arena.call("promote", better, "--json").json
    assert decision["promoted"] and champion(arena) == better and decision["previous"] == arena.base
    test = decision["test"]
    assert (test["candidate_return"], test["champion_return"], test["gain"]) == (155, 150, 5)
    assert test["seed"] in seeds.EVALUATION and test["seed"] + 99 in seeds.EVALUATION
    note = arena.mlflow.get_model_version_by_alias("made-bet", "champion").tags["promotion"]
    assert note.startswith("Promoted over version 1. It scored 155 against 150 on 100 fresh")
    assert "champion already" in arena.call("promote", better).stdout
    assert "no gain" in arena.promote(arena.base)["reason"]


def test_a_pair_is_tested_once_and_a_lost_record_gives_the_same_seeds(arena):
    lucky = arena.add("lucky")
    first = arena.promote(lucky)
    again = arena.promote(lucky, "--confidence", 0.5, "--episodes", 8)  # which it would pass
    assert not again["promoted"] and again["test"] == first["test"]
    assert again["reason"].startswith("This was decided on")
    assert again["reason"].endswith(f"demoflow promote {lucky} --episodes 200")

    arena.mlflow.delete_model_version("made-bet", 2)
    assert arena.promote(arena.add("lucky"))["test"] == first["test"]


def test_only_a_person_gets_a_second_test_and_only_on_more_episodes(arena):
    slight = arena.add("slight")
    assert not arena.promote(slight, "--episodes", 8)["promoted"]
    arena.mlflow.set_model_version_tag("made-bet", 2, "evaluation_key", "as a run scores it")
    config = PromotionConfig(episodes=12, margin=0)
    with arena.entered():
        nightly = Promoter(Workspace.find(None), config, Monitor()).promote(slight, by_hand=False)
    assert not nightly["promoted"] and f"promote {slight} --episodes 100" in nightly["reason"]
    decision = arena.promote(slight, "--episodes", 12, "--margin", 0)
    assert decision["promoted"] and decision["test"]["episodes"] == 12
    arena.promote(slight, "--rollback")
    assert "is below the margin of 2" in arena.promote(slight, "--margin", 2)["reason"]


def test_rollback_walks_back_through_the_champions(arena):
    better, best = arena.add("better"), arena.add("best")
    arena.promote(better)
    won = arena.promote(best)
    refusal = arena.call("promote", better, "--rollback")
    assert refusal.status == 2 and f"is not the champion; {best} is" in refusal.stderr

    assert arena.promote(best, "--rollback") == {"previous": best, "champion": better}
    shown = [arena.mlflow.get_model_version(*uri.split("/")[1:]).tags for uri in (best, better)]
    assert shown[0]["promotion"].startswith("Rolled back. Before that: Promoted over")
    assert shown[1]["promotion"] == f"Promoted again, as version {best[-1]} was rolled back."
    assert arena.promote(best)["test"] == won["test"] and champion(arena) == best
    for name, left in [("made-bet", better), ("models:/made-bet", arena.base), (arena.base, None)]:
        assert arena.promote(name, "--rollback")["champion"] == left == champion(arena)
    assert arena.call("promote", "made-bet", "--rollback").status == 2


def test_what_cannot_be_tested_leaves_the_champion(arena):
    elsewhere = arena.add("best", LOTTERY | {"max_episode_steps": 5})
    damaged = arena.add("better")
    flip_a_bit(files_of(arena, damaged) / "data/policy/weights.safetensors")
    for arguments, status, message in [
        ([elsewhere], 2, "env.max_episode_steps is 5, not None"),
        ([arena.add("slight", None)], 2, "no env cannot be tested"),
        ([damaged], 1, "weights.safetensors is damaged"),
        (["models:/made-bat/1"], 2, "Did you mean 'made-bet'"),
        ([damaged, "--episodes", 1], 2, "episodes: should be greater than or equal to 2"),
        ([damaged, "--margin", -1], 2, "margin: should be greater"),
        (["made-bet", "--rollback", "--margin", 1], 2, "takes no settings"),
        (["it's/../x", "--rollback"], 2, "There is no model"),
    ]:
        outcome = arena.call("promote", *arguments)
        assert (outcome.status, outcome.stdout) == (status, "") and message in outcome.stderr
    assert champion(arena) == arena.base


def test_the_test_is_scipys_and_passes_equals_one_time_in_twenty():
    config, generator = PromotionConfig(margin=0), np.random.default_rng(0)
    ours, theirs = generator.normal(0, 50, (2000, 20)) + generator.normal(100, 5, (2, 2000, 20))
    won = [
        paired_test(scored(a), scored(b), 0, config)[0] for a, b in zip(ours, theirs, strict=True)
    ]
    assert won == list(stats.ttest_rel(ours, theirs, axis=1, alternative="greater").pvalue < 0.05)
    assert np.mean(won) == pytest.approx(0.05, abs=0.015)


def test_a_file_promotes_once_and_respects_a_rollback(warm):
    warm.write("tiny.toml", TINY + '[promotion]\npolicies = "bc"\nepisodes = 6\n')
    typo = warm.call("run", "tiny.toml", "--set", "promotion.policies=bd")
    assert typo.status == 2 and "no policy 'bd'. Did you mean 'bc'?" in typo.stderr

    # An earlier champion that always pushes left, and so falls at once.
    cartpole = gym.make("CartPole-v1")
    weak = MLPPolicy(cartpole.observation_space, cartpole.action_space, [])
    torch.nn.init.zeros_(weak.network.linears[0].weight)
    torch.nn.init.zeros_(weak.network.linears[0].bias)
    env = {"id": "CartPole-v1", "max_episode_steps": 30}
    earlier = publish(warm, "bc", weak, env, experiment="tiny")
    assert warm.call("promote", earlier).status == 0

    result = warm.run()
    (decision,) = result["promotions"]
    assert decision["candidate"] == score(result, "bc")["model_uri"]
    assert decision["previous"] == earlier and champion(warm, "tiny-bc") == decision["champion"]
    test = decision["test"]
    replayed = warm.call("evaluate", earlier, "--seed", test["seed"], "--episodes", 6, "--json")
    assert replayed.json["mean_return"] == test["champion_return"]
    assert champion(warm, "tiny-dt") is None

    first = ("--set", "promotion.policies=['bc', 'dt']")
    assert "models:/tiny-dt/1 is now the champion" in warm.call("run", "tiny.toml", *first).stdout
    assert warm.call("promote", "tiny-dt", "--rollback").status == 0
    nightly = warm.call("run", "tiny.toml", *first, "--json")
    assert "promote:" not in nightly.stderr  # nothing was played
    assert [d["promoted"] for d in nightly.json["promotions"]] == [False, False]
    assert "rolled back" in nightly.stdout and champion(warm, "tiny-dt") is None


def test_a_policy_that_raises_leaves_the_promotion_undecided_and_fails_the_run(warm):
    cartpole = gym.make("CartPole-v1")
    broken = MLPPolicy(gym.spaces.Box(-1, 1, (3,)), cartpole.action_space, [])
    env = {"id": "CartPole-v1", "max_episode_steps": 30}
    earlier = publish(warm, "bc", broken, env, experiment="tiny")
    assert warm.call("promote", earlier).status == 0
    outcome = warm.call("run", "tiny.toml", "--set", "promotion.episodes=2", "--json")
    assert outcome.status == 1 and "promote:bc: Not decided." in outcome.stderr
    assert (champion(warm, "tiny-bc"), champion(warm, "tiny-dt")) == (earlier, "models:/tiny-dt/1")


def test_the_chosen_score_decides_and_each_score_has_its_own_verdict(project):
    env = {"id": "Cue-v0", "kwargs": {"continuous": True}}

    def answering(value):
        made = gym.make(env["id"], **env["kwargs"])
        policy = MLPPolicy(made.observation_space, made.action_space, [])
        torch.nn.init.zeros_(policy.network.linears[0].weight)
        torch.nn.init.constant_(policy.network.linears[0].bias, (value - 4) / 2)
        return publish(project, "cue", policy, env)

    # Halfway earns 0.5 and never succeeds. Just past one answer earns less, and succeeds by turns.
    assert promote(project, answering(4))["promoted"]
    bold = answering(5.2)
    assert not project.call("promote", bold, "--json").json["promoted"]
    decision = project.call("promote", bold, "--score", "success", "--json").json
    test = decision["test"]
    assert decision["promoted"] and (test["score_name"], test["champion_score"]) == ("success", 0)
    assert test["candidate_return"] < test["champion_return"] == pytest.approx(0.5)


def test_an_unscored_model_is_promoted_only_by_hand_which_says_so(project):
    uri = publish(project, "bet", always("base"))
    contest = Promoter(Workspace(project.workspace), PromotionConfig(), Monitor())
    assert f"demoflow promote {uri}" in contest.promote(uri, by_hand=False)["reason"]
    assert champion(project) is None
    assert "promoted only because you asked" in project.call("promote", uri).stdout
    assert champion(project) == uri
