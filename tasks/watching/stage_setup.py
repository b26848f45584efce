"""Start recording what a stage reads in this process."""

import contextlib
import os
import sys
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import gymnasium

from ...artifacts.policies.bundles import env_references
from ...artifacts.store.reads import Kind, Read
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DemoflowError
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs import groups
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.rollouts import roll_out
from ...rl_core.usercode.references import unload_user_code
from ...rl_core.usercode.sources import find_sources
from ..stage import LIBRARIES, Stage
from .call_stack import owner_of
from .hooks import hooks
from .native_reads import named_files, native_readers, parts_of_model
from .watcher import WatchedStage, Watcher

TRIAL_STEPS = 1000


def watch_stage(stage: Stage, workspace: Workspace, folder: Path) -> None:
    env, base = stage.settings.get("env"), Path(stage.base)
    idle = [] if stage.steps_env else env_references(env)
    sources = find_sources([r for r in stage.references if r not in idle], base, ours=False)
    # A reference with nothing after its colon only puts a library's version in the key.
    packages = find_sources([r for r in stage.references if r[-1] != ":"], base, ours=False)
    named = named_files(sources, stage.base)
    models = (os.path.join(stage.base, name) for name in (*stage.files, *named))
    named += [os.path.relpath(part, stage.base) for m in models for part in parts_of_model(m)]
    assumed: list[tuple[Kind, str]] = [("folder", name) for name in (*stage.files, *stage.folders)]
    assumed.extend(("probe", name) for name in named)
    watcher = _begin(
        WatchedStage(
            partial=str(folder),
            base=stage.base,
            workspace=str(workspace.root),
            env=env["id"] if env else "",
            steps_env=stage.steps_env,
            packages=tuple(packages.named - set(LIBRARIES)),
            libraries=tuple(stage.libraries),
            assumed=tuple(assumed),
            listed=stage.files,
            roots=tuple({str(module.root) for module in sources.modules}),
            declared=stage.declared,
            run=stage.run,
        )
    )
    native = native_readers(sources)
    if native and not (stage.files or stage.folders):
        what = f"Your code imports {native[0]}, and env.files and expert.files list nothing"
        watcher.log.add("read", read := Read("unseen", what, stage.run))
        function = stage.settings.get("expert", {}).get("source")
        if function and native_readers(find_sources([function], base, ours=False)):
            watcher.log.add("by_expert", read)
    if env and not stage.steps_env and (idle or stage.folders):
        _try_env(EnvConfig.model_validate(env | stage.details["env"] | {"subprocesses": 0}))


def _try_env(env: EnvConfig) -> None:
    """A model holds its env. So a stage with no rollouts must still see what that reads, and
    which of the folders in its arguments it only writes in."""
    # The stages that run it report its errors.
    with contextlib.suppress(DemoflowError), warnings_to(Monitor()), EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        for _ in islice(roll_out(pool, policy, [0]), TRIAL_STEPS):
            pass


def _begin(stage: WatchedStage) -> Watcher:
    """In this process, and in those that it starts for its envs."""
    _unload_user_envs()
    groups.initializers = [partial(_begin, stage)]
    return hooks.begin(stage)


def _unload_user_envs() -> None:
    """Its modules run again for each stage, so that each is seen to read what they read."""
    for name, spec in list(gymnasium.registry.items()):
        home = sys.modules.get(getattr(spec.entry_point, "__module__", ""))
        if owner_of(getattr(home, "__file__", None) or "<none>") == "user":
            del gymnasium.registry[name]
    warnings.filterwarnings("ignore", ".*Overriding environment")
    unload_user_code()
