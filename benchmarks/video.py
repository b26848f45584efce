"""Sizes, times and memory for a lab's dataset: episodes of 600 steps, with two 640×480 cameras.

    python benchmarks/video.py [--episodes 50 500] [--distinct 50] [--folder DIR]

The source is LeRobot v3 with AV1, as LeRobot records it. One clip is encoded, and each video is its
two-frame GOPs in an order of its own, so no two are the same to the frame cache. Past `--distinct`
episodes the videos repeat. Import and export still copy all of them, but the cache holds each once:
training then shows the memory for that many episodes, but not the cache's size or decoding time.
The sizes share a workspace, so only the first student of all decodes.
With `--distinct 500` it needs 40 GB of disk.
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import DEMOFLOW, memory_of, print_heading, print_row
from PIL import Image

STEPS, FPS, HEIGHT, WIDTH, JOINTS = 600, 30, 480, 640, 6
CAMERAS = ("observation.images.top", "observation.images.wrist")
EPISODES_IN_A_FILE = 40  # about 200 MB, at which LeRobot starts another
EXPERIMENT = """
name = "video"
[demos]
source = "imported"
[students.first]
algo = "bc"
updates = 100
"""


def encode_clip(path):
    """A textured scene that pans, at about the 9 kB a frame that a real camera takes."""
    generator = np.random.default_rng(0)
    cells = generator.integers(0, 256, (HEIGHT // 20, (WIDTH + STEPS) // 20, 3), np.uint8)
    scene = np.asarray(Image.fromarray(cells).resize((WIDTH + STEPS, HEIGHT), Image.BICUBIC))
    with av.open(path, "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "27", "preset": "12"})
        stream.height, stream.width = HEIGHT, WIDTH
        for step in range(STEPS):
            image = np.ascontiguousarray(scene[:, step : step + WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def write_video(path, clip, seeds):
    """An episode for each seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(clip) as source, av.open(path, "w") as container:
        packets = [bytes(packet) for packet in source.demux() if packet.size]
        stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
        gops = [np.random.default_rng(seed).permutation(STEPS // 2) for seed in seeds]
        for frame, gop in enumerate(np.concatenate(gops).repeat(2)):
            packet = av.Packet(packets[2 * gop + frame % 2])
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, FPS), 1
            packet.pts = packet.dts = frame
            packet.is_keyframe = frame % 2 == 0
            container.mux(packet)


def write_source(folder, clip, episodes, distinct):
    listing, generator = [], np.random.default_rng(0)
    (folder / "data/chunk-000").mkdir(parents=True)
    for file, first in enumerate(range(0, episodes, EPISODES_IN_A_FILE)):
        numbers = np.arange(first, min(first + EPISODES_IN_A_FILE, episodes))
        for index, camera in enumerate(CAMERAS):
            seeds = [(index, number % distinct) for number in numbers]
            write_video(folder / f"videos/{camera}/file-{file:03}.mp4", clip, seeds)
        joints = generator.normal(0, 0.02, (len(numbers), STEPS, JOINTS)).cumsum(1)
        joints = joints.reshape(-1, JOINTS).astype(np.float32)
        rows = {"observation.state": list(joints), "action": list(joints + 0.01)}
        rows["episode_index"] = numbers.repeat(STEPS)
        rows["timestamp"] = np.tile(np.arange(STEPS, dtype=np.float32) / FPS, len(numbers))
        pq.write_table(pa.table(rows), folder / f"data/chunk-000/file-{file:03}.parquet")
        for place, number in enumerate(numbers.tolist()):
            start, stop = place * STEPS / FPS, (place + 1) * STEPS / FPS
            about = {"file_index": file, "from_timestamp": start, "to_timestamp": stop}
            listing.append({f"videos/{c}/{k}": v for c in CAMERAS for k, v in about.items()})
            listing[-1] |= {"episode_index": number, "length": STEPS}
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(listing), folder / "meta/episodes/chunk-000/0.parquet")
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": episodes,
        "total_frames": episodes * STEPS,
        "video_path": "videos/{video_key}/file-{file_index:03d}.mp4",
        "features": {camera: {"dtype": "video"} for camera in CAMERAS},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


def gigabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(folder, *arguments):
    """Seconds, CPU seconds, and the peak memory in GB of all the command's processes."""
    environment = os.environ | {"DEMOFLOW_WORKSPACE": str(folder / "workspace")}
    started, cpu_before, peak = time.perf_counter(), cpu_seconds(), 0
    with (folder / "log").open("w") as log:
        command = [DEMOFLOW, *arguments]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, memory_of(psutil.Process(process.pid)))
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit((folder / "log").read_text())
    seconds = time.perf_counter() - started
    return f"{seconds:.0f}", f"{cpu_seconds() - cpu_before:.0f}", f"{peak / 1e9:.2f}"


def benchmark(folder, episodes, distinct):
    write_source(folder / "source", folder / "clip.mp4", episodes, distinct)
    source = gigabytes(folder / "source")
    print_row(episodes, "the source", "", "", "", f"{source:.2f}")
    for step, made, arguments in (
        ("`data import`", "imported", ["import", "source", "imported"]),
        ("`data export`", "exported", ["export", "imported", "exported", "--format=lerobot"]),
    ):
        figures, size = measure(folder, "data", *arguments), gigabytes(folder / made)
        print_row(episodes, step, *figures, f"{size:.2f} ({size / source:.3f} × the source)")
    shutil.rmtree(folder / "source")
    shutil.rmtree(folder / "exported")
    for step, seed in (("a student", 0), ("another student", 1)):
        figures = measure(folder, "run", "video.toml", f"--set=students.first.seed={seed}")
        print_row(episodes, step, *figures, f"{gigabytes(folder / 'workspace/frames'):.2f} (cache)")
    shutil.rmtree(folder / "imported")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--distinct", type=int, default=50)
    parser.add_argument("--folder", type=Path, help="where to work; default: the temporary folder")
    arguments = parser.parse_args()
    os.environ["SVT_LOG"] = "1"  # only its errors
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name).resolve()
        (folder / "video.toml").write_text(EXPERIMENT)
        with ThreadPoolExecutor(1) as thread:  # as root, SVT-AV1 makes its caller real-time
            thread.submit(encode_clip, folder / "clip.mp4").result()
        print_heading("Episodes", "Step", "Seconds", "CPU seconds", "Peak memory, GB", "Disk, GB")
        for episodes in arguments.episodes:
            benchmark(folder, episodes, arguments.distinct)


if __name__ == "__main__":
    main()
