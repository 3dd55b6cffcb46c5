"""A runner for runs that have little to do. It works in this process, and starts Ray only once that pays."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from jori.infra.cluster import RayRunner, cluster
from jori.infra.runner import Hosted, Runner, retrying

Result = TypeVar("Result")
_SECONDS_WORTH_RAY = 4  # about what it takes to start, with its workers' imports
_current: ContextVar[Runner | None] = ContextVar("on_demand_runner", default=None)


class OnDemand:
    """Models always go to Ray, which keeps them off the event loop and gives them their GPUs."""

    def __init__(self, workers: int | None, stack: ExitStack) -> None:
        self._cap, self._stack = workers, stack
        self._ray: RayRunner | None = None
        self._preloads: list[Callable[[], object]] = []
        self.workers = workers or os.cpu_count() or 1

    def _started(self) -> RayRunner:
        if not self._ray:
            self._ray = self._stack.enter_context(cluster(self._cap))
            self.workers = self._ray.workers
            for function in self._preloads:
                self._ray.preload(function)
        return self._ray

    @property
    def in_flight(self) -> int:
        return self._ray.in_flight if self._ray else self.workers

    def require(self, places: Iterable[str]) -> None:
        """A private cluster sees what this process sees."""

    def preload(self, function: Callable[[], object]) -> None:
        self._ray.preload(function) if self._ray else self._preloads.append(function)

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        results: list[Result] = []
        count, seconds_left = len(arguments[0]), 0.0
        while not self._ray and len(results) < count and seconds_left < _SECONDS_WORTH_RAY:
            started = monotonic()
            results.append(retrying(function, *(values[len(results)] for values in arguments)))
            seconds_left = (monotonic() - started) * (count - len(results))
        if len(results) < count:
            results += self._started().map(label, function, *(values[len(results) :] for values in arguments))
        return results

    def map_on_actors(self, label: str, function: Callable[..., Result], tasks: Sequence[Any]) -> list[Result]:
        return self._started().map_on_actors(label, function, tasks) if tasks else []

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await self._started().call(function, *arguments)

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        return self._started().host(class_name, *arguments)


@contextmanager
def on_demand(workers: int | None) -> Iterator[None]:
    """Within this block, `runner_for` starts no cluster until there is work for one."""
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(OnDemand(workers, stack)))
        yield


def runner_for(workers: int | None) -> AbstractContextManager[Runner]:
    return nullcontext(runner) if (runner := _current.get()) else cluster(workers)
