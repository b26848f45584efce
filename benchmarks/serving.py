"""What `demoflow serve` adds to a policy's own time, and the ticks that its client misses.

python benchmarks/serving.py
"""

import contextlib
import multiprocessing
import queue
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from measuring import DEMOFLOW, print_heading, print_row

from demoflow.flows.serve.client import Client

JOINTS, HORIZON, REQUESTS = 7, 16, 5000
RATE, DELAY, TICKS = 30, 0.1, 1800  # Hz; seconds there and back
STATES = np.random.default_rng(0).normal(size=(REQUESTS, JOINTS)).astype(np.float32)


def state_policy(folder, **settings):
    from demoflow.artifacts import save_policy
    from demoflow.rl_core import Episode, fit

    episodes = [Episode(states, np.tanh(states), None) for states in np.split(STATES, 50)]
    policy = fit("bc", episodes, updates=100, progress=False, **settings)
    save_policy(policy, folder)
    return policy


@contextlib.contextmanager
def serve(*arguments):
    """Gives the URL and the key."""
    command = [DEMOFLOW, "serve", *map(str, arguments), "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            yield [server.stdout.readline().split()[-1] for _ in range(2)]
        finally:
            server.terminate()


def milliseconds(act):
    times = []
    for state in STATES:
        started = time.perf_counter()
        act(state)
        times.append(1000 * (time.perf_counter() - started))
    return np.array(times)


def round_trips(url, key):
    """Of a policy that gives one action, so that every tick waits for the server."""
    with Client(url, key, timeout=60) as client:
        client.report(client.act(STATES[0]))
        return milliseconds(lambda state: client.report(client.act(state)))


def neighbour(url, key):
    """Another robot, which ends an episode every half second, for the server to store."""
    with Client(url, key, timeout=60) as client:
        while True:
            for state in STATES[: RATE // 2]:
                client.report(client.act(state))
                time.sleep(1 / RATE)
            client.end(True)


def latency(scratch):
    policy = state_policy(scratch / "single")
    own = np.median(milliseconds(lambda state: policy.act(state[None])))
    print_heading(f"Added to the policy's median of {own:.2f} ms", "Median", "99th percentile")

    def show(name, times):
        print_row(name, *(f"{time - own:.2f} ms" for time in np.percentile(times, [50, 99])))

    with serve(scratch / "single") as address:
        show("One robot", round_trips(*address))
    with serve(scratch / "single", "--record", scratch / "recording") as address:
        show("With `--record`", round_trips(*address))
        other = multiprocessing.get_context("spawn").Process(
            target=neighbour, args=address, daemon=True
        )
        other.start()
        while not (scratch / "recording" / "000001").exists() and other.is_alive():
            time.sleep(0.1)
        show("And another robot's episodes being stored", round_trips(*address))
        other.terminate()


def delay(source, destination):
    """Passes bytes on, each half of DELAY late."""
    late = queue.SimpleQueue()

    def deliver():
        with contextlib.suppress(OSError):
            for due, data in iter(late.get, None):
                time.sleep(max(0, due - time.perf_counter()))
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)

    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            late.put((time.perf_counter() + DELAY / 2, data))
    late.put(None)


def distant(url):
    """The URL of a slow link to this server, for one connection."""
    listener = socket.create_server(("127.0.0.1", 0))

    def link():
        robot, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
        threading.Thread(target=delay, args=(robot, server), daemon=True).start()
        delay(server, robot)

    threading.Thread(target=link, daemon=True).start()
    return f"ws://127.0.0.1:{listener.getsockname()[1]}"


def missed_ticks(client):
    """The share of the clock's ticks that ended with no new action."""
    client.report(client.act(STATES[0]))
    start, tick, served = time.perf_counter(), 0, 0
    while tick < TICKS:
        time.sleep(max(0, start + tick / RATE - time.perf_counter()))
        client.report(client.act(STATES[tick]))
        served, tick = served + 1, max(tick, int((time.perf_counter() - start) * RATE)) + 1
    return 1 - served / tick


def ticks(scratch):
    state_policy(scratch / "chunked", history=2, horizon=HORIZON, execute=HORIZON // 2)
    print_heading(f"{TICKS:,} ticks at {RATE} Hz, with {1000 * DELAY:.0f} ms of delay", "Missed")
    with serve(scratch / "chunked", "--record", scratch / "chunks") as (url, key):
        for name, overlap in (("Asking ahead", True), ("`overlap=False`", False)):
            with Client(distant(url), key, overlap=overlap, timeout=60) as client:
                print_row(name, f"{missed_ticks(client):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        latency(Path(folder))
        ticks(Path(folder))
