"""The shard runner on Ray: a private cluster on loopback, or the one in RAY_ADDRESS."""

import itertools
import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, redirect_stdout
from typing import Any, TypeVar
from unittest.mock import patch

from jori.infra.errors import RunError, UserError
from jori.infra.janitor import private_folder
from jori.infra.progress import progress
from jori.infra.runner import RETRIES, Host, Hosted, retrying

Result = TypeVar("Result")
_SECONDS_TO_STOP = 3
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def _plain_errors(label: str) -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | RunError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray could not finish '{label}': {str(error).splitlines()[0]}") from None


class _Actor:
    def __init__(self, class_name: str, arguments: Sequence[Any]) -> None:
        import ray

        # It reserves no CPU, or a few models would leave a small machine none for tasks.
        options = {"num_cpus": 0, "max_restarts": RETRIES, "max_task_retries": RETRIES}
        self._name = class_name
        self._handle: Any = ray.remote(Host).options(**options).remote(class_name, arguments)

    async def call(self, method: str, *arguments: Any) -> Any:
        with _plain_errors(self._name):
            return await self._handle.call.remote(method, *arguments)

    def close(self) -> None:
        import ray

        ray.kill(self._handle)


class RayRunner:
    def __init__(self, workers: int | None) -> None:
        import ray

        cpus = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self.workers = workers or cpus
        # A queue hides the time between tasks, but under a cap Ray would run the queue too.
        self.in_flight = workers if workers and workers < cpus else 2 * self.workers
        self._task = ray.remote(retrying).options(max_retries=RETRIES)  # those are for a process that died

    def warm_up(self, function: Callable[[], object]) -> None:
        """Have idle workers call a function that loads what they will need, without waiting for them."""
        for _ in range(self.workers):
            self._task.remote(function)

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """A failure leaves tasks in flight to end with the connection: cancelling one as it finishes aborts Ray."""
        import ray

        results: list[Any] = [None] * len(arguments[0])
        waiting = enumerate(zip(*arguments, strict=True))
        running: dict[Any, int] = {}
        with progress(label, len(results)) as advance, _plain_errors(label):
            while True:
                for index, call in itertools.islice(waiting, self.in_flight - len(running)):
                    running[self._task.remote(function, *call)] = index
                if not running:
                    return results
                for finished in ray.wait(list(running), timeout=1)[0]:
                    results[running.pop(finished)] = ray.get(finished)
                    advance()

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with _plain_errors(function.__name__):
            return await self._task.remote(function, *arguments)

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        return _Actor(class_name, arguments)


def _address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip()


def is_private() -> bool:
    return _address() in ("", "local")


@contextmanager
def cluster(workers: int | None) -> Iterator[RayRunner]:
    """Connect for the length of the block, unless this process is connected already."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayRunner(workers)
        return
    own = is_private()
    _configure(loopback=own or _address().startswith(("127.0.0.1:", "localhost:")))
    if own:
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # other users of this machine stay out
    elif "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")

    # Ray's socket paths must be short, so TMPDIR will not do.
    # It prints its warnings on stdout, which belongs to the command's result.
    with private_folder(os.environ.get("RAY_TMPDIR", "/tmp")) as folder, redirect_stdout(sys.stderr):
        try:
            # Ray's processes start in the driver's folder and import from it, where a user's files could shadow any
            # module. Ray also takes SIGTERM for itself, which it has no need of.
            with chdir(folder), patch("ray._private.utils.set_sigterm_handler"):
                _start(workers, str(folder)) if own else _join(_address())
            yield RayRunner(workers)
        finally:
            _shut_down()


def _configure(loopback: bool) -> None:
    """Ray reads these when it is imported, and its processes inherit them."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # local models share the cores, and idle threads spin
        # Training processes would talk over the address of the host's name. The first interface is loopback.
        os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)))


def _only_what_tasks_need() -> AbstractContextManager[Any]:
    """Ray's API server asks the cloud metadata address where it runs, and no option stops it."""
    from ray._private.node import Node

    unwanted = ("start_api_server", "start_monitor", "start_log_monitor", "start_ray_client_server")
    return patch.multiple(Node, **dict.fromkeys(unwanted, lambda *_, **__: None))  # type: ignore[call-overload]


def _start(workers: int | None, folder: str) -> None:
    import ray
    from ray._private.utils import get_num_cpus

    cpus = max(int(min(workers or get_num_cpus(), get_num_cpus())), 1)
    with _only_what_tasks_need():
        ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder, **_QUIET)


def run_node(flags: list[str]) -> None:
    """Be a node of a lasting cluster, until a signal ends it."""
    loopback = "--node-ip-address=127.0.0.1" in "=".join(flags)
    _configure(loopback)
    os.environ.setdefault("RAY_AUTH_MODE", "token")

    from ray._private import ray_constants, services
    from ray.scripts.scripts import start

    if loopback:  # the switch that keeps Ray on loopback also forbids a second node
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
    with _only_what_tasks_need():
        start(["--block", *flags], "python -m jori.infra.node")


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"Cannot use the Ray cluster at {address}: {str(error).splitlines()[0]}") from None


def _shut_down() -> None:
    ray = sys.modules.get("ray")
    if ray is None:  # stopped while it was being imported
        return
    # Ray's own shutdown now and then waits forever on its last threads; the janitor stops what it leaves.
    stopping = threading.Thread(target=ray.shutdown, daemon=True)
    stopping.start()
    stopping.join(_SECONDS_TO_STOP)
