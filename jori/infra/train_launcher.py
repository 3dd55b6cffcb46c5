"""Runs one function on every rank of a process group. Import it once `cluster` is connected."""

import logging
import math
import os
import socket
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
import torch
from ray._private.state import state
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_exists, _internal_kv_put
from ray.train.torch import TorchConfig
from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group, _TorchBackend
from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.queue import Empty, Queue

from jori.infra.cluster import RayRunner
from jori.infra.entrance import Refusal, enter
from jori.infra.errors import RunError, UserError
from jori.infra.janitor import private_folder
from jori.infra.progress import console
from jori.infra.ray_address import is_private
from jori.infra.runner import RETRIES
from jori.infra.signals import StopRequests, announce_checkpoint, defer_stop, raise_if_stop_requested, stop_requested
from jori.infra.storage.outages import StoreDown

Report = Callable[[Any], None]
RankFunction = Callable[[Report, StopRequests], None]
_DEATHS = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)


class _Stopped(Exception):
    """A rank's KeyboardInterrupt, which Ray would take for a cancelled task."""


@dataclass
class _Relay:
    """Between the driver and rank 0. Reports go up through the queue, and a stop comes down as a key in Ray's store."""

    queue: Queue
    stop_key: str

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A boolean in the queue tells the driver whether to defer a signal."""
        if is_first := torch.distributed.get_rank() == 0:
            self.queue.put(True)
        yield
        if is_first:
            self.queue.put(False)
        if self.requested():
            raise KeyboardInterrupt

    def requested(self) -> bool:
        return torch.distributed.get_rank() == 0 and _internal_kv_exists(self.stop_key)


@dataclass
class _Config(TorchConfig):
    """torch's TCP store would listen on every interface. Ranks meet in a file, or at the first one's own address."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        def open_meeting_place() -> str:
            """Nested, so that it travels by value: its node has yet to show that it has this jori."""
            host = ray.util.get_node_ip_address()
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            port = listener.getsockname()[1]
            # torch's own store on that port shares this one's server, which must live as long as the process.
            vars(torch.distributed)["jori_store"] = torch.distributed.TCPStore(
                host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
            )
            return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

        worker_group.execute(_set_torch_distributed_env_vars)
        size, join = len(worker_group), partial(worker_group.execute_single_async, fn=_setup_torch_process_group)
        place = backend_config.init_method or worker_group.execute_single(0, open_meeting_place)
        shared = {"backend": backend_config.backend, "init_method": place, "world_size": size}
        ray.get([join(rank, world_rank=rank, **shared) for rank in range(size)])


