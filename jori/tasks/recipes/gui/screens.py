"""Brings each screenshot together with all its questions, from whatever shards, so that it is decoded once."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra import storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.coordinates.conventions import Point
from jori.tasks.data.coordinates.profiles import frame_size, read_point
from jori.tasks.data.images.find import locate_rows
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import values_at, with_columns
from jori.tasks.recipes.gui import memory, verdicts
from jori.tasks.recipes.gui.memory import Known, Range
from jori.tasks.recipes.gui.screenshot import Seen, examine
from jori.tasks.recipes.gui.setup import Setup
from jori.tasks.recipes.gui.verdicts import Decision

PROBE_SAMPLES = 200
_AUDITED = 2**64 // 20
_ROWS_A_PARTITION, _MOST_PARTITIONS = 16_000, 4096
_SENT = (
    "key",
    "draw",
    "dataset",
    "task",
    "domain",
    "instruction",
    "target",
    "action",
    "space",
    "max_pixels",
    "unchecked",
)


class Question(NamedTuple):
    key: int
    draw: int
    dataset: str
    task: str
    domain: str | None
    instruction: str
    target: list[float]
    action: str | None
    space: str
    max_pixels: int
    unchecked: str | None
    fresh: bool  # whether this run read it
    first: dict[str, Any] | None  # a prediction from a file
    second: dict[str, Any] | None

    def asked_of(self, setup: Setup, verifier: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{setup.salts[verifier]}{self.instruction}".encode())

    def is_audited(self, setup: Setup) -> bool:
        """Whether the second verifier has its say whatever the first said."""
        return self.draw < _AUDITED or setup.settings.cross_check.classify_all or "second" not in setup.salts


@dataclass
class Screen:
    bucket: int
    path: str | None
    file: str  # its path and stamp
    known: Known | None  # None until it has been opened
    questions: list[Question]

    @property
    def seen(self) -> Seen:
        assert self.known
        return self.known.seen

    def flaw(self, setup: Setup) -> Decision | None:
        if self.seen.problem:
            return Decision("screenshot", self.seen.problem)
        return verdicts.too_plain(setup.settings.screenshot, self.seen.std or 0, self.seen.entropy or 0)

    def label(self, question: Question) -> list[float] | None:
        """From 0 to 1, or None if any of the question's places is off the screen."""
        corner = verdicts.extent(question.space, question.max_pixels, self.seen.width or 1, self.seen.height or 1)
        if question.action and None in [verdicts.on_screen(place, corner) for place in marks.places(question.action)]:
            return None
        return verdicts.on_screen(question.target, corner)

    def frame(self, setup: Setup, verifier: str) -> tuple[int, int]:
        return frame_size(setup.profiles[verifier] or "qwen3-vl", self.seen.width or 1, self.seen.height or 1)

    def point(self, setup: Setup, question: Question, verifier: str) -> Point:
        """None if it has yet to be asked for."""
        if verifier in setup.salts:
            pointed = self.known and self.known.points.get(question.asked_of(setup, verifier))
            return pointed.point if pointed else None
        given, profile = getattr(question, verifier), setup.profiles[verifier]
        if given and given["reply"] and profile:
            return read_point(profile, given["reply"], self.frame(setup, verifier)) or []
        return given["point"] if given else []

    def to_hear(self, setup: Setup, question: Question, label: list[float]) -> Sequence[str]:
        """If the first verifier is near, the sample stays whatever the second says."""
        if question.unchecked or not setup.profiles:
            return ()
        if question.is_audited(setup):
            return "first", "second"
        first = self.point(setup, question, "first")
        return ("first",) if first is None or verdicts.is_near(setup.settings, label, first) else ("first", "second")

    def to_ask(self, setup: Setup, question: Question) -> list[str]:
        """For a screenshot without a flaw."""
        label = self.label(question)
        heard = () if label is None else self.to_hear(setup, question, label)
        return [verifier for verifier in heard if self.point(setup, question, verifier) is None]

    def is_open(self, setup: Setup) -> bool:
        if self.known is None:
            return True
        return bool(setup.live) and not self.flaw(setup) and any(self.to_ask(setup, one) for one in self.questions)


class Partition(NamedTuple):
    range: Range
    samples: Inbox
    open_screens: int  # that have yet to be opened or asked about
    digest: int  # of the files found; those of all partitions add up alike however they were cut
    measured: int  # samples of earlier runs whose screenshot is new
    candidates: list[Screen]  # for the check of the verifiers, with only the questions drawn for it


