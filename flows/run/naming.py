"""Names that tell runs apart by their seeds and overrides."""

from collections.abc import Mapping, Sequence

from ...rl_core.base.redaction import redact
from ..settings.outline import Outline, reaches
from ..settings.overrides import is_within, key_of

MAX_SEEDS, MAX_OVERRIDE = 6, 48  # that are spelt out
NO_RESULT = ("name", "seeds", "jobs", "checkpoint_seconds", "schedule", "promotion")


def run_name(name: str, seeds: Sequence[int | str], overrides: Sequence[str]) -> str:
    """Such as `cartpole (seeds 0,1; bc.lr=3e-4)`."""
    changes = [f"{key.removeprefix('students.')}={value}" for key, value in _changes(overrides)]
    label = _label(seeds, changes)
    return f"{name} ({label})" if label else name


def label_of(
    name: str, seed: int | None, outline: Mapping[str, Outline], overrides: Sequence[str]
) -> str:
    """Such as `seed 0; lr=3e-4`, with only the overrides that reach this stage."""
    changes = []
    own = f"students.{outline[name].inputs.get('policy', name)}."
    tables = {"students", *(stage.table for stage in outline.values())}
    for key, value in _changes(overrides):
        is_shared = not any(is_within(key, table) for table in tables)  # as the env's are
        if is_shared or reaches(key, name, outline):
            changes.append(f"{key.removeprefix(own)}={value}")
    return _label([] if seed is None else [seed], changes)


def _changes(overrides: Sequence[str]) -> list[tuple[str, str]]:
    parts = (override.partition("=") for override in overrides)
    values = {key_of(key): " ".join(redact(value).split()) for key, _, value in parts}
    return [
        (key, value if len(value) <= MAX_OVERRIDE else f"…{value[1 - MAX_OVERRIDE :]}")
        for key, value in values.items()
        if key.partition(".")[0] not in NO_RESULT
    ]


def _label(seeds: Sequence[int | str], changes: Sequence[str]) -> str:
    listed = [*seeds[:2], "…", seeds[-1]] if len(seeds) > MAX_SEEDS else seeds
    noun = "seeds" if len(seeds) > 1 else "seed"
    which = f"{noun} {','.join(map(str, listed))}" if seeds else ""
    return "; ".join(filter(None, [which, ", ".join(changes)]))
