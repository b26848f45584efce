"""The datasets that an edit reads, as one: renamed, aligned, and numbered through."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from ...rl_core.base.alignment import align, merge_schemas
from ...rl_core.base.episode import Episode, named_parts
from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import same_choices
from ..datasets.info import recorded_env
from ..datasets.reader import Dataset
from ..datasets.wording import matched_by_position
from ..interop.merging import columns_in_common
from .edits_config import Edits
from .renaming import Renaming, check_names


class Sources:
    """It has what the checks read of a Dataset."""

    def __init__(
        self, datasets: Mapping[str, Dataset], edits: Edits, warn: Callable[[str], None]
    ) -> None:
        self.datasets, every = datasets, list(datasets.values())
        check_names(every, edits)
        self._renamings = {name: Renaming(d.schema, edits) for name, d in datasets.items()}
        schemas = {name: renaming.schema for name, renaming in self._renamings.items()}
        self.schema = merge_schemas({f"the source {name}": s for name, s in schemas.items()})
        self._alignments = {n: align(s, self.schema, (n, "the merge")) for n, s in schemas.items()}
        for one, other in combinations(datasets, 2):
            self._check_pair(one, other)
        firsts = {name: dataset.episode(0, decode=False) for name, dataset in datasets.items()}
        self._shared = columns_in_common(
            [
                (name, first, lambda m, name=name: warn(f"{name}: {m}"))
                for name, first in firsts.items()
            ],
            edits.skip_missing,
            "--skip-missing (skip_missing)",
        )
        self._unnamed = [n for n, s in schemas.items() if named_parts(self.schema) - named_parts(s)]
        if self._unnamed:
            warn(matched_by_position(self._unnamed))

        self.places = [(name, i) for name, dataset in datasets.items() for i in range(len(dataset))]
        self.lengths = np.concatenate([dataset.lengths for dataset in every])
        self.endings = np.concatenate([dataset.endings for dataset in every])
        self.successes = [success for dataset in every for success in dataset.successes]
        self.tasks = [task for dataset in every for task in dataset.tasks]
        self._has_env_layout = not (edits.remove or edits.rename.keys() - set(self.tasks))

    def __len__(self) -> int:
        return len(self.places)

    def episode(self, index: int, decode: bool = True) -> Episode:
        name, own_index = self.places[index]
        episode = self._renamings[name](self.datasets[name].episode(own_index, decode=decode))
        return self._alignments[name].episode(self._shared(episode))

    @cached_property
    def ids(self) -> list[str]:
        """As the sources have them, before any edit."""
        return [self.datasets[name].episode(i, decode=False).id for name, i in self.places]

    def inherited_provenance(self) -> dict[str, Any]:
        """What is still true of the episodes, and other commands look for."""

        def listed(key: str) -> list[list[str]]:
            return [dataset.provenance.get(key, []) for dataset in self.datasets.values()]

        env, *others = map(recorded_env, self.datasets.values())
        inherited = {
            "env": self._has_env_layout and all(other == env for other in others) and env,
            "guessed_spaces": sorted(set().union(*listed("guessed_spaces"))),
            "unnamed_sources": sum(listed("unnamed_sources"), self._unnamed),
        }
        return {key: value for key, value in inherited.items() if value}

    def _check_pair(self, one: str, other: str) -> None:
        """Where no names say that two actions are the same, other bounds mean that they are not."""
        pair = self.datasets[one], self.datasets[other]
        if pair[0].digest == pair[1].digest:
            raise InputError(f"{one} and {other} hold the same episodes. Give one of them.")
        ours, theirs = (self._renamings[name].schema for name in (one, other))
        named = all(part.names or part.categories for part in (*ours.actions, *theirs.actions))
        guessed = any("action" in d.provenance.get("guessed_spaces", ()) for d in pair)
        if not (named or guessed or same_choices(ours.action_space, theirs.action_space)):
            raise InputError(
                f"The actions of {one} are {ours.action_space}, but {other} has "
                f"{theirs.action_space}."
            )
