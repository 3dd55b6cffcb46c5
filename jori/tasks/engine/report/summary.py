"""Boils the signals table down to counts and the few rows worth showing, in parts that merge."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.runner import Runner, batches
from jori.schemas.manifest import Table
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.report import charts as histogram
from jori.tasks.engine.rules import OVERLAP_VERDICT, Rule


class Candidate(NamedTuple):
    rank: tuple[float, ...]  # lowest first; it ends with the place in the table, so there are no ties
    identity: str
    item: Any


def lowest(scores: np.ndarray, among: np.ndarray, size: int) -> list[int]:
    """The indices of the lowest scores where `among` is true. Of equal ones, the earliest."""
    indices = np.flatnonzero(among)
    if len(indices) > size:
        chosen_scores = scores[indices]
        indices = indices[chosen_scores <= np.partition(chosen_scores, size - 1)[size - 1]]
    return indices[np.argsort(scores[indices], kind="stable")[:size]].tolist()


def lowest_in_turns(
    scores: np.ndarray, among: np.ndarray, size: int, groups: np.ndarray, order: np.ndarray
) -> list[tuple[int, tuple[float, ...]]]:
    """Indices with their ranks. Of equal scores, every group has its first in `order` before any has a second."""
    indices = np.flatnonzero(among)
    indices = indices[np.lexsort((order[indices], scores[indices], groups[indices]))]
    turns = np.arange(len(indices)) - np.searchsorted(groups[indices], groups[indices])
    ranks = scores[indices], turns, order[indices]
    return [(int(indices[at]), tuple(float(part[at]) for part in ranks)) for at in np.lexsort(ranks[::-1])[:size]]


def shuffled(places: np.ndarray) -> np.ndarray:
    """Scores that look random, yet depend on nothing but the place."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed >> np.uint64(12)  # what a float holds exactly


def best(candidates: Iterable[Candidate], size: int) -> list[Candidate]:
    different: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
        different.setdefault(candidate.identity, candidate)
    return list(different.values())[:size]


SIMILARITY = "similarity of duplicates"  # which no rule judges, so no column may have this name
_NEAREST, _DUPLICATES, _UNREAD, _OVERLAPS = 3, 5, 10, 20
_PICTURES_PER_ROW = 3
_ROWS_AT_ONCE = 100_000
_FILE_COST_IN_ROWS = 500
_MOST_TASKS = 256  # the driver holds a summary from each


class Picture(NamedTuple):
    reference: str | None
    location: str | None
    width: int | None
    height: int | None
    problem: str | None

    @classmethod
    def of(cls, image: dict) -> "Picture":
        return cls(*(image[name] for name in cls._fields))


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
        shown = [image for image in row.get("images") or () if row["stage"] or not image["problem"]]
        pictures = tuple(map(Picture.of, shown[:_PICTURES_PER_ROW]))
        verdict = {name: row[name] for name in _VERDICT}
        return cls(file=path.rpartition("/")[2], **verdict, value=value, pictures=pictures, images=len(shown))


_VERDICT = ("id", "source_file", "source_row", "stage", "reason", "duplicate_of", "detail")


@dataclass
class Summary:
    tallies: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))
    histograms: dict[str, histogram.Counts] = field(default_factory=lambda: defaultdict(Counter))
    # By kind, then by setting, reason or problem: how many are wanted, and the best so far.
    shortlists: dict[tuple[str, str], tuple[int, list[Candidate]]] = field(default_factory=dict)

    def add(self, other: "Summary") -> None:
        for name, tally in other.tallies.items():
            self.tallies[name].update(tally)
        for signal, counts in other.histograms.items():
            self.histograms[signal].update(counts)
        for key, (size, candidates) in other.shortlists.items():
            self.shortlists[key] = size, best([*self._candidates(key), *candidates], size)

    def _candidates(self, key: tuple[str, str]) -> list[Candidate]:
        return self.shortlists.get(key, (0, []))[1]

    def shown(self, kind: str, name: str = "") -> list[Any]:
        return [candidate.item for candidate in self._candidates((kind, name))]


class SummarySpec(NamedTuple):
    """What a flow wants to know of its signals, besides the thresholds, duplicates and unreadable rows."""

    collect: Callable[["SignalsBatch"], None]
    columns: Sequence[str] = ()  # that `collect` reads, besides the verdict's and the rules' signals
    spread_over: str | None = None  # a column whose values, each within one file, take turns among equal rows


