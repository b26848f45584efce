"""Align two schemas by name, or refuse and name the difference."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from gymnasium.spaces import Box, Discrete

from .episode import Episode
from .errors import InputError
from .schema import Part, Schema, name_key
from .spaces import Leaf, Tree, bounds, build_tree, leaf_at, tree_length

RATE_TOLERANCE = 0.01  # 29.97 Hz is 30 Hz
SAME_KIND = {"angles": "numbers", "depth": "numbers"}  # an env cannot tell these from numbers
ACTION_COLUMNS = ("intended_actions", "logits")


class SchemaMismatch(InputError):
    """Two schemas differ in more than the order of their parts, elements and categories."""


@dataclass(frozen=True)
class Conversion:
    """How one part of the target is read from the source."""

    source: Part
    target: Part
    elements: np.ndarray | None = None  # where each of the target's lies in the source
    codes: np.ndarray | None = None  # each source category's code in the target, or -1

    def __call__(self, tree: Tree) -> np.ndarray:
        values = leaf_at(tree, self.source.path)
        if self.codes is not None:
            values = np.asarray(values).astype(np.int64)
            if len(unknown := values[self.codes[values] < 0]):
                raise SchemaMismatch(
                    f"'{_label(self.target)}' holds '{(self.source.categories or ())[unknown[0]]}'"
                    f", which is not one of: {_listed(self.target.categories)}."
                )
            return self.codes[values].astype(self.target.dtype)
        if self.elements is not None:
            taken = np.asarray(values).reshape(len(values), -1)[:, self.elements]
            return taken.reshape(len(values), *self.target.shape)
        return values


@dataclass(frozen=True)
class Alignment:
    """Converts batches from the source's layout to the target's."""

    source: Schema
    target: Schema
    observation_parts: tuple[Conversion, ...]
    action_parts: tuple[Conversion, ...]

    @property
    def is_identity(self) -> bool:
        same_observations = _unchanged(self.observation_parts, self.source.observations)
        return same_observations and _unchanged(self.action_parts, self.source.actions)

    def observations(self, tree: Tree) -> Tree:
        parts = {convert.target.path: convert for convert in self.observation_parts}
        return build_tree(self.target.observation_space, lambda path: parts[path](tree))

    def actions(self, tree: Tree) -> Tree:
        parts = {convert.target.path: convert for convert in self.action_parts}
        return build_tree(self.target.action_space, lambda path: parts[path](tree))

    def source_actions(self, tree: Tree) -> Tree:
        """The reverse of `actions`: what a policy with the target's schema chose."""
        parts = {
            c.source.path: _conversion(c.target, c.source, ("", "")) for c in self.action_parts
        }
        return build_tree(self.source.action_space, lambda path: parts[path](tree))

    def episode(self, episode: Episode) -> Episode:
        return replace(
            episode,
            observations=self.observations(episode.observations),
            actions=self.actions(episode.actions),
            extras={name: self._extra(name, values) for name, values in episode.extras.items()},
            schema=self.target,
        )

    def _extra(self, name: str, values: np.ndarray) -> np.ndarray:
        """Two of an episode's extra columns are laid out as its actions are."""
        convert = self.action_parts[0]
        if name not in ACTION_COLUMNS or _unchanged(self.action_parts, self.source.actions):
            return values
        if convert.source.path:
            raise SchemaMismatch(f"The column '{name}' cannot follow a Dict action's new order.")
        if name == "intended_actions":
            return convert(values)
        order = _option_order(self.action_parts, f"the column '{name}'")
        return values[:, order]

    def unknown_categories(self) -> dict[str, list[str]]:
        """By column, the source's categories that the target lacks. Converting one is refused."""
        return {
            _label(c.target): [(c.source.categories or ())[i] for i in np.flatnonzero(c.codes < 0)]
            for c in (*self.observation_parts, *self.action_parts)
            if c.codes is not None and (c.codes < 0).any()
        }

    def known_rows(self, observations: Tree) -> np.ndarray:  # [B] bool
        """Those that hold no unknown category."""
        known = np.ones(tree_length(observations), bool)
        for c in self.observation_parts:
            if c.codes is not None:
                known &= c.codes[np.asarray(leaf_at(observations, c.source.path), np.int64)] >= 0
        return known


