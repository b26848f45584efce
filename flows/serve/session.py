"""One connection: one robot, and its episodes one after another."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...rl_core.base.errors import InputError, StageError
from ...rl_core.base.spaces import Tree
from ...rl_core.base.words import words_of
from .acting import Actor
from .layout import Layout
from .messages import Report, Request
from .models import Followed, Model, Pair
from .outcomes import Outcomes
from .recorder import Recorder, Spool

TIMED_ANSWERS = 50  # of each model, the latest


@dataclass
class Service:
    """What all connections share."""

    models: Followed | Pair
    outcomes: Outcomes
    recorder: Recorder | None
    say: Callable[[str], None]
    _seconds: dict[Model, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=TIMED_ANSWERS))
    )

    @property
    def blind(self) -> bool:
        return isinstance(self.models, Pair)

    def metadata(self) -> dict[str, Any]:
        return {"schema": self.models.schema.to_json(), "recording": self.recorder is not None}

    def hide_speed(self, model: Model, seconds: float) -> float:
        """Waits until the slower model would have answered, and gives that time."""
        self._seconds[model].append(seconds)
        slower = max(statistics.median(list(each)) for each in list(self._seconds.values()) if each)
        time.sleep(max(0.0, slower - seconds))
        return slower


class Session:
    def __init__(self, service: Service, robot: str) -> None:
        self.service, self.robot = service, robot
        self.episode: LiveEpisode | None = None
        self._warned = False

    def answer(self, request: Request) -> dict[str, Any] | None:
        report = request.report
        if report.end:
            if not self.episode:
                raise InputError("There is no episode to end.")
            self.episode.finish(request)
            self.close()
            return {"ended": True} | self.service.outcomes.standing()
        if report.reset or report.step == 0:
            self.close()
        if not self.episode:
            self.episode = LiveEpisode(self.service, report)
            self._warn_of_plain_client(self.episode)
        return self.episode.tick(request)

    def close(self) -> None:
        """Ends the episode. One that was cut off is kept too, with no outcome."""
        episode, self.episode = self.episode, None
        if episode and (summary := episode.store()):
            verdict = self.service.outcomes.standing().get("verdict", "")
            self.service.say(f"{self.robot}: {summary} {verdict}".strip())

    def _warn_of_plain_client(self, episode: "LiveEpisode") -> None:
        if episode.every_tick or self._warned:
            return
        self._warned, say = True, self.service.say
        if self.service.recorder:
            say(
                f"{self.robot} does not report what it does, so it is not recorded. "
                "`demoflow client` prints a client that does."
            )
        if episode.actor.has_history:
            say(
                f"{self.robot} gets one action at a time, as the policy must see every tick. It "
                f'must start each episode with a new connection, or "demoflow": {{"reset": True}}.'
            )


class LiveEpisode:
    """Its model is chosen at its start, and stays."""

    def __init__(self, service: Service, first: Report) -> None:
        self.service, self.every_tick = service, first.step is not None
        self.layout = Layout(service.models.schema, first)
        self.model, peers = service.models.choose()
        self.spool: Spool | None = None
        if service.recorder and self.every_tick:
            self.spool = service.recorder.begin(self.layout.schema, self.model.uri)
        self.actor = Actor(self.model, peers, self.layout.schema, self.every_tick)
        self.steps = self.taken_over = 0
        self.ended = False
        # A prompt holds until another is given. A policy of one task needs none.
        known = {task for peer in peers for task in getattr(peer.policy, "instructions", ())}
        self._only_task: str | None = known.pop() if len(known) == 1 else None
        self.task = self._only_task
        self.success: bool | None = None

    def tick(self, request: Request) -> dict[str, Any] | None:
        report, observation = request.report, None
        self._take_prompt(request.prompt)
        if report.reply or self._needs_every_observation:
            observation = self.layout.observation(request, self.task)
        action = self._reported(report)
        if self.spool:
            self.spool.add_observation(observation, self.task)
        self.steps += 1
        if observation is None:
            return None

        started = time.perf_counter()
        self.actor.observe(action, report.reward)
        actions = self.actor.act(observation, self.task, report.reply)
        seconds = time.perf_counter() - started
        return None if actions is None else self._reply(self.layout.flat(actions), seconds)

    def finish(self, request: Request) -> None:
        report, recorder = request.report, self.service.recorder
        self._reported(report)
        self.ended, self.success = True, report.success
        if self.spool:
            self.spool.add_outcome(report)
        # A policy that needed help has failed. Where a person did it all, it was not tried.
        if report.success is not None and self.taken_over < self.steps:
            source = f"serve --record {recorder.folder}" if recorder else "serve"
            success = report.success and not self.taken_over
            self.service.outcomes.add(self.model, success, self.task, source)
        if self.spool and request.parts:  # last, so that a bad one does not cost the outcome
            self.spool.add_observation(self.layout.observation(request, self.task), self.task)

    def store(self) -> str | None:
        """Gives a line about it, if there is something to say."""
        self.actor.close()
        number = None
        if self.spool and self.service.recorder:
            self.spool.close()
            number = self.service.recorder.store(self.spool.file)
        if number is None and self.success is None:
            return None
        outcome = {True: "success", False: "failure", None: "no outcome"}[self.success]
        name = "an episode" if number is None else f"episode {number}"
        model = "" if self.service.blind else f" of {self.model.uri}"
        steps = self.steps if self.ended else self.steps - 1  # the last action was never reported
        return f"{name}{model}: {steps} steps, {self.taken_over} taken over, {outcome}."

    @property
    def _needs_every_observation(self) -> bool:
        return bool(self.spool) or self.actor.has_history

    def _take_prompt(self, prompt: str | None) -> None:
        if not prompt or prompt == self.task:
            return
        self.task, only = prompt, self._only_task
        if only and words_of(prompt) != words_of(only):
            kept = " It is recorded as another task, so students will need prompts."
            ignored = f"The policy has one task, {only!r}, and ignores the prompt {prompt!r}."
            self.service.say(ignored + kept if self.spool else ignored)

    def _reported(self, report: Report) -> Tree:
        """The action that the robot took at the previous tick, if it says."""
        if report.step != (due := self.steps if self.every_tick else None):
            raise InputError(f"The request's `step` is {report.step}, where {due} is due.")
        if not self.steps:
            return None
        self.taken_over += report.intervention
        action = None if report.action is None else self.layout.action(report.action)
        if self.spool:
            if action is None:
                raise InputError(
                    "The server records what the robot did. Call `report` after `act`."
                )
            self.spool.add_action(action, report)
        return action

    def _reply(self, actions: np.ndarray, seconds: float) -> dict[str, Any]:
        if not np.isfinite(actions).all():
            raise StageError("The policy gave NaN or infinity, so no action is sent.")
        reply: dict[str, Any] = {"actions": actions}
        if self.service.blind:
            seconds = self.service.hide_speed(self.model, seconds)
        else:
            reply["model"] = self.model.uri
        reply["server_timing"] = {"infer_ms": 1000 * seconds}
        if self.every_tick and self.steps == 1:
            chunks = {"execute": self.actor.execute, "every_step": self._needs_every_observation}
            reply["demoflow"] = chunks | self.layout.blending()
        return reply
