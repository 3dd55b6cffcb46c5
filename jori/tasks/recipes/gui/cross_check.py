"""Takes each partition of screenshots past the verifiers, and sends its decisions back to the samples' shards."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jori.infra.concurrency import Limiter
from jori.infra.exchange import Inbox, Outbox, route, scatter
from jori.infra.models.client import COUNTED, Bill, Client
from jori.infra.progress import progress
from jori.tasks.engine.models import with_client
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import first_keys, group_of
from jori.tasks.recipes.gui import verdicts
from jori.tasks.recipes.gui.balance import balance_draw, highest_draws
from jori.tasks.recipes.gui.memory import Known
from jori.tasks.recipes.gui.pointing import Viewing
from jori.tasks.recipes.gui.probe import probe
from jori.tasks.recipes.gui.screens import Partition, Screen, load_screens
from jori.tasks.recipes.gui.setup import Setup
from jori.tasks.recipes.gui.tables import GUI_SIGNALS
from jori.tasks.recipes.gui.verdicts import Decision

_OF_THE_SAMPLE = (*Decision._fields, "target", "audited", "first_point", "second_point", "opens_image")
_DECIDED = pa.schema(
    {"key": pa.uint64()}
    | {name: GUI_SIGNALS.field(name).type for name in _OF_THE_SAMPLE}
    | {"location": pa.string(), "hash": pa.string(), "width": pa.int64(), "height": pa.int64()}
    | {"std": pa.float64(), "entropy": pa.float64(), "problem": pa.string()}
)


class Checked(NamedTuple):
    decisions: list[Inbox]  # for each group
    highest_draws: dict[str, int]  # that stay in each domain
    bill: Bill
    entries: list[str]


class _Decided(NamedTuple):
    decisions: Outbox
    passing: dict[str, np.ndarray]  # their draws for balancing, by domain
    bill: Bill
    entries: list[str]


def cross_check(run: Run, setup: Setup, groups: Sequence[RowGroup], partitions: Sequence[Partition]) -> Checked:
    first = first_keys([group.shards for group in groups])
    open_screens = sum(partition.open_screens for partition in partitions)

    async def check_all(client: Client) -> list[_Decided]:
        await client.ready(*setup.live if open_screens else ())
        opened, viewing_gate = await probe(client, setup, partitions), Limiter(client.window)

        async def view(screen: Screen) -> None:
            viewing = opened.pop(screen.file, None) or Viewing(client, setup, screen)
            screen.known, viewing.screen = viewing.screen.known, screen
            await viewing.ask_all()
            advance()

        async def check(partition: Partition) -> _Decided:
            screens = (
                await client.compute(_open_screens, run.output, setup, partition) if partition.open_screens else []
            )
            await viewing_gate.map(view, screens)
            news = {screen.file: screen.known for screen in screens}
            return await client.compute(_decide, run.output, run.scratch, setup, first, partition, news)

        # A small partition may hold fewer screenshots than it takes to fill the servers.
        at_once = run.runner.in_flight + client.window * len(partitions) // max(open_screens, client.window)
        with progress("cross-check", open_screens, "screenshots") as advance:
            return await Limiter(at_once).map(check, [partition._replace(candidates=[]) for partition in partitions])

    decided = with_client(run, {name: setup.roles[name] for name in setup.live}, check_all)
    passing = defaultdict(list)
    for one in decided:
        for domain, draws in one.passing.items():
            passing[domain].append(draws)
    return Checked(
        route([one.decisions for one in decided]),
        highest_draws(setup.settings.balance, {domain: np.concatenate(own) for domain, own in passing.items()}),
        sum((one.bill for one in decided), Counter()),
        sorted({name for one in decided for name in one.entries}),
    )


def _open_screens(output: str, setup: Setup, partition: Partition) -> list[Screen]:
    return [screen for screen in load_screens(output, partition, {})[0] if screen.is_open(setup)]


def _decide(
    output: str, scratch: str, setup: Setup, first: np.ndarray, partition: Partition, news: Mapping[str, Known]
) -> _Decided:
    screens, own = load_screens(output, partition, news)
    rows: list[tuple[Any, ...]] = []
    passing: dict[str, list[int]] = defaultdict(list)
    bill: Bill = Counter()
    for screen in screens:
        decided = list(_decide_screen(setup, screen, bill))
        # The sample that stands for its screenshot is the last to go.
        openers: dict[tuple[Any, ...], tuple[bool, int]] = {}
        for question, (decision, *_) in zip(screen.questions, decided, strict=True):
            kind, rank = (
                (question.dataset, question.task, question.domain),
                (bool(decision.stage), balance_draw(question.draw)),
            )
            openers[kind] = min(openers.get(kind, rank), rank)
            if question.domain and not decision.stage and setup.settings.balance.enabled:
                passing[question.domain].append(rank[1])
        opening = {draw for _, draw in openers.values()}
        for question, (decision, *rest) in zip(screen.questions, decided, strict=True):
            rows.append(
                (question.key, *decision, *rest, balance_draw(question.draw) in opening, screen.path, *screen.seen)
            )
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=_DECIDED) if rows else _DECIDED.empty_table()
    sent = scatter(scratch, table, group_of(table["key"].to_numpy(), first), len(first))
    return _Decided(sent, {domain: np.array(draws, np.uint64) for domain, draws in passing.items()}, bill, own.entries)


def _decide_screen(setup: Setup, screen: Screen, bill: Bill) -> list[tuple[Any, ...]]:
    """Each question's decision, label, whether it is audited, and its two points."""
    flaw, decided, billed = screen.flaw(setup), [], set()
    for question in screen.questions:
        label = None if screen.seen.problem else screen.label(question)
        heard = () if flaw or label is None else screen.to_hear(setup, question, label)
        # Points that only an earlier run needed stay out, or the rows would depend on the cache.
        first, second = (screen.point(setup, question, name) if name in heard else None for name in ("first", "second"))
        if label is None or not heard:
            decision = flaw or (verdicts.OFF_SCREEN if label is None else Decision())
        else:
            decision = verdicts.classify(setup.settings, label, first, second)
        asked_for = {(name, question.asked_of(setup, name)) for name in heard if name in setup.salts}
        if decision.reason == "unverified" and screen.known:
            refusals = [problem for _, key in sorted(asked_for) if (problem := screen.known.points[key].problem)]
            decision = decision._replace(reason=refusals[0]) if refusals else decision
        decided.append((decision, label, bool(heard) and question.is_audited(setup), first, second))
        billed |= asked_for
    for name, asked in billed:
        assert screen.known
        for what, count in zip(COUNTED, screen.known.points[asked][1:-1], strict=True):
            bill[f"{name}/point/{what}"] += count
    return decided
