"""Build the env that a config describes."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from ..base.errors import InputError, suggest
from ..base.spaces import Tree, leaves
from ..usercode.references import load_module, load_reference, starting_from, user_line
from ..usercode.sources import find_sources, is_reference
from .bit_flip import BitFlip
from .config import EnvConfig, Wrapper
from .masks import ReadMask, ShowMask
from .simulators import META_WORLD, find_spec, patch_robotics, simulator_of, unknown_env
from .watchdog import TIMEOUT_MESSAGE, EnvTimeout, Watchdog

ATARI_FRAME_STACK = 4


def make_env(config: EnvConfig) -> gym.Env:
    """With `expert_observe`, it shows a Dict of both views: see `select`."""
    if not (is_reference(config.id) or find_spec(config.id)):
        raise unknown_env(config.id)
    try:
        with starting_from(config.base), _in_its_folder(config), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # older versions are a fair choice
            with Watchdog(config.id, config.timeout_seconds):
                env = _bare_env(config)
                if is_grid := _is_minigrid(env):
                    from .mini_grid import with_success

                    env = with_success(env)
                for wrapper in config.wrappers:
                    env = _wrapper(wrapper)(env, **wrapper.kwargs)
        keys = (*config.observe, *config.expert_observe)
        if is_grid and (not keys or "mission" in keys):
            from .mini_grid import with_mission

            env = with_mission(env)
        reader = ReadMask(env) if config.action_mask else None
        env = _with_view(reader or env, config)
        _check_spaces(env)
        if frame_stack(config) > 1 and not is_atari(config):
            # The stack keeps references, and some envs write every observation into one buffer.
            env = wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)
            env = wrappers.FrameStackObservation(env, frame_stack(config))
    except EnvTimeout as error:
        cause = TIMEOUT_MESSAGE.format(config.timeout_seconds, user_line(error))
        raise InputError(f"env: cannot make '{config.id}': it {cause}.") from None
    except Exception as error:
        cause = str(error).split(" was raised from the environment creator")[0] or repr(error)
        line = "" if isinstance(error, InputError) else user_line(error)
        raise InputError(f"env: cannot make '{config.id}': {cause}{line}") from error
    return ShowMask(env, reader) if reader else env


def layers(env: gym.Env) -> list[gym.Env]:
    """The env's wrappers from the outside in, and then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def require_scripted_expert(env: gym.Env) -> None:
    owner = next((layer for layer in layers(env) if hasattr(layer, "expert_action")), None)
    if owner is None:
        raise InputError(
            "the env has no scripted expert. Meta-World and BabyAI have, and so has an env with a "
            "method `expert_action()`."
        )
    if owner.action_space != env.action_space:
        raise InputError(
            f"the scripted expert's actions are {owner.action_space}, and a wrapper changes them "
            f"to {env.action_space}. Leave that wrapper out."
        )


def source_files(config: EnvConfig) -> list[Path] | None:
    """The user's files behind the env. None if it is all Gymnasium's or a known simulator's."""
    references = [name for name in (config.id, *(w.id for w in config.wrappers)) if ":" in name]
    if not references:
        return None
    return list(find_sources(references, config.base).of_user().values())


def select(tree: Tree, keys: Sequence[str]) -> Tree:
    """A view of a Dict observation or space: one key's part alone, or a Dict of several."""
    if len(keys) == 1:
        return tree[keys[0]]
    return type(tree)({key: tree[key] for key in sorted(keys)}) if keys else tree


class Select(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys, self.observation_space = keys, select(env.observation_space, keys)

    def observation(self, observation: Any) -> Any:
        return select(observation, self.keys)


def is_atari(config: EnvConfig) -> bool:
    spec = None if is_reference(config.id) else find_spec(config.id)
    return spec is not None and spec.entry_point == "ale_py.env:AtariEnv"


def simulator_references(config: EnvConfig) -> list[str]:
    """The libraries behind a registered id, as references such as `mujoco:`, for the cache key."""
    simulator = None if is_reference(config.id) else simulator_of(find_spec(config.id))
    return [f"{library}:" for library in simulator.libraries] if simulator else []


def frame_stack(config: EnvConfig) -> int:
    return config.frame_stack or (ATARI_FRAME_STACK if is_atari(config) else 1)


def env_details(env: gym.Env) -> dict[str, Any]:
    """What a score or a dataset must state beyond the env's settings, such as Atari's protocol."""
    return getattr(env.unwrapped, "protocol_details", {})


def _is_minigrid(env: gym.Env) -> bool:
    module = sys.modules.get("minigrid.minigrid_env")
    return module is not None and isinstance(env.unwrapped, module.MiniGridEnv)


def _in_its_folder(config: EnvConfig) -> contextlib.AbstractContextManager[None]:
    """Its arguments may name files. A worker is there already."""
    here = config.base == Path.cwd() or not (config.kwargs or config.wrappers or ":" in config.id)
    return contextlib.nullcontext() if here else contextlib.chdir(config.base)


def _bare_env(config: EnvConfig) -> gym.Env:
    name, kwargs, limit = config.id.rpartition(":")[2], config.kwargs, config.max_episode_steps
    kwargs = copy.deepcopy(dict(kwargs))  # an env may change a list that it is given
    module = load_module(config.id) if is_reference(config.id) else None
    patch_robotics()
    if is_atari(config):
        from .atari import Atari

        settings = {
            key: value for key, value in gym.spec(name).kwargs.items() if key != "frameskip"
        }
        shown = (*config.observe, *config.expert_observe) or None
        env = Atari(**settings | kwargs, frame_stack=frame_stack(config), observe=shown)
    elif config.id == META_WORLD:
        from .meta_world import MetaWorld

        env = MetaWorld(**kwargs)
    elif name == config.id == "BitFlip":
        env = BitFlip(**kwargs)
    elif module and (hasattr(module, name) or not find_spec(name)):
        env = load_reference(config.id)(**kwargs)
        if not isinstance(env, gym.Env):
            raise InputError(f"it gives a {type(env).__name__}, which is not a gymnasium.Env.")
    else:  # EnvPool checks every step, so Gymnasium need not check the first
        return gym.make(name, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    return wrappers.TimeLimit(env, limit) if limit else env


def _wrapper(wrapper: Wrapper) -> Any:
    if is_reference(wrapper.id):
        return load_reference(wrapper.id)
    name = wrapper.id.removeprefix("gymnasium.wrappers.")
    if name not in wrappers.__all__:
        raise InputError(f"unknown wrapper '{name}'. {suggest(name, wrappers.__all__)}")
    return getattr(wrappers, name)


def _with_view(env: gym.Env, config: EnvConfig) -> gym.Env:
    space, keys = env.observation_space, sorted({*config.observe, *config.expert_observe})
    if not keys:
        return env
    if not isinstance(space, gym.spaces.Dict):
        raise InputError(f"observe needs Dict observations, and these are {space}.")
    if missing := [key for key in keys if key not in space.spaces]:
        raise InputError(f"it shows no '{missing[0]}'. {suggest(missing[0], space.spaces)}")
    if config.expert_observe:
        return wrappers.FilterObservation(env, keys)
    return Select(env, keys)


def _check_spaces(env: gym.Env) -> None:
    """`leaves` refuses a space that networks cannot read."""
    space = env.observation_space
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    for key, part in parts.items():
        try:
            list(leaves(part))
        except InputError:
            raise InputError(
                f"its observation '{key}' is a {type(part).__name__}, which a network cannot read. "
                f"To leave it out, list the others in env.observe. It has: {', '.join(parts)}."
            ) from None
    list(leaves(space))
    list(leaves(env.action_space))
