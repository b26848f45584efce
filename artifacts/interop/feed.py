"""One open source, and how its rows become the dataset's."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from ...rl_core.base.endings import Flagged
from ...rl_core.base.episode import Episode, stack_frames
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.spaces import (
    MASK_KEY,
    SpaceCheck,
    Tree,
    build_tree,
    is_image,
    is_masked,
    leaf_at,
    leaves,
    map_tree,
    same_choices,
)
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import frame_stack, select
from ...rl_core.usercode.references import load_reference
from ..datasets.stream import Values, blocks_of, map_rows
from ..datasets.warnings import Strays, check_strays, forbidden_steps
from .formats import format_of, reader_of
from .import_options import option
from .reading.features import (
    as_observation,
    choose,
    chosen_spaces,
    joined,
    named,
    tree_leaves,
    with_mask,
)
from .reading.fitting import fitted, outline
from .reading.images import as_bytes, byte_scale, is_image_shape, resized
from .reading.source import Request, Source, damage, naming_source

Way = Callable[[Tree], Tree]


class Feed:
    """Its first episode is read at once, as it shows what the rest are like."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.options, self.warn = path, request.options, request.warn
        read = load_reference(reader_of(format_of(path)))
        with naming_source(path):
            self.source: Source = read(path, request)
        with naming_source(path, 0):
            self._rest = self.source.episodes()
            if (first := next(self._rest, None)) is None:
                raise DamagedError("It holds no whole episode.")
            if not len(first):
                raise damage(0, None, "it has no steps")
            self.first, self.frame_stack = first, self.source.frame_stack
            specs = () if self.source.chosen else self.options.observation_keys or ()
            self._features = choose(named(first.observations), specs, "observation_keys")
            self._masked = request.masked
            self._env: EnvConfig | None = None
            self._way: Way = self._alone
            self._scales: Tree = None
            self._find_pictures(known=False)
            self.recorded_spaces = self._recorded_space(), self.source.action_space

    def sample(self) -> Tree:
        """The first episode's observations, as they are stored if no env says otherwise."""
        return self._alone(self._prepared(self.first.observations))

    def actions(self) -> Iterator[Tree]:
        with naming_source(self.path):
            cheap = self.source.actions
            yield from cheap() if cheap else (episode.actions for episode in self.source.episodes())

    def flagged(self) -> list[Flagged]:
        """The episodes that ended at a flag which marks time-outs too."""
        with naming_source(self.path):
            episodes = self.source.episodes() if self.source.single_flag else ()
            return [Flagged.of(e) for e in episodes if e.terminated and len(e)]

    def aim_at(self, spaces: tuple[Space, Space], env: EnvConfig | None) -> None:
        """Find how this source's rows map onto the spaces, or say that they do not."""
        self._env, owner = env, f"the env '{env.id}'" if env else "another source"
        own = self.source.action_space
        with naming_source(self.path):
            if fitted(self.first.actions, spaces[1]) is None or not same_choices(
                spaces[1] if own is None else own, spaces[1]
            ):
                has = f"of shape {outline(self.first.actions)}" if own is None else own
                raise InputError(f"Its actions are {has}, but {owner} has {spaces[1]}.")
            if any(is_image(leaf) for _, leaf in leaves(spaces[0])):
                self._find_pictures(known=bool(env))
            elif env:
                self._scales = None  # the env shows floats, so they stay floats
            observations = self._prepared(self.first.observations)
            if self._masked and MASK_KEY not in named(observations):
                raise InputError(
                    f"It has no action masks, and {owner} has `action_mask` set. If they go by "
                    f"another name, add `{MASK_KEY}=NAME` to {option('observation_keys')}. "
                    "Otherwise turn env.action_mask off."
                )
            for way, stack in self._ways(observations, env):
                if fitted(way(observations), spaces[0]) is not None:
                    self._way, self.frame_stack = way, max(stack, self.source.frame_stack)
                    return
            raise InputError(
                f"Its observations have shape {outline(self._alone(observations))}, but {owner} "
                f"has {spaces[0]}. Choose, rename or slice them with "
                f"{option('observation_keys')}, and fit pictures with {option('resize')}."
            )

    def episodes(self, spaces: tuple[Space, Space]) -> Iterator[Episode]:
        steps, wanted, episodes = 0, self.options.steps, itertools.chain([self.first], self._rest)
        strays = Strays(spaces[0])
        for index in itertools.count():
            if wanted and steps >= wanted:
                break
            with naming_source(self.path, index):
                if (episode := next(episodes, None)) is None:
                    break
                episode = self._fitted(index, episode, spaces)
                strays.add(episode.observations)
            steps += len(episode)
            yield episode
        if wanted and steps < wanted:
            self.warn(f"it gave {steps:,} steps, fewer than the {wanted:,} asked for.")
        # What was recorded in the env's own space strays only as the env does.
        if self._env and self.recorded_spaces[0] != spaces[0]:
            with naming_source(self.path):
                check_strays(strays, self._env, self.warn)

    def _fitted(self, index: int, episode: Episode, spaces: tuple[Space, Space]) -> Episode:
        if not len(episode):
            raise damage(index, None, "it has no steps")
        observations = fitted(self._way(self._prepared(episode.observations)), spaces[0])
        actions = fitted(episode.actions, spaces[1])
        if observations is None or actions is None:
            shapes = f"{outline(episode.observations)} and {outline(episode.actions)}"
            what = f"its observations and actions have shapes {shapes}, unlike episode 0's"
            raise damage(index, None, what)
        parts = {}
        for place, leaf in leaves(spaces[1]):
            values = leaf_at(actions, place)
            clippable = isinstance(leaf, Box) and np.isfinite(values).all()
            if isinstance(leaf, Box) and clippable and self.options.clip_actions:
                values = np.clip(values, leaf.low, leaf.high)
            if problem := SpaceCheck(leaf).problem(values):
                name = "the action" + "".join(f"[{key!r}]" for key in place)
                hint = f". If the env clipped its actions, set {option('clip_actions')}"
                raise damage(index, problem[0], f"{name} {problem[1]}{hint * bool(clippable)}")
            parts[place] = values
        actions = build_tree(spaces[1], parts.__getitem__)
        if is_masked(spaces[0]) and len(masks := observations[MASK_KEY]) >= len(episode):
            for step in forbidden_steps(spaces[1], actions, masks)[:1]:
                raise damage(index, int(step), "its own mask forbids the action")
        return replace(episode, observations=observations, actions=actions)

    def _picked(self, observations: Tree) -> Tree:
        if not self._features:
            return observations
        parts = named(observations)
        mask = {MASK_KEY: parts[MASK_KEY]} if self._masked and MASK_KEY in parts else {}
        return mask | as_observation(self._features, parts)

    def _prepared(self, observations: Tree) -> Tree:
        """The chosen features, with their pictures as bytes of the chosen size."""
        observations, size = self._picked(observations), self.options.resize

        def picture(values: Values, scale: float | None = None) -> Values:
            if scale:
                values = map_rows(partial(as_bytes, scale=scale), values)
            if size and is_image_shape(values.shape[1:], values.dtype):
                values = map_rows(partial(resized, size=size), values)
            return values

        return map_tree(picture, observations, *[self._scales] * (self._scales is not None))

    def _alone(self, observations: Tree) -> Tree:
        """One chosen key gives that array alone."""
        one = self._features and len(observations) == 1
        return next(iter(observations.values())) if one else observations

    def _find_pictures(self, known: bool) -> None:
        """Among the floats, unless the file itself says that they are floats."""

        def scale(values: Values) -> float | None:
            floats = values.dtype.kind == "f"
            return byte_scale(next(iter(blocks_of(values))), known) if floats else None

        if known or self.source.observation_space is None:
            self._scales = map_tree(scale, self._picked(self.first.observations))
        parts = tree_leaves(self._prepared(self.first.observations))
        if self.options.resize and not any(is_image_shape(v.shape[1:], v.dtype) for _, v in parts):
            raise InputError("resize: its observations hold no picture.")

    def _recorded_space(self) -> Space | None:
        """The file's own space, after what was done to the features."""
        if (space := self.source.observation_space) is None:
            return None
        if self._features:
            spaces = chosen_spaces(self._features, space)
            space = Dict(spaces) if len(spaces) > 1 else next(iter(spaces.values()))
        return _resized_space(space, self.options.resize)

    def _ways(self, observations: Tree, env: EnvConfig | None) -> Iterator[tuple[Way, int]]:
        """Each arrangement of the parts that an env may have, the plainest first."""
        views: list[Way] = [lambda parts: parts]
        if isinstance(observations, dict):
            keys = [key for key in observations if key != MASK_KEY]
            if self._masked or len(keys) < len(observations):
                views.append(lambda parts: {key: parts[key] for key in keys})
            if len(keys) == 1:
                views.append(lambda parts: parts[keys[0]])
            elif self._features and all(len(v.shape) < 4 for _, v in tree_leaves(observations)):
                views.append(lambda parts: joined({key: parts[key] for key in keys}))
            if env and env.observe and set(env.observe) <= set(observations):
                views.append(partial(select, keys=env.observe))

        def way(view: Way, stack: int, parts: Tree) -> Tree:
            seen = view(parts)
            if stack > 1:
                seen = map_tree(lambda values: stack_frames(np.asarray(values), stack), seen)
            return with_mask(seen, parts[MASK_KEY]) if self._masked else seen

        for stack, view in itertools.product(sorted({1, frame_stack(env) if env else 1}), views):
            yield partial(way, view, stack), stack


def _resized_space(space: Space, size: tuple[int, int] | None) -> Space:
    if isinstance(space, Dict):
        return Dict({key: _resized_space(part, size) for key, part in space.spaces.items()})
    if isinstance(space, Tuple):
        return Tuple(_resized_space(part, size) for part in space.spaces)
    if not (size and isinstance(space, Box) and is_image(space)):
        return space
    return Box(0, 255, resized(space.low[None], size).shape[1:], np.uint8)
