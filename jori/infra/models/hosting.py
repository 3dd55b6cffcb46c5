"""The models that a run starts itself: in actors, or with `url=vllm` as a `vllm serve` process for each model.

Each starts when it is first needed, and stays until the run ends.
"""

import asyncio
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from jori.infra import storage
from jori.infra.concurrency import together
from jori.infra.errors import RunError, UserError, check_torch
from jori.infra.local_folders import private_folder
from jori.infra.progress import console
from jori.infra.runner import Hosted, Runner
from jori.schemas.models import EMBEDDED, VLLM, Role

_MAKEFILE_VLLM = Path(__file__).resolve().parents[3] / ".vllm/bin/vllm"
_HOST = "127.0.0.1"
_SHARED_GPU_MEMORY = 0.9  # the rest is for each process's CUDA context, and for a detector or an embedder
_PROGRESS_LINE_SECONDS = 60
_STOP_SECONDS = 15
_LOG_BYTES, _LOG_LINES, _LINE_CHARACTERS = 1 << 20, 12, 600
_EXCEPTION = re.compile(r"\b[\w.]+(?:Error|Exception): \S.*")


@dataclass
class _VllmServer:
    name: str
    revision: str | None
    roles: list[str]
    devices: list[str]
    arguments: list[str]
    log: Path
    key: str = field(default_factory=lambda: secrets.token_hex(32))
    port: int = 0
    process: subprocess.Popen[bytes] | None = None


def check_vllm() -> None:
    _find_program()


@contextmanager
def vllm_servers(roles: Mapping[str, Role]) -> Iterator[dict[str, tuple[str, str]]]:
    """Yields each role's base URL and API key, once every server answers."""
    with private_folder() as folder:
        servers = _plan(roles, folder)
        try:
            _start_all(servers)
            try:
                yield {role: (f"http://{_HOST}:{s.port}/v1", s.key) for s in servers for role in s.roles}
            except RunError as error:
                # The caller saw only a server that stopped answering. Why is in a log that is about to go.
                if deaths := _describe_deaths(servers):
                    raise RunError(f"{error}\n{deaths}") from error
                raise
        finally:
            _stop([server.process for server in servers if server.process])


def _find_program() -> Path:
    if chosen := os.environ.get("JORI_VLLM"):
        if not (found := shutil.which(chosen)):
            raise UserError(f"JORI_VLLM is {chosen}, which is not a program. Correct it, or unset it and `make vllm`.")
    elif not (found := shutil.which(_MAKEFILE_VLLM) or shutil.which("vllm")):
        raise UserError("url=vllm needs vLLM. Run `make vllm` in jori's checkout, or set JORI_VLLM to a vllm program.")
    return Path(found).absolute()


def _plan(roles: Mapping[str, Role], folder: Path) -> list[_VllmServer]:
    by_model: dict[tuple[str, str | None], dict[str, Role]] = {}
    for label, role in roles.items():
        if not role.name:
            raise UserError(f"url=vllm needs a model: set models.{label}.name.")
        by_model.setdefault((role.name, role.revision), {})[label] = role
    servers: list[_VllmServer] = []
    for (name, revision), sharing in by_model.items():
        devices = _devices(_agreed(sharing, "gpus") or [0], name)
        log = folder / f"{len(servers)}.log"
        servers.append(_VllmServer(name, revision, list(sharing), devices, _agreed(sharing, "vllm_args"), log))
    return servers


def _agreed(sharing: Mapping[str, Role], setting: str) -> list:
    """The one value that the roles of a model give a setting. A role that leaves it out follows the others."""
    given = {f"models.{label}.{setting}": value for label, role in sharing.items() if (value := getattr(role, setting))}
    first: list = next(iter(given.values()), [])
    if any(value != first for value in given.values()):
        raise UserError(f"{' and '.join(given)} differ, but roles with one model share a server.")
    return first


def _devices(gpus: list[int], name: str) -> list[str]:
    """GPU numbers count within CUDA_VISIBLE_DEVICES, as they do in any CUDA program."""
    if min(gpus) < 0 or len(set(gpus)) < len(gpus):
        raise UserError(f"The gpus of {name} must be different numbers from 0 up, not {gpus}.")
    if (outer := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(gpu) for gpu in gpus]
    visible = outer.replace(",", " ").split()
    if max(gpus) >= len(visible):
        raise UserError(f"{name} is to use GPU {max(gpus)}, but CUDA_VISIBLE_DEVICES={outer} shows {len(visible)}.")
    return [visible[gpu] for gpu in gpus]


def _start_all(servers: list[_VllmServer]) -> None:
    models_on = Counter(device for server in servers for device in server.devices)
    pending = list(servers)
    told = time.monotonic()
    while pending:
        # vLLM sizes its cache by measuring the GPU, which another model loading there would upset.
        taken: set[str] = set()
        for server in pending:
            if not server.process and taken.isdisjoint(server.devices):
                server.port = _free_port({other.port for other in servers})
                _launch(server, max(models_on[device] for device in server.devices))
            taken.update(server.devices)
        time.sleep(0.2)
        if deaths := _describe_deaths(servers):
            raise RunError(deaths)
        for server in [server for server in pending if server.process and _is_healthy(server.port)]:
            console.print(f"vLLM serves {server.name}")
            pending.remove(server)
        # There is no deadline, since a first start downloads the weights.
        if pending and time.monotonic() - told > _PROGRESS_LINE_SECONDS:
            told = time.monotonic()
            console.print(f"Waiting for vLLM to load {', '.join(server.name for server in pending)}")


