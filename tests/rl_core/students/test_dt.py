import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from small_runs import cue_demos, numbered_demos, probe, small, train_student, validated_once

from demoflow.rl_core.base.episode import Episode, EpisodeTable
from demoflow.rl_core.base.errors import InputError
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets.networks import dropout_mask
from demoflow.rl_core.rollout.demos import record
from demoflow.rl_core.students import dt
from demoflow.rl_core.students.dt import DT, DecisionTransformer

CONTEXT, TARGET = 4, 15
CONTINUOUS, DISCRETE = Box(-2, 2, (2,)), Discrete(3, start=1)  # the Counter env's actions
both_action_spaces = pytest.mark.parametrize(
    "actions", [CONTINUOUS, DISCRETE], ids=["continuous", "discrete"]
)


def random_dt(action_space, norm_first=True, longest=None):
    """With weights under which every input, slot and time matters, and no action is clipped."""
    policy = DecisionTransformer(
        Box(0, 1000, (1,)),
        action_space,
        context=CONTEXT,
        width=16,
        blocks=2,
        heads=2,
        dropout=0.5,
        norm_first=norm_first,
        times=5,
        return_scale=20,
        default_return=TARGET,
        longest=longest,
    )
    with torch.no_grad():
        policy.slot_embedding.normal_(std=0.5)
        policy.time_embedding.normal_(std=0.5)
        policy.embed_action.weight.normal_()
        policy.head.weight.mul_(0.25)
    return policy.eval()


def training_pass(policy, returns_to_go, rows, actions, start):
    return policy(returns_to_go, policy.observation_tokens(rows), actions, torch.tensor([start]))


def played(policy, seeds, lengths=(1, 12, 3, 7)):
    """The episodes, with the network's outputs at each step as a column."""
    outputs = []
    hook = policy.head.register_forward_hook(lambda _, __, output: outputs.append(output[:, 0]))
    with hook, EnvPool(probe("Counter", lengths=lengths, continuous=not policy.discrete)) as pool:
        return record(pool, policy, seeds, lambda _: {"outputs": outputs[-1].numpy()})


def test_returns_to_go_are_the_same_in_a_batch_and_in_a_rollout():
    config = small("dt", context=5, return_scale=1, best_return=False)
    data = TrainingData(numbered_demos([[1, 2, 3, 4, 5]]), config, 0)
    learner, seen = DT(config, data), []
    learner.policy.embed_return.register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten()))
    learner.losses(data.gather(np.array([2])))
    assert seen.pop().tolist() == [15, 14, 12, 9, 5]

    learner.policy.reset()
    learner.policy.target_return = 15
    for reward in range(1, 6):
        learner.policy.observe(learner.policy.act(np.zeros((1, 1))), np.array([reward]))
    assert torch.cat(seen).tolist() == [15, 14, 12, 9, 5]


@pytest.mark.parametrize("norm_first", [True, False])
@both_action_spaces
@pytest.mark.parametrize("step", range(CONTEXT))
def test_an_output_sees_its_return_its_observation_and_earlier_actions(step, actions, norm_first):
    policy = random_dt(actions, norm_first)
    window = {
        "returns_to_go": torch.ones(1, CONTEXT),
        "rows": torch.ones(1, CONTEXT, 1),
        "actions": torch.ones(1, CONTEXT).long() if policy.discrete else torch.ones(1, CONTEXT, 2),
    }
    before = training_pass(policy, **window, start=0)
    for name, first_affected in [("returns_to_go", step), ("rows", step), ("actions", step + 1)]:
        changed = window[name].clone()
        changed[:, step] += 1
        after = training_pass(policy, **window | {name: changed}, start=0)
        affected = (after != before).any(2)[0].tolist()
        assert affected == [t >= first_affected for t in range(CONTEXT)], name


def test_junk_in_the_padding_changes_neither_loss_nor_action():
    config = small("dt", context=20, blocks=2)
    data = TrainingData(numbered_demos([[1, 2, 3]]), config, 0)
    learner, batch, outputs = DT(config, data), data.gather(np.array([1])), []
    learner.policy.head.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    junk = {name: column.clone() for name, column in batch.items()}
    for name in ("observations", "returns_to_go"):
        junk[name][:, 3:] = 77
    for name in ("actions", "played_actions"):
        junk[name][:, 3:] = 1
    assert learner.losses(batch)["loss"] == learner.losses(junk)["loss"]
    assert torch.equal(outputs[0][:3], outputs[1][:3])
    assert not torch.equal(outputs[0][3:], outputs[1][3:])


@both_action_spaces
def test_acting_among_envs_that_end_at_different_times_equals_acting_alone(actions):
    policy = random_dt(actions)
    for seed, episode in enumerate(played(policy, range(4))):
        (alone,) = played(policy, [seed])
        np.testing.assert_allclose(episode.extras["outputs"], alone.extras["outputs"], atol=1e-5)


def test_it_samples_at_its_temperature_when_it_acts_and_when_it_recalls():
    policy, count = random_dt(DISCRETE), 500
    policy.head.register_forward_hook(lambda _, __, x: 0 * x + torch.tensor([0.0, 0.05, 0.1]))
    policy.sample, policy.sampling_temperature = True, 0.05
    policy.reset(seeds=range(count))
    acted = policy.act(np.zeros((count, 1)))
    first = (np.zeros((1, 1), np.float32), np.zeros(0, int), np.zeros(0, np.float32))
    recalled = np.concatenate([policy.act_after(*first) for _ in range(count)])
    for actions in (acted, recalled):  # at a temperature of 1, this would be 0.35
        assert np.mean(actions == 3) == pytest.approx(np.e**2 / (1 + np.e + np.e**2), abs=0.12)


