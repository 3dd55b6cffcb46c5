"""What the gui flow's report wants of the signals table: the outcomes of the cross-check, and samples of each."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.tasks.data.coordinates.conventions import distance_to
from jori.tasks.engine.report.summary import SignalsBatch, Summary, SummarySpec, counted

OUTCOMES = ("A", "C", "A/C", "B", "D", "unverified")
_OF_AN_OUTCOME, _OF_A_REASON = 4, 3
_POINTS = ("first_point", "second_point")


class Shares(NamedTuple):
    """Of the samples that were cross-checked."""

    outcomes: Counter[str]  # A/C is shared out between A and C, unless there is nothing to go by
    first_near: int
    second_near: int | None
    estimated_from: int | None  # audited samples; None if A and C are exact
    no_point: tuple[int, int]  # from each verifier


def _look(batch: SignalsBatch) -> None:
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
    for name in OUTCOMES:
        among = pc.equal(outcome, name).fill_null(False).to_numpy()
        batch.choose(("outcome", name), _OF_AN_OUTCOME, among, scores=batch.random_order)
    for stage in ("screenshot", "label"):
        batch.choose_by_reason(stage, _OF_A_REASON, stage)


SURVEY = SummarySpec(_look, ("dataset", "type", "unchecked", "audited", "target", "images", *_POINTS))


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
