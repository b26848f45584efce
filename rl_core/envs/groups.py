"""Numbered envs that are made on demand: in this process, or spread over subprocesses."""

import os
import reprlib
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..base.errors import DemoflowError
from ..usercode.references import user_line
from .config import EnvConfig
from .generators import GlobalGenerators
from .making import make_env, source_files
from .masks import MaskError
from .watchdog import TIMEOUT_MESSAGE, EnvTimeout, Watchdog

START_SECONDS = 60  # that a subprocess may take to import what it needs

# Each is called first in every subprocess. A stage's worker has it note what the envs read there.
initializers: list[Callable[[], object]] = []


class EnvFault(Exception):
    """Its arguments are the env's number, and what it did."""


class LocalEnvs:
    def __init__(self, config: EnvConfig) -> None:
        self.config, self._watchdog = config, Watchdog(config.id, config.timeout_seconds)
        files = source_files(config)
        self._generators = None if files is None else GlobalGenerators(files)
        self.envs: dict[int, gym.Env] = {}

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        self.envs |= {i: self.make() for i in envs if i not in self.envs}
        return self._each("reset", self._reset, envs, seeds)

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> list[Any]:
        return self._each("step", self._step, envs, actions)

    def close(self) -> None:
        for env in self.envs.values():
            env.close()

    def make(self) -> gym.Env:
        if not self._generators:
            return make_env(self.config)
        with self._generators:  # all are made alike, so that any may run an episode
            self._generators.seed(-1, 0)
            return self._generators.call(-1, make_env, self.config)

    def _each(
        self, name: str, call: Callable[[int, Any], Any], envs: Sequence[int], values: Sequence[Any]
    ) -> list[Any]:
        results, watchdog, generators = [], self._watchdog, self._generators
        try:
            with generators or nullcontext(), watchdog:
                for i, value in zip(envs, values, strict=True):
                    watchdog.calls += 1
                    results.append(call(i, value))
        except (Exception, EnvTimeout) as error:
            what = f"{name} raised {error!r}{user_line(error)}"
            if isinstance(error, EnvTimeout):
                what = f"{name} {TIMEOUT_MESSAGE.format(watchdog.seconds, user_line(error))}"
            elif isinstance(error, MaskError | _WrongForm):
                what = str(error)
            raise EnvFault(envs[min(len(results), len(envs) - 1)], what) from error
        return results

    def _reset(self, i: int, seed: int) -> Any:
        env, generators = self.envs[i], self._generators
        if generators:
            generators.seed(i, seed)
        result = generators.call(i, env.reset, seed=seed) if generators else env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _WrongForm("reset should return (observation, info)")
        return result[0]

    def _step(self, i: int, action: Any) -> Any:
        env, generators = self.envs[i], self._generators
        result = generators.call(i, env.step, action) if generators else env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise _WrongForm(
                "step should return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = result
        return observation, reward, bool(terminated), bool(truncated), info or {}


class _WrongForm(Exception):
    pass


class Child(NamedTuple):
    """A process that runs a module's `serve()`, and ends when its pipe closes."""

    process: subprocess.Popen[bytes]
    pipe: Connection

    @classmethod
    def start(cls, module: str) -> "Child":
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {module} as m; m.serve()"],
                stdin=theirs.fileno(),
                stdout=2,  # whatever the env prints stays clear of the results
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        ours.send(initializers)
        return cls(process, ours)


def pipe_to_parent() -> Connection:
    """The first thing that a child's `serve()` calls."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for call in pipe.recv():
        call()
    return pipe


def end_children(children: Collection[Child]) -> None:
    for child in children:
        child.pipe.close()
    for child in children:
        try:
            child.process.wait(5)
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()


class SubprocessEnvs:
    """Env i lives in process `i % count`."""

    def __init__(self, config: EnvConfig, count: int) -> None:
        self.config, self.count = config, count
        self.children: dict[int, Child] = {}

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        return self._ask("reset", envs, seeds)

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> list[Any]:
        return self._ask("step", envs, actions)

    def close(self) -> None:
        end_children(self.children.values())

    def _ask(self, method: str, envs: Sequence[int], values: Sequence[Any]) -> list[Any]:
        shares: dict[int, dict[int, Any]] = {}
        for env, value in zip(envs, values, strict=True):
            shares.setdefault(env % self.count, {})[env] = value
        results, child = {}, 0
        try:
            for child, share in shares.items():
                self._pipe(child).send((method, list(share), list(share.values())))
            for child, share in shares.items():
                self._wait_for(child, list(share))
                if isinstance(reply := self._pipe(child).recv(), Exception):
                    raise reply
                results.update(zip(share, reply, strict=True))
        except (EOFError, ConnectionError):
            code = self.children[child].process.wait()
            how = signal.Signals(-code).name if code < 0 else f"status {code}"
            raise EnvFault(min(shares[child]), f"its process ended with {how}") from None
        return [results[env] for env in envs]

    def _wait_for(self, child: int, envs: list[int]) -> None:
        """Its own watchdog says more, but cannot interrupt compiled code."""
        process, pipe = self.children[child]
        seconds, waiting = self.config.timeout_seconds * len(envs) + START_SECONDS, select.poll()
        waiting.register(pipe, select.POLLIN)
        if not waiting.poll(min(1000 * seconds, 2**31 - 1)):
            process.kill()
            raise EnvFault(envs[0], f"its process {TIMEOUT_MESSAGE.format(seconds, '')}")

    def _pipe(self, child: int) -> Connection:
        if child not in self.children:
            self.children[child] = Child.start(__name__)
            self.children[child].pipe.send(self.config)
        return self.children[child].pipe


def serve() -> None:
    pipe = pipe_to_parent()
    group = LocalEnvs(pipe.recv())
    try:
        while True:
            method, envs, values = pipe.recv()
            try:
                reply = getattr(group, method)(envs, values)
                if method == "step":
                    reply = [(*r[:4], _sendable(r[4], ended=r[2] or r[3])) for r in reply]
            except (EnvFault, DemoflowError) as error:
                reply = error
            pipe.send(reply)
    except (EOFError, ConnectionError):
        group.close()


def _sendable(info: Mapping[str, Any], ended: bool) -> dict[str, Any]:
    """What is read of an info: `lives`, and scores at the end. Others may be large, or opaque."""
    if not ended:
        return {"lives": info["lives"]} if "lives" in info else {}

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _sendable(value, ended)
        if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
            return value
        is_plain = (
            value is None or type(value) in (bool, int, float) or isinstance(value, np.generic)
        )
        return value if is_plain else reprlib.repr(value)

    return {str(key): plain(value) for key, value in info.items()}
