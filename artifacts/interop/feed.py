"""One open source of an import: its schema, and its episodes in the dataset's schema."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.alignment import RATE_TOLERANCE, align
from ...rl_core.base.endings import Flagged
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import MASK_KEY, SpaceCheck, Tree, TreePath, build_tree, leaf_at
from ...rl_core.envs.config import EnvConfig
from ...rl_core.usercode.references import load_reference
from ..datasets.out_of_bounds import OutOfBounds
from ..datasets.wording import damage, part_label
from .formats import format_of, reader_of
from .import_options import option
from .reading.features import named
from .reading.fitting import fitted, layouts, outline
from .reading.labels import described, labelled
from .reading.limits import check_parts
from .reading.selection import Selection
from .reading.source import Request, Source, naming_source


class Feed:
    """A row is read, selected, laid out in the spaces that `fit` was given, and aligned.

    The first episode is read at once, as it shows what the rest are like.
    """

    schema: Schema  # of the rows before they are aligned; `fit` sets it

    def __init__(
        self, path: Path, request: Request, env: EnvConfig | None, env_space: Space | None
    ) -> None:
        self.path, self.name, self._env = path, path.resolve().name, env
        self.options, self.warn, self._masked = request.options, request.warn, request.masked
        read = load_reference(reader_of(format_of(path)))
        with naming_source(path):
            self.source: Source = read(path, request)
        self._rest = self._read()
        if (first := next(self._rest, None)) is None:
            raise DamagedError(f"Cannot import {path}. It holds no whole episode.")
        self.first = first
        with naming_source(path, 0):
            check_parts(first.observations)
            self.selection = Selection(self.source, first.observations, request, env_space)
            self.recorded_space = self.selection.recorded_space()
        self.stated = self.source.schema or Schema((), ())  # what the file says of its features

    def fit(self, like: Schema, owner: str) -> None:
        """Lay the rows out in the spaces of `owner`, or say why they do not fit."""
        sample, chosen = self.selection.sample, bool(self.selection.features)
        with naming_source(self.path):
            actions = fitted(labelled(self.first.actions, self.stated.actions), like.action_space)
            if actions is None:
                has = self.source.action_space or f"of shape {outline(self.first.actions)}"
                raise InputError(f"Its actions are {has}, but {owner} has {like.action_space}.")
            if self._masked and MASK_KEY not in named(sample):
                raise InputError(
                    f"It has no action masks. Add `{MASK_KEY}=NAME` to "
                    f"{option('observation_keys')}, or turn env.action_mask off."
                )
            for layout in layouts(sample, chosen, self._masked, self._env):
                observations = fitted(layout(self.selection.labels), like.observation_space)
                if observations is not None:
                    break
            else:
                raise InputError(
                    f"Its observations have shape {outline(self.selection.alone(sample))}, but "
                    f"{owner} has {like.observation_space}. Choose, rename or slice them with "
                    f"{option('observation_keys')}, and fit images with {option('resize')}."
                )
            self._layout, self._like = layout, like
            self.frame_stack = max(layout.stack, self.source.frame_stack)
            observed = [described(p, leaf_at(observations, p.path)) for p in like.observations]
            acted = [described(part, leaf_at(actions, part.path)) for part in like.actions]
            if chosen and self.stated.observations and layout.keys and layout.form == "alone":
                # So that two cameras, each chosen alone, are not taken for the same.
                observed = [replace(p, name=p.name if p.path else layout.keys[0]) for p in observed]
            robot = self.options.robot or self.stated.robot
            self.schema = Schema(tuple(observed), tuple(acted), self._rate(), robot)

    def actions(self, schema: Schema) -> Iterator[Tree]:
        """In blocks, aligned to `schema`. One of another shape is left for `episodes` to name."""
        alignment = align(self.schema, schema, (self.name, "the dataset"))
        with naming_source(self.path):
            cheap = self.source.actions
            for block in cheap() if cheap else (e.actions for e in self.source.episodes()):
                if (actions := fitted(block, self._like.action_space)) is not None:
                    yield alignment.actions(actions)

    def flagged(self) -> list[Flagged]:
        """The episodes that ended at a flag which marks time-outs too."""
        with naming_source(self.path):
            episodes = self.source.episodes() if self.source.single_flag else ()
            return [Flagged.of(e) for e in episodes if e.terminated and len(e)]

    def episodes(self, schema: Schema) -> Iterator[Episode]:
        alignment = align(self.schema, schema, (self.name, "the dataset"))
        # What was recorded in the env's own space leaves its bounds only as the env does.
        foreign = self._env and self.recorded_space != schema.observation_space
        outside = OutOfBounds(schema.observation_space)
        steps, wanted = 0, self.options.steps
        for index, episode in enumerate(itertools.chain([self.first], self._rest)):
            with naming_source(self.path, index):
                episode = self._laid_out(index, episode)
                if not alignment.is_identity:
                    episode = alignment.episode(episode)
                actions = self._within_bounds(index, episode.actions, schema)
                if foreign:
                    outside.add(episode.observations)
            yield replace(episode, actions=actions)
            steps += len(episode)
            if wanted and steps >= wanted:
                break
        if wanted and steps < wanted:
            self.warn(f"it gave {steps:,} steps, fewer than the {wanted:,} asked for.")
        if self._env:
            with naming_source(self.path):
                outside.check(self._env, self.warn)

    def _read(self) -> Iterator[Episode]:
        with naming_source(self.path):
            episodes = self.source.episodes()
        for index in itertools.count():
            with naming_source(self.path, index):
                if (episode := next(episodes, None)) is None:
                    return
                if not len(episode):
                    raise damage(index, None, "it has no steps")
            yield episode

    def _rate(self) -> float | None:
        own, given = self.stated.rate, self.options.rate
        if own and given and abs(own / given - 1) > RATE_TOLERANCE:
            raise InputError(f"It runs at {own:g} Hz, not {given:g}. Leave out {option('rate')}.")
        return own or given

    def _laid_out(self, index: int, episode: Episode) -> Episode:
        observations = self._layout(self.selection(episode.observations))
        observations = fitted(observations, self._like.observation_space)
        actions = fitted(episode.actions, self._like.action_space)
        if observations is None or actions is None:
            shapes = f"{outline(episode.observations)} and {outline(episode.actions)}"
            what = f"its observations and actions have shapes {shapes}, unlike episode 0's"
            raise damage(index, None, what)
        task, source = self.options.task or episode.task, episode.source or self.name
        episode = replace(episode, task=task, source=source, schema=None)
        return replace(episode, observations=observations, actions=actions)

    def _within_bounds(self, index: int, actions: Tree, schema: Schema) -> Tree:
        """Continuous actions are clipped or refused. Any other fault is the writer's to name."""

        def within(path: TreePath) -> np.ndarray:
            values, space = leaf_at(actions, path), leaf_at(schema.action_space, path)
            if not isinstance(space, Box) or not np.isfinite(values).all():
                return values
            clipped = np.clip(values, space.low, space.high)
            if self.options.clip_actions:
                return clipped
            if (clipped != values).any() and (problem := SpaceCheck(space).problem(values)):
                what = f"{part_label('the action', path)} {problem[1]}"
                hint = f"If the env clipped its actions, set {option('clip_actions')}"
                raise damage(index, problem[0], f"{what}. {hint}")
            return values

        return build_tree(schema.action_space, within)
