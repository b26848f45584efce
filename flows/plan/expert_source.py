"""What identifies an expert that the user brings: its content, and never its name."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...artifacts.interop.models import is_foreign_model, model_files
from ...artifacts.interop.remote.sources import local_path, policies_in
from ...artifacts.interop.remote.urls import is_url
from ...artifacts.loading import policy_folder
from ...artifacts.policies.bundles import policy_references, references_to_trust, require_trust
from ...artifacts.policies.description import Description, read_description
from ...rl_core.algorithms import POLICIES
from ...rl_core.base.errors import InputError
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.usercode.sources import find_sources, is_reference
from ..settings.experiment import Experiment


@dataclass(frozen=True)
class ExpertSource:
    place: str  # a path on this machine, a `models:/` URI, or a reference to a function
    settings: dict[str, Any] = field(default_factory=dict)
    code: tuple[str, ...] = ()  # what takes it in
    policy: tuple[str, ...] = ()  # what plays it
    files: tuple[str, ...] = ()
    acting: dict[str, Any] = field(default_factory=dict)  # which its digest leaves out


def is_function(config: LoadConfig, experiment: Experiment) -> bool:
    file = experiment.base / Path(config.source.partition("#")[0]).expanduser()
    return is_reference(config.source) and not (is_url(config.source) or file.exists())


def expert_source(config: LoadConfig, experiment: Experiment) -> ExpertSource:
    source, home = config.source, experiment.workspace
    if is_function(config, experiment):
        settings = {"source": source} | ({"files": list(config.files)} if config.files else {})
        return ExpertSource(source, settings, (source,), (POLICIES["function"],), config.files)
    try:
        path = local_path(source, experiment.base, home, policies_in)
        place = source if source.startswith("models:/") else str(path)
        if is_foreign_model(path):
            files = tuple(map(str, model_files(path)))
            return ExpertSource(place, policy=(POLICIES["imported-mlp"],), files=files)
        if path.suffix == ".py":
            raise InputError(f"name a function in a file of your own, as in {path.name}:act.")
        with policy_folder(place, home) as folder:
            description = read_description(folder)
            require_trust(references_to_trust(description), folder, home, config.trust)
            policy = _ours_in(description, folder)
        acting = {
            k: v for k, v in description["acting"].items() if v is not None and v is not False
        }
        model = {"digest": description["digest"], "acting": acting}
        return ExpertSource(place, {"model": model}, policy=policy, acting=acting)
    except InputError as error:
        message = str(error).replace("pass trust=True or --trust", "set expert.trust = true")
        raise InputError(f"expert.source: {message}") from error


def _ours_in(description: Description, folder: Path) -> tuple[str, ...]:
    """References to what a stored policy runs but does not bundle: our code, and libraries."""
    kind = [POLICIES[description["kind"]]] if description["kind"] in POLICIES else []
    return (*kind, *find_sources(policy_references(description), folder / "code").outside())
