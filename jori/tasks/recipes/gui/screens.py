"""Brings each screenshot together with all its samples, from whatever shards, and with what the step cache has of it.

So a screenshot is decoded once. Screenshots fall into buckets by their path, and a partition is a range of buckets.
"""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra import cache, storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.hashing import fingerprint
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.coordinates.conventions import Point
from jori.tasks.data.coordinates.profiles import frame_size, read_point
from jori.tasks.data.images.find import locate_rows
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import values_at, with_columns
from jori.tasks.recipes.gui.decide import VERIFIERS, Decision, extent_of, is_near, on_screen, too_plain
from jori.tasks.recipes.gui.screenshot import ScreenshotStats, examine
from jori.tasks.recipes.gui.tables import PLACE

if TYPE_CHECKING:
    from jori.tasks.recipes.gui.recipe import Gui

PROBE_SAMPLES = 200  # per dataset, on which the verifiers are tried first
_AUDITED_BELOW = 2**64 // 20
_BUCKETS, _ROWS_PER_PARTITION, _MAX_PARTITIONS = 1 << 16, 16_000, 4096

_STEP = "screenshots"
_STATS = pa.struct(
    {"hash": pa.string(), "width": pa.int32(), "height": pa.int32()}
    | {"std": pa.float64(), "entropy": pa.float64(), "problem": pa.string()}
)
_ANSWER = pa.struct(
    {"point": PLACE, "calls": pa.int32(), "input_tokens": pa.int64(), "output_tokens": pa.int64()}
    | {"problem": pa.string()}
)
_CACHED = pa.schema(
    {"bucket": pa.int32(), "file": pa.string(), "seen": _STATS, "points": pa.map_(pa.uint64(), _ANSWER)}
)


class Answer(NamedTuple):
    """Of a live verifier."""

    point: list[float]
    calls: int
    input_tokens: int
    output_tokens: int
    problem: str | None  # why the server gave no reply


class Measurements(NamedTuple):
    """What the step cache keeps of a screenshot."""

    bucket: int
    stats: ScreenshotStats
    answers: dict[int, Answer]  # by `Sample.answer_key`


