"""Start recording what a stage reads in this process."""

import contextlib
import sys
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import gymnasium

from ...artifacts.policies.bundles import env_references, stored_envs
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DemoflowError
from ...rl_core.base.monitor import Monitor, warnings_to
from ...rl_core.base.policy import RandomPolicy
from ...rl_core.envs import groups
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.pool import EnvPool
from ...rl_core.rollout.rollouts import roll_out
from ...rl_core.usercode.references import unload_user_code
from ..stage import Stage
from . import hooks
from .call_stack import owner_of
from .watcher import Watcher

TRIAL_STEPS = 1000


def watch_stage(stage: Stage, workspace: Workspace, folder: Path) -> None:
    _begin(stage, workspace, folder)
    unkeyed = stage.details.get("tasks", {}).values() or [stage.details.get("env", {})]
    for env, details in zip(stored_envs(stage.settings), unkeyed, strict=False):
        if not stage.steps_env and (env_references(env) or stage.folders):
            _try_env(EnvConfig.model_validate(env | details | {"subprocesses": 0}))


def _begin(stage: Stage, workspace: Workspace, folder: Path) -> None:
    """In this process, and in those that it starts for its envs."""
    groups.initializers = [partial(_begin, stage, workspace, folder)]
    # The user's modules run again for each stage, so that each is seen to read what they read.
    for name, spec in list(gymnasium.registry.items()):
        home = sys.modules.get(getattr(spec.entry_point, "__module__", ""))
        if owner_of(getattr(home, "__file__", None) or "<none>") == "user":
            del gymnasium.registry[name]
    warnings.filterwarnings("ignore", ".*Overriding environment")
    unload_user_code()
    hooks.begin(Watcher(stage, workspace, folder))


def _try_env(env: EnvConfig) -> None:
    """A model holds its env. So a stage with no rollouts must still see what that reads, and
    which of the folders in its arguments it only writes in."""
    # The stages that run it report its errors.
    with contextlib.suppress(DemoflowError), warnings_to(Monitor()), EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        for _ in islice(roll_out(pool, policy, [0]), TRIAL_STEPS):
            pass