@pytest.mark.parametrize("norm_first", [True, False])
@both_action_spaces
def test_acting_equals_the_training_pass_beyond_the_context(actions, norm_first):
    policy = random_dt(actions, norm_first)
    episode = played(policy, range(4))[1]
    assert len(episode) == 3 * CONTEXT
    remaining = TARGET - np.cumsum(episode.rewards) + episode.rewards
    columns = (remaining.astype(np.float32), episode.observations, episode.actions)
    for t, output in enumerate(episode.extras["outputs"]):
        start = max(0, t + 1 - CONTEXT)
        window = [torch.tensor(column[None, start : start + CONTEXT]) for column in columns]
        expected = training_pass(policy, *window, start)[0, t - start].detach()
        np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize("longest", [None, 8])
@both_action_spaces
def test_act_after_repeats_each_action_from_the_episode_so_far(actions, longest):
    policy = random_dt(actions, longest=longest)
    episode = played(policy, range(4))[1]
    for t, action in enumerate(episode.actions):
        so_far = episode.observations[: t + 1], episode.actions[:t], episode.rewards[:t]
        np.testing.assert_allclose(policy.act_after(*so_far), [action], atol=1e-5)


def test_resetting_one_env_restarts_it_and_leaves_the_other_alone():
    policy = random_dt(CONTINUOUS)
    (episode,) = played(policy, [1])
    policy.reset()
    envs, steps = [5, 2], np.array([0, 0])
    for t in range(len(episode)):
        if t == 6:
            policy.reset([5])
            steps[0] = 0
        actions = policy.act(episode.observations[steps], envs)
        np.testing.assert_allclose(actions, episode.actions[steps], atol=1e-5)
        policy.observe(actions, episode.rewards[steps], envs)
        steps += 1


def test_acting_twice_without_observing_is_refused():
    policy = random_dt(DISCRETE)
    policy.act(np.zeros((1, 1)))
    with pytest.raises(InputError, match="needs observe"):
        policy.act(np.zeros((1, 1)))


def test_act_after_refuses_an_episode_whose_lengths_disagree():
    with pytest.raises(InputError, match="3 observations needs 2 actions"):
        random_dt(DISCRETE).act_after(np.zeros((3, 1)), np.ones(3), np.ones(3))


def test_a_batch_in_pieces_gives_the_update_of_the_whole(monkeypatch):
    def trained():
        config = small("dt", updates=5, optimizer="sgd", batch_size=7, max_grad_norm=0)
        return train_student(config, cue_demos(), 0).policy.state_dict()

    whole, sizes, losses = trained(), [], DT.losses
    monkeypatch.setattr(dt, "CACHED_VALUES", 1)
    monkeypatch.setattr(DT, "losses", lambda s, b: sizes.append(len(b["weights"])) or losses(s, b))
    torch.testing.assert_close(trained(), whole)
    assert sizes.count(1) >= 5 * 7


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(chance):
    torch.manual_seed(0)
    mask = dropout_mask(torch.empty(999, 333), chance)
    assert mask.shape == (999, 333)
    assert (mask == 0).float().mean() == pytest.approx(chance, abs=0.005)
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - chance)])


def test_it_asks_for_the_best_from_its_start_unless_it_is_given_a_target():
    """From 0, action 1 pays 10 and action 0 pays 8. From 1, they pay 0 and 2."""
    episodes = [
        Episode(np.full((2, 1), start, np.float32), np.array([action]), np.array([paid]))
        for start, action, paid in [(0, 1, 10.0), (0, 0, 8.0), (1, 1, 0.0), (1, 0, 2.0)]
    ]
    demos = EpisodeTable.of(episodes, Box(0, 1, (1,)), Discrete(2))
    config = validated_once(
        "dt", context=1, updates=300, expectile=0.999, validation={"fraction": 0}
    )
    policy, asked = train_student(config, demos, 0).policy, []
    policy.embed_return.register_forward_pre_hook(lambda _, x: asked.append(x[0].flatten()))

    def act():
        policy.reset()
        actions = policy.act(np.array([[0.0], [1.0]], np.float32)).tolist()
        return actions, (asked.pop() * policy.return_scale).tolist()

    assert act() == ([1, 0], pytest.approx([10, 2], abs=0.2))
    policy.target_return = 8
    assert act()[0][0] == 0 and act()[1] == pytest.approx([8, 8])


def test_it_asks_for_the_best_that_its_start_allows():
    """A start pays 0 or 10 a step, and the better action 1 more. One in four episodes takes it."""
    episodes = [
        Episode(np.full((5, 1), rich, "f"), np.full(4, better), np.full(4, 10.0 * rich + better))
        for rich in (0, 1)
        for better in (0, 0, 0, 1) * 5
    ]
    table = EpisodeTable.of(episodes, Box(0, 1, (1,)), Discrete(2))
    policy = train_student(validated_once("dt", updates=400, context=2), table, 0).policy
    starts = torch.tensor([[0.0], [1.0]])
    zeros = torch.zeros(2)
    asked = policy.returns_to_go(starts, zeros, policy.observation_tokens(starts), zeros)
    assert asked.tolist() == pytest.approx([4, 44], abs=1.5)
    assert policy.act(starts.numpy()).tolist() == [1, 1]
