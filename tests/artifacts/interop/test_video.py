"""Video and image files stay encoded, from `data import` to `data export`."""

import io
import json
import pickle
import resource
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign_files import imported, refused
from PIL import Image
from projects import call
from videos import (
    AV1,
    B_FRAMES,
    CAMERA,
    FPS,
    FULL_RANGE,
    ONE_KEYFRAME,
    OPEN_GOP,
    frames_of,
    scene,
    spoil,
    video_set,
    write_video,
)

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.artifacts.datasets.frames import browser_mp4, jpeg
from demoflow.rl_core.base.errors import DamagedError, InputError
from demoflow.rl_core.base.spaces import take

CODECS = {"b-frames": B_FRAMES, "open-gop": OPEN_GOP, "full-range": FULL_RANGE, "av1": AV1}
CODECS |= {"vp9": ("libvpx-vp9", {"g": "8", "cpu-used": "8"})}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def lazy(dataset):
    return [dataset.episode(index, decode=False) for index in range(len(dataset))]


def cut(episode, steps):
    observations, actions = take((episode.observations, episode.actions), steps)
    return replace(episode, observations=observations, actions=actions)


def written(path, episodes):
    with DatasetWriter(path, schema=episodes[0].schema) as writer:
        for episode in episodes:
            writer.add(episode)
    return open_dataset(path)


def shown_at(file, times):
    """As LeRobot's loader finds them: by a seek, and to within its tolerance."""
    with av.open(file) as container:
        stream = container.streams.video[0]
        for time in times:
            container.seek(round(time / stream.time_base) - 1, stream=stream)
            frame = next(f for f in container.decode(stream) if f.time > time - 1e-4)
            assert frame.time == pytest.approx(time, abs=1e-4)
            yield frame.to_ndarray(format="rgb24")


def exported(dataset, *flags):
    """Each episode's images, and what the command said."""
    path = dataset.path.with_suffix(".out")
    outcome = call("data", "export", dataset.path, path, "--format=lerobot", *flags)
    assert outcome.status == 0, outcome.stderr
    episodes = []
    for row in pq.read_table(path / "meta/episodes/chunk-000/file-000.parquet").to_pylist():
        file = path / f"videos/{CAMERA}/chunk-000/file-{row[f'videos/{CAMERA}/file_index']:03}.mp4"
        times = row[f"videos/{CAMERA}/from_timestamp"] + np.arange(row["length"]) / FPS
        episodes.append(np.stack(list(shown_at(file, times))))
    return episodes, outcome.stderr


def assert_same(episodes, wanted):
    for images, original in zip(episodes, wanted, strict=True):
        np.testing.assert_array_equal(images, original)


@pytest.mark.parametrize("codec", CODECS)
def test_any_frame_is_the_sources_after_an_import_a_trim_and_an_export(tmp_path, codec):
    wanted = video_set(tmp_path / "a", CODECS[codec])
    dataset = imported(tmp_path / "a")
    assert_same([episode.observations[CAMERA] for episode in dataset], wanted)
    frames = lazy(dataset)[1].observations[CAMERA]
    assert_same([frames[step] for step in range(18)], wanted[1])
    assert_same(frames[[17, 2, 2, 3, 13]], wanted[1][[17, 2, 2, 3, 13]])
    assert_same(frames[::-5], wanted[1][::-5])

    trimmed = written(tmp_path / "b", [cut(episode, slice(3, -1)) for episode in lazy(dataset)])
    wanted = [images[3:-1] for images in wanted]
    assert_same([episode.observations[CAMERA] for episode in trimmed], wanted)
    assert_same(exported(trimmed)[0], wanted)
    again = imported(tmp_path / "b.out")
    assert_same([episode.observations[CAMERA] for episode in again], wanted)