def _free_port(promised: set[int]) -> int:
    """A server takes some seconds to bind its port, which looks free until then."""
    while True:
        with socket.create_server((_HOST, 0)) as probe:
            if (port := probe.getsockname()[1]) not in promised:
                return port


def _launch(server: _VllmServer, models_on_gpu: int) -> None:
    program = _find_program()
    is_folder = os.path.isdir(server.name)  # noqa: PTH112  Path.is_dir raises on a name that is too long
    command = [str(program), "serve", str(Path(server.name).absolute()) if is_folder else server.name]
    command += ["--served-model-name", server.name, "--host", _HOST, "--port", str(server.port)]
    command += ["--tensor-parallel-size", str(len(server.devices)), "--disable-uvicorn-access-log"]
    command += ["--max-model-len", "auto"]  # or it refuses to start where a model's whole context does not fit
    if server.revision and not is_folder:
        command += ["--revision", server.revision]
    # Left alone, it takes all of the GPU.
    command += ["--gpu-memory-utilization", f"{_SHARED_GPU_MEMORY / models_on_gpu:.3f}"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": ",".join(server.devices),
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),  # it builds kernels with its own ninja
        "VLLM_API_KEY": server.key,  # every user of the machine can read arguments
        "VLLM_HOST_IP": _HOST,
        "VLLM_NO_USAGE_STATS": "1",
    }
    with server.log.open("wb") as log:
        server.process = subprocess.Popen(
            command + [_with_absolute_path(argument) for argument in server.arguments],
            env=environment,
            cwd=server.log.parent,  # by which the janitor knows it and its workers
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    console.print(f"Starting vLLM for {server.name} on GPU {','.join(server.devices)}; its log is {server.log}")


def _with_absolute_path(argument: str) -> str:
    """The server runs in another folder. A bare word such as `auto` is never taken for a path."""
    flag, equals, value = argument.rpartition("=")
    if ("/" in value or "." in value) and os.path.exists(value):  # noqa: PTH110
        return f"{flag}{equals}{Path(value).absolute()}"
    return argument


def _is_healthy(port: int) -> bool:
    # Unlike urllib, this ignores HTTP_PROXY.
    with closing(HTTPConnection(_HOST, port, timeout=2)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _describe_deaths(servers: list[_VllmServer]) -> str:
    return "\n".join(
        f"vLLM for {server.name} exited with status {server.process.returncode}:\n{_useful_end(server.log)}"
        for server in servers
        if server.process and server.process.poll() is not None
    )


def _useful_end(log: Path) -> str:
    """The exceptions, or else the last lines. The cause is in a worker's traceback, far above the server's own."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    exceptions = list(dict.fromkeys(found[0] for line in lines if (found := _EXCEPTION.search(line))))
    if exceptions and not _EXCEPTION.search(lines[-1]):
        exceptions.append(lines[-1])  # those may have been survived
    return "\n".join(f"  {line[:_LINE_CHARACTERS]}" for line in (exceptions or lines)[-_LOG_LINES:])


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Ask first, so that vLLM frees its shared memory. The janitor kills whatever is left."""
    for process in processes:
        process.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def check_installed(roles: Mapping[str, Role]) -> None:
    urls = [role.url for role in roles.values()]
    if EMBEDDED in urls:
        check_torch("url=embedded", "llguidance")
    if VLLM in urls:
        check_vllm()


class _ActorPool:
    """Each call goes to the copy with the fewest waiting."""

    def __init__(self, copies: list[Hosted]) -> None:
        self.copies, self.loaded, self._waiting = copies, False, [0] * len(copies)

    async def call(self, method: str, *arguments: Any) -> Any:
        index = self._waiting.index(min(self._waiting))
        self._waiting[index] += 1
        try:
            return await self.copies[index].call(method, *arguments)
        finally:
            self._waiting[index] -= 1

    def close(self) -> None:
        for copy in self.copies:
            copy.close()


class Hosting(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._local: dict[tuple[Any, ...], _ActorPool] = {}
        self._vllm: Future[dict[str, tuple[str, str]]] | None = None

    async def local(self, runner: Runner, copies: int, class_name: str, name: str, *arguments: Any) -> Hosted:
        """A transformers model in actors, once it has loaded."""
        if os.path.isdir(name):  # noqa: PTH112  an actor has another working folder
            name = storage.absolute(name)
        if (model := (class_name, name, *arguments)) not in self._local:
            check_torch(f"The model {name}", "llguidance")
            console.print(f"Loading {name}")
            self._local[model] = _ActorPool([runner.host(*model) for _ in range(copies)])
            self.callback(self._local[model].close)
        if not (hosted := self._local[model]).loaded:
            await together(copy.call("__repr__") for copy in hosted.copies)
            hosted.loaded = True
        return hosted

    async def vllm(self, roles: Mapping[str, Role], name: str) -> tuple[str, str]:
        """The URL and key of a role's server. All start together, since they may have to share out a GPU."""
        if self._vllm is None:
            started: Future[dict[str, tuple[str, str]]] = Future()
            self._vllm = started
            started.set_running_or_notify_cancel()
            servers = vllm_servers({name: role for name, role in roles.items() if role.url == VLLM})

            def start() -> None:
                try:
                    started.set_result(self.enter_context(servers))
                except Exception as error:
                    started.set_exception(error)

            threading.Thread(target=start, daemon=True).start()  # Ctrl-C must not wait minutes for it
        return (await asyncio.wrap_future(self._vllm))[name]
