"""A real `demoflow up` on a project, and Prefect's API as a script would call it."""

import subprocess
import time

import httpx
from projects import finish, wait_for
from troubles import FINDS_THE_ENV

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
FORMS = ("Sweep", "Tune", "Evaluate", "Promote", "Rollback")


class Up:
    def __init__(self, project, *arguments, login=None):
        """Both servers get this `login`, or else a generated one."""
        self.project, self.arguments, self.process, self.given = project, arguments, None, login
        self.env = dict(FINDS_THE_ENV)
        if login:
            user, password = login.split(":")
            self.env |= {"MLFLOW_TRACKING_USERNAME": user, "MLFLOW_TRACKING_PASSWORD": password}
            self.env["PREFECT_SERVER_API_AUTH_STRING"] = login
        self.http = httpx.Client(trust_env=False, timeout=120)

    def start(self):
        """Unless it is running. Returns once it is ready."""
        if self.process and self.process.poll() is None:
            return
        ports = ("--prefect-port", 0, "--mlflow-port", 0)
        self.process = self.project.start(
            "up", *self.arguments, *ports, own_server=True, env=self.env
        )
        self.printed = [self.process.stdout.readline() for _ in range(2 if self.given else 3)]
        assert all(self.printed), finish(self.process).stderr
        self.prefect, self.mlflow, *generated = (line.split()[1] for line in self.printed)
        self.login = self.given or generated[0]
        self.http.auth = tuple(self.login.split(":"))
        self.introduction = ""
        while (line := self.process.stderr.readline()) and not line.startswith("Ctrl-C"):
            self.introduction += line

    def close(self):
        self.http.close()
        self.stop()

    def stop(self):
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                self.process.kill()

    def get(self, path):
        return self.http.get(f"{self.prefect}/api/{path}").raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(f"{self.prefect}/api/{path}", json=body).raise_for_status().json()

    def deployment(self, name):
        flow = f"demoflow-{name.lower()}" if name in FORMS else "demoflow"
        return self.get(f"deployments/name/{flow}/{name}")

    def submit(self, name, **form):
        """The new run's id."""
        path = f"deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=form)["id"]

    def runs(self, **filters):
        return self.post("flow_runs/filter", sort="EXPECTED_START_TIME_ASC", **filters)

    def tasks(self, run_id):
        """Each task's state, by the task's name."""
        tasks = self.post("task_runs/filter", flow_runs={"id": {"any_": [run_id]}})
        return {task["name"]: task["state_name"] for task in tasks}

    def events(self):
        """Ours, the oldest first."""
        ours = {"event": {"prefix": ["demoflow."]}, "order": "ASC"}
        return self.post("events/filter", filter=ours)["events"]

    def final_state(self, run_id):
        self.until(lambda: self.get(f"flow_runs/{run_id}")["state_type"] in FINAL)
        return self.get(f"flow_runs/{run_id}")["state"]

    def until(self, condition):
        """Asks seldom, to leave the processor to the run."""

        def look():
            assert self.process.poll() is None, finish(self.process).stderr
            return condition() or time.sleep(0.4)

        return wait_for(look, seconds=1200)
