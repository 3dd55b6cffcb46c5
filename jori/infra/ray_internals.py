"""All of jori's uses of Ray's private names, each because the pinned release has no public way to the same end.

Ray reads its environment variables when it is imported, so import this module only once they are set.
"""

import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ray._private import ray_constants, services, utils  # noqa: TID251
from ray._private.node import Node  # noqa: TID251
from ray._private.state import state  # noqa: TID251

from jori.infra.signals import signals_blocked


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, replacement in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _do_nothing(*_: object, **__: object) -> None:
    pass


def usable_cpus() -> float:
    """Within a container's quota. Ray tells it publicly only after it has started a worker for each."""
    return utils.get_num_cpus()


def autoscaler_max_gpus() -> int:
    """Without it, a cluster that has scaled its GPU nodes to zero would train on CPUs."""
    return (state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """`ray.init` would make SIGTERM exit at once, for all the seconds that it takes and afterwards."""
    with _replaced(utils, set_sigterm_handler=_do_nothing):
        yield


@contextmanager
def without_side_services() -> Iterator[None]:
    """Ray's API server asks the cloud metadata address where it runs, even with `include_dashboard=False`.

    The others are processes that jori has no use for, and `ray.init` has no option for them.
    """
    unwanted = ("start_api_server", "start_monitor", "start_log_monitor", "start_ray_client_server")
    with _replaced(Node, **dict.fromkeys(unwanted, _do_nothing)):
        yield


class _ShieldedProcess(subprocess.Popen[bytes]):
    """Outlasts a signal to the whole process group or job, so that training can still write its checkpoint."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with signals_blocked():
            super().__init__(*arguments, **options)

    def terminate(self) -> None:
        self.kill()


@contextmanager
def supervised_start(timeout_seconds: float) -> Iterator[None]:
    """For the `ray.init` of a private cluster. Its processes are shielded from signals, and killed if it fails.

    Ray itself waits a fixed 30 seconds for its raylet, which is too short on a busy machine and too long if it died.
    """
    processes: list[_ShieldedProcess] = []
    get_node = services.get_node

    def start_process(*arguments: Any, **options: Any) -> _ShieldedProcess:
        processes.append(_ShieldedProcess(*arguments, **options))
        return processes[-1]

    def wait_for_node(*arguments: Any) -> Any:
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline and all(process.poll() is None for process in processes):
            with suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.1)
        raise TimeoutError("its node did not come up")

    try:
        with _replaced(services, ConsolePopen=start_process, get_node=wait_for_node):
            yield
    except Exception:
        for process in processes:
            process.kill()
        raise


@contextmanager
def several_nodes_on_loopback() -> Iterator[None]:
    """The variable that keeps Ray on loopback also forbids a second node."""
    with (
        _replaced(ray_constants, ENABLE_RAY_CLUSTER=True),
        _replaced(services, node_ip_address_from_perspective=lambda address=None: "127.0.0.1"),
    ):
        yield