def align(source: Schema, target: Schema, owners: tuple[str, str]) -> Alignment:
    """`owners` name the two in a refusal, as in ("the dataset 'new'", "the model").

    Parts, elements and categories match by name where both have names, and otherwise by position.
    The source may observe more than the target, but the actions must be the same. Bounds are not
    compared.
    """
    one, other = owners
    if source.rate and target.rate and abs(source.rate / target.rate - 1) > RATE_TOLERANCE:
        rates = f"{one} runs at {source.rate:g} Hz, and {other} at {target.rate:g} Hz"
        raise _mismatch(f"{rates}. Record or resample the data at one rate")
    if source.robot and target.robot and name_key(source.robot) != name_key(target.robot):
        raise _mismatch(f"{one} is of the robot '{source.robot}', and {other} of '{target.robot}'")
    actions = tuple(
        _conversion(*pair, owners) for pair in _pairs(source.actions, target.actions, owners)
    )
    for pair in _pairs(target.actions, source.actions, (other, one)):
        _conversion(*pair, (other, one))
    observations = tuple(
        _mask_conversion(ours, theirs, actions, owners)
        if ours.kind == theirs.kind == "mask"
        else _conversion(ours, theirs, owners)
        for ours, theirs in _pairs(source.observations, target.observations, owners)
    )
    return Alignment(source, target, observations, actions)


def merge_schemas(schemas: Mapping[str, Schema]) -> Schema:
    """The schema that all of these align to with nothing dropped. The keys name them in a refusal.

    It has the first one's layout, with every category and the widest bounds.
    """
    (first_owner, first), *_ = schemas.items()
    for (one, ours), (other, theirs) in permutations(schemas.items(), 2):
        align(ours, theirs, (one, other))  # every pair, as the first may have no names
    aligned = {owner: align(s, first, (owner, first_owner)) for owner, s in schemas.items()}
    actions = tuple(
        _merged({owner: a.action_parts[i].source for owner, a in aligned.items()})
        for i in range(len(first.actions))
    )
    observations = tuple(
        _merged({owner: a.observation_parts[i].source for owner, a in aligned.items()})
        for i in range(len(first.observations))
    )
    return Schema(
        observations,
        actions,
        next((schema.rate for schema in schemas.values() if schema.rate), None),
        next((schema.robot for schema in schemas.values() if schema.robot), None),
    )


def _pairs(
    sources: Sequence[Part], targets: Sequence[Part], owners: tuple[str, str]
) -> Iterator[tuple[Part, Part]]:
    """Each target, after the source's part that holds it."""
    for target in targets:
        if (source := next(_candidates(target, sources, len(targets)), None)) is None:
            has = _listed([_label(part) for part in sources])
            raise _mismatch(f"{owners[1]} has '{_label(target)}', but {owners[0]} has only: {has}")
        yield source, target


def _candidates(target: Part, sources: Sequence[Part], targets: int) -> Iterator[Part]:
    """The source's parts that may be the target's, the likeliest first."""
    wanted = set(map(name_key, target.names or ()))
    yield from (part for part in sources if name_key(part.name) == name_key(target.name))
    yield from (part for part in sources if target.path and part.path == target.path)
    # A table's numbers are the whole observation, or a part beside its categories.
    alone = (part for part in sources if not (part.path and target.path))
    yield from (part for part in alone if wanted & set(map(name_key, part.names or ())))
    if len(sources) == targets == 1 and not (sources[0].path or target.path):
        names = {sources[0].name, target.name}
        yield from sources if names & {"observation", "action"} else ()


def _conversion(source: Part, target: Part, owners: tuple[str, str]) -> Conversion:
    one, other = owners

    def differ(ours: object, theirs: object) -> SchemaMismatch:
        return _mismatch(f"'{_label(target)}' is {ours} in {one}, and {theirs} in {other}")

    if SAME_KIND.get(source.kind, source.kind) != SAME_KIND.get(target.kind, target.kind):
        raise differ(source.kind, target.kind)
    if source.unit and target.unit and source.unit != target.unit:
        raise differ(f"in {source.unit}", f"in {target.unit}")
    elements = None
    if source.names and target.names:
        elements = _positions(target.names, source.names)
        if elements is not None and (elements < 0).any():
            missing = _listed([target.names[i] for i in np.flatnonzero(elements < 0)])
            raise _mismatch(f"{other} has {missing}, but {one} has only: {_listed(source.names)}")
    if elements is None and source.shape != target.shape:
        raise differ(f"of shape {source.shape}", target.shape)
    if source.categories and target.categories:
        return Conversion(source, target, codes=_positions(source.categories, target.categories))
    if (source.categories or target.categories) and source.space != target.space:
        raise differ(*(_listed(part.categories) or part.space for part in (source, target)))
    return Conversion(source, target, elements)


