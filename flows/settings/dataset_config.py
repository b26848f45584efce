"""The `[demos]` and `[datasets.NAME]` tables: a dataset is recorded, imported or curated."""

from pydantic import ConfigDict, Field, model_validator

from ...artifacts.curation.edits_config import Edits
from ...artifacts.interop.import_options import ImportOptions
from ...rl_core.base.config import Texts
from ...rl_core.rollout.demos_config import DemosConfig

EDITS = tuple(name for name in Edits.model_fields if name not in DemosConfig.model_fields)


class Demos(Edits, DemosConfig):
    model_config = ConfigDict(serialize_by_alias=True)

    successful: bool = False
    """Keep only the episodes that succeed. Only those count towards `steps` or `episodes`."""
    policy: str = "expert"
    """Record from this student, in place of the expert."""
    where_from: str | None = None
    """How to get `source`, which is said to whoever runs the experiment without it."""
    options: ImportOptions = ImportOptions()
    from_: Texts = Field(default=(), alias="from")
    """Curate this dataset, or this list of them, as `data edit` does. The keys from `drop` to
    `skip_missing` say how."""

    @property
    def is_recorded(self) -> bool:
        return not (self.source or self.from_)

    @property
    def needs_snapshots(self) -> bool:
        """Whether it is made from the expert's training, and not only from its final weights."""
        return self.replay or any(level.checkpoint < 1 for level in self.mix)

    @model_validator(mode="after")
    def _has_one_origin(self) -> "Demos":
        if self.source and self.from_:
            raise ValueError(
                "give `source` to import files, or `from` to curate other datasets, and not both"
            )
        if len(set(self.from_)) < len(self.from_):
            raise ValueError("`from` should name each dataset once")
        return self
