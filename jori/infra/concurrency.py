"""Many coroutines at once, in order and in bounded memory."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from jori.infra import storage
from jori.infra.signals import stop_deferred

Item = TypeVar("Item")
Result = TypeVar("Result")


class Limiter:
    """Lets at most `size` calls run. One map starts all its calls before the next starts any, so work ends evenly."""

    def __init__(self, size: int) -> None:
        self._slots, self._starting = asyncio.Semaphore(size), asyncio.Lock()

    async def map(self, function: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
        results: list[Any] = []

        async def call(index: int, item: Item) -> None:
            results[index] = await function(item)

        async with asyncio.TaskGroup() as group, self._starting:
            for index, item in enumerate(items):
                await self._slots.acquire()
                results.append(None)
                group.create_task(call(index, item)).add_done_callback(lambda _: self._slots.release())
        return results


async def together(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Like gather, but a failure stops the others."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


async def in_store(where: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that mostly waits on the store of `where`. On local disk, a thread would only slow it."""
    if storage.is_remote(where):
        return await asyncio.to_thread(function, *arguments)
    return function(*arguments)


async def _cancelled_by_signal(main: Coroutine[Any, Any, Result]) -> Result:
    """Cancelling lets every coroutine clean up, which an exception in the middle of the loop's own code may not."""
    task = asyncio.ensure_future(main)
    with stop_deferred(partial(task.get_loop().call_soon_threadsafe, task.cancel)):
        await asyncio.wait([task])
    return task.result()


def run_loop(main: Coroutine[Any, Any, Result]) -> Result:
    """Of the errors that stop it, the first is raised as it is."""
    try:
        with asyncio.Runner() as loop:
            loop.get_loop().set_default_executor(ThreadPoolExecutor(storage.REQUESTS_AT_ONCE))
            return loop.run(_cancelled_by_signal(main))
    except BaseExceptionGroup as errors:
        first: BaseException = errors
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    raise first
