"""How tasks hand out work, without knowing who does it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from typing import Any, Protocol, TypeVar

from jori.infra.storage.base import StoreDown

Item = TypeVar("Item")
Result = TypeVar("Result")
RETRIES = 3


class Hosted(Protocol):
    """An object that lives elsewhere, and takes one call at a time."""

    async def call(self, method: str, *arguments: Any) -> Any: ...

    def close(self) -> None: ...


class Runner(Protocol):
    workers: int

    @property
    def in_flight(self) -> int:
        """How many calls keep the workers busy."""

    def require(self, places: Iterable[str]) -> None:
        """Refuse workers, present or future, that do not see these files and folders."""

    def preload(self, function: Callable[[], object]) -> None:
        """Have a worker call this before it unpickles each later call, which may name a module that this installs."""

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """Like the built-in map. Calls may run anywhere, at once, and more than once."""

    def map_on_actors(self, label: str, function: Callable[..., Result], tasks: Sequence[Any]) -> list[Result]:
        """Like `map`, for a function that holds a model: on a few processes that each have a GPU, or several cores."""

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """One such call, from an event loop."""

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        """`class_name` is module:name, so that only the host imports it."""


class Host:
    """Makes its object at the first call, so that a failure to make it is that call's error."""

    def __init__(self, class_name: str, arguments: Sequence[Any]) -> None:
        self._class_name, self._arguments, self._object = class_name, arguments, None

    def call(self, method: str, *arguments: Any) -> Any:
        self._object = self._object or resolve_name(self._class_name)(*self._arguments)
        return getattr(self._object, method)(*arguments)


class _HostedInThread:
    _thread = ThreadPoolExecutor(1)  # for all, since transformers cannot load two models at once in one process

    def __init__(self, host: Host) -> None:
        self._host = host

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._host.call, method, *arguments))

    def close(self) -> None:
        del self._host


class InProcess:
    """Does the work here and now, for commands that start no engine."""

    def __init__(self, workers: int = 1) -> None:
        self.workers = self.in_flight = workers

    def require(self, places: Iterable[str]) -> None:
        """This process sees what it sees."""

    def preload(self, function: Callable[[], object]) -> None:
        """This process has its modules already."""

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        return [function(*call) for call in zip(*arguments, strict=True)]

    def map_on_actors(self, label: str, function: Callable[..., Result], tasks: Sequence[Any]) -> list[Result]:
        return self.map(label, function, tasks)

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.to_thread(function, *arguments)

    def host(self, class_name: str, *arguments: Any) -> Hosted:
        return _HostedInThread(Host(class_name, arguments))


def retrying(function: Callable[..., Result], *arguments: Any) -> Result:
    """Of errors, only a lost connection is worth another try."""
    for attempt in range(RETRIES):
        try:
            return function(*arguments)
        except StoreDown:
            raise
        except (ConnectionError, TimeoutError):
            time.sleep(2**attempt)
    return function(*arguments)


def batches(items: Iterable[Item], weight: Callable[[Item], float], limit: float) -> Iterator[list[Item]]:
    """Consecutive items of at most `limit` in weight; a heavier item goes alone."""
    batch: list[Item] = []
    total = 0.0
    for item in items:
        item_weight = weight(item)
        if batch and total + item_weight > limit:
            yield batch
            batch, total = [], 0.0
        batch.append(item)
        total += item_weight
    if batch:
        yield batch


def shares(items: Sequence[Item], weight: Callable[[Item], float], limit: float, workers: int) -> list[list[Item]]:
    """Batches that are heavy enough to be worth a task, yet many enough to keep every worker busy."""
    even = sum(map(weight, items)) / (4 * workers)
    return list(batches(items, weight, min(limit, max(even, limit / 32))))


def by_turns(groups: Iterable[Iterable[Item]]) -> list[Item]:
    """Every group gives its first item before any gives a second."""
    return [item for turn in itertools.zip_longest(*groups) for item in turn if item is not None]