class Sample(NamedTuple):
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

    def answer_key(self, recipe: "Gui", verifier: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{recipe.live_verifiers[verifier]}{self.instruction}".encode())

    def is_audited(self, recipe: "Gui") -> bool:
        """Whether the second verifier counts whatever the first said."""
        costs_nothing = "second" not in recipe.live_verifiers
        return self.draw < _AUDITED_BELOW or recipe.settings.cross_check.classify_all or costs_nothing


@dataclass
class Screen:
    """A screenshot with all its samples."""

    bucket: int
    path: str | None
    file: str  # its path and stamp
    measured: Measurements | None  # None until it has been opened
    samples: list[Sample]

    @property
    def stats(self) -> ScreenshotStats:
        assert self.measured
        return self.measured.stats

    def flaw(self, recipe: "Gui") -> Decision | None:
        if self.stats.problem:
            return Decision("screenshot", self.stats.problem)
        return too_plain(recipe.settings.screenshot, self.stats.std or 0, self.stats.entropy or 0)

    def label(self, sample: Sample) -> list[float] | None:
        """From 0 to 1, or None if any of the sample's places is off the screen."""
        extent = extent_of(sample.space, sample.max_pixels, self.stats.width or 1, self.stats.height or 1)
        if sample.action and None in [on_screen(place, extent) for place in marks.places(sample.action)]:
            return None
        return on_screen(sample.target, extent)

    def frame(self, recipe: "Gui", verifier: str) -> tuple[int, int]:
        return frame_size(recipe.profiles[verifier] or "qwen3-vl", self.stats.width or 1, self.stats.height or 1)

    def point(self, recipe: "Gui", sample: Sample, verifier: str) -> Point:
        """None if it has yet to be asked for."""
        if verifier in recipe.live_verifiers:
            answer = self.measured and self.measured.answers.get(sample.answer_key(recipe, verifier))
            return answer.point if answer else None
        prediction, profile = getattr(sample, verifier), recipe.profiles[verifier]
        if prediction and prediction["reply"] and profile:
            return read_point(profile, prediction["reply"], self.frame(recipe, verifier)) or []
        return prediction["point"] if prediction else []

    def needed_verifiers(self, recipe: "Gui", sample: Sample, label: list[float]) -> Sequence[str]:
        """If the first verifier is near, the sample stays whatever the second says."""
        if sample.unchecked or not recipe.profiles:
            return ()
        if sample.is_audited(recipe):
            return VERIFIERS
        first = self.point(recipe, sample, "first")
        return ("first",) if first is None or is_near(recipe.settings, label, first) else VERIFIERS

    def verifiers_to_ask(self, recipe: "Gui", sample: Sample) -> list[str]:
        """For a screenshot without a flaw."""
        label = self.label(sample)
        needed = () if label is None else self.needed_verifiers(recipe, sample, label)
        return [verifier for verifier in needed if self.point(recipe, sample, verifier) is None]

    def is_pending(self, recipe: "Gui") -> bool:
        """Whether it has yet to be opened or asked about."""
        if self.measured is None:
            return True
        can_ask = bool(recipe.live_verifiers) and not self.flaw(recipe)
        return can_ask and any(self.verifiers_to_ask(recipe, sample) for sample in self.samples)


class BucketRange(NamedTuple):
    """The unit of the step cache. Runs of other sizes cut other ranges."""

    step_key: str
    start: int
    end: int
    entries: list[str]  # that overlap it

    def load(self, output: str) -> dict[str, Measurements]:
        """By `Screen.file`."""
        by_file: dict[str, Measurements] = {}
        within = (pc.field("bucket") >= self.start) & (pc.field("bucket") < self.end)
        for table in storage.overlapped(output, lambda name: cache.get(output, name), self.entries):
            for row in table.filter(within).to_pylist():
                found = by_file.setdefault(row["file"], Measurements(row["bucket"], ScreenshotStats(**row["seen"]), {}))
                found.answers.update((key, Answer(**answer)) for key, answer in row["points"])
        return by_file

    def store(self, output: str, by_file: Mapping[str, Measurements]) -> "BucketRange":
        rows = [
            {
                "bucket": bucket,
                "file": file,
                "seen": tuple(stats),
                "points": [(k, tuple(v)) for k, v in sorted(answers.items())],  # not in the order that they came
            }
            for file, (bucket, stats, answers) in by_file.items()
        ]
        key = f"{self.step_key}-{self.start}-{self.end}"
        return self._replace(entries=[cache.put(output, _STEP, key, "0", pa.Table.from_pylist(rows, _CACHED)).name])


class Partition(NamedTuple):
    buckets: BucketRange
    samples: Inbox
    pending_screens: int
    digest: int  # of the files found; those of all partitions add up alike however they were cut
    measured: int  # samples of earlier runs whose screenshot is new
    probe_screens: list[Screen]  # with only the samples that are drawn for the probe

    def load_screens(self, output: str, new: Mapping[str, Measurements]) -> tuple[list[Screen], list[str]]:
        """Stores `new` for later runs. Also returns the cache entries that hold the screens."""
        by_file = self.buckets.load(output) | dict(new)
        buckets = self.buckets.store(output, by_file) if new else self.buckets
        return _screens(gather(self.samples), by_file), buckets.entries


def group_by_screenshot(
    run: Run, recipe: "Gui", groups: Sequence[RowGroup], fresh: set[int], predictions: Sequence[Mapping[str, Inbox]]
) -> list[Partition]:
    rows = sum(shard.rows for group in groups for shard in group.shards)
    wanted = max(rows // _ROWS_PER_PARTITION, min(8 * run.runner.workers, rows // 8), 1)
    count = min(1 << (wanted - 1).bit_length(), _MAX_PARTITIONS)
    send = partial(_send, run.output, run.scratch, count)
    fresh_by_group = [[shard.number for shard in group.shards if shard.number in fresh] for group in groups]
    sent, counts = zip(*run.runner.map("sort by screenshot", send, groups, fresh_by_group, predictions), strict=True)
    is_probed = recipe.profiles and recipe.settings.cross_check.min_near_share
    pools = _probe_pools(sum(counts, Counter[str]()), groups[0].highest_draw) if is_probed else {}
    prepare = partial(_prepare, run.output, run.scratch, recipe, pools)
    ranges = _bucket_ranges(run.output, recipe.revisions[_STEP], count)
    partitions = run.runner.map("screenshots", prepare, ranges, route(sent))
    run.work.measured += sum(partition.measured for partition in partitions)
    return partitions


def _bucket_ranges(output: str, revision: int, count: int) -> list[BucketRange]:
    """`count` is a power of two. The entries go by file and instruction, so they hold however the rows are read."""
    size, step_key = _BUCKETS // count, fingerprint(_STEP, revision)
    ranges = [BucketRange(step_key, start, start + size, []) for start in range(0, _BUCKETS, size)]
    for key, entry in cache.finished(output, _STEP).items():
        prefix, start, end = key.split("-")
        for overlapping in ranges[int(start) // size : -(-int(end) // size)] if prefix == step_key else ():
            overlapping.entries.append(entry.name)
    return ranges


def _probe_pools(checked: Counter[str], highest_draw: int) -> dict[str, tuple[int, str]]:
    """For each dataset, the draw under which a sample is probed, and the name of its pool. Small ones go together."""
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
    is_absolute = pc.match_substring_regex(references, f"^(/|{'|'.join(storage.SCHEMES)})")
    joined = pc.if_else(is_absolute, references, pc.binary_join_element_wise(rows["image_root"], references, "/"))
    paths = joined.combine_chunks().dictionary_encode()
    hashes = [xxhash.xxh32_intdigest(posixpath.normpath(path).encode()) >> 16 for path in paths.dictionary.to_pylist()]
    buckets = np.array(hashes, np.int32)[paths.indices.to_numpy()]
    given: dict[str, Any] = dict.fromkeys(VERIFIERS, pa.nulls(len(rows)))
    for name, inbox in predictions.items():
        found = gather(inbox)
        given[name] = values_at(keys, with_columns(found, both=found.drop_columns("key").to_struct_array()), "both")
    table = with_columns(rows, fresh=np.isin(keys >> np.uint64(32), fresh), **given, bucket=buckets)
    table = table.filter(pc.and_(table["benchmark_overlap"].is_null(), table["near_copy"].is_null()))
    table = table.select([*Sample._fields, "bucket", "image_root", "images"])
    checked = Counter(table["dataset"].filter(table["unchecked"].is_null()).to_pylist())
    return scatter(scratch, table, table["bucket"].to_numpy() // (_BUCKETS // count), count), checked


def _prepare(
    output: str, scratch: str, recipe: "Gui", pools: Mapping[str, tuple[int, str]], buckets: BucketRange, sent: Inbox
) -> Partition:
    table, by_file = locate_rows(gather(sent)), buckets.load(output)
    screens = _screens(table, by_file)
    unopened = [screen for screen in screens if screen.measured is None]
    measured = sum(not sample.fresh for screen in unopened for sample in screen.samples)
    if unopened and not recipe.live_verifiers:  # otherwise they are opened as the verifiers get to them
        for screen, stats in zip(unopened, storage.overlapped(unopened[0].file, _measure, unopened), strict=True):
            by_file[screen.file] = screen.measured = Measurements(screen.bucket, stats, {})
        buckets = buckets.store(output, by_file)
    digest = sum(xxhash.xxh3_64_intdigest(screen.file.encode()) * len(screen.samples) for screen in screens)
    probe_screens = [
        Screen(screen.bucket, screen.path, screen.file, screen.measured, drawn)
        for screen in screens
        if (drawn := _drawn_for_probe(screen.samples, pools))
    ]
    pending = sum(screen.is_pending(recipe) for screen in screens)
    return Partition(buckets, stash(scratch, table), pending, digest, measured, probe_screens)


def _drawn_for_probe(samples: Sequence[Sample], pools: Mapping[str, tuple[int, str]]) -> list[Sample]:
    return [
        sample._replace(dataset=pools[sample.dataset][1])
        for sample in samples
        if not sample.unchecked and sample.dataset in pools and sample.draw < pools[sample.dataset][0]
    ]


def _measure(screen: Screen) -> ScreenshotStats:
    return examine(storage.read(str(screen.path)))[0]


def _screens(table: pa.Table, by_file: Mapping[str, Measurements]) -> list[Screen]:
    screens: dict[str, Screen] = {}
    samples = map(Sample._make, zip(*table.select(Sample._fields).to_pydict().values(), strict=True))
    files = zip(*table.select(["bucket", "path", "file", "image_problem"]).to_pydict().values(), strict=True)
    for sample, (bucket, path, file, problem) in zip(samples, files, strict=True):
        if file not in screens:
            unusable = problem and Measurements(bucket, ScreenshotStats(None, None, None, None, None, problem), {})
            screens[file] = Screen(bucket, path, file, unusable or by_file.get(file), [])
        screens[file].samples.append(sample)
    return list(screens.values())
