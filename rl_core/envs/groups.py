"""Numbered envs that are made on demand: in this process, or spread over subprocesses."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym

from ..base.errors import DemoflowError
from ..usercode.references import user_line
from .config import EnvConfig
from .making import make_env

READ_INFO = ("is_success", "lives")


class EnvFault(Exception):
    """Its arguments are the env's number, and what it did."""


class LocalEnvs:
    def __init__(self, config: EnvConfig, first: gym.Env | None = None) -> None:
        self.config, self.envs = config, {} if first is None else {0: first}

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        observations = []
        for i, seed in zip(envs, seeds, strict=True):
            if i not in self.envs:
                self.envs[i] = make_env(self.config)
            try:
                result = self.envs[i].reset(seed=seed)
            except Exception as error:
                raise EnvFault(i, f"reset raised {error!r}{user_line(error)}") from error
            if not (isinstance(result, tuple) and len(result) == 2):
                raise EnvFault(i, "reset should return (observation, info)")
            observations.append(result[0])
        return observations

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> list[Any]:
        results = []
        for i, action in zip(envs, actions, strict=True):
            try:
                observation, reward, terminated, truncated, info = self.envs[i].step(action)
                results.append((observation, reward, bool(terminated), bool(truncated), info or {}))
            except Exception as error:
                what = f"step raised {error!r}{user_line(error)}"
                if "values to unpack (expected 5" in what and not user_line(error):
                    what = "step should return (observation, reward, terminated, truncated, info)"
                raise EnvFault(i, what) from error
        return results

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


class SubprocessEnvs:
    """Env i lives in process `i % subprocesses`. Each process ends when its pipe closes."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.children: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}

    def reset(self, envs: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        return self._ask("reset", envs, seeds)

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> list[Any]:
        return self._ask("step", envs, actions)

    def close(self) -> None:
        for _, pipe in self.children.values():
            pipe.close()
        for process, _ in self.children.values():
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _ask(self, method: str, envs: Sequence[int], values: Sequence[Any]) -> list[Any]:
        shares: dict[int, dict[int, Any]] = {}
        for env, value in zip(envs, values, strict=True):
            shares.setdefault(env % self.config.subprocesses, {})[env] = value
        results, child = {}, 0
        try:
            for child, share in shares.items():
                self._pipe(child).send((method, list(share), list(share.values())))
            for child, share in shares.items():
                if isinstance(reply := self._pipe(child).recv(), Exception):
                    raise reply
                results.update(zip(share, reply, strict=True))
        except (EOFError, ConnectionError):
            code = self.children[child][0].wait()
            how = signal.Signals(-code).name if code < 0 else f"status {code}"
            raise EnvFault(min(shares[child]), f"its process ended with {how}") from None
        return [results[env] for env in envs]

    def _pipe(self, child: int) -> Connection:
        if child not in self.children:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve()"],
                    stdin=theirs.fileno(),
                    stdout=2,  # whatever the env prints stays clear of the results
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                )
            self.children[child] = process, ours
            ours.send((self.config.model_dump(), self.config.base))
        return self.children[child][1]


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    settings, base = pipe.recv()
    group = LocalEnvs(EnvConfig(**settings).within(Path(base)))
    try:
        while True:
            method, envs, values = pipe.recv()
            try:
                reply = getattr(group, method)(envs, values)
                if method == "step":  # the rest of an info may be large, or impossible to send
                    reply = [(*r[:4], {k: r[4][k] for k in READ_INFO if k in r[4]}) for r in reply]
            except (EnvFault, DemoflowError) as error:
                reply = error
            pipe.send(reply)
    except (EOFError, ConnectionError):
        group.close()
