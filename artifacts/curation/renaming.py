"""Give new names to a dataset's parts, elements, categories and tasks, and leave out parts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from gymnasium import Space

from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.schema import Part, Schema, name_key
from ...rl_core.base.spaces import Tree, TreePath, build_tree, leaf_at
from ..datasets.reader import Dataset
from .edits_config import Edits


class Renaming:
    """Of one source. All names change at once, so two can be swapped."""

    def __init__(self, schema: Schema, edits: Edits) -> None:
        self._names = edits.rename
        kept = [part for part in schema.observations if part.name not in edits.remove]
        for part in (part for part in schema.observations if part not in kept):
            if part.kind == "mask" or not _is_keyed(part.path):
                raise InputError(f"remove: '{part.name}' is a mask, or no part of a Dict.")
        if not any(part.kind != "mask" for part in kept):
            raise InputError("remove: that leaves nothing to observe.")
        self._observations = self._parts(kept, prefix="")
        self._actions = self._parts(schema.actions, prefix="action.")
        self.schema = replace(
            schema,
            observations=tuple(part for part, _ in self._observations),
            actions=tuple(part for part, _ in self._actions),
        )
        for one, other in combinations((*self.schema.observations, *self.schema.actions), 2):
            if name_key(one.name) == name_key(other.name) and other.name in self._names.values():
                raise InputError(f"rename: two parts would be called '{one.name}'.")

    def __call__(self, episode: Episode) -> Episode:
        schema = self.schema
        return replace(
            episode,
            observations=_moved(episode.observations, self._observations, schema.observation_space),
            actions=_moved(episode.actions, self._actions, schema.action_space),
            task=episode.task and self._names.get(episode.task, episode.task),
            schema=schema,
        )

    def _parts(self, parts: Sequence[Part], prefix: str) -> list[tuple[Part, TreePath]]:
        """Each new part with its old place, in the order of `leaves`."""
        renamed = [(self._part(part, prefix), part.path) for part in parts]
        renamed.sort(key=lambda pair: pair[0].path)
        for (one, _), (other, _) in combinations(renamed, 2):
            if other.path[: len(one.path)] == one.path:
                raise InputError(f"rename: two parts would be called '{one.name}'.")
        return renamed

    def _part(self, part: Part, prefix: str) -> Part:
        def renamed(texts: tuple[str, ...] | None) -> tuple[str, ...] | None:
            return texts and tuple(self._names.get(text, text) for text in texts)

        part = replace(part, names=renamed(part.names), categories=renamed(part.categories))
        if (name := self._names.get(part.name)) is None:
            return part
        if part.kind == "mask":
            raise InputError(f"rename: '{part.name}' is a mask, which is found by that name.")
        if not _is_keyed(part.path):
            return replace(part, name=name)
        key = name.removeprefix(prefix)
        return replace(part, name=prefix + key, path=(key,))


def check_names(datasets: Sequence[Dataset], edits: Edits) -> None:
    """Each must be in one source at least."""
    observed = [part.name for dataset in datasets for part in dataset.schema.observations]
    for name in (name for name in edits.remove if name not in observed):
        raise InputError(f"remove: the observation has no '{name}'. {suggest(name, observed)}")
    known = {name: None for dataset in datasets for name in _names_in(dataset)}
    for name in (name for name in edits.rename if name not in known):
        raise InputError(f"rename: nothing is called '{name}'. {suggest(name, known)}".strip())


def _names_in(dataset: Dataset) -> Iterator[str]:
    for part in (*dataset.schema.observations, *dataset.schema.actions):
        yield from (part.name, *(part.names or ()), *(part.categories or ()))
    yield from filter(None, dataset.tasks)


def _is_keyed(path: TreePath) -> bool:
    """Whether its name is its place in a Dict."""
    return bool(path) and all(isinstance(key, str) for key in path)


def _moved(tree: Tree, parts: list[tuple[Part, TreePath]], space: Space) -> Tree:
    old_paths = {part.path: old for part, old in parts}
    return build_tree(space, lambda path: leaf_at(tree, old_paths[path]))
