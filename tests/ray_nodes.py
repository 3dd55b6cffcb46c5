"""A Ray cluster on loopback whose nodes are processes, each with folders of its own."""

import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.processes import wait_until
from tests.seaweed import free_ports


@functools.cache
def can_mount():
    command = ["unshare", "-m", "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


def mounting(script, *arguments):
    """A prefix for a command, which then sees the mounts that `script` makes from $1, $2 and so on."""
    return ["unshare", "-m", "sh", "-ec", f'{script}; shift {len(arguments)}; exec "$@"', "sh", *map(str, arguments)]


class Node:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        return "Ray runtime started" in self.log.read_text()

    def stop(self):
        """The cluster hears of it at once."""
        if self.process.poll() is None:
            raylets = [one for one in psutil.Process(self.process.pid).children() if one.name() == "raylet"]
            for raylet in raylets:
                raylet.terminate()
            with suppress(psutil.NoSuchProcess):
                wait_until(lambda: all(raylet.status() == psutil.STATUS_ZOMBIE for raylet in raylets))
        self.kill()

    def kill(self):
        """As a power cut would: no process gets to say goodbye."""
        if self.process.poll() is None:
            members = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for member in members:
                with suppress(psutil.Error):
                    member.kill()
            self.process.wait()


class Cluster(ExitStack):
    """Where mounting works, a node sees neither the other nodes' folders nor what is in `hidden`."""

    def __init__(self, hidden):
        super().__init__()
        # Ray's socket paths must be short.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        self.hidden, self.nodes = hidden, []
        (self.port,) = free_ports(1)
        self.environment = {"RAY_ADDRESS": f"127.0.0.1:{self.port}", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    def add(self, cpus, *flags, wait=True, **environment):
        """The first node is the head. A driver on this machine attaches to it."""
        own = self.folder / str(len(self.nodes))
        places = {"HOME": own / "home", "TMPDIR": own / "tmp", "XDG_CACHE_HOME": own / "cache"}
        for place in (*places.values(), own / "work"):
            place.mkdir(parents=True)
        role = [f"--address=127.0.0.1:{self.port}"] if self.nodes else ["--head", f"--port={self.port}"]
        command = [sys.executable, "-m", "jori.infra.node", *role, "--node-ip-address=127.0.0.1", f"--num-cpus={cpus}"]
        command += [f"--temp-dir={own}/ray", "--object-store-memory=100000000", "--min-worker-port=0"]
        command += ["--max-worker-port=0", "--dashboard-agent-listen-port=0", *flags]
        if can_mount():
            script = 'mount -t tmpfs none "$1"; mkdir -p "$2"; mount --no-canonicalize --bind .. "$2"; cd "$2/work"'
            script += '; [ -z "$3" ] || mount -t tmpfs none "$3"'
            command = mounting(script, self.folder, own, self.hidden or "") + command
        variables = os.environ | {"RAY_AUTH_TOKEN": self.environment["RAY_AUTH_TOKEN"], "PYTHONUNBUFFERED": "1"}
        variables |= {"RES_OPTIONS": "attempts:0"}  # torch would ask a name server what 127.0.0.1 is called
        variables |= {name: str(place) for name, place in places.items()} | environment
        with (own / "log").open("w") as log:
            process = subprocess.Popen(command, env=variables, cwd=own / "work", stdout=log, stderr=log)
        self.nodes.append(node := Node(process, own / "log"))
        self.callback(node.kill)
        if wait:
            wait_until(node.is_up)
        return node


@contextmanager
def ray_cluster(*cpus, hidden=None, **environment):
    """A node for each count of CPUs. A run joins with the variables in the cluster's `environment`."""
    with Cluster(hidden) as cluster:
        for count in cpus:
            cluster.add(count, wait=not cluster.nodes, **environment)
        wait_until(lambda: all(node.is_up() for node in cluster.nodes))
        yield cluster
