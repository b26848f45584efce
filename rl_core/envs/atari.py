"""An ALE game with the usual preprocessing, which can show its pixels, its RAM or both.

Rewards are never clipped and a lost life ends nothing, so a return is a whole game's score.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py import roms
from gymnasium.spaces import Box, Dict, Discrete

from ..base.errors import InputError, suggest

SIZE = 84
LARGEST_CHANGE = 24  # of a RAM byte. Rare jumps, as at a serve, would dwarf the speeds


def area_weights(pixels: int) -> np.ndarray:  # [SIZE, pixels]
    """The share that each old row or column has in each new one."""
    edges, old = np.linspace(0, pixels, SIZE + 1)[:, None], np.arange(pixels)
    overlap = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
    return (overlap.clip(0) * SIZE / pixels).astype(np.float32)


class Atari(gym.Env):
    """The arguments are described in docs/atari.md."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        game: str,
        *,
        frame_stack: int = 4,
        observe: Sequence[str] | None = None,
        repeat_action_probability: float | Sequence[float] = 0.0,
        frameskip: int = 4,
        noop_max: int = 30,
        fire_on_reset: bool = False,
        full_action_space: bool = False,
        actions: Sequence[str] = (),
        ram_bytes: Sequence[int] = range(128),
        ram_differences: int = 0,
        mode: int | None = None,
        difficulty: int | None = None,
        max_num_frames_per_episode: int = 108_000,
        render_mode: str | None = None,
    ) -> None:
        self._chances = np.ravel(repeat_action_probability).astype(float).tolist()
        in_range = self._chances and all(0 <= chance <= 1 for chance in self._chances)
        if not (in_range and frameskip >= 1 and noop_max >= 0):
            raise InputError("repeat_action_probability, frameskip or noop_max is out of range.")
        if not all(0 <= byte < 128 for byte in ram_bytes) or not 0 <= ram_differences <= 64:
            raise InputError("ram_bytes are from 0 to 127, and ram_differences from 0 to 64.")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale, rom = ale_py.ALEInterface(), roms.get_rom_path(game)
        assert rom is not None
        # ALE takes a seed only while it loads a ROM, which is slow. So it is deterministic, and
        # sticky actions are drawn here, frame by frame as ALE does.
        self.ale.setInt("random_seed", 1)
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(rom)
        if mode is not None:
            self.ale.setMode(mode)
        if difficulty is not None:
            self.ale.setDifficulty(difficulty)
        self._initial_state = self.ale.cloneState(include_rng=True)

        legal = {action.name: action for action in self.ale.getLegalActionSet()}
        if unknown := [name for name in actions if name not in legal]:
            raise InputError(f"there is no action '{unknown[0]}'. {suggest(unknown[0], legal)}")
        usual = list(legal.values()) if full_action_space else self.ale.getMinimalActionSet()
        self._actions = [legal[name] for name in actions] or usual
        self.action_space = Discrete(len(self._actions))

        self.frameskip, self.noop_max = frameskip, noop_max
        self.fire_on_reset, self.render_mode = fire_on_reset, render_mode
        self.max_frames, self._ram_bytes = max_num_frames_per_episode, np.array(ram_bytes)
        height, width = self.ale.getScreenDims()
        self._screens = np.zeros((2, height, width), np.uint8)
        self._rows, self._columns = area_weights(height), area_weights(width).T.copy()
        self._frames = np.zeros((frame_stack, SIZE, SIZE), np.uint8)
        self._ram = np.zeros((1 + ram_differences, len(ram_bytes)), np.float32)
        spaces = {
            "pixels": Box(0, 255, self._frames.shape, np.uint8),
            "ram": Box(-np.inf, np.inf, (self._ram.size,)),
        }
        if unknown := [key for key in observe or () if key not in spaces]:
            raise InputError(f"it shows no '{unknown[0]}'. {suggest(unknown[0], spaces)}")
        self._observe, self._draws = observe, "pixels" in (observe or ["pixels"])
        self.observation_space = (
            Dict({key: spaces[key] for key in observe}) if observe else spaces["pixels"]
        )
        self.protocol_details = {
            "rom_md5": hashlib.md5(rom.read_bytes(), usedforsecurity=False).hexdigest(),
            "repeat_action_probability": repeat_action_probability,
            "frameskip": frameskip,
            "noop_max": noop_max,
            "fire_on_reset": fire_on_reset,
            "frame_stack": frame_stack,
            "actions": [action.name for action in self._actions],
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.sticky = self._chances[self.np_random.integers(len(self._chances))]
        self.ale.restoreState(self._initial_state)
        self.ale.reset_game()
        self._held = ale_py.Action.NOOP
        for _ in range(self.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            self.ale.act(ale_py.Action.NOOP)
        if self.fire_on_reset:
            self._repeat_action(ale_py.Action.FIRE)
        self._screens[:] = self.ale.getScreenGrayscale()
        return self._observation(first=True), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self._repeat_action(self._actions[action])
        terminated = self.ale.game_over(with_truncation=False)
        truncated = self.ale.getEpisodeFrameNumber() >= self.max_frames
        return self._observation(), reward, terminated, truncated, {"lives": self.ale.lives()}

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def _repeat_action(self, action: Any) -> float:
        reward = 0.0
        for frames_left in reversed(range(self.frameskip)):
            if not self.sticky or self.np_random.random() >= self.sticky:
                self._held = action
            reward += self.ale.act(self._held)
            if self._draws and frames_left < 2:
                self.ale.getScreenGrayscale(self._screens[frames_left])
        return reward

    def _observation(self, first: bool = False) -> Any:
        seen = {}
        if self._draws:
            # Games draw some sprites on every other frame only.
            screen = np.maximum(*self._screens) if self.frameskip > 1 else self._screens[0]
            frame = self._rows @ screen.astype(np.float32) @ self._columns
            frame = (frame + 0.501).astype(np.uint8)[None]  # halves round up on any machine
            older = frame.repeat(len(self._frames) - 1, 0) if first else self._frames[1:]
            seen["pixels"] = self._frames = np.concatenate([older, frame])
        if self._observe and "ram" in self._observe:
            now = self.ale.getRAM()[self._ram_bytes]
            self._ram[1:] = 0 if first else self._ram[:-1]
            if len(self._ram) > 1 and not first:
                self._ram[1] = np.clip(now - self._ram[0], -LARGEST_CHANGE, LARGEST_CHANGE)
            self._ram[0] = now
            seen["ram"] = self._ram.flatten()
        return seen if self._observe else seen["pixels"]
