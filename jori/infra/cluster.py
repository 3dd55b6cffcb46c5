"""The shard runner on Ray: a private cluster on loopback, or the one in RAY_ADDRESS."""

import asyncio
import itertools
import logging
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil

from jori.infra import node_checks
from jori.infra.concurrency import run_loop
from jori.infra.errors import RunError, UserError
from jori.infra.hashing import code_version
from jori.infra.local_folders import private_folder
from jori.infra.progress import console, progress
from jori.infra.runner import RETRIES, Host, Hosted, retrying
from jori.infra.signals import saved_handlers

Result = TypeVar("Result")
_STOP_SECONDS, _RECOUNT_SECONDS, _CONNECT_SECONDS = 3, 2, 3
_START_ATTEMPTS, _START_SECONDS = 3, 120
# Ray's own deadlines assume an idle machine. On a single one, a process that is slow is no reason to give up.
_LONGER_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": str(_START_SECONDS),
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "60",
}
_ACTORS_PER_GPU = 2  # one decodes images while the other computes
_CPUS_PER_ACTOR = 4  # each holds its own copy of the weights
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def _address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip()


def is_private() -> bool:
    return _address() in ("", "local")


def _is_on_loopback() -> bool:
    """Whether the cluster keeps to loopback. One that spans machines is also reached by 127.0.0.1 from its head."""
    wanted = {"--node_ip_address=127.0.0.1", f"--gcs-address={_address().replace('localhost', '127.0.0.1')}"}
    return any(wanted <= set(command) for command in _raylet_commands())


def _raylet_commands() -> list[list[str]]:
    """The command line of each Ray node on this machine."""
    commands = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if command and command[0].endswith("raylet")]


def _unusable(reason: str) -> UserError:
    return UserError(f"Cannot use the Ray cluster at RAY_ADDRESS={_address()}: {reason}.")


def check_address() -> None:
    """Without Ray, which would try a wrong address for minutes."""
    if is_private() or _address() == "auto":
        return
    try:
        parts = urlsplit(f"//{_address()}")
        if not (parts.hostname and parts.port) or parts.netloc != _address():
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise _unusable("it must be the head's HOST:PORT, such as ray-head:6379, or auto") from None
    except OSError as error:
        raise _unusable(f"nothing answers there ({error.strerror or error})") from None


