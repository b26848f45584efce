"""The simulators whose ids need no `module:` before them, and the extra that installs each."""

import contextlib
import importlib
import importlib.util
import io
import re
import sys
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ..base.errors import InputError, missing_extra, suggest


class Simulator(NamedTuple):
    home: str  # the module that registers its envs, and holds their code
    ids: str | None  # how they begin; None if Gymnasium registers them
    libraries: tuple[str, ...]  # what its results depend on
    extra: str | None


META_WORLD = "Meta-World/MT1"  # its other ids are vector envs of several tasks
ATARI = Simulator("ale_py", r"ALE/|[A-Za-z]+(NoFrameskip)?-v[04]$", ("ale_py",), None)
SIMULATORS = (
    Simulator("gymnasium.envs.box2d", None, ("Box2D",), "box2d"),
    Simulator("gymnasium.envs.mujoco", None, ("mujoco",), "mujoco"),
    Simulator(
        "gymnasium_robotics",
        r"AdroitHand|(Ant|Point)Maze_|Fetch|FrankaKitchen|Hand(Manipulate|Reach)",
        ("gymnasium_robotics", "mujoco"),
        "robotics",
    ),
    Simulator("minigrid", r"(MiniGrid|BabyAI)-", ("minigrid",), "minigrid"),
    Simulator("metaworld", r"Meta-World/", ("metaworld", "mujoco"), "metaworld"),
    Simulator(
        "highway_env",
        r"(exit|highway|intersection|lane-keeping|merge|parking|racetrack|random-road|roundabout"
        r"|two-way|u-turn)-",
        ("highway_env",),
        "highway",
    ),
    Simulator("gym_pusht", r"gym_pusht/", ("gym_pusht", "pymunk"), "pusht"),
    ATARI,  # last, as its older ids look like anybody's
)


def plain_id(env_id: str) -> str:
    """`ale_py:ALE/Pong-v5` is `ALE/Pong-v5`, so that one env has one name."""
    module, _, name = env_id.rpartition(":")
    simulator = _by_id(name)
    known = simulator and simulator.home == module and re.search(r"-v\d+$", name)
    return name if known or env_id == f"metaworld:{META_WORLD}" else env_id


def find_spec(name: str) -> EnvSpec | None:
    """Imports the simulator that the id belongs to. Refuses one that is not installed."""
    if name not in gym.registry and (simulator := _by_id(name)):
        _require(simulator, name)
        # Some greet, or print their release notes.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module(simulator.home)
    spec = gym.registry.get(name)
    if spec and spec.namespace == "Meta-World" and not spec.entry_point:
        raise InputError(
            f"env.id: '{name}' is a vector env. Use '{META_WORLD}' with a table in [tasks] for "
            "each task, as the recipe metaworld-mt10 does."
        )
    if simulator := simulator_of(spec):
        _require(simulator, name)
    return spec


def simulator_of(spec: EnvSpec | None) -> Simulator | None:
    entry = spec and spec.entry_point
    entry = entry if isinstance(entry, str) else getattr(entry, "__module__", "")
    return next((each for each in SIMULATORS if entry.startswith(each.home)), None)


def unknown_env(name: str) -> InputError:
    importlib.import_module(ATARI.home)  # so that its games are among the suggestions
    module = name.partition("/")[0] if "/" in name and name[:4] != "ALE/" else "its_module"
    near = suggest(name, ["BitFlip", *gym.registry])
    advice = f"{near} If a package registers it, write '{module}:{name}'."
    return InputError(f"env.id: unknown env '{name}'. {advice.strip()}")


def patch_robotics() -> None:
    """Gymnasium-Robotics 1.4 asserts that a NumPy integer is `in` a tuple of MuJoCo's joint types,
    which is false in MuJoCo 4. So its helpers are shown those types as plain integers."""
    if "gymnasium_robotics" not in sys.modules or not importlib.util.find_spec("mujoco"):
        return
    helpers = vars(importlib.import_module("gymnasium_robotics.utils.mujoco_utils"))
    joints = helpers["mujoco"].mjtJoint
    if np.int32(int(joints.mjJNT_HINGE)) not in (joints.mjJNT_HINGE,):
        plain = SimpleNamespace(**{name: int(kind) for name, kind in joints.__members__.items()})
        helpers["mujoco"] = SimpleNamespace(**vars(helpers["mujoco"]) | {"mjtJoint": plain})


def _by_id(name: str) -> Simulator | None:
    return next((each for each in SIMULATORS if each.ids and re.match(each.ids, name)), None)


def _require(simulator: Simulator, name: str) -> None:
    if simulator.extra and not all(map(importlib.util.find_spec, simulator.libraries)):
        raise missing_extra(f"env.id: '{name}'", simulator.extra)
