"""Boils the signals table down to counts and the few rows worth showing, in parts that merge."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jori.infra import storage
from jori.infra.runner import Runner, batches
from jori.schemas.manifest import Table
from jori.tasks.report import histogram, images
from jori.tasks.report.images import Picture
from jori.tasks.report.shortlists import Candidate, best, lowest
from jori.tasks.rules import Rule

SIMILARITY = "similarity"  # of duplicates, which no rule judges
_SHOWN = {"breaks": 3, "passes": 3, "duplicates": 5, "unread": 10, "sample": 6}
_SHOWN |= dict.fromkeys(("dropped", "spared"), images.SHOWN)
_PICTURES_A_ROW = 3
_ROWS_AT_ONCE = 100_000
_ROWS_AS_DEAR_AS_A_FILE = 500
_MOST_TASKS = 256  # the driver holds a summary from each


class Row(NamedTuple):
    """A row of the signals table, as far as the page shows it."""

    file: str  # the base name, which its shard has in every table
    id: str
    source_file: str
    source_row: int
    stage: str | None
    reason: str | None
    duplicate_of: str | None
    detail: str | None
    value: float | None  # of the signal for which it is shown
    pictures: tuple[Picture, ...]
    images: int

    @classmethod
    def of(cls, path: str, row: dict[str, Any], value: float | None = None) -> "Row":
        own = [image for image in row.get("images") or () if row["stage"] or not image["problem"]]
        pictures = tuple(map(Picture.of, own[:_PICTURES_A_ROW]))
        verdict = {name: row[name] for name in _VERDICT}
        return cls(file=path.rpartition("/")[2], **verdict, value=value, pictures=pictures, images=len(own))


_VERDICT = ("id", "source_file", "source_row", "stage", "reason", "duplicate_of", "detail")


@dataclass
class Summary:
    breaking: Counter[str] = field(default_factory=Counter)  # rows, by setting
    breaking_alone: Counter[str] = field(default_factory=Counter)  # those that break no other rule
    image_problems: Counter[str | None] = field(default_factory=Counter)
    histograms: dict[str, histogram.Counts] = field(default_factory=lambda: defaultdict(Counter))
    # By kind, then by setting, reason or problem.
    shortlists: dict[tuple[str, str], list[Candidate]] = field(default_factory=dict)

    def add(self, other: "Summary") -> None:
        self.breaking += other.breaking
        self.breaking_alone += other.breaking_alone
        self.image_problems += other.image_problems
        for signal, counts in other.histograms.items():
            self.histograms[signal].update(counts)
        for key, candidates in other.shortlists.items():
            self.shortlists[key] = best([*self.shortlists.get(key, ()), *candidates], _SHOWN[key[0]])

    def shown(self, kind: str, name: str = "") -> list[Any]:
        return [candidate.item for candidate in self.shortlists.get((kind, name), ())]


def file_groups(output: str, table: Table) -> list[list[tuple[int, str]]]:
    """The numbered files of each task."""
    files = [(number, f"{output}/{name}") for number, name in enumerate(table.files)]
    return list(batches(files, lambda _: 1, max(_files_at_once(table), math.ceil(len(files) / _MOST_TASKS))))


def _files_at_once(table: Table) -> int:
    return math.ceil(_ROWS_AT_ONCE / (table.rows / max(len(table.files), 1) + _ROWS_AS_DEAR_AS_A_FILE))


def summarise(runner: Runner, output: str, signals: Table, rules: Sequence[Rule]) -> Summary:
    summary = Summary()
    work = partial(_summarise_files, rules, _files_at_once(signals))
    for part in runner.map("report", work, file_groups(output, signals)):
        summary.add(part)
    return summary


def _summarise_files(rules: Sequence[Rule], at_once: int, files: list[tuple[int, str]]) -> Summary:
    summary = Summary()
    for batch in batches(files, lambda _: 1, at_once):
        paths = dict(batch)
        tables = storage.overlapped(batch[0][1], _read, paths.values())
        places = [(number << 32) + np.arange(len(table)) for number, table in zip(paths, tables, strict=True)]
        summary.add(_summarise(pa.concat_tables(tables).combine_chunks(), np.concatenate(places), paths, rules))
    return summary


def _read(path: str) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(storage.read(path))).read(use_threads=False)


def _summarise(table: pa.Table, places: np.ndarray, paths: dict[int, str], rules: Sequence[Rule]) -> Summary:
    summary = Summary()
    signals = {rule.signal: table[rule.signal].to_numpy() for rule in rules}
    broken = {rule: rule.breaks(signals[rule.signal]) for rule in rules}
    alone = sum(broken.values()) == 1
    for rule, breaks in broken.items():
        summary.breaking[rule.setting] = int(breaks.sum())
        summary.breaking_alone[rule.setting] = int((breaks & alone).sum())
    for signal, values in signals.items():
        breaks = np.any([breaks for rule, breaks in broken.items() if rule.signal == signal], axis=0)
        summary.histograms[signal] = histogram.count(values, breaks)
    similarities = table["value"].filter(table["duplicate_of"].is_valid()).to_numpy()
    summary.histograms[SIMILARITY] = histogram.count(similarities, np.ones(len(similarities), bool))

    if "images" in table.column_names:
        summary.image_problems, summary.shortlists = images.summarise_images(table["images"].combine_chunks(), places)
    choices = list(_choose(table, places, signals, broken))
    indices = sorted({choice.row for choice in choices})
    shown = table.select([name for name in (*_VERDICT, "images") if name in table.column_names])
    rows = dict(zip(indices, shown.take(pa.array(indices, pa.int64())).to_pylist(), strict=True))
    for key, index, rank, value in choices:
        place = int(places[index])
        row = Row.of(paths[place >> 32], rows[index], value)
        summary.shortlists.setdefault(key, []).append(Candidate((*rank, place), row.id, row))
    return summary


class _Choice(NamedTuple):
    key: tuple[str, str]
    row: int
    rank: tuple[float, ...]
    value: float


def _choose(
    table: pa.Table, places: np.ndarray, signals: dict[str, np.ndarray], broken: dict[Rule, np.ndarray]
) -> Iterator[_Choice]:
    def choose(key: tuple[str, str], scores: np.ndarray, values: np.ndarray, *tiers: np.ndarray) -> Iterator[_Choice]:
        """A later tier only fills what the earlier ones leave empty."""
        room = _SHOWN[key[0]]
        for tier, among in enumerate(tiers):
            for row in lowest(scores, among, room) if room else ():
                room -= 1
                yield _Choice(key, row, (tier, float(scores[row])), float(values[row]))

    def where(column: str, value: str) -> np.ndarray:
        return pc.equal(table[column], value).fill_null(False).to_numpy()

    kept = table["stage"].is_null().to_numpy()
    earlier = np.zeros(len(table), bool)
    for rule, breaks in broken.items():
        if rule.threshold is not None:
            values = signals[rule.signal]
            distances = np.abs(values.astype(float) - rule.threshold)
            passes = ~breaks & ~np.isnan(distances)
            # First the rows whose verdict this threshold decides.
            yield from choose(("breaks", rule.setting), distances, values, breaks & ~earlier, breaks & earlier)
            yield from choose(("passes", rule.setting), distances, values, passes & kept, passes & ~kept)
            earlier |= breaks

    values, zeros = table["value"].to_numpy(), np.zeros(len(table))
    yield from choose(("duplicates", ""), values, values, table["duplicate_of"].is_valid().to_numpy())
    unread = where("stage", "read")
    for reason in pc.unique(table["reason"].filter(unread)).to_pylist():
        yield from choose(("unread", reason), zeros, zeros, unread & where("reason", reason))
    yield from choose(("sample", ""), _shuffled(places), zeros, kept)


def _shuffled(places: np.ndarray) -> np.ndarray:
    """Scores that look random, yet depend on nothing but the place."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed >> np.uint64(12)  # what a float holds exactly
