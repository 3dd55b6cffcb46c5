"""How tasks hand out work, without knowing who does it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Runner(Protocol):
    workers: int

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """Like the built-in map. Calls may run anywhere, at once, and more than once."""


class InProcess:
    """Does the work here and now, for commands that start no engine."""

    def __init__(self, workers: int = 1) -> None:
        self.workers = workers

    def map(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        return [function(*call) for call in zip(*arguments, strict=True)]


def batches(items: Iterable[Item], weight: Callable[[Item], float], limit: float) -> Iterator[list[Item]]:
    """Consecutive items of at most `limit` in weight; a heavier item goes alone."""
    batch: list[Item] = []
    total = 0.0
    for item in items:
        own = weight(item)
        if batch and total + own > limit:
            yield batch
            batch, total = [], 0.0
        batch.append(item)
        total += own
    if batch:
        yield batch


def shares(items: Sequence[Item], weight: Callable[[Item], float], limit: float, workers: int) -> list[list[Item]]:
    """Batches that are heavy enough to be worth a task, yet many enough to keep every worker busy."""
    even = sum(map(weight, items)) / (4 * workers)
    return list(batches(items, weight, min(limit, max(even, limit / 32))))
