"""`demoflow up`: how soon it is ready, its memory, and how soon a run starts and is cancelled."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager

import httpx
import psutil
from measuring import DEMOFLOW, memory_of, print_heading, print_row

# An expert that trains until it is cancelled.
ENDLESS = """\
[env]
id = "CartPole-v1"

[expert]
algo = "ppo"
max_steps = 100_000_000
"""


@contextmanager
def serving(folder):
    """The process, and a client of its Prefect API, once it has printed the URLs."""
    command = [DEMOFLOW, "up", "endless.toml", "--prefect-port", "0", "--mlflow-port", "0"]
    ours = ("PREFECT_", "MLFLOW_", "DEMOFLOW_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    with psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        try:
            url, _, login = (process.stdout.readline().split()[1].decode() for _ in range(3))
            with httpx.Client(base_url=f"{url}/api", trust_env=False, timeout=60) as api:
                api.auth = tuple(login.split(":"))
                yield process, api
        finally:
            process.terminate()


def seconds_until(condition):
    started = time.perf_counter()
    while not condition():
        if time.perf_counter() - started > 300:
            raise SystemExit("Gave up after five minutes.")
        time.sleep(0.2)
    return time.perf_counter() - started


def cpu_seconds(process):
    return sum(sum(p.cpu_times()[:2]) for p in [process, *process.children(recursive=True)])


def start_and_cancel(process, api):
    """Seconds until a run is Running; and from Cancel until it is Cancelled, with no process."""
    servers = set(process.children(recursive=True))
    deployment = api.get("/deployments/name/demoflow/endless").json()["id"]
    run = api.post(f"/deployments/{deployment}/create_flow_run", json={}).json()["id"]

    def state():
        return api.get(f"/flow_runs/{run}").json()["state_type"]

    def is_training():
        bars = api.post("/artifacts/filter", json={}).json()
        return any("validation score" in bar["description"] for bar in bars)

    start = seconds_until(lambda: state() == "RUNNING")
    seconds_until(is_training)
    family = set(process.children(recursive=True)) - servers
    api.post(f"/flow_runs/{run}/set_state", json={"state": {"type": "CANCELLING"}})
    return start, seconds_until(
        lambda: state() == "CANCELLED" and not any(member.is_running() for member in family)
    )


def main():
    rows, load = [], os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/endless.toml", "w") as file:
            file.write(ENDLESS)
        for workspace in ("new", "used"):
            started = time.perf_counter()
            with serving(folder) as (process, api):
                ready = (
                    f"{time.perf_counter() - started:.1f} s ({cpu_seconds(process):.1f} s of CPU)"
                )
                rows.append((f"Ready, on a {workspace} workspace", ready))
                if workspace == "used":
                    start, cancel = start_and_cancel(process, api)
                    memory = memory_of(process) / 1e9
                    rows.append(("From Submit to Running", f"{start:.1f} s"))
                    rows.append(("Cancel during training", f"{cancel:.1f} s"))
                    rows.append(("Memory, idle after that run", f"{memory:.2f} GB"))
    print_heading("What", "Measured")
    for row in rows:
        print_row(*row)
    print(f"\n{os.cpu_count()} cores, with a load average of {load:.1f} beforehand.")


if __name__ == "__main__":
    main()
