"""Follow a part's names and kind through slicing, joining and stacking.

Whatever is done to a source's rows is also done to one row of labels, each of which says where its
element came from. So no operation needs a second version for the schema.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Discrete

from ....rl_core.base.schema import Part, Schema
from ....rl_core.base.space_guess import guess_observation_space
from ....rl_core.base.spaces import Tree, TreePath

MAX_UNNAMED = 4096  # the elements of a larger part with no names, such as an image, share a label


@dataclass(frozen=True, eq=False)
class Label:
    part: Part
    index: int = 0

    @property
    def key(self) -> str:
        return self.part.name or ".".join(map(str, self.part.path))

    @property
    def name(self) -> str:
        return self.part.names[self.index] if self.part.names else f"{self.key}[{self.index}]"


def labels_of(part: Part, shape: tuple[int, ...]) -> np.ndarray:  # [1, *shape] of Label
    size = math.prod(shape)
    if size != math.prod(part.shape):
        part = replace(part, names=None)
    if part.names or size <= MAX_UNNAMED:
        return np.array([Label(part, index) for index in range(size)]).reshape(1, *shape)
    return np.broadcast_to(np.array(Label(part)), (1, *shape))


def labelled(tree: Tree, parts: Sequence[Part], path: TreePath = ()) -> Tree:
    """A row of labels for each array. One that `parts` lacks is what its type and shape imply."""
    if isinstance(tree, dict):
        return {key: labelled(inner, parts, (*path, key)) for key, inner in tree.items()}
    if isinstance(tree, tuple):
        return tuple(labelled(inner, parts, (*path, i)) for i, inner in enumerate(tree))
    part = next((part for part in parts if part.path == path), None)
    if part is None:
        space = guess_observation_space(tree)
        (implied,) = Schema.of(space, Discrete(1)).observations
        part = replace(implied, path=path, name="")
    return labels_of(part, tree.shape[1:])


def described(part: Part, labels: np.ndarray) -> Part:
    """A part in the place and the space of `part`, which means what its elements' labels say."""
    origin, *others = {id(label.part): label.part for label in set(labels.flat)}.values()
    if origin.name and origin.path == part.path and not others:
        part = replace(part, name=origin.name)
    if isinstance(part.space, Discrete) and origin.categories and not part.space.start:
        categories = origin.categories
        if not part.categories:  # they go by position, and an env may have more than a file showed
            unnamed = (f"#{code}" for code in range(len(categories), int(part.space.n)))
            categories = (*categories, *unnamed)[: int(part.space.n)]
        space = part.space if len(categories) == part.space.n else Discrete(len(categories))
        return replace(part, space=space, names=origin.names, categories=categories)
    named = any(each.names or each.categories for each in (origin, *others))
    part = replace(part, names=_names(list(labels.flat)) if named else None, categories=None)
    if any((each.kind, each.unit) != (origin.kind, origin.unit) for each in others):
        return part
    unchanged = type(origin.space) is type(part.space) and origin.space == part.space
    kept = unchanged or (origin.kind in ("angles", "depth") and part.kind != "category")
    return replace(part, kind=origin.kind if kept else part.kind, unit=origin.unit)


def _names(labels: list[Label]) -> tuple[str, ...] | None:
    """Stacked `x` are `x[t-1]` and `x`. If joined features share a name, each gains its key."""
    later, names = Counter(labels), []
    for label in labels:
        later[label] -= 1
        age = f"[t-{later[label]}]" if later[label] else ""
        # A code among numbers must meet only codes of the same categories.
        codes = f" ({' | '.join(label.part.categories)})" if label.part.categories else ""
        names.append(label.name + age + codes)
    if len(set(names)) < len(names):
        names = [f"{label.key}.{name}" for label, name in zip(labels, names, strict=True)]
    return tuple(names) if len(set(names)) == len(names) else None
