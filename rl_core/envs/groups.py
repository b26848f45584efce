"""Numbered envs that are made on demand: in this process, or spread over subprocesses."""

import math
import os
import reprlib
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
from .masks import InterfaceError
from .watchdog import TIMEOUT_MESSAGE, EnvTimeout, Watchdog

START_SECONDS = 60  # that a subprocess may take to import what it needs
LONGEST_POLL_SECONDS = 2**31 // 1000  # that the system takes
SUCCESS_KEYS = ("is_success", "success")
EACH_STEP = ("lives", *SUCCESS_KEYS)  # what is kept of an info before the episode's end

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

    def expert_actions(self, envs: Sequence[int], values: Sequence[None]) -> list[Any]:
        return self._each("expert_action", self._expert_action, envs, values)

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
        results, env = [], envs[0]
        try:
            with self._generators or nullcontext(), self._watchdog:
                for env, value in zip(envs, values, strict=True):
                    self._watchdog.restart()
                    results.append(call(env, value))
        except EnvTimeout as error:
            timeout = TIMEOUT_MESSAGE.format(self._watchdog.seconds, user_line(error))
            raise EnvFault(env, f"{name} {timeout}") from error
        except InterfaceError as error:
            raise EnvFault(env, str(error)) from error
        except Exception as error:
            raise EnvFault(env, f"{name} raised {error!r}{user_line(error)}") from error
        return results

    def _reset(self, i: int, seed: int) -> Any:
        env, generators = self.envs[i], self._generators
        if generators:
            generators.seed(i, seed)
        result = generators.call(i, env.reset, seed=seed) if generators else env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InterfaceError("reset should return (observation, info)")
        return result[0]

    def _expert_action(self, i: int, _: None) -> Any:
        ask = self.envs[i].get_wrapper_attr("expert_action")
        return self._generators.call(i, ask) if self._generators else ask()

    def _step(self, i: int, action: Any) -> Any:
        env, generators = self.envs[i], self._generators
        result = generators.call(i, env.step, action) if generators else env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise InterfaceError(
                "step should return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = result
        number, ended, info = _number(reward), bool(terminated or truncated), info or {}
        if number is None:
            raise InterfaceError(f"the reward is {reward!r}, which is not a finite number")
        # Only what is read of an info is kept. The rest may be large, or impossible to send.
        info = _flat_info(info) if ended else {key: info[key] for key in EACH_STEP if key in info}
        return observation, number, bool(terminated), ended, info


def _number(value: Any) -> float | None:
    """None unless it is one finite number. It may be in an array or a tensor."""
    try:
        number = float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, str) else None


def _flat_info(info: Mapping[str, Any]) -> dict[str, float | str | None]:
    """`episode.r` is info["episode"]["r"]. What is not a finite number is kept as its text."""
    flat = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            flat = {f"{key}.{inner}": x for inner, x in _flat_info(value).items()} | flat
        number = _number(value)
        flat[str(key)] = reprlib.repr(value) if number is None and value is not None else number
    return flat


class Child(NamedTuple):
    """A process that runs a module's `serve()`, and ends when its pipe closes."""

    process: subprocess.Popen[bytes]
    pipe: Connection

    @classmethod
    def start(
        cls, module: str, variables: Mapping[str, str] = {}, new_session: bool = False
    ) -> "Child":
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {module} as m; m.serve()"],
                stdin=theirs.fileno(),
                stdout=2,  # whatever the user's code prints stays clear of the results
                env={**os.environ, "PYTHONPATH": path, **variables},
                start_new_session=new_session,
            )
        ours.send(initializers)
        return cls(process, ours)

    def exit_cause(self) -> str:
        code = self.process.wait()
        return signal.Signals(-code).name if code < 0 else f"status {code}"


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

    def expert_actions(self, envs: Sequence[int], values: Sequence[None]) -> list[Any]:
        return self._ask("expert_actions", envs, values)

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
                results.update(zip(share, self._reply(child, list(share)), strict=True))
        except (EOFError, ConnectionError):
            how = self.children[child].exit_cause()
            raise EnvFault(min(shares[child]), f"its process ended with {how}") from None
        return [results[env] for env in envs]

    def _reply(self, child: int, envs: list[int]) -> list[Any]:
        process, pipe = self.children[child]
        # Its own watchdog says more, but cannot interrupt compiled code.
        seconds = min(self.config.timeout_seconds * len(envs) + START_SECONDS, LONGEST_POLL_SECONDS)
        if not pipe.poll(seconds):
            process.kill()
            raise EnvFault(envs[0], f"its process {TIMEOUT_MESSAGE.format(seconds, '')}")
        if isinstance(reply := pipe.recv(), Exception):
            raise reply
        return reply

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
            except (EnvFault, DemoflowError) as error:
                reply = error
            pipe.send(reply)
    except (EOFError, ConnectionError):
        group.close()