class SignalsBatch:
    """Some whole files of the signals table, and what has been found in them."""

    def __init__(self, tables: Sequence[pa.Table], paths: dict[int, str], spread_over: str | None) -> None:
        self.table, self.summary, self._paths = pa.concat_tables(tables).combine_chunks(), Summary(), paths
        numbered = zip(paths, tables, strict=True)
        self.places = np.concatenate([(number << 32) + np.arange(len(table)) for number, table in numbered])
        self.random_order = shuffled(self.places)
        self._groups = None
        if spread_over:
            self._groups = self.table[spread_over].combine_chunks().dictionary_encode().indices.to_numpy()

    def where(self, column: str, value: str | None) -> np.ndarray:
        cells = self.table[column]
        return (cells.is_null() if value is None else pc.equal(cells, value).fill_null(False)).to_numpy()

    def choose(
        self,
        key: tuple[str, str],
        size: int,
        *tiers: np.ndarray,
        scores: np.ndarray | None = None,
        values: np.ndarray | None = None,
    ) -> None:
        """Shortlists the rows of lowest score. A later tier only fills what the earlier ones leave empty."""
        scores = np.zeros(len(self.table)) if scores is None else scores
        chosen: list[Candidate] = []
        for tier, among in enumerate(tiers):
            for index, rank in self._lowest(scores, among, size - len(chosen)) if len(chosen) < size else ():
                place, value = int(self.places[index]), None if values is None else float(values[index])
                row = Row.of(self._paths[place >> 32], self.table.slice(index, 1).to_pylist()[0], value)
                chosen.append(Candidate((tier, *rank, place), row.id, row))
        self.summary.shortlists[key] = size, chosen

    def choose_by_reason(self, kind: str, size: int, stage: str) -> None:
        rejected = self.where("stage", stage)
        for reason in pc.unique(self.table["reason"].filter(rejected)).to_pylist():
            self.choose((kind, reason), size, rejected & self.where("reason", reason))

    def _lowest(self, scores: np.ndarray, among: np.ndarray, size: int) -> list[tuple[int, tuple[float, ...]]]:
        if self._groups is None:
            return [(index, (float(scores[index]),)) for index in lowest(scores, among, size)]
        return lowest_in_turns(scores, among, size, self._groups, self.random_order)


def file_groups(output: str, table: Table) -> list[list[tuple[int, str]]]:
    """The numbered files of each task."""
    files = [(number, f"{output}/{name}") for number, name in enumerate(table.files)]
    return list(batches(files, lambda _: 1, max(_files_at_once(table), math.ceil(len(files) / _MOST_TASKS))))


def _files_at_once(table: Table) -> int:
    return math.ceil(_ROWS_AT_ONCE / (table.rows / max(len(table.files), 1) + _FILE_COST_IN_ROWS))


def summarise(runner: Runner, output: str, signals: Table, rules: Sequence[Rule], spec: SummarySpec) -> Summary:
    summary = Summary()
    work = partial(_summarise_files, rules, spec, _files_at_once(signals))
    for part in runner.map("report", work, file_groups(output, signals)):
        summary.add(part)
    return summary


def _summarise_files(rules: Sequence[Rule], spec: SummarySpec, at_once: int, files: list[tuple[int, str]]) -> Summary:
    summary = Summary()
    wanted = [*_VERDICT, "value", *(rule.signal for rule in rules), *spec.columns, spec.spread_over]
    read = partial(read_columns, columns=list(dict.fromkeys(filter(None, wanted))))
    for numbered in batches(files, lambda _: 1, at_once):
        paths = dict(numbered)
        batch = SignalsBatch(storage.overlapped(numbered[0][1], read, paths.values()), paths, spec.spread_over)
        _summarise_rules(batch, rules)
        _summarise_duplicates(batch)
        batch.choose_by_reason("unread", _UNREAD, "read")
        batch.choose(
            ("overlaps", ""), _OVERLAPS, batch.where("reason", OVERLAP_VERDICT["reason"]), scores=batch.random_order
        )
        spec.collect(batch)
        summary.add(batch.summary)
    return summary


def _summarise_rules(batch: SignalsBatch, rules: Sequence[Rule]) -> None:
    summary, kept = batch.summary, batch.where("stage", None)
    signals = {rule.signal: batch.table[rule.signal].to_numpy() for rule in rules}
    broken = {rule: rule.breaks(signals[rule.signal]) for rule in rules}
    alone = sum(broken.values()) == 1
    for signal, values in signals.items():
        breaks = np.any([breaks for rule, breaks in broken.items() if rule.signal == signal], axis=0)
        summary.histograms[signal] = histogram.count(values, breaks)
    for rule, breaks in broken.items():
        summary.tallies["breaking"][rule.setting] = int(breaks.sum())
        decided = batch.where("stage", rule.stage) & batch.where("reason", rule.reason)
        freed = decided & breaks & alone
        summary.tallies["freed"][rule.setting] = int(freed.sum())
        for other in rules if freed.any() else ():
            unmeasured = np.isnan(signals[other.signal][freed].astype(float))
            summary.tallies["unmeasured"][rule.setting, other.stage, other.reason] = int(unmeasured.sum())
        if rule.threshold is not None:
            values = signals[rule.signal]
            distances = np.abs(values.astype(float) - rule.threshold)
            passes = ~breaks & ~np.isnan(distances)
            # First the rows whose verdict this threshold decides.
            for side, among, first in (("breaks", breaks, decided), ("passes", passes, kept)):
                tiers = among & first, among & ~first
                batch.choose((side, rule.setting), _NEAREST, *tiers, scores=distances, values=values)


def _summarise_duplicates(batch: SignalsBatch) -> None:
    values, duplicates = batch.table["value"].to_numpy(), ~batch.where("duplicate_of", None)
    batch.summary.histograms[SIMILARITY] = histogram.count(values[duplicates], np.ones(duplicates.sum(), bool))
    batch.choose(("duplicates", ""), _DUPLICATES, duplicates, scores=values, values=values)


def counted(table: pa.Table) -> Counter[tuple[Any, ...]]:
    """How often each row occurs."""
    groups = table.group_by(table.column_names, use_threads=False).aggregate([([], "count_all")]).to_pydict()
    counts = groups.pop("count_all")
    return Counter(dict(zip(zip(*groups.values(), strict=True), counts, strict=True)))
