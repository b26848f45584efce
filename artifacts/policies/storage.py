"""Save a policy to a folder, and build it again from one."""

import hashlib
import inspect
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from ...rl_core.algorithms import POLICIES
from ...rl_core.base.errors import InputError
from ...rl_core.base.language import language_of, with_language
from ...rl_core.base.spaces import space_from_json, space_to_json
from ...rl_core.envs.config import EnvConfig
from ...rl_core.nets.memory import has_memory
from ...rl_core.rollout.tasks import Task
from ...rl_core.usercode.references import is_user_file, load_reference, starting_from, user_line
from ...rl_core.usercode.sources import find_sources, is_reference, locate
from ..store.files import hash_file, hash_json, list_files
from ..store.workspace import Workspace
from .bundles import (
    CODE_SETTINGS,
    Bundle,
    envs_references,
    mark_trusted,
    policy_references,
    references_to_trust,
)
from .description import Architecture, Description, read_description, schema_in, write_description
from .instructions import read_language, write_language


def save_policy(
    policy: Any,
    folder: Path,
    env: EnvConfig | None,
    workspace: Workspace | None = None,
    files: Sequence[str] = (),
    *,
    base: Path | None = None,
    depends: Sequence[str] = (),
    written: Sequence[str] = (),
    scripts: Sequence[str] = (),
    acting: Mapping[str, Any] | None = None,
    tasks: Sequence[Task] = (),
) -> str:
    """Returns the policy's digest. `demoflow evaluate` runs it in `env`, or else in its `tasks`.

    The user's code that either needs is bundled, with the data `files`. `workspace` will trust it.
    References start from `base`, or the current folder. Whatever `folder` held is replaced.
    `depends` go into the digest. `written` are folders that the env writes in, and are not bundled.
    `scripts` are Python files that the user's code runs by their paths.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    state = policy.state_dict() if hasattr(policy, "state_dict") else {}
    weights = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    (folder / "weights.safetensors").write_bytes(save(weights))
    bundle = Bundle(folder, base=base)
    bundle.add_files(files)
    inherited = bundle.add_data_of(getattr(policy, "code_folder", None))
    data = {name: hash_file(file) for name, file in (inherited | bundle.origins).items()}
    settings = json.loads(json.dumps(policy.settings))
    for name in CODE_SETTINGS:
        if isinstance(settings.get(name), str):
            settings[name] = bundle.add(settings[name])
    architecture: Architecture = {
        "kind": bundle.add(_kind_of(type(policy), bundle.base)),
        "settings": settings,
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
    }
    code = find_sources(policy_references(architecture), bundle.folder, ours=False).hashes()
    digest = hashlib.sha256(hash_json([architecture, code, data, *depends]).encode())
    schema = getattr(policy, "schema", None)
    meaning = schema.to_json() if schema and not schema.is_implied else None
    if meaning:
        digest.update(hash_json(meaning).encode())
    if language := write_language(language_of(policy.observation_space), folder):
        digest.update(hash_json(language).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode() + tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    stored_env = bundle.add_env(env, written) if env else None
    stored_tasks = bundle.add_tasks(tasks, written)
    bundle.add_files(scripts if bundle.roots else ())
    bundle.place_beside_modules()
    description = Description(
        **architecture,
        digest=digest.hexdigest(),
        env=stored_env,
        acting=dict(acting or {}),
        episode=episode_keys(policy),
        files=list_files(folder),
    )
    if meaning:
        description["schema"] = meaning
    if language:
        description["language"] = language
    if stored_tasks:
        description["tasks"] = stored_tasks
    write_description(folder, description)
    if workspace and (references_to_trust(description) or envs_references(description)):
        mark_trusted(description, workspace, bundle.origins.values())
    return digest.hexdigest()


def read_policy(folder: Path, device: str = "cpu", **acting: Any) -> Any:
    """Runs any code that it bundles. Acting settings that are None keep their stored values."""
    description, code = read_description(folder), (folder / "code").resolve()
    kind: str = description["kind"]
    if kind not in POLICIES and not is_reference(kind):
        raise InputError(
            f"{folder} holds a policy of kind '{kind}', which this demoflow does not know. "
            "Upgrade demoflow."
        )
    # Building it draws weights, which are then replaced.
    with starting_from(code), torch.random.fork_rng(devices=[]):
        build = load_reference(POLICIES.get(kind, kind))
        observations = space_from_json(description["observation_space"])
        if "language" in description:
            observations = with_language(
                observations, read_language(description["language"], folder)
            )
        spaces = observations, space_from_json(description["action_space"])
        try:
            policy: Any = build(*spaces, **description["settings"])
            if issubclass(type(policy), torch.nn.Module):
                policy.load_state_dict(load((folder / "weights.safetensors").read_bytes()))
                policy = policy.to(device).eval()
        except (TypeError, RuntimeError) as error:
            if kind in POLICIES:
                raise
            raise InputError(
                f"{kind} cannot be rebuilt from its settings {description['settings']}: "
                f"{' '.join(str(error).split())}{user_line(error)}. It must pass its own arguments "
                "on to NetworkPolicy.__init__."
            ) from error
    policy.schema = schema_in(description)
    if references_to_trust(description):
        policy.code_folder = code  # so that it can be saved again
    return with_acting(with_acting(policy, **description["acting"]), **acting)


def episode_keys(policy: Any) -> list[str]:
    """What a stateless call takes of the episode so far. None of it, if it has no memory."""
    if not has_memory(policy):
        return []
    past = ["actions", "rewards", "target_return"] if policy.reads_actions_and_rewards else []
    return ["observations", *past, *(["noise"] if policy.noise_shape else [])]


def with_acting(policy: Any, **acting: Any) -> Any:
    for name, value in acting.items():
        if value is not None:
            if not hasattr(policy, name):
                raise InputError(f"A {type(policy).__name__} takes no {name}.")
            setattr(policy, name, value)
    return policy


def adopt_policy(source: Path, folder: Path, env: EnvConfig, workspace: Workspace) -> str:
    """Store a trusted policy again, for this env. Returns its digest, which stays the same."""
    description, code = read_description(source), source / "code"
    shutil.rmtree(folder, ignore_errors=True)
    kept = set(description["files"])
    if not references_to_trust(description):  # any code is its former env's
        kept = {name for name in kept if not name.startswith("code/")}
    for name in kept:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    own = find_sources(policy_references(description), code, ours=False).of_user()
    bundle = Bundle(folder, keep=own)
    description["env"] = bundle.add_env(env)
    description.pop("tasks", None)
    bundle.place_beside_modules()
    description["files"] = list_files(folder)
    write_description(folder, description)
    mark_trusted(description, workspace, bundle.origins.values())
    return description["digest"]


def _kind_of(cls: type, base: Path) -> str:
    """Our name for it, or a reference to the user's class."""
    for kind, home in POLICIES.items():
        if f"{cls.__module__}:{cls.__qualname__}" == f"demoflow.rl_core{home}":
            return kind
    if cls.__module__ == "__main__":
        raise InputError(
            f"{cls.__name__} is defined in the script or notebook that is running, so it could not "
            "be built again when it is loaded. Move it to a .py file, and import it from there."
        )
    if "." in cls.__qualname__:
        raise InputError(f"Define {cls.__qualname__} at the top level of its file, to store it.")
    file = inspect.getfile(cls)
    by_name = locate(f"{cls.__module__}:", base)
    by_file = is_user_file(file) and not (by_name and by_name.file == Path(file))
    return f"{file if by_file else cls.__module__}:{cls.__name__}"
