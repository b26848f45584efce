"""The models that a server acts with: one that follows its alias, or two in a blind A/B test."""

import copy
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from ...artifacts.loading import load_policy
from ...artifacts.store.trials import TriedVersion
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import readable_errors
from ...artifacts.tracking.registry import find_version, open_registry, uri_of
from ...artifacts.tracking.trials import find_tried_version
from ...rl_core.base.alignment import align, merge_schemas
from ...rl_core.base.errors import InputError
from ...rl_core.base.policy import needs_tasks
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_masked
from ...rl_core.nets.chunks import ChunkPolicy
from ...rl_core.nets.memory import has_memory

REGISTRY_SECONDS = 10.0  # an episode waits this long for its alias, then takes the last version


class Model:
    """A policy that all connections share. Each episode has an env number of its own in it."""

    def __init__(self, uri: str, policy: Any, version: TriedVersion | None) -> None:
        self.uri, self.policy, self.version = uri, policy, version  # a folder is no version
        self.schema: Schema = policy.schema
        self.lock = threading.Lock()  # a policy's history is not safe for threads
        self._envs: set[int] = set()
        self.history = policy.history.length if has_memory(policy) else 1  # observations read
        self.planner: Any = None  # the policy again, set to give whole chunks
        self.horizon = self.execute = 1
        self.recurrent = isinstance(policy, ChunkPolicy) and policy.recurrence is not None
        # A mask is known for a chunk's first action alone, and a recurrent plan holds no samples.
        single = is_masked(policy.observation_space) or (self.recurrent and policy.sample)
        if isinstance(policy, ChunkPolicy) and not single:
            self.horizon, self.execute = policy.horizon, policy.execute
            self.planner = copy.copy(policy)
            self.planner.execute = 1 if self.recurrent else policy.horizon

    def begin_episode(self) -> int:
        with self.lock:
            env = next(env for env in itertools.count() if env not in self._envs)
            self._envs.add(env)
            self.policy.reset([env])
        return env

    def end_episode(self, env: int) -> None:
        with self.lock:
            self._envs.discard(env)


@dataclass(frozen=True)
class Loader:
    workspace: Workspace
    device: str = "cpu"
    trust: bool = False

    def resolve(self, name: str) -> str:
        """A version's numbered URI. A folder stays as it is."""
        if not name.startswith("models:/"):
            return name
        with readable_errors(self.workspace):
            return uri_of(find_version(open_registry(self.workspace), name))

    def load(self, name: str) -> Model:
        uri, root = self.resolve(name), self.workspace.root
        policy = load_policy(uri, workspace=root, device=self.device, trust=self.trust)
        registered = uri.startswith("models:/")
        return Model(uri, policy, find_tried_version(uri, self.workspace) if registered else None)


class Followed:
    """One model. If `name` is an alias, each episode takes the version that it then names."""

    def __init__(self, name: str, loader: Loader, say: Callable[[str], None]) -> None:
        self.name, self.loader, self.say = name, loader, say
        self.model = loader.load(name)
        self.schema = self.model.schema  # what robots were told, so every version must fit it
        self._checks, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._check: Future[None] | None = None
        self._deadline, self._problem, self._withdrawn = 0.0, "", False

    def choose(self) -> tuple[Model, list[Model]]:
        """The model for a new episode, and those that it must look like."""
        if self.name != self.model.uri:
            with self._lock:
                if self._check is None or self._check.done():
                    self._check = self._checks.submit(self._follow)
                    self._deadline = time.monotonic() + REGISTRY_SECONDS
            wait([self._check], max(0.0, self._deadline - time.monotonic()))
        if self._withdrawn:  # as by a rollback of the first champion
            raise InputError(f"{self.name} names no version now, so no episode can start.")
        model = self.model
        return model, [model]

    def _follow(self) -> None:
        try:
            if (uri := self._resolve()) and uri != self.model.uri:
                model = self.loader.load(uri)
                align(self.schema, model.schema, ("the model that is served", uri))
                self.model = model
                needs = " It has several tasks, so needs a prompt." * needs_tasks(model.policy)
                self.say(f"{self.name} is now {uri}. New episodes use it.{needs}")
            self._problem = ""
        except Exception as error:  # whatever a version's own code raises, robots are still served
            if self._problem != str(error):
                self.say(f"Cannot follow {self.name}, so {self.model.uri} goes on. {error}")
            self._problem = str(error)

    def _resolve(self) -> str | None:
        try:
            uri = self.loader.resolve(self.name)
        except InputError:  # the registry has answered, where an outage raises another error
            uri = None
        self._withdrawn = uri is None
        return uri


class Pair:
    """Two fixed versions. A fair coin picks each episode's, so none tells of the next."""

    def __init__(self, names: Sequence[str], loader: Loader) -> None:
        self.models = [loader.load(name) for name in names]
        first, second = self.models
        if first.uri == second.uri:
            raise InputError(f"Both models are {first.uri}. An A/B test needs two.")
        self.schema = _covering(first, second)

    def choose(self) -> tuple[Model, list[Model]]:
        return secrets.choice(self.models), self.models


def _covering(*models: Model) -> Schema:
    """A robot must send all that either reads, or an error would tell which is acting."""
    fewer, more = sorted(models, key=lambda model: len(model.schema.observations))
    if len(fewer.schema.observations) == len(more.schema.observations):
        return merge_schemas({model.uri: model.schema for model in models})
    align(more.schema, fewer.schema, (more.uri, fewer.uri))
    return more.schema