@contextmanager
def _plain_errors(label: str) -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, node_checks.UnusableNodeError):
            raise UserError(str(error.cause)) from None
        if isinstance(error.cause, UserError | RunError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray could not finish '{label}': {str(error).splitlines()[0]}") from None


class _Actor:
    def __init__(self, class_name: str, make_host: node_checks.PackedCall, **resources: float) -> None:
        import ray

        # It holds no CPU, or a few models would leave a small machine none for tasks. With no number at all, Ray still
        # starts it only where a CPU is free, and so never on a head that has none.
        options = {"max_restarts": RETRIES, "max_task_retries": RETRIES} | ({"num_cpus": 0} if is_private() else {})
        self._name = class_name
        self._handle: Any = ray.remote(node_checks.HostActor).options(**options | resources).remote(make_host)

    async def call(self, method: str, *arguments: Any) -> Any:
        from ray import cloudpickle

        with _plain_errors(self._name):
            return await self._handle.call.remote(cloudpickle.dumps((method, *arguments)))

    def close(self) -> None:
        import ray

        ray.kill(self._handle)


def plan_actors(nodes: Sequence[Mapping[str, float]], most_cpus: int | None) -> list[dict[str, float]]:
    """Takes each node's resources, and gives each actor's."""
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        return [{"num_gpus": 1 / _ACTORS_PER_GPU, "num_cpus": 0}] * (gpus * _ACTORS_PER_GPU)
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    size = min(_CPUS_PER_ACTOR, max(cpus), most_cpus or _CPUS_PER_ACTOR)
    count = sum(of_node // size for of_node in cpus)
    return [{"num_cpus": size}] * (min(count, most_cpus // size) if most_cpus else count)


def _count_cpus() -> int:
    import ray

    return int(ray.cluster_resources().get("CPU", 0))


class RayRunner:
    def __init__(self, workers: int | None) -> None:
        import ray

        ray.cloudpickle.register_pickle_by_value(node_checks)
        self._cap, self._probe_paths = workers, tuple[str, ...]()
        self._preloads: list[bytes] = []
        self._task = ray.remote(max_retries=RETRIES)(node_checks.run_call)  # those are for a process that died
        if not is_private() and not _count_cpus():
            console.print("Waiting for the Ray cluster to get a node with CPUs")
            with _plain_errors("start"):
                ray.get(self._submit(int))  # which is what makes an autoscaler add one
        self._cpus, self._counted = max(_count_cpus(), 1), time.monotonic()
        self.workers = workers or self._cpus

    @property
    def in_flight(self) -> int:
        """Follows a cluster that grows or shrinks."""
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._cpus, self._counted = max(_count_cpus(), 1), time.monotonic()
        # A queue hides the time between tasks and shows an autoscaler demand, but under a cap Ray would run it too.
        return self._cap if self._cap and self._cap < self._cpus else 2 * (self._cap or self._cpus)

    def pack(self, function: Callable[..., Any], *arguments: Any) -> node_checks.PackedCall:
        from ray import cloudpickle

        version = None if is_private() else code_version()
        return version, self._probe_paths, [*self._preloads, cloudpickle.dumps(partial(function, *arguments))]

    def preload(self, function: Callable[[], object]) -> None:
        self._preloads.append(pickle.dumps(function))

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._task.remote(self.pack(retrying, function, *arguments))

    def _watch(self, locations: Iterable[str]) -> None:
        if not is_private():
            self._probe_paths = tuple(
                dict.fromkeys((*self._probe_paths, *filter(None, map(node_checks.probe_path, locations))))
            )

    def require(self, locations: Iterable[str]) -> None:
        """Every call checks its node. Those that are there now are asked at once, so that no work is half done."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if is_private():
            return
        self._watch(locations)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]  # one may be leaving
        with _plain_errors("check the nodes"):
            tasks = [self._task.options(num_cpus=0, scheduling_strategy=strategy) for strategy in strategies]
            ray.get([task.remote(self.pack(int)) for task in tasks])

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

    def map_on_actors(self, label: str, function: Callable[..., Result], tasks: Sequence[Any]) -> list[Result]:
        import ray

        results: list[Any] = [None] * len(tasks)
        waiting = iter(enumerate(tasks))

        async def work(actor: _Actor) -> None:
            await actor.call("__repr__")  # an actor that waits for a busy GPU must not hold a task meanwhile
            for index, task in waiting:
                results[index] = await actor.call("__call__", function, task)
                advance()
                unfinished.remove(index)

        async def until_done() -> None:
            working = {asyncio.ensure_future(work(actor)) for actor in actors}
            while unfinished:
                done, working = await asyncio.wait(working, return_when=asyncio.FIRST_COMPLETED)
                for finished in done:
                    finished.result()

        unfinished = set(range(len(tasks)))
        plan = plan_actors([node["Resources"] for node in ray.nodes() if node["Alive"]], self._cap)[: len(tasks)]
        caller = self.pack(Host, "functools:partial", [retrying])
        actors = [_Actor(label, caller, **resources) for resources in plan]
        with progress(label, len(tasks)) as advance, ExitStack() as stack:
            for actor in actors:
                stack.callback(actor.close)
            run_loop(until_done())
        return results

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with _plain_errors(getattr(function, "func", function).__name__):
            return await self._submit(function, *arguments)

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        self._watch(path for path in arguments if isinstance(path, str) and path.startswith("/"))  # a model's folder
        return _Actor(class_name, self.pack(Host, class_name, arguments))


@contextmanager
def cluster(workers: int | None) -> Iterator[RayRunner]:
    """Connect for the length of the block, unless this process is connected already."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayRunner(workers)
        return
    private = is_private()
    check_address()
    _configure(loopback=private)
    if private:
        os.environ.update(
            _LONGER_TIMEOUTS | {name: os.environ[name] for name in _LONGER_TIMEOUTS if name in os.environ}
        )
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # other users of this machine stay out
    else:
        _configure_joining()

    from jori.infra.ray_internals import keeping_sigterm

    # Ray's socket paths must be short, so TMPDIR will not do.
    # It prints its warnings on stdout, which belongs to the command's result.
    with private_folder(os.environ.get("RAY_TMPDIR", "/tmp")) as folder, redirect_stdout(sys.stderr):
        restore_handlers = saved_handlers()
        try:
            # Ray's processes start in the driver's folder and import from it, where a user's files could shadow any
            # module.
            with chdir(folder), keeping_sigterm():
                _start(workers, str(folder)) if private else _join()
            restore_handlers()  # Ray's native code has put its own in front
            yield RayRunner(workers)
        finally:
            _shut_down()


def _configure(loopback: bool) -> None:
    """Ray reads these when it is imported, and its processes inherit them."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the first failure is reported, and the tasks beside it share it
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # local models share the cores, and idle threads spin
        # Training processes would talk over the address of the host's name. The first interface is loopback.
        os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)))


def _configure_joining() -> None:
    if "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    if _is_on_loopback():  # Ray would put this machine's public address in its place
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Something listens there, but if that is not Ray, one short try shows it.
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")
    os.environ.setdefault("RAY_gcs_rpc_server_connect_timeout_s", "1")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_CONNECT_SECONDS))


def _start(workers: int | None, folder: str) -> None:
    """The raylet exits if its Python agents start too slowly, whatever the settings. So Ray gets several tries."""
    import ray

    from jori.infra.ray_internals import supervised_start, usable_cpus, without_side_services

    cpus = max(int(min(workers or usable_cpus(), usable_cpus())), 1)
    for attempt in range(1, _START_ATTEMPTS + 1):
        try:
            with without_side_services(), supervised_start(_START_SECONDS):
                ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder, **_QUIET)
            return
        except Exception as error:  # Ray raises plain exceptions too
            _shut_down()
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

    from ray.scripts.scripts import start

    from jori.infra.ray_internals import several_nodes_on_loopback, without_side_services

    with without_side_services(), several_nodes_on_loopback() if loopback else nullcontext():
        start(["--block", *flags], "python -m jori.infra.node")


def _join() -> None:
    import ray

    if not _raylet_commands():
        raise _unusable("this machine is not one of its nodes. Make it one; it needs no CPUs")
    try:
        ray.init(_address(), **_QUIET)
    except ray.exceptions.AuthenticationError:
        raise _unusable("it wants another token than this run has. Set RAY_AUTH_TOKEN") from None
    except ConnectionError:
        raise _unusable("no Ray head with a node on this machine answers there") from None
    except (ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise _unusable(" ".join(str(error).split())[:300].rstrip(".")) from None


def _shut_down() -> None:
    ray = sys.modules.get("ray")
    if ray is None:  # stopped while it was being imported
        return
    # Ray's own shutdown now and then waits forever on its last threads; `private_folder` stops what it leaves.
    stopping = threading.Thread(target=ray.shutdown, daemon=True)
    stopping.start()
    stopping.join(_STOP_SECONDS)
