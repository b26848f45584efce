"""Demos of a small arm that follows its targets, with a gripper and, if asked, a camera."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict

from demoflow.artifacts import DatasetWriter
from demoflow.artifacts.datasets.video import pyav
from demoflow.artifacts.interop.reading.video import video_frames
from demoflow.rl_core.base.episode import Episode
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import take

JOINTS = ("pan", "lift", "grip")
STEPS, SIDE = 80, 48


def arm_episode(seed, camera=False, **fields):
    """Every third one leaves its gripper open."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 1, STEPS)[:, None]
    waves = np.sin(rng.uniform(5, 8, 2) * time + rng.uniform(0, 6, 2))
    grip = (time > rng.uniform(0.3, 0.7)) * bool(seed % 3)
    actions = np.hstack([waves * rng.uniform(0.6, 0.9, 2), grip]).astype(np.float32)
    states = [actions[0]]
    for action in actions:
        states.append(states[-1] + 0.5 * (action - states[-1]))
    observations = {"state": np.array(states)}
    if camera:
        observations["top"] = filmed(observations["state"])
    return replace(Episode(observations, actions, np.zeros(STEPS)), **fields)


def filmed(states, height=SIDE, width=SIDE):
    """A blob where the arm is."""
    ys, xs = (
        np.exp(-20 * (np.linspace(-1, 1, side) - states[:, [axis]]) ** 2).astype(np.float32)
        for axis, side in enumerate((height, width))
    )
    return (250 * ys[:, :, None] * xs[:, None]).astype(np.uint8)[..., None].repeat(3, axis=-1)


def as_video(images, file, keyframe_every=25):
    """As an import gives a camera."""
    av = pyav()
    with av.open(file, "w") as container:
        stream = container.add_stream(
            "libx264", 30, {"g": str(keyframe_every), "preset": "veryfast"}
        )
        stream.height, stream.width = images.shape[1:3]
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return video_frames(file, file.name, 0, np.arange(len(images)) / 30, (0, np.inf), None, print)


def with_steps(episode, steps):
    """The episode that is made of these steps of it."""
    steps = np.asarray(steps)
    return replace(
        episode,
        observations=take(episode.observations, np.append(steps, steps[-1] + 1)),
        actions=episode.actions[steps],
        rewards=episode.rewards[steps],
    )


def padded(episode, start=0, end=0):
    """It waits before its first step, and after its last observation."""
    rows = np.r_[[0] * start, 0 : len(episode) + 1, [len(episode)] * end].astype(int)
    steps = rows[:-1].clip(max=len(episode) - 1)
    return replace(
        episode,
        observations=take(episode.observations, rows),
        actions=episode.actions[steps],
        rewards=np.pad(episode.rewards, (start, end)),
    )


def in_radians(episode):
    state = np.radians(episode.observations["state"])
    return replace(episode, observations={"state": state}, actions=np.radians(episode.actions))


def write(path, episodes, joints=JOINTS, rate=10, **options):
    spaces = {
        name: Box(-9, 9, (3,)) if name == "state" else Box(0, 255, values.shape[1:], np.uint8)
        for name, values in episodes[0].observations.items()
    }
    names = {name: joints for name in ("state", "action") if name in (*spaces, "action")}
    schema = Schema.of(Dict(spaces), Box(-9, 9, (3,)), names=names, rate=rate)
    with DatasetWriter(path, schema=schema, **options) as writer:
        for episode in episodes:
            writer.add(replace(episode, schema=schema))
    return path
