"""Check `data import` and `data export` against LeRobot's own writer, loader and editing tools.

Run it in an environment that has `lerobot[dataset]`, and name demoflow's command in another:

    python benchmarks/lerobot_check.py .venv/bin/demoflow [LEROBOT_V3_DATASET ...]
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import

import numpy as np
from lerobot.datasets import dataset_tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset

JOINTS = ["pan.pos", "lift.pos", "grip.pos"]
AXES = ["height", "width", "channels"]
DEPTH = {"shape": (64, 64, 1), "names": AXES}
FEATURES = {
    "action": {"dtype": "float32", "shape": (3,), "names": JOINTS},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": JOINTS},
    "observation.images.top": {"dtype": "video", "shape": (64, 64, 3), "names": AXES},
    "observation.images.depth": DEPTH | {"dtype": "video", "info": {"is_depth_map": True}},
    "observation.images.raw_mm": DEPTH | {"dtype": "image", "info": {"is_depth_map": True}},
    "observation.images.raw_m": DEPTH | {"dtype": "image", "info": {"is_depth_map": True}},
    "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    "intervention": {"dtype": "bool", "shape": (1,), "names": None},
}


def record(root):
    generator = np.random.default_rng(0)
    dataset = LeRobotDataset.create("lab/made", 15, FEATURES, root=root, robot_type="so101")
    for episode, task in enumerate(["Open the jar.", "Close the jar.", "Open the jar."]):
        for step in range(4 + episode):
            depth = generator.integers(100, 9000, DEPTH["shape"], np.uint16)
            frame = {
                "action": generator.random(3, np.float32),
                "observation.state": generator.random(3, np.float32),
                "observation.images.top": np.full((64, 64, 3), 30 * step + episode, np.uint8),
                "observation.images.depth": depth,
                "observation.images.raw_mm": depth,
                "observation.images.raw_m": (depth / 1000).astype(np.float32),
                "next.success": np.array([episode != 1 and step >= 3]),
                "intervention": np.array([step == 2]),
                "task": task,
            }
            dataset.add_frame(frame)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def load(root):
    return LeRobotDataset("lab/check", root=root, video_backend="pyav")


def compare(original, exported):
    """Every frame as the loader gives it, and the statistics that policies normalise by."""
    assert (exported.fps, exported.meta.robot_type) == (original.fps, original.meta.robot_type)
    assert set(exported.features) == set(original.features)
    assert len(exported) == len(original)
    meta = original.meta
    for key, feature in original.features.items():
        assert exported.features[key]["shape"] == feature["shape"], key
        if key not in meta.camera_keys:
            assert exported.features[key] == feature, key
        for name, value in meta.stats[key].items():
            assert exported.meta.stats[key][name].shape == value.shape, (key, name)
        tolerance = 0.05 * meta.stats[key]["max"].max() if key in meta.camera_keys else 1e-3
        np.testing.assert_allclose(
            exported.meta.stats[key]["mean"], meta.stats[key]["mean"], atol=tolerance, err_msg=key
        )
    for index in range(len(original)):
        theirs, ours = original[index], exported[index]
        assert ours["task"] == theirs["task"]
        for key in original.features:
            # LeRobot's float32 may round a depth to the other millimetre.
            tolerance = 1 if key in meta.video_keys and key in meta.depth_keys else 0
            np.testing.assert_allclose(ours[key], theirs[key], atol=tolerance, err_msg=key)


def edit(dataset, folder):
    """Each tool's result, with the number of frames that it should have."""
    first, frames = dataset.meta.episodes[0]["length"], len(dataset)
    merged = dataset_tools.merge_datasets([dataset, dataset], "lab/merged", folder / "merged")
    yield "merge", merged, 2 * frames
    deleted = dataset_tools.delete_episodes(merged, [0], folder / "deleted", "lab/deleted")
    yield "delete episodes", deleted, 2 * frames - first
    splits = {"one": [0], "rest": list(range(1, merged.num_episodes))}
    yield "split", dataset_tools.split_dataset(merged, splits, folder / "split")["one"], first
    removed = dataset_tools.remove_feature(
        dataset, "observation.state", folder / "less", "lab/less"
    )
    yield "remove a feature", removed, frames


def is_kept(row):
    return row["episode_index"] > 0 and row["frame_index"] > 0


def check(source, demoflow, folder):
    def run(*arguments):
        subprocess.run([demoflow, "data", *arguments], check=True, stdout=subprocess.DEVNULL)

    run("import", source, folder / "ours")
    run("export", folder / "ours", folder / "exported", "--format", "lerobot")
    original, exported = load(source), load(folder / "exported")
    compare(original, exported)
    print(f"ok: the loader gives the same {len(exported)} frames, tasks and statistics")

    run("edit", folder / "ours", folder / "trimmed", "--trim-start=1", "--drop=0")
    run("export", folder / "trimmed", folder / "shorter", "--format", "lerobot")
    kept = [i for i in range(len(original)) if is_kept(original.hf_dataset[i])]
    shorter = load(folder / "shorter")
    assert len(shorter) == len(kept)
    for place, index in enumerate(kept):
        for key in set(original.meta.video_keys) - set(original.meta.depth_keys):
            np.testing.assert_array_equal(shorter[place][key], original[index][key])
    print("ok: a trimmed export has the same frames")

    def replayed(dataset):  # what lerobot-replay sends first
        action = dataset.select_columns("action")[0]["action"].tolist()
        return dict(zip(dataset.features["action"]["names"], action, strict=True))

    assert replayed(exported) == replayed(original)
    print("ok: replay")
    for tool, result, frames in edit(exported, folder):
        result = load(result.root)
        assert len(result) == frames == result.meta.stats["action"]["count"][0], tool
        assert result[frames - 1]["action"].shape == original[0]["action"].shape
        print(f"ok: {tool}")
    run("import", folder / "deleted", folder / "again")
    print("ok: an edited export imports")
    if not original.meta.depth_keys:  # a depth video is exported as images
        dataset_tools.merge_datasets([original, exported], "lab/both", folder / "both")
        print("ok: merge with the original")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demoflow")
    parser.add_argument("datasets", nargs="*", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for index, source in enumerate([record(Path(name) / "made"), *arguments.datasets]):
            print(source)
            check(source, arguments.demoflow, Path(name) / str(index))


if __name__ == "__main__":
    main()
