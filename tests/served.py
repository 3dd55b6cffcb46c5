"""`jori serve` as a process of its own, and its API."""

import json
import logging
import re
from contextlib import suppress

import httpx
import psutil

from tests.processes import JORI, spawn, wait_until
from tests.seaweed import free_ports

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class _Patient(httpx.HTTPTransport):
    """The server closes a connection that has been idle."""

    def handle_request(self, request):
        with suppress(httpx.RemoteProtocolError, httpx.ReadError):
            return super().handle_request(request)
        return super().handle_request(request)


class Served:
    def __init__(self, folder, deployments, plugins=(), **environment):
        self.folder, self.deployments, self.environment = folder, deployments, environment
        self.plugins = list(plugins)
        self.port, self.report_port = free_ports(2)
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / "serve.log"

    def start(self, **environment):
        (self.folder / "serve.yaml").write_text(json.dumps({"deployments": self.deployments, "plugins": self.plugins}))
        command = [*JORI, "serve", "--config", "serve.yaml", f"--port={self.port}", f"--report-port={self.report_port}"]
        own = {"XDG_STATE_HOME": str(self.folder / "state"), "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
        with self.log.open("a") as log:
            self.logged_before = len(self.log.read_text())
            self.process, self.family = spawn(command, self.folder, log, **own, **self.environment, **environment)
        self.greeting = "".join(self.process.stdout.readline() for _ in range(3))
        assert self.url in self.greeting, self.log.read_text()
        self.password = (self.folder / re.search(r"line in (\S+)\.", self.greeting)[1]).read_text().strip()
        self.client = httpx.Client(
            base_url=f"{self.url}/api", auth=tuple(self.password.split(":")), timeout=60, transport=_Patient()
        )

    def close(self):
        for member in self.family():
            with suppress(psutil.Error):
                member.kill()
        self.process.communicate()

    def find(self, kind, **filters):
        return self.client.post(f"/{kind}/filter", json=filters).raise_for_status().json()

    def of_run(self, kind, run):
        if kind == "logs":
            return self.find(kind, logs={"flow_run_id": {"any_": [run["id"]]}})
        return self.find(kind, flow_runs={"id": {"any_": [run["id"]]}})

    def logged(self, run, text):
        return any(text in line["message"] for line in self.of_run("logs", run))

    def errors(self, run):
        return [line["message"] for line in self.of_run("logs", run) if line["level"] >= logging.ERROR]

    def artifacts(self, run):
        """The data by key. Progress has none."""
        return {one["key"] or one["description"]: one["data"] for one in self.of_run("artifacts", run)}

    def deployment(self, name):
        return self.client.get(f"/deployments/name/{name}").json()

    def runs(self, name, *states):
        wanted = {"flow_runs": {"state": {"name": {"any_": states}}}}
        for kind, part in zip(("flows", "deployments"), name.split("/"), strict=True):
            wanted[kind] = {"name": {"any_": [part]}}
        return self.find("flow_runs", **wanted, sort="EXPECTED_START_TIME_ASC")

    def subflows(self, run):
        found = self.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}})
        return {one["name"]: one for one in found}

    def ask(self, name, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.client.post(path, json={"parameters": parameters})

    def state(self, run):
        return self.client.get(f"/flow_runs/{run['id']}").json()["state"]

    def wait(self, condition):
        wait_until(condition, 400, 0.5)  # each look costs the server some 20 ms

    def ended(self, run):
        self.wait(lambda: self.state(run)["type"] in ENDED)
        return self.state(run)

    def cancel(self, run):
        self.client.post(f"/flow_runs/{run['id']}/set_state", json={"state": {"type": "CANCELLING"}})