class _Trainer(TorchTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's would exit with 0. The workers end with the connection anyway."""

    def _create_default_callbacks(self) -> list[Any]:
        # The janitor knows processes by their folder. The cleaner would search this machine for a Ray API server.
        # The last starts a process to hand out data, which the ranks read themselves.
        unwanted = (WorkingDirectorySetupCallback, PlacementGroupCleanerCallback, DatasetsCallback)
        return [one for one in super()._create_default_callbacks() if not isinstance(one, unwanted)]


def cluster_gpus(least: int) -> int:
    """Those that it has, or the `least` that a run needs if an autoscaler would add them."""
    present = int(ray.cluster_resources().get("GPU", 0))
    if is_private():  # Ray also counts cards that this build of torch cannot use
        return present if torch.cuda.is_available() else 0
    return max(present, min(least, (state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)))


def run_ranks(runner: RayRunner, function: RankFunction, ranks: int, report: Report) -> None:
    """What a rank reports comes to `report` here. After a rank's death all start again, so `function` must resume."""
    gpu = cluster_gpus(ranks) > 0
    with _relayed(report) as relay:
        for attempt in range(RETRIES + 1):
            try:
                if ranks == 1:  # Ray Train's own processes take ten seconds to start, and would have nothing to do
                    task = ray.remote(num_gpus=int(gpu), max_calls=1, max_retries=0)(enter)
                    return ray.get(task.remote(*runner.entry(_only_rank, function, runner.workers, relay)))
                return _fit(runner, runner.entry(_rank, function, runner.workers, relay), ranks, gpu)
            except ray.train.WorkerGroupError as error:
                _raise_unless_passing(error, error.worker_failures.values())
            except ray.exceptions.RayTaskError as error:
                _raise_unless_passing(error, [error.cause])
            except _DEATHS:
                pass
            except (ray.train.ControllerError, ray.exceptions.RayError) as error:
                raise RunError(f"Ray could not run the training: {' '.join(str(error).split())[:500]}") from None
            defer_stop(None)
            raise_if_stop_requested()
            if attempt < RETRIES:
                console.print(
                    "A training process died or lost its connection. Starting again from the last checkpoint."
                )
    raise RunError(
        f"A training process died or lost its connection {RETRIES + 1} times; too little memory is the usual cause. "
        "The same command goes on from the last checkpoint."
    )


def _fit(runner: RayRunner, entry: tuple[str | None, bytes], ranks: int, gpu: bool) -> None:
    cpu = min(math.floor(100 * runner.workers / ranks) / 100, 1)
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    with private_folder() as folder:
        _Trainer(
            partial(enter, *entry),
            torch_config=_Config("cpu:gloo,cuda:nccl" if gpu else "gloo", f"file://{folder}/store" * is_private()),
            scaling_config=ScalingConfig(num_workers=ranks, use_gpu=gpu, resources_per_worker={"CPU": cpu}),
            run_config=RunConfig(name=uuid.uuid4().hex, storage_path=str(folder)),
        ).fit()


def _raise_unless_passing(error: Exception, failures: Collection[BaseException]) -> None:
    """One rank's failure breaks the others' collectives, so the most telling one counts."""
    for failure in failures:
        if isinstance(failure, Refusal):
            raise UserError(str(failure)) from None
        if isinstance(failure, UserError | RunError | OSError) and not _is_passing(failure):
            raise failure from None
    raise_if_stop_requested()
    if not any(map(_is_passing, failures)):
        raise error


def _is_passing(failure: BaseException) -> bool:
    if isinstance(failure, StoreDown):
        return False
    lost = WorkerHealthCheckFailedError | ConnectionError | TimeoutError | torch.distributed.DistError
    # A rank may notice another's death before Ray does, and gloo has no class of error for that.
    return isinstance(failure, lost) or (type(failure) is RuntimeError and " by peer" in str(failure))


def _only_rank(function: RankFunction, cpus: int, relay: _Relay) -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    _rank(function, cpus, relay)


def _rank(function: RankFunction, cpus: int, relay: _Relay) -> None:
    here = ray.get_runtime_context().get_node_id()
    cores = next(int(node["Resources"].get("CPU", 1)) for node in ray.nodes() if node["NodeID"] == here)
    torch.set_num_threads(max(min(cores, cpus) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
    try:
        function(relay.queue.put, relay)
    except KeyboardInterrupt:
        raise _Stopped from None


@contextmanager
def _relayed(report: Report) -> Iterator[_Relay]:
    """ray.train.report would make all ranks wait for the controller's next poll, at every step."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    queue, done = Queue(actor_options={"num_cpus": 0, "label_selector": here}), threading.Event()
    stop_key = f"jori-stop-{uuid.uuid4().hex}"

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            while not (done.is_set() and queue.empty()):
                if stop_requested():
                    _internal_kv_put(stop_key, b"")
                with suppress(Empty):
                    if isinstance(item := queue.get(timeout=0.2), bool):
                        defer_stop(announce_checkpoint if item else None)
                    else:
                        report(item)
            if stop_requested():
                _internal_kv_del(stop_key)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield _Relay(queue, stop_key)
    finally:
        done.set()
        thread.join(5)
        defer_stop(None)
        queue.shutdown(force=True)
    raise_if_stop_requested()
