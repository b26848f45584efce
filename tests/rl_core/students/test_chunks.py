"""Students that predict several actions from several observations."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from small_runs import cue_demos, numbered_demos, small, train_student
from torch import tensor

from demoflow.rl_core import Episode, InputError, TrainingData, fit
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.spaces import take
from demoflow.rl_core.nets.images import random_shift, spatial_softmax
from demoflow.rl_core.students.bc import BC
from demoflow.rl_core.students.flow_matching import straight_path

ROBOT = Dict(
    top=Box(0, 255, (12, 12, 3), np.uint8),
    wrist=Box(0, 255, (1, 10, 10), np.uint8),
    state=Box(-9, 9, (3,)),
    task=Discrete(3),
)
ARM = Box(-20, 20, (2,))
CHUNKS = {"history": 3, "picture_history": 2, "horizon": 4, "execute": 3, "updates": 3}
CHUNKS |= {"validation": {"every": 3}}
FEATURES = {"relative_to": "state[0:2]", "angles": "state[2]", "differences": True}
PICTURES = {"shift": 1, "pooling": "spatial-softmax", "channels": (2, 2, 2)}


def robot_demos(space=ROBOT):
    space.seed(0)
    ARM.seed(0)

    def episode(steps):
        seen = {key: np.array([part.sample() for _ in range(steps)]) for key, part in space.items()}
        return Episode(seen, np.array([ARM.sample() for _ in range(steps)]), None)

    episodes = [episode(steps) for steps in (8, 5, 7)]
    return EpisodeTable.of(episodes, space, ARM), episodes


def test_each_column_has_its_own_window_inside_its_episode():
    config = small("bc", history=2, horizon=3)
    batch = TrainingData(numbered_demos([[0] * 2, [0] * 3]), config, 0).gather(np.arange(2, 5))
    assert batch["observations"][..., 0].tolist() == [[1000, 1000], [1000, 1001], [1001, 1002]]
    assert batch["observations_mask"].tolist() == [[False, True], [True, True], [True, True]]
    assert batch["actions"].tolist() == [[0, 1, 2], [1, 2, 2], [2, 2, 2]]
    assert (6 * batch["weights"]).tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(("settings", "pictures"), [({}, 1), (CHUNKS, 2)])
def test_pictures_stay_bytes_and_a_chunk_reads_no_more_of_them(settings, pictures):
    config = small("bc", **settings)
    data = TrainingData(robot_demos()[0], config, 0)
    batch = data.batch(0)
    assert (batch["pictures"].dtype, batch["pictures"].shape) == (torch.uint8, (16, pictures, 532))
    assert batch["observations"].shape == (16, config.history, 4)
    assert BC(config, data).update(batch)["loss"] > 0


@pytest.mark.parametrize("algo", ["bc", "flow-matching"])
@pytest.mark.parametrize("keys", [list(ROBOT), ["top", "wrist"], ["state"]], ids="+".join)
def test_acting_among_other_envs_equals_recalling_the_episode_so_far(algo, keys):
    table, episodes = robot_demos(Dict({key: ROBOT[key] for key in keys}))
    settings = CHUNKS | PICTURES | (FEATURES if "state" in keys else {})
    policy = train_student(small(algo, **settings), table, 0).policy
    first, second = episodes[0].observations, episodes[2].observations
    policy.reset([0, 4], [7, 8])
    policy.act(take(second, [0]), [4])  # so that the two are out of step
    both = [{key: np.stack([second[key][t + 1], first[key][t]]) for key in keys} for t in range(6)]
    played = [policy.act(observations, [4, 0])[1] for observations in both]

    noise = np.random.default_rng([7, 1]).standard_normal((2, 4, 2), np.float32)
    recalled = [policy.act_after(take(first, slice(3 * i + 1)), noise=noise[i]) for i in range(2)]
    np.testing.assert_allclose(played, np.concatenate(recalled), atol=1e-4)
    assert np.ptp(played, axis=0).min() > 0.01


def test_a_straight_path():
    noise, chunks = tensor([[[2.0]], [[-1.0]]]), tensor([[[10.0]], [[1.0]]])
    points, velocities = straight_path(noise, chunks, tensor([0.25, 1.0]))
    assert (points.flatten().tolist(), velocities.flatten().tolist()) == ([4, 1], [8, 2])


def test_flow_matching_takes_one_way_round_an_obstacle_and_regression_hits_it():
    """From (0, 0) to (8, 0), half of the demos pass above (4, 0) and half below."""
    xs, episodes = np.arange(9.0), []
    for side in (1, -1) * 4:
        path = np.stack([xs, side * np.sin(np.pi * xs / 8)], axis=1).astype(np.float32)
        episodes.append(Episode(path, np.diff(path, axis=0), None))

    def heights_at_the_obstacle(algo, **settings):
        chunks = {"history": 1, "horizon": 4, "execute": 4, "batch_size": 64, "lr": 1e-2}
        policy = fit(algo, episodes, progress=False, **chunks, **settings)
        places = np.zeros((100, 2))
        policy.reset(None, range(100))
        for _ in range(4):
            places += policy.act(places)
        return places[:, 1]

    no_split = {"validation": {"fraction": 0}}
    flow = heights_at_the_obstacle("flow-matching", updates=600, width=32, blocks=2, **no_split)
    regression = heights_at_the_obstacle("bc", updates=200, loss="mse", hidden=[32], **no_split)
    assert (abs(flow) > 0.5).mean() >= 0.9 and 0.25 < (flow > 0).mean() < 0.75
    assert (abs(regression) < 0.2).all()


@pytest.mark.parametrize(("relative_to", "follows"), [("[0:1]", True), (None, False)])
def test_relative_actions_follow_the_arm_to_where_no_demo_was(relative_to, follows):
    places = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    demos = {"observations": places, "actions": places + 0.25}
    policy = fit(
        "bc", demos, relative_to=relative_to, updates=100, activation="tanh", progress=False
    )
    assert (abs(policy.act([[50.0]]).item() - 50.25) < 0.01) == follows


def test_angles_wrap_and_the_users_features_travel_with_the_policy(tmp_path):
    (tmp_path / "features.py").write_text("def square(seen):\n    return seen[:, :1] ** 2\n")
    seen = np.random.default_rng(0).uniform(-3, 3, (200, 2))
    demos = {"observations": seen, "actions": seen[:, :1] ** 2 + np.sin(seen[:, 1:])}
    features = {"angles": "[1]", "feature_function": f"{tmp_path}/features.py:square"}
    policy = fit(
        "bc", demos, hidden=[], loss="mse", lr=0.05, updates=300, progress=False, **features
    )
    actions = policy.act([[2.0, 0.5], [2.0, 0.5 + 4 * np.pi]])
    np.testing.assert_allclose(actions, [[4 + np.sin(0.5)]] * 2, atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"relative_to": "stat[0:2]"}, "no numbers named 'stat'. Did you mean 'state'"),
        ({"relative_to": "state"}, "names 3 numbers"),
        ({"angles": "state[3]"}, "out of range"),
    ],
)
def test_a_wrong_part_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        train_student(small("bc", **settings), robot_demos()[0], 0)


def test_a_spatial_softmax_gives_each_channels_place():
    maps = torch.zeros(1, 2, 3, 5)
    maps[0, 0, 0, 3] = maps[0, 1, 2, 0] = 50
    torch.testing.assert_close(spatial_softmax(maps), tensor([[0.5, -1, -1, 1]]))


def test_shifts_move_each_picture_as_a_whole_by_at_most_so_far():
    images = torch.zeros(200, 9, 7, 2, dtype=torch.uint8)
    images[:, 4, 3] = 255
    _, rows, columns, _ = random_shift(images, 1).nonzero().T
    assert len(rows) == 400 and torch.equal(rows[::2], rows[1::2])
    places = set(zip(rows.tolist(), columns.tolist(), strict=True))
    assert places == {(row, column) for row in (3, 4, 5) for column in (2, 3, 4)}


def test_a_timm_backbone_is_trained_from_its_pretrained_weights():
    timm = pytest.importorskip("timm")
    name, space = "resnet18.a1_in1k", Dict(top=Box(0, 255, (64, 64, 3), np.uint8))
    config = small("flow-matching", backbone=name, pooling="spatial-softmax", updates=2, lr=1e-4)
    config = config.model_copy(update={"picture_history": 1})
    (camera,) = train_student(config, robot_demos(space)[0], 0).policy.encoder.cameras
    ours, theirs = camera.convolutions.network, timm.create_model(name, pretrained=True)
    assert 0 < (ours.conv1.weight - theirs.conv1.weight).abs().max() < 1e-3
    assert torch.equal(ours.bn1.running_mean, theirs.bn1.running_mean)


def test_jitter_moves_the_features_only_while_training():
    config = small("bc", jitter=0.5, updates=1)
    encoder = train_student(config, cue_demos(continuous=True), 0).policy.encoder
    seen = torch.zeros(2000, 1, encoder.rows.vectors.size), torch.zeros(2000, 1, 0)
    noise = encoder.train()(*seen) - encoder.eval()(*seen)
    assert float(noise.std()) == pytest.approx(0.5, abs=0.05)
    assert torch.equal(encoder(*seen), encoder(*seen))
