"""The model loop, which keeps the servers full while workers prepare and write groups of records."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jori.infra.concurrency import run_loop
from jori.infra.models.client import Client, model_client
from jori.infra.models.hosting import check_installed
from jori.infra.progress import progress
from jori.infra.runner import Runner
from jori.schemas.models import Role
from jori.tasks.engine.run import Run

Group = TypeVar("Group")
Item = TypeVar("Item")
Answer = TypeVar("Answer")
Result = TypeVar("Result")
_ITEMS_AHEAD = 20_000  # about as many wait in the driver, unless two groups alone have more


class ModelStep(NamedTuple, Generic[Group, Item, Answer, Result]):
    """A step that asks models about the items in groups of records."""

    label: str
    unit: str  # of its items
    size: Callable[[Group], int]  # its items, with those that are answered already; only the progress bar goes by it
    pending: Callable[[Group], Sequence[Item]]  # on a worker: a group's items that have no stored answer
    ask: Callable[[Client, Item], Awaitable[Answer]]  # in the event loop, for many items at once
    finish: Callable[[Group, list[Answer]], Result]  # on a worker, with the answers in the order of the items
    prepare: Callable[[Client], Awaitable[None]] | None = None  # before any group is opened
    requests_per_item: int = 1  # if an item has several open at once, fewer items are under way
    uses_workers: bool = False  # if an item mostly waits for workers before it asks, more items are under way


def ask_groups(
    run: Run, roles: Mapping[str, Role], step: ModelStep[Group, Item, Answer, Result], groups: Sequence[Group]
) -> list[Result]:
    """Groups are opened ahead of the servers, and each is finished as soon as its last answer is in."""

    async def ask_all(client: Client) -> list[Result]:
        window = max(client.window // step.requests_per_item, 2) + step.uses_workers * run.runner.in_flight
        under_way, turn = asyncio.Semaphore(window), asyncio.Lock()
        backlog = _Backlog(run.runner, window)

        async def ask(item: Item) -> Answer:
            answer = await step.ask(client, item)
            advance()
            return answer

        async def work_through(group: Group) -> Result:
            items, calls = await client.compute(step.pending, group), []
            backlog.note_size(len(items))
            advance(step.size(group) - len(items))
            async with asyncio.TaskGroup() as asking, turn:  # one group's items all start before the next's
                for item in items:
                    await under_way.acquire()
                    calls.append(asking.create_task(ask(item)))
                    calls[-1].add_done_callback(lambda _: under_way.release())
                backlog.leave()
            return await client.compute(step.finish, group, [call.result() for call in calls])

        if step.prepare:
            await step.prepare(client)
        with progress(step.label, sum(map(step.size, groups)), step.unit) as advance:
            async with asyncio.TaskGroup() as working:
                results = []
                for group in groups:
                    await backlog.enter()
                    results.append(working.create_task(work_through(group)))
        return [result.result() for result in results]

    return with_client(run, roles, ask_all)


class _Backlog:
    """Limits the groups that are being opened or whose items wait for their turn: many small ones, or a few large."""

    def __init__(self, runner: Runner, window: int) -> None:
        self._runner, self._window, self._groups, self._changed = runner, window, 0, asyncio.Event()
        self._typical_size = float(_ITEMS_AHEAD)

    async def enter(self) -> None:
        while self._groups >= self._most_groups():
            self._changed.clear()
            await self._changed.wait()
        self._groups += 1

    def _most_groups(self) -> float:
        size = max(self._typical_size, 1)
        return max(min(_ITEMS_AHEAD / size, self._runner.in_flight + self._window / size), 2)

    def note_size(self, items: int) -> None:
        """The estimate rises at once, to bound memory, and falls quickly, to fill the servers."""
        self._typical_size = max(items, self._typical_size / 16)
        self._changed.set()

    def leave(self) -> None:
        self._groups -= 1
        self._changed.set()


def with_client(run: Run, roles: Mapping[str, Role], work: Callable[[Client], Awaitable[Result]]) -> Result:
    models = run.settings.models
    if run.head and not run.head.manifest.is_trial:  # all that is left to ask may be what failed before
        models = models.model_copy(update={"give_up_after": None})

    async def main() -> Result:
        async with model_client(run.output, models, roles, run.runner, run.hosting, run.reply_scope) as client:
            result = await work(client)
            run.work.model_calls += client.calls
            return result

    return run_loop(main())


def check_servers(run: Run, roles: Mapping[str, Role]) -> None:
    """Before any engine starts. The models that the run starts itself are checked then."""
    check_installed(roles)
    given = {name: role for name, role in roles.items() if isinstance(role.url, list)}
    with_client(run, given, lambda client: client.ready(*given))


def check_servers_for_new_input(run: Run, roles: Mapping[str, Role]) -> None:
    """With the same input, stored replies may do; each server is then checked when it is first needed."""
    if run.previous is None or run.previous.inputs != run.source.stamps:
        check_servers(run, roles)