@pytest.mark.parametrize("rate", [20, 30])
def test_a_video_that_is_faster_than_its_table_is_copied_too(tmp_path, rate):
    wanted = video_set(tmp_path / "a", rate=rate)
    dataset = imported(tmp_path / "a")
    assert_same([episode.observations[CAMERA] for episode in dataset], wanted)
    assert_same(exported(dataset)[0], wanted)
    assert size_of(dataset.path.with_suffix(".out") / "videos") < 2 * size_of(tmp_path / "a")


def test_an_episode_that_lost_rows_is_exported_at_a_constant_rate(tmp_path):
    (wanted,) = video_set(tmp_path / "a", lengths=(20,))
    kept = np.r_[:8, 14:20]
    exported(written(tmp_path / "b", [cut(lazy(imported(tmp_path / "a"))[0], kept)]))
    assert_same(frames_of(next(tmp_path.glob("b.out/videos/*/*/*.mp4"))), wanted[kept])


def test_episodes_share_the_packets_since_their_keyframe(tmp_path):
    wanted = video_set(tmp_path / "a", ONE_KEYFRAME, (10,) * 8, (240, 320))
    dataset = imported(tmp_path / "a")
    assert size_of(dataset.path) < 1.5 * size_of(tmp_path / "a")
    assert_same([dataset[7].observations[CAMERA]], wanted[7:])
    assert json.loads((dataset.path / "zarr.json").read_text())["attributes"]["version"] == 3


def test_ids_and_digests_follow_the_frames_and_not_where_they_are_stored(tmp_path):
    video_set(tmp_path / "a")
    video_set(tmp_path / "b", OPEN_GOP)
    one, other = imported(tmp_path / "a"), imported(tmp_path / "b")
    assert one.digest != other.digest and lazy(one)[2].id != lazy(other)[2].id
    assert written(tmp_path / "copy", lazy(one)).digest == one.digest
    pieces = [cut(lazy(one)[1], slice(start, start + 4)) for start in (9, 1, 2)]
    stored = lazy(written(tmp_path / "pieces", pieces))
    assert [episode.id for episode in stored] == [piece.id for piece in pieces]
    assert len({episode.observations[CAMERA].digest for episode in stored}) == 3


def test_a_decoded_episode_keeps_its_id_and_its_video_until_it_is_changed(tmp_path):
    video_set(tmp_path / "a")
    dataset = imported(tmp_path / "a")
    episodes, ids = pickle.loads(pickle.dumps(list(dataset))), [e.id for e in lazy(dataset)]
    shutil.rmtree(dataset.path)
    assert [episode.id for episode in episodes] == ids
    assert written(tmp_path / "copy", episodes).digest == dataset.digest
    episodes[1].observations[CAMERA][5, 6, 7] = 1, 2, 3
    assert episodes[1].id != ids[1]
    assert written(tmp_path / "changed", episodes)[1].observations[CAMERA][5, 6, 7, 2] == 3


def test_codecs_and_raw_images_merge_and_are_exported_as_they_are(tmp_path):
    wanted = video_set(tmp_path / "a") + video_set(tmp_path / "b", AV1, seed=1)
    merged = imported([tmp_path / "a", tmp_path / "b"])
    episodes, said = exported(merged)
    assert_same(episodes, wanted)
    assert "keeps its codecs, av1 and h264" in said
    raw = [replace(episode, decoded_from={}) for episode in merged]
    mixed = written(tmp_path / "c", [raw[0], lazy(merged)[4], raw[2], lazy(merged)[1]])
    assert_same([e.observations[CAMERA] for e in mixed], [wanted[i] for i in (0, 4, 2, 1)])


