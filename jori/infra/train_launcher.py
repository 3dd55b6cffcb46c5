"""Runs one function on every rank of a torch process group, in Ray actors. Import it once `cluster` is connected."""

import math
import os
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from jori.infra.cluster import RayRunner, is_private
from jori.infra.errors import RunError, UserError
from jori.infra.local_folders import private_folder
from jori.infra.node_checks import RankActor, UnusableNodeError
from jori.infra.progress import console
from jori.infra.ray_internals import autoscaler_max_gpus
from jori.infra.runner import RETRIES, Host
from jori.infra.signals import StopRequests, announce_checkpoint, defer_stop, raise_if_stop_requested, stop_requested
from jori.infra.storage.base import StoreDown

Report = Callable[[Any], None]
RankFunction = Callable[[Report, StopRequests], None]
_POLL_SECONDS = 0.2
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)


class Rank:
    """One training process. `train` runs in one thread of its actor, while the driver calls `poll` in another."""

    def __init__(self) -> None:
        self._reports: deque[Any] = deque()
        self._stop_requested = self._stop_deferred = False

    def location(self) -> tuple[str, list[Any]]:
        return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

    def configure(self, environment: dict[str, str]) -> None:
        """Apart from `train`, whose arguments import libraries that may start CUDA."""
        os.environ.update(environment)

    def open_store(self) -> tuple[str, int]:
        """On the first rank. Left to itself, torch's store would listen on every interface."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        return host, port

    def train(self, function: RankFunction, address: str | tuple[str, int], cpus: int) -> None:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        here = ray.get_runtime_context().get_node_id()
        cores = next(int(node["Resources"].get("CPU", 1)) for node in ray.nodes() if node["NodeID"] == here)
        torch.set_num_threads(max(min(cores, cpus) // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
        if has_gpu := bool(ray.get_gpu_ids()):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if isinstance(address, tuple):
            store: dist.Store = dist.TCPStore(*address)
        else:
            store = dist.FileStore(address, ranks) if ranks > 1 else dist.HashStore()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", store=store, rank=rank, world_size=ranks)
        with suppress(KeyboardInterrupt):  # the stop that the driver asked for, which Ray would take for a cancel
            function(self._reports.append, self)

    def poll(self, stop: bool) -> tuple[list[Any], bool]:
        """The reports since the last poll, and whether a stop would wait for a checkpoint."""
        self._stop_requested = stop
        return [self._reports.popleft() for _ in range(len(self._reports))], self._stop_deferred

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._stop_deferred = True
        yield
        self._stop_deferred = False

    def requested(self) -> bool:
        return self._stop_requested


def cluster_gpus(least: int) -> int:
    """Those that it has, or the `least` that a run needs if an autoscaler would add them."""
    present = int(ray.cluster_resources().get("GPU", 0))
    if is_private():  # Ray also counts cards that this build of torch cannot use
        return present if torch.cuda.is_available() else 0
    return max(present, min(least, autoscaler_max_gpus()))


def run_ranks(runner: RayRunner, function: RankFunction, ranks: int, report: Report) -> None:
    """The first rank's reports come to `report` here. After a rank's death all restart, so `function` must resume."""
    for attempt in range(RETRIES + 1):
        try:
            with _rank_actors(runner, ranks) as actors, private_folder() as folder:
                # A TCP store takes no password, so on one machine the ranks meet in a file.
                store = f"{folder}/store" if is_private() or ranks == 1 else ray.get(_call(actors[0], "open_store"))
                calls = [_call(actor, "train", function, store, runner.workers) for actor in actors]
                failures = _follow(actors[0], calls, report)
        except ray.exceptions.RayError as error:
            failures = [error]
        finally:
            defer_stop(None)
        _raise_unless_transient(failures)
        if not failures:
            return
        if attempt < RETRIES:
            console.print("A training process died or lost its connection. Starting again from the last checkpoint.")
    raise RunError(
        f"A training process died or lost its connection {RETRIES + 1} times; too little memory is the usual cause. "
        "The same command goes on from the last checkpoint."
    )


def _call(actor: Any, method: str, *arguments: Any) -> Any:
    return actor.call.remote(cloudpickle.dumps((method, *arguments)))


@contextmanager
def _rank_actors(runner: RayRunner, ranks: int) -> Iterator[list[Any]]:
    """In the order of their ranks. They get their resources all at once, or two runs could each hold half."""
    cpus, gpus = min(math.floor(100 * runner.workers / ranks) / 100, 1), int(cluster_gpus(ranks) > 0)
    group = placement_group([{"CPU": cpus, "GPU": gpus}] * ranks, strategy="PACK")
    try:
        actor_class: Any = ray.remote(RankActor).options(
            num_cpus=cpus, num_gpus=gpus, max_concurrency=2, scheduling_strategy=PlacementGroupSchedulingStrategy(group)
        )
        actors = [actor_class.remote(runner.pack(Host, f"{__name__}:Rank", ())) for _ in range(ranks)]
        environments = rank_environments(ray.get([_call(actor, "location") for actor in actors]))
        ray.get([_call(actors[index], "configure", environment) for index, environment in environments.items()])
        yield [actors[index] for index in environments]
    finally:
        remove_placement_group(group)  # which kills its actors


def rank_environments(locations: list[tuple[str, list[Any]]]) -> dict[int, dict[str, str]]:
    """From each actor's node and GPUs, the variables that torchrun would set: by actor, in the order of the ranks.

    A node's ranks are neighbours, and see each other's GPUs, which NCCL needs to use NVLink.
    """
    by_node = defaultdict(list)
    for index, (node, _) in enumerate(locations):
        by_node[node].append(index)
    environments: dict[int, dict[str, str]] = {}
    for indices in by_node.values():
        indices.sort(key=lambda index: str(locations[index][1]))
        gpus = ",".join(str(gpu) for index in indices for gpu in locations[index][1])
        for local_rank, index in enumerate(indices):
            environments[index] = {
                "RANK": str(len(environments)),
                "WORLD_SIZE": str(len(locations)),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(len(indices)),
            } | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {})
    return environments


def _follow(first_rank: Any, calls: list[Any], report: Report) -> list[ray.exceptions.RayError]:
    """Passes reports up and a stop down, until all ranks have finished or some have failed. Returns the failures."""
    failures: list[ray.exceptions.RayError] = []
    while calls and not failures:
        finished, calls = ray.wait(calls, num_returns=len(calls), timeout=_POLL_SECONDS)
        for call in finished:
            try:
                ray.get(call)
            except ray.exceptions.RayError as error:
                failures.append(error)
        reports, is_deferred = ray.get(_call(first_rank, "poll", stop_requested()))
        defer_stop(announce_checkpoint if is_deferred else None)
        for row in reports:
            report(row)
        if not is_deferred:
            raise_if_stop_requested()
    return failures


def _raise_unless_transient(failures: list[ray.exceptions.RayError]) -> None:
    """One rank's failure breaks the others' collectives, so the most telling one counts."""
    causes = [error.cause if isinstance(error, ray.exceptions.RayTaskError) else error for error in failures]
    for cause in causes:
        if isinstance(cause, UnusableNodeError):
            raise UserError(str(cause))
        if isinstance(cause, UserError | RunError | OSError) and not _is_transient(cause):
            raise cause
    raise_if_stop_requested()
    if failures and not any(map(_is_transient, causes)):
        if isinstance(failures[0], ray.exceptions.RayTaskError):
            raise failures[0]
        raise RunError(f"Ray could not run the training: {' '.join(str(failures[0]).split())[:500]}")


def _is_transient(failure: BaseException) -> bool:
    if isinstance(failure, StoreDown):
        return False
    # A rank may notice another's death before Ray does, and gloo has no class of error for that.
    lost_peer = type(failure) is RuntimeError and " by peer" in str(failure)
    return lost_peer or isinstance(failure, (*_DEATHS, ConnectionError, TimeoutError, dist.DistError))
