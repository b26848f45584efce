"""Follow a part's names and kind through slicing, joining and stacking.

Whatever is done to a source's rows is also done to one row of labels, each of which says where its
element came from. So no operation needs a second version for the schema.
"""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Discrete

from ....rl_core.base.schema import Part, name_key


@dataclass(frozen=True, eq=False)
class Label:
    part: Part
    name: str | None


def labels_of(part: Part) -> np.ndarray:  # [1, *shape] of Label
    if part.names:
        return np.array([Label(part, name) for name in part.names]).reshape(1, *part.shape)
    return np.broadcast_to(np.array(Label(part, None)), (1, *part.shape))


def described(part: Part, labels: np.ndarray) -> Part:
    """`part`, with all that its elements' labels agree on."""
    distinct: list[Label] = list(dict.fromkeys(labels.flat))
    origins = [label.part for label in distinct]
    if len(distinct) == labels.size:  # else some have no name, or were repeated by stacking
        part = replace(part, names=_names(distinct))
    if isinstance(part.space, Discrete):
        categories = origins[0].categories
        if categories and not part.space.start:
            # An env may have more of them than the source showed.
            unnamed = (f"#{code}" for code in range(len(categories), int(part.space.n)))
            return replace(part, categories=(*categories, *unnamed)[: int(part.space.n)])
    elif len({(origin.kind, origin.unit) for origin in origins}) == 1:
        kind = origins[0].kind if origins[0].kind in ("angles", "depth") else part.kind
        return replace(part, kind=kind, unit=origins[0].unit)
    return part


def _names(labels: list[Label]) -> tuple[str, ...] | None:
    """Where joined features repeat a name, as positions and velocities do, it gains their key."""
    if not all(label.name for label in labels):
        return None
    plain = tuple(str(label.name) for label in labels)
    qualified = tuple(f"{label.part.name}.{label.name}" for label in labels)
    for names in (plain, qualified):
        if len(set(map(name_key, names))) == len(names):
            return names
    return None
