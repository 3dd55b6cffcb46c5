"""The report of the gui flow, from a version's tables alone: amounts, outcomes of the cross-check, and examples."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.data.coordinates.conventions import distance_to
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.report.fetch import fetch_rows
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.summary import SignalsBatch, Summary, SummarySpec, counted, file_groups, summarise
from jori.tasks.engine.rules import EXCLUDE_STAGE, PLUGIN_STAGE
from jori.tasks.engine.run import Run

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

_OUTCOMES = ("A", "C", "A/C", "B", "D", "unverified")
_EXAMPLES_PER_OUTCOME, _EXAMPLES_PER_REASON = 4, 3
_POINTS = ("first_point", "second_point")
_SHOWN = ("id", "dataset", "task", "instruction", "action", "target", "type", "first_point", "second_point", "distance")


def gui_report(run: Run, manifest: Manifest) -> "Report":
    from jori.tasks.engine.report.page import Report, nearest_rows  # workers need no Jinja

    runner, output, rules = run.runner, run.output, run.recipe.rules()
    signals = manifest.tables["signals"]
    spec = SummarySpec(_collect, ("dataset", "type", "unchecked", "audited", "target", "images", *_POINTS))
    summary = summarise(runner, output, signals, rules, spec)
    examples = {name: rows for name in _OUTCOMES if (rows := summary.shown("outcome", name))}
    thresholds = {rule.reason for rule in rules}
    unusable = [
        (reason, count, summary.shown(stage.name, reason))
        for stage in manifest.stages
        if stage.name in ("screenshot", "label")
        for reason, count in stage.reasons.items()
        if reason not in thresholds
    ]
    unchecked = summary.shown("unchecked")
    groups = [*examples.values(), unchecked, nearest_rows(manifest, rules, summary)]
    wanted = [("signals", row.file, row.id) for rows in groups for row in rows]
    pictures = [[picture for row in rows for picture in row.pictures] for rows in groups]
    readable = make_thumbnails(runner, output, pictures, READABLE)
    others = [[picture for picture in group if picture.location not in readable] for group in pictures]
    values = {
        "amounts": _count_amounts(runner, output, manifest),
        "unchecked": summary.tallies["unchecked"],
        "shares": shares_by_dataset(summary),
        "examples": examples,
        "unchecked_examples": unchecked,
        "unusable": unusable,
        "samples": fetch_rows(runner, output, manifest, wanted, _SHOWN, _masked),
        "pictures": readable | make_thumbnails(runner, output, others),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)


def _masked(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {name: default_excerpt([sample.get(name) or ""]) for name in ("instruction", "action")}


class Shares(NamedTuple):
    """Of the samples that were cross-checked."""

    outcomes: Counter[str]  # A/C is shared out between A and C, unless there is nothing to go by
    first_near: int
    second_near: int | None
    estimated_from: int | None  # audited samples; None if A and C are exact
    no_point: tuple[int, int]  # from each verifier


def _collect(batch: SignalsBatch) -> None:
    table = batch.table
    outcome = pc.if_else(batch.where("reason", "unverified"), "unverified", table["type"])
    keys = {
        "dataset": table["dataset"],
        "outcome": outcome,
        "audited": table["audited"],
        "first_near": _first_is_near(batch),
        **{name: pc.equal(pc.list_value_length(table[name]), 0) for name in _POINTS},
    }
    batch.summary.tallies["outcomes"] = counted(pa.table(keys).filter(outcome.is_valid()))
    unchecked = pa.table({"why": table["unchecked"], "kept": table["stage"].is_null()})
    batch.summary.tallies["unchecked"] = counted(unchecked.filter(~batch.where("unchecked", None)))
    for name in _OUTCOMES:
        among = pc.equal(outcome, name).fill_null(False).to_numpy()
        batch.choose(("outcome", name), _EXAMPLES_PER_OUTCOME, among, scores=batch.random_order)
    unseen = batch.where("stage", None) & outcome.is_null().to_numpy()
    batch.choose(("unchecked", ""), _EXAMPLES_PER_OUTCOME, unseen, scores=batch.random_order)
    for stage in ("screenshot", "label"):
        batch.choose_by_reason(stage, _EXAMPLES_PER_REASON, stage)


def _first_is_near(batch: SignalsBatch) -> np.ndarray:
    near, one_near = batch.where("type", "A") | batch.where("type", "A/C"), batch.where("type", "C")
    places = batch.table.select(["target", *_POINTS]).filter(one_near).to_pydict().values()
    near[one_near] = [
        distance_to(label, first) < distance_to(label, second) for label, first, second in zip(*places, strict=True)
    ]
    return near


def shares_by_dataset(summary: Summary) -> dict[str | None, Shares]:
    """The largest first, which is that of all datasets, under None."""
    tallies: dict[str | None, Counter[Any]] = defaultdict(Counter)
    for (dataset, *key), count in summary.tallies["outcomes"].items():
        for name in (None, dataset):
            tallies[name][tuple(key)] += count
    ranked = sorted(tallies, key=lambda name: (-tallies[name].total(), name or ""))
    return {name: _shares(tallies[name]) for name in ranked}


def _shares(tally: Counter[Any]) -> Shares:
    outcomes: Counter[str] = Counter()
    audits: Counter[str] = Counter()  # like an A/C sample, but with the second verifier's say
    first_near = second_alone = first_silent = second_silent = 0
    for (outcome, audited, near, no_first, no_second), count in tally.items():
        outcomes[outcome] += count
        audits[outcome] += count if audited and near else 0
        first_near += count if near else 0
        second_alone += count if outcome == "C" and not near else 0
        first_silent += count if no_first else 0
        second_silent += count if no_second else 0
    estimated_from = audits.total() if outcomes["A/C"] else None
    if estimated_from:
        either = outcomes.pop("A/C")
        both = round(either * audits["A"] / estimated_from)
        outcomes.update({"A": both, "C": either - both})
    second_near = None if estimated_from == 0 else outcomes["A"] + second_alone
    return Shares(outcomes, first_near, second_near, estimated_from, (first_silent, second_silent))


_BY = ("dataset", "task", "domain")
_Kind = tuple[Any, ...]  # a value for each of those columns, then whether it was kept


class Amount(NamedTuple):
    images: int
    questions: int


class Line(NamedTuple):
    names: tuple[str | None, ...]
    read: Amount
    kept: Amount


class Amounts(NamedTuple):
    questions: Counter[_Kind]
    # Hashes of paths, since one screenshot may serve several tasks or datasets, and yet counts once.
    images: dict[_Kind, list[np.ndarray]]

    def by(self, *columns: str) -> list[Line]:
        """The largest first. Without columns, one line for all."""
        kinds = defaultdict(list)
        for kind in self.questions:
            kinds[tuple(kind[_BY.index(column)] for column in columns)].append(kind)
        lines = [
            Line(names, self._amount(group), self._amount([kind for kind in group if kind[-1]]))
            for names, group in kinds.items()
        ]
        return sorted(lines, key=lambda line: (-line.read.questions, str(line.names)))

    def _amount(self, kinds: Sequence[_Kind]) -> Amount:
        hashes = pa.chunked_array([part for kind in kinds for part in self.images[kind]], pa.uint64())
        return Amount(len(pc.unique(hashes)), sum(self.questions[kind] for kind in kinds))


def _count_amounts(runner: Runner, output: str, manifest: Manifest) -> Amounts:
    # A plugin may have rejected the very sample that stands for its screenshot, and one that was never opened has none.
    count = partial(_count, any(stage.name in (PLUGIN_STAGE, EXCLUDE_STAGE, "dedup") for stage in manifest.stages))
    whole = Amounts(Counter(), defaultdict(list))
    for part in runner.map("report counts", count, file_groups(output, manifest.tables["signals"])):
        whole.questions.update(part.questions)
        for kind, hashes in part.images.items():
            whole.images[kind] += hashes
    return whole


def _count(from_every_sample: bool, files: list[tuple[int, str]]) -> Amounts:
    amounts = Amounts(Counter(), defaultdict(list))
    for _, path in files:
        table = read_columns(path, [*_BY, "stage", "opens_image", "images"])
        table = table.filter(pc.not_equal(table["stage"].fill_null(""), "read"))
        kinds = table.select(_BY).append_column("kept", table["stage"].is_null())
        amounts.questions.update(counted(kinds))
        images = pc.list_flatten(table["images"])
        paths = pc.coalesce(pc.struct_field(images, "location"), pc.struct_field(images, "reference"))
        samples = kinds.append_column("path", paths)
        samples = samples if from_every_sample else samples.filter(table["opens_image"])
        for group in (
            samples.group_by(kinds.column_names, use_threads=False).aggregate([("path", "distinct")]).to_pylist()
        ):
            hashes = [xxhash.xxh3_64_intdigest(image.encode()) for image in group.pop("path_distinct")]
            amounts.images[tuple(group.values())].append(np.array(hashes, np.uint64))
    return amounts
