"""Asks the verifiers where each instruction points, and sends the decisions back to the samples' groups."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from jori.infra import storage
from jori.infra.concurrency import Limiter, together
from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, Outbox, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.models.client import COUNTED, Bill, Client
from jori.infra.models.requests import Picture
from jori.infra.models.service import BadReply
from jori.schemas.gui import Profile
from jori.tasks.data.coordinates.conventions import Point
from jori.tasks.data.coordinates.profiles import point_request, read_point
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import first_keys, group_of
from jori.tasks.recipes.gui.decide import (
    VERIFIERS,
    Decision,
    balance_draw,
    decide_sample,
    first_surplus_draws,
    is_near,
    passing_draws,
)
from jori.tasks.recipes.gui.screens import PROBE_SAMPLES, Answer, Measurements, Partition, Sample, Screen
from jori.tasks.recipes.gui.screenshot import ScreenshotStats, examine
from jori.tasks.recipes.gui.tables import GUI_SIGNALS

if TYPE_CHECKING:
    from jori.tasks.recipes.gui.recipe import Gui

Frames = dict[tuple[int, int], bytes]  # the screenshot as each verifier gets it, by size
_SAMPLE_SIGNALS = (*Decision._fields, "target", "audited", "first_point", "second_point", "domain", "opens_image")
_DECIDED = pa.schema(
    {"key": pa.uint64(), "balance_draw": pa.uint64()}
    | {name: GUI_SIGNALS.field(name).type for name in _SAMPLE_SIGNALS}
    | {"location": pa.string(), "hash": pa.string(), "width": pa.int64(), "height": pa.int64()}
    | {"std": pa.float64(), "entropy": pa.float64(), "problem": pa.string()}
)
# A verifier that is near on 30% is near on 14 of 20 once in 4,000 times, so one that is needs no more probing.
_FIRST_PROBE_SAMPLES, _CLEAR_MARGIN = 20, 0.4
_MIN_PROBE_SAMPLES = 50
_MAX_KEPT_FRAME_BYTES = 256 << 20


class Checked(NamedTuple):
    decisions: list[Inbox]  # for each group
    first_surplus: dict[str, int]  # the lowest draw that balancing rejects, by domain
    bill: Bill
    entries: list[str]


class _DecidedPartition(NamedTuple):
    decisions: Outbox
    passing: dict[str, np.ndarray]  # their draws for balancing, by domain
    bill: Bill
    entries: list[str]


def cross_check(run: Run, recipe: "Gui", groups: Sequence[RowGroup], partitions: Sequence[Partition]) -> Checked:
    probed: dict[str, _ScreenContext] = {}

    async def prepare(client: Client) -> None:
        if any(partition.pending_screens for partition in partitions):
            await client.ready(*recipe.live_verifiers)
        probed.update(await _probe(client, recipe, partitions))

    async def ask(client: Client, screen: Screen) -> tuple[str, Measurements]:
        context = probed.pop(screen.file, None) or _ScreenContext(client, recipe, screen)
        screen.measured, context.screen = context.screen.measured, screen  # the probe had only some of its samples
        await context.ask_all()
        assert screen.measured
        return screen.file, screen.measured

    group_keys = first_keys([group.shards for group in groups])
    step = ModelStep[Partition, Screen, tuple[str, Measurements], _DecidedPartition](
        "cross-check",
        "screenshots",
        size=lambda partition: partition.pending_screens,
        pending=partial(_pending_screens, recipe, run.output),
        ask=ask,
        finish=partial(_decide_partition, recipe, run.output, run.scratch, group_keys),
        prepare=prepare,
    )
    roles = {name: recipe.models[name] for name in recipe.live_verifiers}
    decided = ask_groups(run, roles, step, [partition._replace(probe_screens=[]) for partition in partitions])
    return Checked(
        route([partition.decisions for partition in decided]),
        first_surplus_draws(recipe.settings.balance, [partition.passing for partition in decided]),
        sum((partition.bill for partition in decided), Counter()),
        sorted({name for partition in decided for name in partition.entries}),
    )


def _pending_screens(recipe: "Gui", output: str, partition: Partition) -> list[Screen]:
    screens = partition.load_screens(output, {})[0] if partition.pending_screens else []
    return [screen for screen in screens if screen.is_pending(recipe)]


def _decode(path: str, profiles: Sequence[Profile], minimums: tuple[float, float]) -> tuple[ScreenshotStats, Frames]:
    return examine(storage.read(path), profiles, minimums)


class _ScreenContext:
    """Request context for one screenshot. One decoding gives its statistics and frames; stored replies need none."""

    def __init__(self, client: Client, recipe: "Gui", screen: Screen) -> None:
        self.client, self.recipe, self.screen = client, recipe, screen
        self.frames: Frames | None = None
        self._decoding = asyncio.Lock()
        self._pictures: dict[tuple[int, int], Picture] = {}

    async def _decode_once(self) -> Frames:
        screen, limits = self.screen, self.recipe.settings.screenshot
        async with self._decoding:
            if self.frames is None:
                is_checked = not all(sample.unchecked for sample in screen.samples)
                profiles = [self.recipe.profiles[name] for name in self.recipe.live_verifiers if is_checked]
                minimums = limits.min_std or 0, limits.min_entropy or 0
                stats, self.frames = await self.client.compute(_decode, screen.path, profiles, minimums)
                screen.measured = screen.measured or Measurements(screen.bucket, stats, {})
        return self.frames

    async def _frame(self, size: tuple[int, int]) -> bytes:
        if size not in (frames := await self._decode_once()):
            raise OSError(f"{self.screen.path} changed during the run. Run the flow again.")
        return frames[size]

    async def is_usable(self) -> bool:
        if self.screen.measured is None:
            await self._decode_once()
        return self.screen.flaw(self.recipe) is None

    async def point(self, sample: Sample, verifier: str) -> Point:
        recipe, screen, profile = self.recipe, self.screen, self.recipe.profiles[verifier]
        if screen.point(recipe, sample, verifier) is None and screen.measured and profile:
            frame = screen.frame(recipe, verifier)
            if frame not in self._pictures:
                self._pictures[frame] = Picture(fingerprint(screen.stats.hash, frame), partial(self._frame, frame))
            request = point_request(profile, recipe.prompts, self._pictures[frame], frame, sample.instruction)
            bill: Bill = Counter()
            point = problem = None
            try:
                point = await self.client.ask(bill, verifier, request, lambda reply: read_point(profile, reply, frame))
            except BadReply as bad:
                problem = None if bad.said else bad.reason
            calls, input_tokens, output_tokens = (bill[f"{verifier}/{request.purpose}/{what}"] for what in COUNTED)
            answer = Answer(list(point or ()), calls, input_tokens, output_tokens, problem)
            screen.measured.answers[sample.answer_key(recipe, verifier)] = answer
        return screen.point(recipe, sample, verifier)

    async def ask_all(self) -> None:
        async def ask(sample: Sample) -> None:
            while verifiers := self.screen.verifiers_to_ask(self.recipe, sample):
                await together(self.point(sample, verifier) for verifier in verifiers)

        if await self.is_usable():
            await together(map(ask, self.screen.samples))
        self._pictures.clear()  # they refer back to this, which would leave the frames to the cycle collector


async def _probe(client: Client, recipe: "Gui", partitions: Sequence[Partition]) -> dict[str, _ScreenContext]:
    """Stops a run whose verifier and labels do not count in the same coordinates, before more is spent.

    Returns the screenshots that it opened, as far as memory allows, so that they are not decoded again.
    """
    by_dataset: dict[str, list[tuple[Sample, _ScreenContext]]] = defaultdict(list)
    for screen in (screen for partition in partitions for screen in partition.probe_screens):
        context = _ScreenContext(client, recipe, screen)
        for sample in screen.samples:
            by_dataset[sample.dataset].append((sample, context))
    opened: dict[str, _ScreenContext] = {}
    free_bytes = _MAX_KEPT_FRAME_BYTES

    async def probe_dataset(dataset: str) -> None:
        nonlocal free_bytes
        drawn = sorted(by_dataset.pop(dataset), key=lambda pair: pair[0].draw)
        await together(_probe_verifier(recipe, dataset, verifier, drawn) for verifier in recipe.profiles)
        for _, context in drawn:
            size = 3 * sum(map(len, (context.frames or {}).values()))  # with their base64
            if 0 < size <= free_bytes and context.screen.file not in opened:
                opened[context.screen.file] = context
                free_bytes -= size

    await Limiter(1 + client.window // (2 * _FIRST_PROBE_SAMPLES)).map(probe_dataset, sorted(by_dataset))
    return opened


async def _probe_verifier(
    recipe: "Gui", dataset: str, verifier: str, drawn: Sequence[tuple[Sample, _ScreenContext]]
) -> None:
    min_share = recipe.settings.cross_check.min_near_share or 0

    async def try_on(sample: Sample, context: _ScreenContext) -> tuple[bool, bool] | None:
        """Whether it is near, and whether it gave a point at all."""
        if not await context.is_usable():
            return None
        # A label that is off the screen is one more sign of a wrong space.
        label = context.screen.label(sample)
        point = await context.point(sample, verifier) if label else [0, 0]
        return bool(label and is_near(recipe.settings, label, point)), bool(point)

    tried: list[tuple[bool, bool]] = []
    for wanted, enough in ((_FIRST_PROBE_SAMPLES, min_share + _CLEAR_MARGIN), (PROBE_SAMPLES, min_share)):
        while drawn and len(tried) < wanted:
            batch, drawn = drawn[: wanted - len(tried)], drawn[wanted - len(tried) :]
            tried += filter(None, await together(try_on(*pair) for pair in batch))
        near = sum(is_close for is_close, _ in tried)
        if near >= round(enough * len(tried), 6):
            return
    if len(tried) >= _MIN_PROBE_SAMPLES:
        silent = sum(not answered for _, answered in tried)
        raise UserError(
            f"The {verifier} verifier is near the label on only {near} of {len(tried)} random samples of the dataset "
            f"{dataset}{f', and gave no readable point on {silent}' if silent else ''}. Its profile "
            f"(models.{verifier}.profile) or the dataset's coordinate space (dataset.space) is most likely wrong, so "
            "the run stopped. If the data really is that hard, lower cross_check.min_near_share."
        )


def _decide_partition(
    recipe: "Gui",
    output: str,
    scratch: str,
    group_keys: np.ndarray,
    partition: Partition,
    new: Sequence[tuple[str, Measurements]],
) -> _DecidedPartition:
    screens, entries = partition.load_screens(output, dict(new))
    bill: Bill = Counter()
    rows = [row for screen in screens for row in _decide_screen(recipe, screen, bill)]
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=_DECIDED) if rows else _DECIDED.empty_table()
    sent = scatter(
        scratch, table.drop_columns("domain"), group_of(table["key"].to_numpy(), group_keys), len(group_keys)
    )
    return _DecidedPartition(sent, passing_draws(recipe.settings.balance, table), bill, entries)


def _decide_screen(recipe: "Gui", screen: Screen, bill: Bill) -> list[tuple[Any, ...]]:
    """Its rows of _DECIDED. Each answer that they rest on is added to `bill` once."""
    assert screen.measured
    flaw, (_, stats, answers) = screen.flaw(recipe), screen.measured
    rows: list[tuple[Any, ...]] = []
    billed: set[tuple[str, int]] = set()
    # In each dataset, task and domain, the sample that would be the last to go stands for the screenshot.
    best_ranks: dict[tuple[str, str, str | None], tuple[bool, int]] = {}
    for sample in screen.samples:
        label = None if stats.problem else screen.label(sample)
        needed = () if flaw or label is None else screen.needed_verifiers(recipe, sample, label)
        # Points that only an earlier run needed stay out, or the rows would depend on the cache.
        first, second = (screen.point(recipe, sample, name) if name in needed else None for name in VERIFIERS)
        asked = [(name, sample.answer_key(recipe, name)) for name in needed if name in recipe.live_verifiers]
        billed.update(asked)
        refusal = (
            next(filter(None, (answers[key].problem for _, key in asked)), None) if [] in (first, second) else None
        )
        decision = decide_sample(recipe.settings, flaw, label, sample.unchecked, first, second, refusal)
        draw, is_audited = balance_draw(sample.draw), bool(needed) and sample.is_audited(recipe)
        kind, rank = (sample.dataset, sample.task, sample.domain), (bool(decision.stage), draw)
        best_ranks[kind] = min(best_ranks.get(kind, rank), rank)
        rows.append((sample.key, draw, *decision, label, is_audited, first, second, sample.domain))
    for name, key in billed:
        for what in COUNTED:
            bill[f"{name}/point/{what}"] += getattr(answers[key], what)
    opening_draws = {draw for _, draw in best_ranks.values()}
    return [(*row, row[1] in opening_draws, screen.path, *stats) for row in rows]
