"""The services of docker/compose.yaml as processes on loopback, with the file's commands, variables and checks."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from tests.processes import spawn, wait_until
from tests.seaweed import free_ports

ROOT = Path(__file__).resolve().parents[1]
DOCKER = ROOT / "docker"
NODE = "python -m jori.infra.node"
PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
)
_ADDRESS = re.compile(r"([a-z\d.-]+)([:/])(\d{4})\b|(?<=port=)(\d{4})\b")


def load(name):
    return YAML(typ="safe", pure=True).load(DOCKER / name)


def image_environment():
    lines = re.findall(r"^ENV (.+)", (DOCKER / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
    return dict(pair.split("=") for line in lines for pair in line.split())


def make_secrets(folder):
    (folder / "docker").mkdir(exist_ok=True)
    subprocess.run(
        ["make", "-sf", ROOT / "Makefile", f"PYTHON={sys.executable}", "docker/.env"], cwd=folder, check=True
    )
    return dict(line.split("=") for line in (folder / "docker/.env").read_text().split())


class Stack(ExitStack):
    def __init__(self, **variables):
        super().__init__()
        # Ray's socket paths must be short, and PostgreSQL's user has to get in.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="up", dir="/tmp")))
        self.folder.chmod(0o711)
        self.variables = make_secrets(self.folder) | variables
        self.services = {name: one for name, one in load("compose.yaml")["services"].items() if "profiles" not in one}
        self._spare = free_ports(40)
        # By service and port, so that an address leads somewhere only if that service listens there.
        self.ports = defaultdict(self._spare.pop)
        self.processes, self._ready = {}, {}

    def up(self):
        commands = {name: (self._command(name), self._check(name), self.environment(name)) for name in self.services}
        with ThreadPoolExecutor(len(commands)) as pool:
            for name, command in commands.items():  # the file lists a service after those that it needs
                needs = [self._ready[other] for other in self.services[name].get("depends_on", ())]
                self._ready[name] = pool.submit(self._start, name, needs, *command)
        for ready in self._ready.values():
            ready.result()

    def run_again(self, name):
        self._start(name, [], self._command(name), self._check(name), self.environment(name))

    def published(self, port):
        """The URL that stands for a port of the host."""
        mappings = {name: [one.split(":") for one in self.services[name].get("ports", ())] for name in self.services}
        (inner,) = [(name, int(one[2])) for name in mappings for one in mappings[name] if one[1] == str(port)]
        return f"http://127.0.0.1:{self.ports[inner]}"

    def environment(self, name):
        service = self.services[name]
        own = (image_environment() if "build" in service else {}) | service.get("environment", {})
        own = {key: self._localised(name, value) for key, value in own.items() if value is not None}
        home = str(self.folder / name)
        return {"PATH": PATH, "HOME": home, "PREFECT_HOME": home, "HOSTNAME": "127.0.0.1", "no_proxy": "*"} | own

    def _localised(self, name, text):
        def address(found):
            if found[4]:
                return str(self.ports[name, int(found[4])])
            host = name if found[1] == "127.0.0.1" else found[1]
            assert host in self.services, f"{name} names {host}, which is no service"
            return f"127.0.0.1{found[2]}{self.ports[host, int(found[3])]}"

        def variable(found):
            return "$" if found[0] == "$$" else self.variables.get(found[1]) or {"-": found[3]}[found[2]]

        text = _ADDRESS.sub(address, text.replace("$$HOSTNAME", "127.0.0.1").replace("0.0.0.0", "127.0.0.1"))
        text = re.sub(r"\$\$|\$\{(\w+):([?-])([^}]*)\}", variable, text)
        places = {"/home/jori": self.folder / name}
        for source, target, *_ in (volume.split(":") for volume in self.services[name].get("volumes", ())):
            places[target] = DOCKER / source if source.startswith(".") else self.folder / name
        return re.sub("|".join(places), lambda found: str(places[found[0]]), text)

    def _check(self, name):
        return [self._localised(name, word) for word in self.services[name].get("healthcheck", {}).get("test", ())[1:]]

    def _command(self, name):
        """With what the image's entry point adds, and what keeps apart processes that share a network and a /tmp."""
        home, command = self.folder / name, self.services[name].get("command", "")
        home.mkdir(exist_ok=True)
        text = self._localised(name, command if isinstance(command, str) else shlex.join(command))
        assert "ray start" not in text, "that would ask the cloud metadata address"
        if name == "postgres":
            return self._postgres(home)
        if name == "seaweedfs":
            kinds = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
            flags = [f"-{kind}={self._spare.pop()}" for kind in (*kinds, "s3.port.grpc")]
            flags += [f"-{part}.localSocket={home}/{part}.sock" for part in ("filer", "s3")]
            return ["weed", "-logtostderr=true", *shlex.split(text), *flags]
        apart = f"--node-ip-address=127.0.0.1 --temp-dir={home} --dashboard-agent-listen-port=0"
        text = text.replace(NODE, f"{NODE} {apart} --min-worker-port=0 --max-worker-port=0")
        return shlex.split(re.sub(r"(?<=--object-store-memory=)\d+", "100000000", text))

    def _postgres(self, home):
        (home / "password").write_text(self.environment("postgres")["POSTGRES_PASSWORD"])
        script = "initdb -N -U postgres -A scram-sha-256 --pwfile=password -E UTF8 --no-locale data && "
        script += f"exec postgres -D data -F -h 127.0.0.1 -p {self.ports['postgres', 5432]} -k ''"
        if os.getuid():
            return ["sh", "-c", script]
        for path in (home, home / "password"):  # it refuses to run as root
            shutil.chown(path, "nobody")
        return ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups", "sh", "-c", script]

    def _start(self, name, needs, command, check, environment):
        for ready in needs:
            ready.result()
        log = self.folder / f"{name}.log"
        with log.open("w") as file:
            process, family = spawn(
                ["sh", "-c", 'exec "$@" >&2', "sh", *command], self.folder / name, file, **environment
            )
        self.processes[name] = process
        self.callback(_kill, process, family)

        def is_ready():
            status = process.poll()
            assert status is None or (status == 0 and not check), log.read_text()
            return not subprocess.run(check, env=environment, capture_output=True).returncode if check else status == 0

        wait_until(is_ready, 200, 0.5)


def _kill(process, family):
    if process.poll() is None and psutil.Process(process.pid).name() == "postgres":
        process.send_signal(signal.SIGQUIT)  # its quickest stop that frees its shared memory
        process.wait(30)
    for member in family():
        with suppress(psutil.Error):
            member.kill()
    process.communicate()
