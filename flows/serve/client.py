"""A robot's client for `demoflow serve`. It needs: pip install numpy msgpack 'websockets>=15'

with Client("ws://127.0.0.1:8000", key) as client:
    while the_episode_goes_on:              # once for each tick
        action = client.act(observation)    # even during a takeover
        if a_person_has_taken_over:
            action = their_action
        robot.send(action)
        client.report(action, intervention=a_person_has_taken_over)
    client.end(success=True)                # the next `act` starts another episode

If `act` raises ServerError, stop the robot.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import msgpack
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

FADE_STEPS = 8  # over which the gap between two chunks is closed
REST_TIMEOUT = 120.0  # seconds for an answer between episodes, when the robot is at rest
ENDINGS = ("terminated", "truncated", "unknown")


class ServerError(RuntimeError):
    """The server is gone, is too slow, or refused a request. This client gives no more actions."""


class Client:
    """One robot.

    `timeout` is the most seconds that an answer may take in an episode. With `overlap`, the next
    chunk is asked for while this one runs; without, the robot waits for it, as a simulator can.
    `grippers` are the indices of actions never to blend, beside those that the server names.
    `names` lists a part's elements in this robot's order, as {"action": ["lift", "pan"]}.
    `rate` (Hz) and `robot` (its type) are checked against the policy's, and recorded.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        timeout: float = 1.0,
        overlap: bool = True,
        grippers: Sequence[int] = (),
        names: "Mapping[str, Sequence[str]] | None" = None,
        rate: "float | None" = None,
        robot: "str | None" = None,
    ) -> None:
        self.url, self.timeout, self.overlap, self.grippers = url, timeout, overlap, list(grippers)
        self.waits = 0  # the ticks, after an episode's first, at which `act` waited for the server
        self._robot = {"names": names or {}, "rate": rate, "robot": robot}
        self._failure = ""
        self._outbox: queue.SimpleQueue = queue.SimpleQueue()
        self._closing = contextlib.ExitStack()
        headers = {"Authorization": f"Api-Key {key}"}
        try:
            opening = connect(url, additional_headers=headers, compression=None, proxy=None)
            self._connection = self._closing.enter_context(opening)
        except (OSError, WebSocketException) as error:
            hint = "Check the key." if "HTTP 401" in str(error) else "Is `demoflow serve` running?"
            raise ServerError(f"Cannot connect to {url}: {error}. {hint}") from None
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        self.metadata = self._receive(REST_TIMEOUT)
        self._new_episode()

    def act(self, observation: Any, prompt: "str | None" = None) -> np.ndarray:
        """This tick's action, as a flat array. It waits only if no planned action is left."""
        self._take_answer(wait=False)  # which raises if the server is gone
        if time.monotonic() - self._acted_at > self.timeout:  # after a pause, the plan is stale
            self._take_answer(wait=True)
            self._plan = self._chunk = self._last = self._plan[:0]
        elif self._taken_over and self.overlap and not len(self._plan):
            self._join()  # from the person's action
        if self._asked and not len(self._plan):
            self.waits += 1
            self._take_answer(wait=True)

        due = self._taken_over or self._step - self._chunk_step >= self._ask_after
        ask = self._asked is None and (due or not len(self._plan))
        seen = observation if ask or self._layout["every_step"] else None
        start = self._robot if self._step == 0 else {}
        self._send(seen, prompt, reply=ask, **start)
        if ask:
            self._asked = self._step, time.monotonic()
        if not len(self._plan):
            self.waits += self._step > 0
            self._take_answer(wait=True)

        self._last, self._plan = self._plan[0], self._plan[1:]
        self._step, self._acted_at, self._taken_over = self._step + 1, time.monotonic(), False
        return self._last.copy()

    def report(
        self, action: Any, intervention: bool = False, reward: "float | None" = None
    ) -> None:
        """What the robot really did at this tick, and whether a person chose it."""
        if self._report or self._step == 0:  # it would be paired with another tick's observation
            raise ValueError("Call `act` before each `report`, even while a person has taken over.")
        taken = np.array(action).ravel()
        if taken.dtype.kind not in "biuf" or taken.shape != self._last.shape:
            raise ValueError(f"Report a flat action of {len(self._last)} numbers, as `act` gives.")
        self._last = taken
        self._report = {
            "action": self._last,
            "intervention": bool(intervention),
            "reward": None if reward is None else float(reward),
        }
        if intervention:
            self._plan, self._taken_over = self._plan[:0], True

    def end(
        self, success: "bool | None" = None, observation: Any = None, ending: str = "unknown"
    ) -> dict:
        """End the episode, with its last observation. When this returns, it is on the disk.

        `ending` is "terminated" if the task ended it, or "truncated" if time ran out. In an A/B
        test, the answer has `decided` and a `verdict`.
        """
        if success not in (True, False, None) or ending not in ENDINGS:
            raise ValueError(f"`success` is True, False or None, and `ending` one of {ENDINGS}.")
        if self._step == 0:
            return {}
        self._take_answer(wait=True)
        success = None if success is None else bool(success)
        self._send(observation, None, end=True, success=success, ending=ending)
        self._new_episode()
        return self._receive(REST_TIMEOUT)

    def close(self) -> None:
        self._failure = self._failure or "This client is closed."
        self._outbox.put(None)
        self._sender.join(self.timeout)
        if self._sender.is_alive():
            self._disconnect()
        self._closing.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Chunks.

    def _new_episode(self) -> None:
        self._step = self._chunk_step = self._ask_after = 0
        self._chunk = np.zeros((0, 0))  # the newest, whose first action was for `_chunk_step`
        self._plan = self._chunk  # the actions from this tick on
        self._last = np.zeros(0)  # the previous tick's action, unless that is stale
        self._asked: tuple[int, float] | None = None  # the step and time of an open request
        self._layout: dict = {}  # of the actions, from the episode's first answer
        self._report: dict = {}
        self._acted_at, self._taken_over = 0.0, False

    def _take_answer(self, wait: bool) -> None:
        if self._asked is None:
            self._receive(None)
            return
        step, asked_at = self._asked
        left = asked_at + (self.timeout if step else REST_TIMEOUT) - time.monotonic()
        if not (answer := self._receive(max(left, 0) if wait or left <= 0 else None)):
            return
        if step == 0:
            self._layout = answer["demoflow"]
            blend = self._layout["blend"] = self._layout["blend"].copy()
            if not all(-len(blend) <= index < len(blend) for index in self.grippers):
                self._fail(f"grippers is {self.grippers}, but there are {len(blend)} actions.")
            blend[self.grippers] = False
        self._asked, self._chunk, self._chunk_step = None, answer["actions"], step
        self._ask_after = execute = self._layout["execute"]
        if self.overlap:
            self._ask_after = min(execute, len(self._chunk) // 2)
            self._join()
        else:
            self._plan = self._chunk[:execute]

    def _join(self) -> None:
        """Follow the newest chunk from this tick on, without the steps that have passed."""
        new, old = self._chunk[self._step - self._chunk_step :], self._plan
        start = old[0] if len(old) else self._last
        if len(start) and len(new) and new.dtype.kind == "f":
            gap = start - new[0]
            # A move from one limit to the other is a gripper's switch, or an angle that wraps.
            smooth = self._layout["blend"] & (abs(gap) < 0.9 * self._layout["range"])
            fade = np.linspace(1, 0, min(FADE_STEPS, len(self._chunk) // 2) + 2)[1:-1]
            fade = np.pad(fade, (0, len(new)))[: len(new), None]
            low, high = np.minimum(new.min(0), start), np.maximum(new.max(0), start)
            new = (new + fade * gap * smooth).clip(low, high).astype(new.dtype)
        self._plan = new

    # Messages.

    def _send(self, observation: Any, prompt: "str | None", **fields: Any) -> None:
        if not isinstance(observation, Mapping):
            observation = {} if observation is None else {"observation": observation}
        message = {**observation, "demoflow": {"step": self._step, **self._report, **fields}}
        self._outbox.put(pack(message if prompt is None else {**message, "prompt": prompt}))
        self._report = {}

    def _send_all(self) -> None:
        """In a thread, so that a slow network never holds up a tick."""
        with contextlib.suppress(OSError, WebSocketException):  # `_receive` says why
            for message in iter(self._outbox.get, None):
                self._connection.send(message)

    def _receive(self, seconds: "float | None") -> dict:
        """Without `seconds`, only a message that has already come, or else an empty one."""
        if self._failure:
            raise ServerError(self._failure)
        try:
            message = self._connection.recv(seconds or 0)
        except TimeoutError:
            if seconds is None:
                return {}
            self._fail(f"The server at {self.url} is gone, or did not answer in time.")
        except (OSError, WebSocketException) as error:
            self._fail(f"The server at {self.url} is gone: {error}.")
        if isinstance(message, str):
            self._fail(f"The server refused: {message}")
        return unpack(message)

    def _fail(self, reason: str) -> NoReturn:
        self._failure = reason
        self._disconnect()
        raise ServerError(reason) from None

    def _disconnect(self) -> None:
        """At once, where closing would wait for a server that does not answer."""
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)


def pack(message: Any) -> bytes:
    """As msgpack, with arrays in openpi's form."""

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if (array := np.asarray(value)).dtype.kind not in "biufUS":
            raise TypeError(f"Cannot send a {type(value).__name__} of {array.dtype}.")
        described = {b"dtype": array.dtype.str, b"shape": array.shape}
        return {b"__ndarray__": True, b"data": array.tobytes(), **described}

    return msgpack.packb(message, default=encode) or b""


def unpack(message: bytes) -> Any:
    return msgpack.unpackb(message, object_hook=decode, strict_map_key=False)


def decode(fields: dict) -> Any:
    if b"__ndarray__" in fields:  # `frombuffer` refuses arrays of objects
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return fields[b"data"] if b"__npgeneric__" in fields else fields
