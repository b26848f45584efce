"""Names that tell runs apart by their seeds and overrides."""

from collections.abc import Sequence

from ...rl_core.base.redaction import redact
from ..settings.experiment import Experiment
from ..settings.outline import may_change
from ..settings.overrides import key_of

NO_RESULT = ("name", "seeds", "jobs", "checkpoint_seconds", "schedule", "promotion")


def run_name(name: str, seeds: Sequence[int | str], overrides: Sequence[str]) -> str:
    """Such as `cartpole (seeds 0,1; bc.lr=3e-4)`."""
    changes = [f"{key.removeprefix('students.')}={value}" for key, value in _changes(overrides)]
    label = _label(seeds, changes)
    return f"{name} ({label[:200]})" if label else name


def label_of(name: str, seed: int | None, experiment: Experiment) -> str:
    """Such as `seed 0; lr=3e-4`, with only the overrides that reach this stage."""
    outline = experiment.outline
    own = f"students.{outline[name].inputs.get('policy', name)}."
    changes = [
        f"{key.removeprefix(own)}={value}"
        for key, value in _changes(experiment.origin.overrides)
        if may_change(key, name, outline)
    ]
    return _label([] if seed is None else [seed], changes)


def _changes(overrides: Sequence[str]) -> list[tuple[str, str]]:
    parts = (override.partition("=") for override in overrides)
    values = {key_of(key): " ".join(redact(value).split()) for key, _, value in parts}
    return [(k, value) for k, value in values.items() if k.partition(".")[0] not in NO_RESULT]


def _label(seeds: Sequence[int | str], changes: Sequence[str]) -> str:
    noun = "seeds" if len(seeds) > 1 else "seed"
    which = f"{noun} {','.join(map(str, seeds))}" if seeds else ""
    return "; ".join(filter(None, [which, ", ".join(changes)]))