def test_resize_keeps_the_video_and_its_export_loses_nothing(tmp_path):
    wanted = video_set(tmp_path / "a")
    whole, small = imported(tmp_path / "a"), imported(tmp_path / "a", "--resize=21,32")
    assert small.stored_bytes == pytest.approx(whole.stored_bytes, rel=0.01)
    bilinear = Image.fromarray(wanted[1][5]).resize((32, 21), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(small[1].observations[CAMERA][5], bilinear)
    assert_same(exported(small)[0], [episode.observations[CAMERA] for episode in small])


def test_a_browser_gets_the_packets_or_else_h264(tmp_path):
    wanted = video_set(tmp_path / "a", AV1)
    mp4, offset = browser_mp4(lazy(imported(tmp_path / "a"))[1].observations[CAMERA], 25)
    assert offset == pytest.approx(3 / 25)  # its keyframe is the video's frame 8
    assert_same(shown_at(io.BytesIO(mp4), offset + np.arange(18) / 25), wanted[1])
    mp4, offset = browser_mp4(np.full((3, 9, 11), 200, np.uint8), 25)
    (image,) = shown_at(io.BytesIO(mp4), [offset + 2 / 25])
    assert image.shape == (10, 12, 3) and np.abs(image - 200.0).max() <= 2


def test_jpeg_files_are_kept_and_exported_byte_for_byte(tmp_path):
    video_set(source := tmp_path / "a", lengths=(20,))
    files = [jpeg(image) for image in scene(20, (96, 128))]
    table = pq.read_table(parquet := source / "data/chunk-000/file-000.parquet")
    column = pa.array({"bytes": file, "path": ""} for file in files)
    pq.write_table(table.append_column("observation.still", column), parquet)
    dataset = imported(source, "--observation-keys=observation.st*")
    assert dataset.stored_bytes < 1.1 * sum(map(len, files))
    assert_same(
        dataset[0].observations["observation.still"], [Image.open(io.BytesIO(f)) for f in files]
    )
    assert call("data", "export", dataset.path, tmp_path / "b", "--format=lerobot").status == 0
    table = pq.read_table(tmp_path / "b/data/chunk-000/file-000.parquet")
    assert [cell["bytes"] for cell in table["observation.still"].to_pylist()] == files


def test_alohas_jpegs_are_kept_without_their_padding(tmp_path):
    files = [jpeg(image) for image in scene(20, (96, 128))]
    rows = np.array([list(file.ljust(30_000, b"\0")) for file in files], np.uint8)
    with h5py.File(source := tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = np.random.default_rng(0).random((20, 2))
        file["observations/images/top"] = rows
    dataset = imported(source)
    assert dataset.stored_bytes < 1.1 * sum(map(len, files))
    swapped = np.asarray(Image.open(io.BytesIO(files[7])))[..., ::-1]
    np.testing.assert_array_equal(dataset[0].observations["images/top"][7], swapped)
    assert_same(exported(dataset, "--fps=10")[0], [dataset[0].observations["images/top"]])


@pytest.mark.parametrize("codec", ["b-frames", "av1"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_damaged_video_names_its_episode(tmp_path, monkeypatch, codec, is_large):
    if is_large:
        monkeypatch.setattr("demoflow.artifacts.interop.reading.video.MAX_CHECKED_PIXELS", 0)
    video_set(tmp_path / "a", CODECS[codec], (24, 48, 24), (96, 128))
    spoil(tmp_path / "a/top.mp4", 0.4, 0.6)
    assert "Episode 1: top.mp4 is damaged" in refused(tmp_path / "a")
    rest = imported(tmp_path / "a", "--skip-missing")
    assert rest.lengths.tolist() == [24, 24] and "Episode 1: top.mp4" in rest.stderr


def test_a_video_that_is_cut_short_names_its_episode(tmp_path):
    video_set(tmp_path / "a")
    (file := tmp_path / "a/top.mp4").write_bytes(file.read_bytes()[:-2000])
    assert "Episode 0: top.mp4 is cut short or damaged" in refused(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "fault"), [(b"", "is empty"), (b"version https://git-lfs", "is only a Git LFS")]
)
def test_a_file_that_is_no_video_says_what_it_is(tmp_path, content, fault):
    video_set(tmp_path / "a")
    (tmp_path / "a/top.mp4").write_bytes(content)
    assert f"Episode 0: top.mp4 {fault}" in refused(tmp_path / "a")
    assert "Nothing is left" in refused(tmp_path / "a", "--skip-missing")


def move_last_episode(source, start, stop):
    rows = pq.read_table(file := source / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    rows[-1] |= {f"videos/{CAMERA}/from_timestamp": start, f"videos/{CAMERA}/to_timestamp": stop}
    pq.write_table(pa.Table.from_pylist(rows), file)


def test_metadata_that_points_at_the_wrong_frames_is_noticed(tmp_path):
    video_set(source := tmp_path / "a", lengths=(11, 18, 4))
    move_last_episode(source, 1.1, 1.5)
    assert "Episode 1: its metadata gives it the same part of top.mp4 as episode 2" in refused(
        source
    )
    assert imported(source, "--skip-missing").lengths.tolist() == [11]
    move_last_episode(source, 100, 100.4)
    assert "starts it at 100.0 s of top.mp4, which lasts 3.3 s" in refused(source)
    write_video(source / "top.mp4", scene(60))
    move_last_episode(source, 2.9, 6)
    assert "episode 2 leaves 27 of its 31 images" in imported(source).stderr


def test_damage_that_only_decoding_shows_names_its_episode_then(tmp_path, monkeypatch):
    monkeypatch.setattr("demoflow.artifacts.interop.reading.video.MAX_CHECKED_PIXELS", 0)
    video_set(tmp_path / "a", lengths=(12, 12), size=(240, 320))
    with av.open(file := tmp_path / "a/top.mp4") as container:
        keyframe = list(container.demux())[12]
    size = file.stat().st_size
    spoil(file, (keyframe.pos + 500) / size, (keyframe.pos + 2500) / size, b"\xff")
    dataset = imported(tmp_path / "a")
    assert len(dataset[0]) == 12
    with pytest.raises(DamagedError, match=r"Episode 1: observations\['obs.*top'\] of .* damaged"):
        dataset[1]


@contextmanager
def no_room_beyond(size):
    """As on a full disk, writes fail part of the way."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_names_the_episode_and_leaves_nothing(tmp_path):
    video_set(tmp_path / "a", lengths=(2, 60), size=(240, 320))
    dataset, before = imported(tmp_path / "a"), set(tmp_path.iterdir())
    with no_room_beyond(dataset.stored_bytes // 2):
        assert "with no room for episode 1" in refused(tmp_path / "a")
        outcome = call("data", "export", dataset.path, tmp_path / "b", "--format=lerobot")
    assert outcome.status == 1 and "with no room for episode 1" in outcome.stderr
    assert set(tmp_path.iterdir()) == before


def test_without_the_extra_a_dataset_is_copied_but_not_decoded(tmp_path, monkeypatch):
    video_set(tmp_path / "a")
    dataset = imported(tmp_path / "a")
    monkeypatch.setitem(sys.modules, "av", None)
    assert imported(dataset.path).digest == dataset.digest
    with pytest.raises(InputError, match="`video` extra"):
        dataset[0]


def test_timestamps_are_kept_where_they_show_a_gap(tmp_path):
    video_set(tmp_path / "a", lengths=(4,))
    assert imported(tmp_path / "a").extras == []
    table = pq.read_table(file := tmp_path / "a/data/chunk-000/file-000.parquet")
    pq.write_table(table.set_column(1, "timestamp", pa.array([0, 0.1, 0.6, 0.7])), file)
    assert imported(tmp_path / "a")[0].extras["timestamp"].tolist() == [0, 0.1, 0.6, 0.7]
    table = table.set_column(1, "timestamp", pa.array([0, 0.1, 0, 0.1]))  # two takes in one
    pq.write_table(table.append_column("frame_index", pa.array(range(4))), file)
    assert imported(tmp_path / "a")[0].extras["timestamp"].tolist() == [0, 0.1, 0, 0.1]
