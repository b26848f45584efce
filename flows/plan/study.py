"""What `tune` was asked for, checked before any trial runs."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

from ...rl_core.base.errors import InputError, suggest
from ...rl_core.experts.load_config import LoadConfig
from ..settings.experiment import Experiment, load_experiment
from .no_effect import check_settings
from .preflight import check_experiment
from .search import Param

MAX_TRIALS = 10_000
VALIDATION_EPISODES = 20  # for a student that would play none
# These change what a validation score means, so the search would pick the easiest test.
JUDGING = re.compile(
    r"env_kwargs|validation(\.(episodes|confirm_episodes|max_episode_steps|env_kwargs)|$)"
)


@dataclass(frozen=True)
class Study:
    source: str
    params: tuple[Param, ...]
    policy: str  # whose validation score or estimate is sought
    overrides: tuple[str, ...]  # of every trial
    base: Experiment  # with those overrides

    def settings(self, values: Mapping[str, str]) -> list[str]:
        return [f"{key}={value}" for key, value in values.items()]

    def experiment(self, values: Mapping[str, str]) -> Experiment:
        overrides = [*self.overrides, *self.settings(values)]
        return load_experiment(self.source, overrides, self.base.seeds, self.base.workspace.root)

    @property
    def judged_stage(self) -> str:
        return self.policy if self.base.env else f"estimate:{self.policy}"

    @property
    def tuned_stages(self) -> list[str]:
        """Those that differ between trials."""
        sections = {param.key.split(".")[0] for param in self.params}
        first = 0 if "expert" in sections else 1 if "demos" in sections else 2
        return ["expert", "demos", self.policy, self.judged_stage][first:]


def load_study(
    source: str,
    params: Sequence[str],
    policy: str | None,
    overrides: Sequence[str],
    seeds: Sequence[int | str] | None,
    workspace: str | None,
) -> Study:
    parsed = tuple(map(Param.parse, params))
    keys = [param.key for param in parsed]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"--param {twice[0]} is given twice.")
    base = load_experiment(source, overrides, seeds, workspace)
    if base.env is None and not base.estimate.enabled:
        raise InputError(
            "With no [env], `tune` judges trials by their estimates, and estimate.enabled is false."
        )
    policy = _policy_to_judge(base, keys, policy)
    for key in keys:
        _check_key(key, base, policy)
    if policy != "expert" and base.env:
        validation = base.students[policy].validation
        if not validation.episodes and validation.stop_return is None:
            overrides = [*overrides, f"students.{policy}.validation.episodes={VALIDATION_EPISODES}"]
            base = load_experiment(source, overrides, seeds, workspace)
    study = Study(source, parsed, policy, tuple(overrides), base)
    variants = partial(_variants, study)
    check_experiment(base.among(variants))
    for param in parsed:
        for value in param.values:
            try:
                check_settings(study.experiment({param.key: value}).among(variants))
            except InputError as error:
                raise InputError(f"With {param.key}={value}: {error}") from None
        _check_fractions(study, param)
    return study


def _variants(study: Study) -> Iterator[Experiment]:
    """Each two of the listed values and ranges' ends, as one setting may switch another on."""
    choices = [{param.key: value} for param in study.params for value in param.values]
    for one, other in combinations_with_replacement(choices, 2):
        if one is other or one.keys() != other.keys():
            with contextlib.suppress(InputError):
                yield study.experiment(one | other)


def _check_fractions(study: Study, param: Param) -> None:
    """Whole ends pass for a setting that is a count, though nothing between them would."""
    if param.kind in ("log", "uniform"):
        low, high = map(float, param.values)
        try:
            study.experiment({param.key: str(low + min(high - low, 1) / 2)})
        except InputError:
            kind = "logint" if param.kind == "log" else "int"
            raise InputError(
                f"--param {param.key}: this takes whole numbers. Use {kind}:LOW:HIGH."
            ) from None


def _policy_to_judge(experiment: Experiment, keys: Sequence[str], asked: str | None) -> str:
    trains_expert = experiment.expert and not isinstance(experiment.expert, LoadConfig)
    known = [*experiment.students, *["expert"] * bool(trains_expert)]
    named = {key.split(".")[1] for key in keys if key.startswith("students.")}
    if all(key.startswith("expert.") for key in keys):
        named = {"expert"}
    candidates = [asked] if asked else sorted(named) or list(experiment.students)
    if len(candidates) != 1:
        raise InputError(
            f"A study judges one policy. Name it with --policy: {', '.join(candidates or known)}."
        )
    if candidates[0] not in known:
        hint = suggest(candidates[0], known)
        raise InputError(f"This experiment trains no policy '{candidates[0]}'. {hint}".strip())
    return candidates[0]


def _check_key(key: str, experiment: Experiment, policy: str) -> None:
    own = "expert." if policy == "expert" else f"students.{policy}."
    setting = key.removeprefix(own)
    if not key.startswith((own,) if policy == "expert" else (own, "expert.", "demos.")):
        why = f"is not among the settings that train {policy}"
    elif key.startswith(own) and JUDGING.match(setting):
        why = "changes how a trial is judged, so scores could not be compared"
    elif key.startswith("demos.") and experiment.env is None:
        why = "changes the logs that a trial is judged by, so estimates could not be compared"
    elif policy != "expert" and setting in experiment.students[policy].acting:
        why = "matters only when the policy is evaluated. Use `sweep`"
    else:
        return
    raise InputError(f"--param {key}: this {why}.")