def gather_screens(
    run: Run, setup: Setup, groups: Sequence[RowGroup], fresh: set[int], predictions: Sequence[Mapping[str, Inbox]]
) -> list[Partition]:
    rows = sum(shard.rows for group in groups for shard in group.shards)
    wanted = max(rows // _ROWS_A_PARTITION, min(8 * run.runner.workers, rows // 8), 1)
    count = min(1 << (wanted - 1).bit_length(), _MOST_PARTITIONS)
    send = partial(_send, run.output, run.scratch, count)
    own_fresh = [[shard.number for shard in group.shards if shard.number in fresh] for group in groups]
    sent, counts = zip(*run.runner.map("sort by screenshot", send, groups, own_fresh, predictions), strict=True)
    is_probed = setup.profiles and setup.settings.cross_check.min_near_share
    bounds = _probed(sum(counts, Counter[str]()), groups[0].highest_draw) if is_probed else {}
    prepare = partial(_prepare, run.output, run.scratch, setup, bounds)
    partitions = run.runner.map("screenshots", prepare, memory.ranges(run.output, count), route(sent))
    run.work.measured += sum(partition.measured for partition in partitions)
    return partitions


def _probed(checked: Counter[str], highest_draw: int) -> dict[str, tuple[int, str]]:
    """For each dataset, the draws that are candidates, and the name to check it under. Small ones go together."""
    small = sorted(name for name, count in checked.items() if count < PROBE_SAMPLES)
    pools = [[name] for name in checked.keys() - small] + [small]
    return {
        # About twice as many as are needed, since some will have a bad screenshot.
        name: (2 * PROBE_SAMPLES * (highest_draw + 1) // size, pool[0] + f" and {len(pool) - 1} more" * (len(pool) > 1))
        for pool in pools
        if (size := sum(checked[name] for name in pool)) >= PROBE_SAMPLES
        for name in pool
    }


def _send(
    output: str, scratch: str, count: int, group: RowGroup, fresh: list[int], predictions: Mapping[str, Inbox]
) -> tuple[Outbox, Counter[str]]:
    rows = load_rows(output, group)
    rows = rows.filter(rows["problem"].is_null())
    keys, references = rows["key"].to_numpy(), pc.list_flatten(rows["images"])
    is_absolute = pc.match_substring_regex(references, "^(/|s3://)")
    joined = pc.if_else(is_absolute, references, pc.binary_join_element_wise(rows["image_root"], references, "/"))
    paths = joined.combine_chunks().dictionary_encode()
    hashes = [xxhash.xxh32_intdigest(posixpath.normpath(path).encode()) >> 16 for path in paths.dictionary.to_pylist()]
    buckets = np.array(hashes, np.int32)[paths.indices.to_numpy()]
    given: dict[str, Any] = dict.fromkeys(("first", "second"), pa.nulls(len(rows)))
    for name, inbox in predictions.items():
        found = gather(inbox)
        given[name] = values_at(keys, with_columns(found, both=found.drop_columns("key").to_struct_array()), "both")
    table = with_columns(
        rows.select(_SENT),
        fresh=np.isin(keys >> np.uint64(32), fresh),
        **given,
        bucket=buckets,
        image_root=rows["image_root"],
        images=rows["images"],
    )
    checked = Counter(rows["dataset"].filter(rows["unchecked"].is_null()).to_pylist())
    return scatter(scratch, table, buckets // (memory.BUCKETS // count), count), checked


def _prepare(
    output: str, scratch: str, setup: Setup, bounds: Mapping[str, tuple[int, str]], own: Range, sent: Inbox
) -> Partition:
    table = locate_rows(gather(sent))
    known = memory.recall(output, own)
    screens = _screens(table, known)
    unopened = [screen for screen in screens if screen.known is None]
    measured = sum(not question.fresh for screen in unopened for question in screen.questions)
    if unopened and not setup.live:  # otherwise they are opened as the verifiers get to them
        for screen, seen in zip(unopened, storage.overlapped(unopened[0].file, _examined, unopened), strict=True):
            known[screen.file] = screen.known = Known(screen.bucket, seen, {})
        own = memory.remember(output, own, known)
    digest = sum(xxhash.xxh3_64_intdigest(screen.file.encode()) * len(screen.questions) for screen in screens)
    candidates = [
        Screen(screen.bucket, screen.path, screen.file, screen.known, drawn)
        for screen in screens
        if (
            drawn := [
                one._replace(dataset=bounds[one.dataset][1]) for one in screen.questions if _is_drawn(one, bounds)
            ]
        )
    ]
    open_screens = sum(screen.is_open(setup) for screen in screens)
    return Partition(own, stash(scratch, table), open_screens, digest, measured, candidates)


def _is_drawn(question: Question, bounds: Mapping[str, tuple[int, str]]) -> bool:
    return not question.unchecked and question.dataset in bounds and question.draw < bounds[question.dataset][0]


def _examined(screen: Screen) -> Seen:
    return examine(storage.read(str(screen.path)))[0]


def _screens(table: pa.Table, known: Mapping[str, Known]) -> list[Screen]:
    screens: dict[str, Screen] = {}
    questions = map(Question._make, zip(*table.select(Question._fields).to_pydict().values(), strict=True))
    places = zip(*table.select(["bucket", "path", "file", "image_problem"]).to_pydict().values(), strict=True)
    for question, (bucket, path, file, problem) in zip(questions, places, strict=True):
        if file not in screens:
            unusable = problem and Known(bucket, Seen(None, None, None, None, None, problem), {})
            screens[file] = Screen(bucket, path, file, unusable or known.get(file), [])
        screens[file].questions.append(question)
    return list(screens.values())


def load_screens(output: str, partition: Partition, news: Mapping[str, Known]) -> tuple[list[Screen], Range]:
    """`news` is kept for later runs."""
    known = memory.recall(output, partition.range) | dict(news)
    own = memory.remember(output, partition.range, known) if news else partition.range
    return _screens(gather(partition.samples), known), own
