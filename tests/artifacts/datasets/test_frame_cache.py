"""Students see images at their own size, which are decoded once into a cache."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from foreign_files import imported
from videos import CAMERA, video_set

from demoflow.artifacts import DatasetWriter, load_policy, open_dataset, save_policy
from demoflow.artifacts.datasets import frames
from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.artifacts.store.files import DiskFull
from demoflow.rl_core import fit
from demoflow.rl_core.base.errors import DamagedError
from demoflow.rl_core.base.shrinking import default_image_size, shrink
from demoflow.rl_core.base.spaces import take
from demoflow.rl_core.data.mixture import Demos
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.students.bc_config import BCConfig

SMALL = {"updates": 2, "batch_size": 4, "channels": (4, 4, 4), "progress": False}
STEPS = 43


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video") / "a"
    images = np.concatenate(video_set(folder, size=(240, 320)))
    return imported(folder).path, images


@pytest.fixture
def decoded(monkeypatch):
    """The number of frames in each pass of the decoder."""
    counts, decode = [], frames.decode_video

    def counting(clip, packets):
        counts.append(len(packets))
        return decode(clip, packets)

    monkeypatch.setattr(frames, "decode_video", counting)
    return counts


def seen(path, cache, **settings):
    data = TrainingData(open_dataset(path).table(frames=cache), BCConfig(**settings), 0)
    return data.images(np.arange(len(data.episode_of)))


def test_bytes_are_averaged_and_depth_is_sampled():
    image = np.array([[[0, 1, 10, 20, 7, 7], [0, 2, 30, 41, 7, 7], [9] * 6, [9] * 6]])
    assert shrink(image.astype(np.uint8), (2, 3)).tolist() == [[[1, 25, 7], [9, 9, 9]]]
    assert shrink(image.astype(np.uint16), (2, 3)).tolist() == [[[2, 41, 7], [9, 9, 9]]]
    images = np.random.default_rng(0).integers(0, 256, (2, 3, 37, 50), np.uint8)
    as_tensor = shrink(torch.from_numpy(images), (3, 10, 12)).numpy()
    np.testing.assert_array_equal(as_tensor, shrink(images, (3, 10, 12)))


def test_only_a_cameras_images_shrink_by_default():
    assert default_image_size([(256, 256, 3), (4, 210, 160)]) is None
    assert default_image_size([(84, 84, 3), (480, 640, 3)]) == (96, 128)
    assert default_image_size([(3, 1280, 720)]) == (128, 72)


def test_students_share_one_decoding_with_each_other_and_with_an_edit(source, tmp_path, decoded):
    path, images = source
    wanted = shrink(images, (96, 128, 3)).reshape(STEPS, -1)
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(seen, path, tmp_path / "cache", history=n) for n in (1, 2)]
    for student in both:
        np.testing.assert_array_equal(student.result(), wanted)
    assert sorted(decoded) == [11, 14, 18]
    assert sum(f.stat().st_size for f in tmp_path.glob("cache/*/*")) < 1.01 * wanted.nbytes

    dataset, decoded[:] = open_dataset(path), []
    with DatasetWriter(tmp_path / "edit", schema=dataset.schema) as writer:
        writer.add(dataset.episode(2, decode=False))
    np.testing.assert_array_equal(seen(tmp_path / "edit", tmp_path / "cache"), wanted[-14:])
    assert not decoded
    assert seen(path, tmp_path / "cache", image_size=(24, 32)).shape == (STEPS, 24 * 32 * 3)


def test_a_damaged_file_in_the_cache_is_decoded_again(source, tmp_path):
    wanted = seen(source[0], tmp_path)
    flipped, short, _ = (file for file in tmp_path.glob("*/*") if not file.suffix)
    data = flipped.read_bytes()
    flipped.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    short.write_bytes(short.read_bytes()[:5000])
    np.testing.assert_array_equal(seen(source[0], tmp_path), wanted)


def test_raw_images_and_video_are_seen_alike_and_together(source, tmp_path):
    dataset = open_dataset(source[0])
    with DatasetWriter(tmp_path / "raw", schema=dataset.schema) as writer:
        for episode in dataset:
            writer.add(replace(episode, decoded_from={}))
    tables = [dataset.table(), open_dataset(tmp_path / "raw").table()]
    data = TrainingData(
        [Demos(t, name) for t, name in zip(tables, "ab", strict=True)], BCConfig(), 0
    )
    video, raw = np.split(data.images(np.arange(2 * STEPS)), 2)
    np.testing.assert_array_equal(video, raw)
    assert data.held_out[0] == data.held_out[1]


@pytest.mark.parametrize("algo", ["bc", "flow-matching"])
def test_a_policy_takes_raw_frames_and_sees_them_as_it_did_in_training(source, tmp_path, algo):
    dataset = open_dataset(source[0])
    save_policy(fit(algo, dataset, image_size=(21, 30), **SMALL), tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert policy.observation_space[CAMERA].shape == (240, 320, 3)
    observations = take(dataset[1].observations, slice(2))
    rows = policy.pack(observations)[:, : 21 * 30 * 3]
    np.testing.assert_array_equal(rows, seen(source[0], None, image_size=(21, 30))[11:13])
    assert policy.act(observations).shape == (2, 2)
    further = fit(algo, dataset, init=policy, **SMALL)
    assert further.packer.size == policy.packer.size


def test_fit_gives_the_same_policy_from_a_dataset_and_from_its_arrays(source, decoded):
    dataset = open_dataset(source[0])
    one, _ = (fit("bc", dataset, seed=seed, **SMALL) for seed in (0, 1))
    assert sum(decoded) == STEPS
    for name, weights in fit("bc", list(dataset), **SMALL).state_dict().items():
        assert torch.equal(weights, one.state_dict()[name]), name


@pytest.mark.slow
def test_onnx_takes_raw_images_too(tmp_path):
    generator = np.random.default_rng(0)
    images = generator.integers(0, 256, (20, 37, 50, 3), np.uint8)
    demos = {"observations": images, "actions": generator.random((20, 2))}
    report = export_onnx(fit("bc", demos, image_size=(10, 12), **SMALL), tmp_path / "a.onnx")
    assert report["inputs"][0]["shape"] == ["batch", 37, 50, 3]
    assert report["largest_difference"] < 1e-5


def test_a_cache_that_cannot_fit_is_refused_before_any_decoding(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    with pytest.raises(DiskFull, match=r"From episode 0 on, 43 images .* need 2 MB"):
        seen(source[0], tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_a_failed_decoding_leaves_no_file(source, tmp_path, monkeypatch):
    decode = frames.decode_video

    def failing(clip, packets):
        yield from decode(clip, packets[:5])
        raise clip.damage(None, "is damaged")

    monkeypatch.setattr(frames, "decode_video", failing)
    with pytest.raises(DamagedError, match="Episode 0"):
        seen(source[0], tmp_path)
    assert not any(file.stat().st_size for file in tmp_path.glob("*/*"))
