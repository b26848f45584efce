"""What `tune` was asked for, checked before any trial runs."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.parsing import about
from ...rl_core.experts.load_config import LoadConfig
from ..settings.experiment import Experiment, load_experiment
from ..settings.outline import reaches
from ..settings.overrides import key_of
from .graph import Graph, resolve
from .search import Param

VALIDATION_EPISODES = 20  # for a student that would run none
# These change what a validation score means, so the search would pick the easiest test.
SCORING = re.compile(
    r"env_kwargs|validation(\.(episodes|confirm_episodes|max_episode_steps|env_kwargs)|$)"
)


@dataclass(frozen=True)
class Study:
    params: tuple[Param, ...]
    policy: str  # whose validation score or estimate is sought
    graph: Graph  # with the overrides that every trial has

    @property
    def scored_stage(self) -> str:
        return self.policy if self.graph.experiment.has_env else f"estimate:{self.policy}"

    @property
    def tuned_stages(self) -> list[str]:
        """Those that differ between trials."""
        outline = self.graph.experiment.outline
        return [name for name in outline if any(reaches(p.key, name, outline) for p in self.params)]

    def trial(self, values: Mapping[str, str]) -> Graph:
        return resolve(_with(self.graph.experiment, values), variants=self.graph.variants)


def as_overrides(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def load_study(
    params: Sequence[str],
    policy: str | None,
    source: str,
    overrides: Sequence[str],
    seeds: Sequence[int | str] | None,
    workspace: str | None,
) -> Study:
    parsed = tuple(map(Param.parse, params))
    keys = [param.key for param in parsed]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"--param {twice[0]} is given twice.")
    base = load_experiment(source, overrides, seeds, workspace)
    if not base.has_env and not base.estimate.enabled:
        raise InputError(
            "With no [env], `tune` judges trials by their estimates, and estimate.enabled is false."
        )
    policy = _policy_to_score(base, keys, policy)
    for key in keys:
        _check_key(key, base, policy)
    if policy != "expert" and base.has_env:
        validation = base.students[policy].validation
        if not validation.episodes and validation.stop_return is None:
            key = f"students.{policy}.validation.episodes"
            base = _with(base, {key: str(VALIDATION_EPISODES)})
    variants = list(_variants(base, parsed))
    graph = resolve(base, variants=variants)
    for param in parsed:
        for value in param.examples:
            with about(f"With {param.key}={value}"):
                resolve(_with(base, {param.key: value}), variants=variants)
    return Study(parsed, policy, graph)


def _with(base: Experiment, values: Mapping[str, str]) -> Experiment:
    origin = base.origin
    seeds = None if "seeds" in map(key_of, origin.overrides) else base.seeds
    overrides = [*origin.overrides, *as_overrides(values)]
    return load_experiment(origin.source, overrides, seeds, origin.workspace.root)


def _variants(base: Experiment, params: Sequence[Param]) -> Iterator[Experiment]:
    """Each two of the listed values and ranges' ends, as one setting may switch another on."""
    choices = [{param.key: value} for param in params for value in param.values]
    for one, other in combinations_with_replacement(choices, 2):
        if one is other or one.keys() != other.keys():
            with contextlib.suppress(InputError):
                yield _with(base, one | other)


def _policy_to_score(experiment: Experiment, keys: Sequence[str], asked: str | None) -> str:
    known = [name for name, p in experiment.policies.items() if not isinstance(p, LoadConfig)]
    named = {key.split(".")[1] for key in keys if key.startswith("students.")}
    if all(key.startswith("expert.") for key in keys):
        named = {"expert"}
    outline = experiment.outline
    reached = [s for s in experiment.students if any(reaches(key, s, outline) for key in keys)]
    candidates = [asked] if asked else sorted(named) or reached or list(experiment.students)
    if len(candidates) != 1:
        raise InputError(
            f"A study judges one policy. Name it with --policy: {', '.join(candidates or known)}."
        )
    if candidates[0] not in known:
        hint = suggest(candidates[0], known)
        raise InputError(f"This experiment trains no policy '{candidates[0]}'. {hint}".strip())
    return candidates[0]


def _check_key(key: str, experiment: Experiment, policy: str) -> None:
    outline = experiment.outline
    setting = key.removeprefix(f"{outline[policy].table}.")
    fixed_logs = experiment.has_env or experiment.estimate.dataset
    logs = None if experiment.has_env else outline[f"estimate:{policy}"].inputs["demos"]
    if not reaches(key, policy, outline):
        why = f"is not among the settings that train {policy}"
    elif SCORING.match(setting) or (setting == "datasets" and not fixed_logs):
        why = "changes how a trial is judged, so scores could not be compared"
    elif logs and reaches(key, logs, outline):
        why = "changes the logs that a trial is judged by, so estimates could not be compared"
    elif policy != "expert" and setting in experiment.students[policy].acting:
        why = "matters only when the policy is evaluated. Use `sweep`"
    else:
        return
    raise InputError(f"--param {key}: this {why}.")