def _mask_conversion(
    source: Part, target: Part, actions: Sequence[Conversion], owners: tuple[str, str]
) -> Conversion:
    masks = f"the action masks of {owners[0]} and {owners[1]}"
    if source.shape != target.shape:
        raise _mismatch(f"{masks} have {source.shape[0]} and {target.shape[0]} flags")
    return Conversion(source, target, _option_order(actions, masks))


def _option_order(actions: Sequence[Conversion], what: str) -> np.ndarray | None:
    """Masks and logits have an element for each discrete action, so they follow its new code."""
    if _unchanged(actions, [convert.source for convert in actions]):
        return None
    codes, count = actions[0].codes, len(actions[0].target.categories or ())
    if len(actions) > 1 or codes is None or sorted(codes) != list(range(count)):
        raise _mismatch(f"{what} cannot be aligned, as the actions differ")
    return np.argsort(codes)


def _positions(wanted: Sequence[str], among: Sequence[str]) -> np.ndarray | None:
    """Of each wanted name, or -1 where it is missing. None if the two are the same."""
    exact = {name: i for i, name in enumerate(among)}
    # Letter case counts only where it tells two names apart, as `T` and `t`.
    counts = Counter(name_key(name) for names in (wanted, among) for name in names)
    loose = {name_key(name): i for name, i in exact.items() if counts[name_key(name)] <= 2}
    found = [exact.get(name, loose.get(name_key(name), -1)) for name in wanted]
    return None if found == list(range(len(among))) else np.array(found)


def _merged(parts: Mapping[str, Part]) -> Part:
    first, *_ = every = list(parts.values())
    if first.kind in ("mask", "text"):  # a mask follows the actions, and text has no bounds
        return first
    merged = replace(
        first,
        name=next((p.name for p in every if p.name not in ("observation", "action")), first.name),
        kind=next((part.kind for part in every if part.kind != "numbers"), first.kind),
        names=_agreed(parts, "names"),
        unit=next((part.unit for part in every if part.unit), None),
    )
    if categories := _agreed(parts, "categories"):
        union = list(categories)
        for texts in filter(None, (part.categories for part in every)):
            if (found := _positions(texts, union)) is not None:
                union += [text for text, at in zip(texts, found, strict=True) if at < 0]
        if len(union) > len(categories):
            categories = tuple(sorted(union))
        return replace(merged, space=Discrete(len(categories)), categories=categories)
    if all(p.space == first.space and p.names == first.names for p in every):
        return merged
    limits = [
        _conversion(replace(part, path=()), merged, ("", ""))(_limits(part.space)) for part in every
    ]
    if all(np.array_equal(each, limits[0]) for each in limits) and not isinstance(first.space, Box):
        return merged
    low, high = np.min(limits, (0, 1)), np.max(limits, (0, 1))
    if isinstance(first.space, Discrete):
        return replace(merged, space=Discrete(int(high - low) + 1, start=int(low)))
    dtype = np.result_type(*(part.dtype for part in every)).type
    if isinstance(first.space, Box):
        return replace(merged, space=Box(low.astype(dtype), high.astype(dtype), dtype=dtype))
    raise _mismatch(f"'{_label(first)}' has different spaces in {' and '.join(parts)}")


def _limits(space: Leaf) -> np.ndarray:  # [2, ...]
    """In a Box's own type, as float64 cannot hold every int64."""
    return np.stack((space.low, space.high) if isinstance(space, Box) else bounds(space))


def _agreed(parts: Mapping[str, Part], field: str) -> tuple[str, ...] | None:
    """The first one's names. A part with none goes by position, which needs the rest to agree."""
    named = {owner: texts for owner, part in parts.items() if (texts := getattr(part, field))}
    first = next(iter(named), "")
    for unnamed in (owner for owner in parts if owner not in named):
        for owner, texts in named.items():
            if _positions(texts, named[first]) is not None:
                raise _mismatch(
                    f"{first} has the order {_listed(named[first])}, and {owner} has "
                    f"{_listed(texts)}. As {unnamed} has no names, it could be in either"
                )
    return named.get(first)


def _unchanged(conversions: Sequence[Conversion], sources: Sequence[Part]) -> bool:
    return len(conversions) == len(sources) and all(
        c.source.path == c.target.path and c.elements is None and c.codes is None
        for c in conversions
    )


def _label(part: Part) -> str:
    """A table's lone column goes by its own name."""
    return part.names[0] if part.names and math.prod(part.shape) == 1 else part.name


def _listed(texts: Sequence[str] | None) -> str:
    texts = texts or ()
    return ", ".join(texts if len(texts) <= 20 else [*texts[:20], "…"])


def _mismatch(difference: str) -> SchemaMismatch:
    return SchemaMismatch(f"{difference[:1].upper()}{difference[1:]}.")
