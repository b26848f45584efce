"""The printed client, against a server whose answers take a set number of ticks."""

import ast
import queue
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from projects import call
from robots import ARM, plain, robot, served, states, trained

from demoflow.flows.serve import client as module
from demoflow.flows.serve.client import Client, ServerError, pack, unpack


class Delayed:
    """A connection. Chunk n is a ramp from n / 10, and its gripper and switch go over each time."""

    def __init__(self, delay, horizon=16):
        self.delay, self.horizon = delay, horizon
        self.tick, self.asked, self.sent = 0, [], queue.SimpleQueue()
        self.answers, self.gone, self.socket = [(0, {"schema": {}})], False, self

    def send(self, message):
        self.sent.put(unpack(message)["demoflow"])

    def advance(self):
        """To the next tick, once this one's message has come."""
        if self.tick >= len(self.asked):
            self._read()
        self.tick += 1

    def _read(self):
        message = self.sent.get(timeout=60)
        self.asked.append(message["reply"])
        if message["reply"]:
            count = sum(self.asked) - 1
            ramp = count / 10 + 0.001 * (message["step"] + np.arange(self.horizon))
            actions = np.c_[ramp, np.full((self.horizon, 2), [count % 2 / 2, count % 2])]
            blend = {"blend": np.array([True, False, True]), "range": np.array([20, 1, 1])}
            layout = {"execute": 8, "every_step": True, **blend}
            self.answers.append((self.tick + self.delay, {"actions": actions, "demoflow": layout}))

    def recv(self, timeout):
        if self.gone is True:
            raise ConnectionResetError("reset")
        if timeout and not self.answers:
            self._read()
        if not self.gone and self.answers and (timeout or self.answers[0][0] <= self.tick):
            return pack(self.answers.pop(0)[1])
        raise TimeoutError

    def shutdown(self, how):
        pass


@pytest.fixture
def connected(monkeypatch):
    def connect(delay, horizon=16, **settings):
        server = Delayed(delay, horizon)
        monkeypatch.setattr(module, "connect", lambda *_, **__: nullcontext(server))
        return server, Client("ws://server", "key", **{"timeout": 600} | settings)

    return connect


def run(server, client, ticks):
    actions = []
    for _ in range(ticks):
        actions.append(client.act(np.zeros(3)))
        server.advance()
    return np.array(actions)


def test_it_asks_ahead_and_joins_chunks_without_a_jump(connected):
    server, client = connected(delay=4)
    actions = run(server, client, 100)
    assert client.waits == 0 and np.flatnonzero(server.asked).tolist() == [*range(0, 100, 8)]
    assert np.diff(actions[:, 0]).max() < 0.1 / 4  # where the chunks are 0.1 apart
    assert actions[-1, 0] == pytest.approx(1.1 + 0.099, abs=0.02)  # it is the step that is due
    assert set(actions[:, 1]) == {0, 0.5} and set(actions[:, 2]) == {0, 1}


def test_an_action_that_the_user_calls_a_gripper_is_not_blended(connected):
    actions = run(*connected(delay=4, grippers=[0]), 13)
    assert actions[11:, 0].tolist() == pytest.approx([0.011, 0.112])


def test_a_single_action_is_waited_for_and_not_smoothed(connected):
    server, client = connected(delay=3, horizon=1)
    assert run(server, client, 3)[:, 0].tolist() == pytest.approx([0, 0.101, 0.202])
    assert client.waits == 2


def test_it_hands_back_from_where_the_person_left_off(connected):
    server, client = connected(delay=3)
    for _ in range(30):
        run(server, client, 1)
        client.report([5.0, 0, 0], intervention=True)
    steps = np.diff([5, *run(server, client, 6)[:, 0]])
    assert client.waits == 0 and (steps < 0).all() and (steps > -1).all()


def test_when_the_server_is_gone_no_planned_action_is_given(connected):
    server, client = connected(delay=4)
    run(server, client, 2)
    server.gone = True
    for _ in range(2):
        with pytest.raises(ServerError, match="ws://server is gone"):
            client.act(np.zeros(3))
        server.gone = False


def test_a_silent_server_gets_only_the_planned_actions_executed(connected):
    server, client = connected(delay=4)
    run(server, client, 1)
    server.gone = "silently"
    assert len(set(run(server, client, 15)[:, 0])) == 15
    with pytest.raises(ServerError, match="did not answer in time"):
        client.act(np.zeros(3))


def test_what_was_planned_before_a_pause_is_dropped(connected, monkeypatch):
    server, client = connected(delay=4)
    run(server, client, 2)
    later = module.time.monotonic() + 601
    monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert run(server, client, 1)[0, 0] == pytest.approx(
        0.102
    )  # with nothing of the old blended in
    assert server.asked == [True, False, True]


def test_a_report_that_would_be_stored_wrongly_is_refused_at_once(connected):
    server, client = connected(delay=4)
    run(server, client, 1)
    with pytest.raises(ValueError, match="flat action of 3 numbers"):
        client.report({"pan": 0})
    client.report([0, 0, 0], intervention=True)
    with pytest.raises(ValueError, match="Call `act` before each `report`"):
        client.report([1, 1, 1], intervention=True)
    for outcome in ({"success": "n"}, {"success": True, "ending": "timeout"}):
        with pytest.raises(ValueError, match="`success` is True, False or None"):
            client.end(**outcome)
    with pytest.raises(ServerError, match="there are 3 actions"):
        run(*connected(delay=4, grippers=[6]), 1)


def test_the_server_names_grippers_and_its_end_is_noticed(tmp_path):
    with served(tmp_path, trained(ARM, horizon=16)) as url:
        with plain(url) as raw:
            layout = raw.infer({"state": states(1)[0], "demoflow": {"step": 0}})["demoflow"]
        client = robot(url, overlap=True)
        client.act(states(1)[0])
    assert layout["blend"].tolist() == [True, True, False] and layout["range"].tolist() == [2] * 3
    with client, pytest.raises(ServerError, match="is gone"):
        for state in states(16):
            client.act(state)


def test_the_printed_file_needs_no_torch_and_no_demoflow():
    nodes = list(ast.walk(ast.parse(call("client").stdout, feature_version=(3, 9))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {"." * n.level + n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert packages == {"msgpack", "numpy", "websockets"}
