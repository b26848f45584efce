"""MiniGrid and BabyAI: success, the mission as text, cells as categories, and BabyAI's bot."""

import contextlib
import io
import string
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Text
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.mission import MissionSpace
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

CELL = (len(OBJECT_TO_IDX), len(COLOR_TO_IDX), 4)  # the last is a door's state, or a heading
LONGEST_MISSION = 1000  # characters
MAX_SEARCHES = 1000  # for one action. The bot needs a few, unless its plan goes in a circle


def with_success(env: gym.Env) -> gym.Env:
    return BabyAI(env) if isinstance(env.unwrapped, RoomGridLevel) else Success(env)


def with_mission(env: gym.Env) -> gym.Env:
    """An env that hides its mission is left as it is, as stored policies have seen it so."""
    space = env.observation_space
    shown = isinstance(space, Dict) and isinstance(space.spaces.get("mission"), MissionSpace)
    return MissionAndCells(env) if shown else env


class Success(gym.Wrapper):
    """Only an episode that succeeds ends with a reward."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with contextlib.redirect_stdout(io.StringIO()):  # BabyAI prints each layout that it rejects
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = terminated and float(reward) > 0
        return observation, reward, terminated, truncated, info | {"is_success": success}


class BabyAI(Success):
    """Where the bot was asked and found no way, the episode is truncated."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._bot, self._taken, self._gave_up = None, None, False
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._taken = int(action)
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated or self._gave_up, info

    def expert_action(self) -> int:
        """Ask once before each step. It plans anew if another action is taken."""
        level: Any = self.unwrapped
        try:
            self._bot = self._bot or Bot(level)
            self._bot.bfs_counter = 0
            action: Any = self._bot.replan(self._taken)
            return int(action)
        except (AssertionError, DisappearedBoxError):  # how it says that it has no plan
            self._gave_up = True
            return int(level.actions.done)


class Bot(BabyAIBot):
    def _breadth_first_search(self, *arguments: Any, **keywords: Any) -> Any:
        if self.bfs_counter > MAX_SEARCHES:
            raise AssertionError
        return super()._breadth_first_search(*arguments, **keywords)


class MissionAndCells(gym.ObservationWrapper):
    """MiniGrid declares its cells' type, colour and state as the bytes of an image."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, Dict)
        parts = dict(env.observation_space.spaces)
        parts["mission"] = Text(LONGEST_MISSION, min_length=0, charset=string.printable)
        view, width, height = map(env.get_wrapper_attr, ("agent_view_size", "width", "height"))
        image, grids = parts.get("image"), ((view, view, 3), (width, height, 3))
        if isinstance(image, Box) and image.dtype == np.uint8 and image.shape in grids:
            parts["image"] = MultiDiscrete(np.broadcast_to(CELL, image.shape), np.uint8)
        self.observation_space = Dict(parts)

    def observation(self, observation: Any) -> Any:
        return observation
