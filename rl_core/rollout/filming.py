"""Render one episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from PIL import Image

from ..base.errors import InputError
from ..base.policy import Policy
from ..envs.config import EnvConfig
from ..envs.pool import EnvPool
from .instructing import instructed
from .rollouts import roll_out

MAX_FRAMES = 120
LARGEST_SIDE = 300  # pixels


@dataclass
class Film:
    rewards: list[float] = field(default_factory=list)
    frames: list[Image.Image] = field(default_factory=list)
    stride: int = 1  # steps from one frame to the next
    steps_per_second: float = 30.0
    problem: str | None = None  # why there are no frames
    has_renderer: bool = True


def film(env: EnvConfig, policy: Policy, seed: int, instructions: Sequence[str] = ()) -> Film:
    """An env that cannot render still gives its rewards."""
    result, env = Film(), env.model_copy(update={"subprocesses": 0})
    try:
        pool = EnvPool(env.with_kwargs({"render_mode": "rgb_array"}))
    except InputError:
        pool, result.problem = EnvPool(env), 'it does not take render_mode="rgb_array"'
        result.has_renderer = False
    with pool:
        result.steps_per_second = pool.env.metadata.get("render_fps") or 30.0
        for index, step in enumerate(
            roll_out(pool, instructed(pool, policy, instructions), [seed])
        ):
            result.rewards.append(float(step.result.rewards[0]))
            if result.problem is None and (index % result.stride == 0 or step.result.ended[0]):
                _add_frame(result, pool)
    return result


def render(env: gym.Env, largest_side: int) -> Image.Image:
    pixels = np.asarray(env.render())
    if pixels.ndim not in (2, 3):
        raise ValueError("render() gave no image")
    frame = Image.fromarray(pixels.astype(np.uint8, copy=False)).convert("RGB")
    frame.thumbnail((largest_side, largest_side), Image.Resampling.BOX)
    return frame


def _add_frame(result: Film, pool: EnvPool) -> None:
    try:
        frame = render(pool.env, LARGEST_SIDE)
    except Exception as error:  # the user's code, or a library that is not installed
        result.frames, result.problem = [], str(error).strip()[:200] or type(error).__name__
        return
    result.frames.append(frame)
    # The episode's length is not known yet, so thin the film out whenever it is full.
    if len(result.frames) > MAX_FRAMES:
        result.frames, result.stride = result.frames[::2], 2 * result.stride
