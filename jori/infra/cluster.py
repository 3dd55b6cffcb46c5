"""The shard runner on Ray: a private cluster on loopback, or the one in RAY_ADDRESS."""

import itertools
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, redirect_stdout, suppress
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

from jori.infra import entrance, ray_address
from jori.infra.errors import RunError, UserError
from jori.infra.hashing import code_version
from jori.infra.janitor import private_folder
from jori.infra.progress import console, progress
from jori.infra.ray_address import is_private, unusable
from jori.infra.runner import RETRIES, Host, Hosted, retrying
from jori.infra.signals import saved_handlers, signals_blocked
from jori.infra.witnesses import witness_of, witnessed

Result = TypeVar("Result")
_SECONDS_TO_STOP, _SECONDS_A_COUNT = 3, 2
_START_ATTEMPTS, _SECONDS_TO_START = 3, 120
# Ray's own deadlines assume an idle machine. On a single one, a process that is slow is no reason to give up.
_PATIENCE = {
    "RAY_gcs_server_port_wait_time_s": str(_SECONDS_TO_START),
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "60",
}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def _plain_errors(label: str) -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, entrance.Refusal):
            raise UserError(str(error.cause)) from None
        if isinstance(error.cause, UserError | RunError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray could not finish '{label}': {str(error).splitlines()[0]}") from None


class _Actor:
    def __init__(self, class_name: str, entry: tuple[str | None, bytes]) -> None:
        import ray

        # It holds no CPU, or a few models would leave a small machine none for tasks. With no number at all, Ray still
        # starts it only where a CPU is free, and so never on a head that has none.
        options = {"max_restarts": RETRIES, "max_task_retries": RETRIES} | ({"num_cpus": 0} if is_private() else {})
        self._name = class_name
        self._handle: Any = ray.remote(entrance.Resident).options(**options).remote(*entry)

    async def call(self, method: str, *arguments: Any) -> Any:
        from ray import cloudpickle

        with _plain_errors(self._name):
            return await self._handle.call.remote(cloudpickle.dumps((method, *arguments)))

    def close(self) -> None:
        import ray

        ray.kill(self._handle)


def _count_cpus() -> int:
    import ray

    return int(ray.cluster_resources().get("CPU", 0))


class RayRunner:
    def __init__(self, workers: int | None) -> None:
        import ray

        ray.cloudpickle.register_pickle_by_value(entrance)
        self._cap, self._witnesses = workers, tuple[str, ...]()
        self._task = ray.remote(max_retries=RETRIES)(entrance.enter)  # those are for a process that died
        if not is_private() and not _count_cpus():
            console.print("Waiting for the Ray cluster to get a node with CPUs")
            with _plain_errors("start"):
                ray.get(self._submit(int))  # which is what makes an autoscaler add one
        self._cpus, self._counted = max(_count_cpus(), 1), time.monotonic()
        self.workers = workers or self._cpus

    @property
    def in_flight(self) -> int:
        """Follows a cluster that grows or shrinks."""
        if time.monotonic() - self._counted > _SECONDS_A_COUNT:
            self._cpus, self._counted = max(_count_cpus(), 1), time.monotonic()
        # A queue hides the time between tasks and shows an autoscaler demand, but under a cap Ray would run it too.
        return self._cap if self._cap and self._cap < self._cpus else 2 * (self._cap or self._cpus)

    def entry(self, function: Callable[..., Any], *arguments: Any) -> tuple[str | None, bytes]:
        """The arguments with which `entrance.enter` makes this call on a node, if that is fit for it."""
        from ray import cloudpickle

        call = partial(witnessed, self._witnesses, function, *arguments)
        return None if is_private() else code_version(), cloudpickle.dumps(call)

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._task.remote(*self.entry(retrying, function, *arguments))

    def _watch(self, places: Iterable[str]) -> None:
        if not is_private():
            self._witnesses = tuple(dict.fromkeys((*self._witnesses, *filter(None, map(witness_of, places)))))

    def require(self, places: Iterable[str]) -> None:
        """Every call checks its node. Those that are there now are asked at once, so that no work is half done."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if is_private():
            return
        self._watch(places)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]  # one may be leaving
        with _plain_errors("check the nodes"):
            ray.get(
                [self._task.options(num_cpus=0, scheduling_strategy=one).remote(*self.entry(int)) for one in strategies]
            )

    def warm_up(self, function: Callable[[], object]) -> None:
        """Have idle workers call a function that loads what they will need, without waiting for them."""
        for _ in range(self.workers):
            self._submit(function)

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """A failure leaves tasks in flight to end with the connection: cancelling one as it finishes aborts Ray."""
        import ray

        results: list[Any] = [None] * len(arguments[0])
        waiting = enumerate(zip(*arguments, strict=True))
        running: dict[Any, int] = {}
        with progress(label, len(results)) as advance, _plain_errors(label):
            while True:
                for index, call in itertools.islice(waiting, max(self.in_flight - len(running), 0)):
                    running[self._submit(function, *call)] = index
                if not running:
                    return results
                for finished in ray.wait(list(running), timeout=1)[0]:
                    results[running.pop(finished)] = ray.get(finished)
                    advance()

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with _plain_errors(function.__name__):
            return await self._submit(function, *arguments)

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        self._watch(one for one in arguments if isinstance(one, str) and one.startswith("/"))  # a model's folder
        return _Actor(class_name, self.entry(Host, class_name, arguments))


@contextmanager
def cluster(workers: int | None) -> Iterator[RayRunner]:
    """Connect for the length of the block, unless this process is connected already."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayRunner(workers)
        return
    own = is_private()
    ray_address.check_address()
    _configure(loopback=own)
    if own:
        os.environ.update(_PATIENCE | {name: os.environ[name] for name in _PATIENCE if name in os.environ})
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # other users of this machine stay out
    else:
        _configure_joining()

    # Ray's socket paths must be short, so TMPDIR will not do.
    # It prints its warnings on stdout, which belongs to the command's result.
    with private_folder(os.environ.get("RAY_TMPDIR", "/tmp")) as folder, redirect_stdout(sys.stderr):
        restore_handlers = saved_handlers()
        try:
            # Ray's processes start in the driver's folder and import from it, where a user's files could shadow any
            # module. Ray also takes SIGTERM for itself, which it has no need of.
            with chdir(folder), patch("ray._private.utils.set_sigterm_handler"):
                _start(workers, str(folder)) if own else _join()
            restore_handlers()
            yield RayRunner(workers)
        finally:
            _shut_down()


def _configure(loopback: bool) -> None:
    """Ray reads these when it is imported, and its processes inherit them."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the first failure is reported, and the tasks beside it share it
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a process whose warnings nothing here reads
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")  # also how long a finished run goes unnoticed
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # local models share the cores, and idle threads spin
        # Training processes would talk over the address of the host's name. The first interface is loopback.
        os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)))


def _configure_joining() -> None:
    if "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    if ray_address.is_loopback():  # Ray would put this machine's public address in its place
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Something listens there, but if that is not Ray, one short try shows it.
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")
    os.environ.setdefault("RAY_gcs_rpc_server_connect_timeout_s", "1")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(ray_address.SECONDS_TO_ANSWER))


def _only_what_tasks_need() -> AbstractContextManager[Any]:
    """Ray's API server asks the cloud metadata address where it runs, and no option stops it."""
    from ray._private.node import Node

    unwanted = ("start_api_server", "start_monitor", "start_log_monitor", "start_ray_client_server")
    return patch.multiple(Node, **dict.fromkeys(unwanted, lambda *_, **__: None))  # type: ignore[call-overload]


class _PrivateRayProcess(subprocess.Popen[bytes]):
    """Outlasts a signal to the whole process group or job, so that training can still write its checkpoint."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with signals_blocked():
            super().__init__(*arguments, **options)

    def terminate(self) -> None:
        self.kill()


def _start(workers: int | None, folder: str) -> None:
    """The raylet exits if its Python agents start too slowly, whatever the settings. So Ray gets several tries."""
    import ray
    from ray._private import services
    from ray._private.utils import get_num_cpus

    cpus, get_node = max(int(min(workers or get_num_cpus(), get_num_cpus())), 1), services.get_node
    processes: list[_PrivateRayProcess] = []

    def start_process(*arguments: Any, **options: Any) -> _PrivateRayProcess:
        processes.append(_PrivateRayProcess(*arguments, **options))
        return processes[-1]

    def wait_for_node(*arguments: Any) -> Any:
        """Ray itself waits a fixed 30 seconds for its raylet, even if that has died."""
        deadline = time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline and all(process.poll() is None for process in processes):
            with suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.1)
        raise TimeoutError("its node did not come up")

    for attempt in range(1, _START_ATTEMPTS + 1):
        try:
            with _only_what_tasks_need(), patch.multiple(services, ConsolePopen=start_process, get_node=wait_for_node):
                ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder, **_QUIET)
            return
        except Exception as error:  # Ray raises plain exceptions too
            _shut_down()
            while processes:
                processes.pop().kill()
            reason = " ".join(str(error).split())[:300].rstrip(".")
            if attempt == _START_ATTEMPTS:
                raise RunError(
                    f"Ray did not start in {attempt} tries ({reason}). The machine may be overloaded or short of "
                    "memory. The same command can be run again."
                ) from None
            console.print(f"Ray did not start ({reason}). Trying again.")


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


def _join() -> None:
    import ray
    from ray._private.services import find_node_ids

    if not find_node_ids():
        raise unusable("this machine is not one of its nodes. Make it one; it needs no CPUs")
    try:
        ray.init(ray_address.address(), **_QUIET)
    except ray.exceptions.AuthenticationError:
        raise unusable("it wants another token than this run has. Set RAY_AUTH_TOKEN") from None
    except ConnectionError:
        raise unusable("no Ray head with a node on this machine answers there") from None
    except (ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise unusable(" ".join(str(error).split())[:300].rstrip(".")) from None


def _shut_down() -> None:
    ray = sys.modules.get("ray")
    if ray is None:  # stopped while it was being imported
        return
    # Ray's own shutdown now and then waits forever on its last threads; the janitor stops what it leaves.
    stopping = threading.Thread(target=ray.shutdown, daemon=True)
    stopping.start()
    stopping.join(_SECONDS_TO_STOP)
